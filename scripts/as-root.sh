#!/usr/bin/env bash
# Runs a command as root, through sudo if need be, with PATH and gpushare's variables.
set -euo pipefail

((EUID == 0)) && exec "$@"
if ! command -v sudo >/dev/null; then
	echo "$1 needs root, for Nomad's cgroups and mounts. Install sudo, or run make as root." >&2
	exit 1
fi

# Not sudo -E: many sudoers refuse it, and root would write to the user's Go cache.
keep=("PATH=$PATH" "GOMODCACHE=$(go env GOMODCACHE)")
for name in "${!GPUSHARE_@}"; do
	keep+=("$name=${!name}")
done
exec sudo --prompt "gpushare needs root for this. Password for %p: " env "${keep[@]}" "$@"
