#!/usr/bin/env bash
# Usage: test-dist.sh COMMAND [ARG...]
# Runs a test command as root twice, with the plugins outside the checkout: from
# the deb in dist/, then built in a fresh clone of the last commit.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"

(cd "$checkout/dist" && sha256sum --check SHA256SUMS)
unzip -q "$checkout"/dist/gpushare-client_*_linux_"$(go env GOARCH)".zip -d "$work/client"
"$work/client/gpushare" check -offline "$checkout"/example/jobs/*.hcl
dpkg-deb --extract "$checkout"/dist/gpushare_*_"$(go env GOARCH)".deb "$work/deb"
"$work/deb/usr/bin/gpushare" version
GPUSHARE_PLUGIN_DIR=$work/deb/opt/nomad/data/plugins "$checkout/scripts/as-root.sh" "$@"

git clone --quiet "file://$checkout" "$work/clone"
MAKEFLAGS="" make -C "$work/clone" build
GPUSHARE_PLUGIN_DIR=$work/clone/build "$checkout/scripts/as-root.sh" "$@"
