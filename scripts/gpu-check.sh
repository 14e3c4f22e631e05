#!/usr/bin/env bash
# Builds dist/gpu-check.run, which unpacks itself and checks gpushare on the cards of the machine that runs it.
# With a card here, or with arguments, it then runs it. Run this through `make gpu-check`.
set -euo pipefail

bundle=dist/gpu-check.run
limit=60000000

for tool in strip readelf xz; do
	command -v $tool >/dev/null || { echo "The bundle needs $tool: install binutils and xz." >&2; exit 1; }
done

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p dist "$stage/bundle/plugins"
in_bundle() { (cd "$stage/bundle" && "$@"); }

go build -tags runc_nocriu -ldflags '-s -w -extldflags=-Wl,-z,lazy' -o "$stage/bundle/gpu-check" ./e2e/gpucheck
in_bundle ./gpu-check -compile workloads
strip -o "$stage/bundle/nomad" "$GPUSHARE_NOMAD"
strip -o "$stage/bundle/plugins/nomad-driver-gpushare" "$GPUSHARE_PLUGIN_DIR/nomad-driver-gpushare"
in_bundle ln -s nomad-driver-gpushare plugins/gpushare
in_bundle ln -s nomad-driver-gpushare plugins/nomad-device-gpushare

# A Nomad from a conda environment could lean on that environment's libraries.
programs=(gpu-check nomad plugins/nomad-driver-gpushare workloads/cudahog workloads/nvmlprobe)
strangers=$(in_bundle readelf -d "${programs[@]}" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' |
	grep -Ev '^(ld-linux.*|lib(c|dl|m|pthread|resolv|rt)\.so\.[0-9]+)$' || true)
if [[ $strangers ]]; then
	echo "The bundle may need only glibc, but needs ${strangers//$'\n'/, }. Name another Nomad: make gpu-check NOMAD=..." >&2
	exit 1
fi
glibc=$(in_bundle readelf -V "${programs[@]}" | grep -o 'GLIBC_[0-9.]\+' | sort -Vu | tail -n 1)

cat >"$stage/run" <<'HEADER'
#!/bin/sh
# Checks gpushare on this machine's NVIDIA cards. It needs root. Options: -help
set -eu
umask 022
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
trap : INT TERM
# Slim container images have a Python but no xz.
unxz() { if command -v xz >/dev/null; then xz -d; else python3 -c 'import lzma, sys; sys.stdout.buffer.write(lzma.decompress(sys.stdin.buffer.read()))'; fi; }
tail -n +"$(awk '/^# The archive follows/ { print NR + 1; exit }' "$0")" "$0" | unxz | tar -x --no-same-owner -C "$dir"
"$dir/gpu-check" "$@"
exit
# The archive follows.
HEADER
echo "Packing Nomad and gpushare, which takes a minute or two."
in_bundle tar -c -- . | xz -6 -T0 >>"$stage/run"

bytes=$(wc -c <"$stage/run")
if ((bytes > limit)); then
	echo "The bundle would have $bytes bytes, and may have $limit. Name a smaller Nomad: make gpu-check NOMAD=..." >&2
	exit 1
fi
install -m 755 "$stage/run" $bundle
echo "Wrote $bundle: $((bytes / 1000000)) MB, for $(uname -m) Linux with glibc ${glibc#GLIBC_} or later. It holds Nomad, so do not publish it."

if (($#)) || nvidia-smi -L >/dev/null 2>&1; then
	scripts/as-root.sh $bundle -json dist/gpu-check.json "$@"
else
	echo "There is no card here. Copy it to a machine with an idle one, and run it as root."
fi
