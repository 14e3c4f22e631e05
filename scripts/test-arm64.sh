#!/usr/bin/env bash
# Usage: test-arm64.sh ARG...
# Cross-compiles for `go test ARG...`, and runs each package's tests on an arm64 kernel, in QEMU. `make test-arm64` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

cross=$(command -v aarch64-linux-gnu-gcc) || { echo "The cross compiler is missing: install gcc-aarch64-linux-gnu and libc6-dev-arm64-cross." >&2 && exit 1; }
# The guest sees only the checkout.
work=$PWD/build/arm64
rm -rf "$work" && mkdir -p "$work"/{bin,fronts,programs}
trap 'rm -rf "$work"' EXIT

ln -s "$cross" "$work/bin/cc"
go build -tags runc_nocriu -ldflags "$GO_LDFLAGS" -o "$work/gpu-check" ./e2e/gpucheck
PATH=$work/bin:$PATH "$work/gpu-check" -compile "$work/programs"
"$cross" -pthread -o "$work/programs/probe" e2e/testdata/probe.c
# The fronts are embedded through an overlay, so that this machine's own builds stay as they are.
CC=$cross scripts/limiter.sh arm64 "$work/fronts"
overlay=$(for file in "$work"/fronts/*; do printf '"%s": "%s",' "$PWD/internal/limiter/built/${file##*/}" "$file"; done)
echo "{\"Replace\": {${overlay%,}}}" >"$work/overlay.json"

GUEST=arm64 GPUSHARE_TEST_PROGRAMS=$work/programs GOTMPDIR=$work CC=$cross GOARCH=arm64 \
	go test -tags runc_nocriu -ldflags "$GO_LDFLAGS" -overlay "$work/overlay.json" -exec "'$PWD/scripts/qemu.sh'" -count=1 -timeout 30m "$@"
