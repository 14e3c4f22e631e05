#!/usr/bin/env bash
# Usage: limiter.sh ARCH [FOLDER]
# Compiles the limiter's fronts and its probe with $CC, by default into the folder that the binary embeds.
set -euo pipefail

limiter=$(realpath "$(dirname "$0")/../internal/limiter")
arch=$1 out=${2:-$limiter/built}
read -ra cc <<<"${CC:-cc}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# front.go writes real paths over these.
padding=$(printf '%090d' 0 | tr 0 '~')
real=/real$padding shared=/shared$padding

# The fronts are linked against empty libraries with the right names. They then
# ask for no symbol versions, and load under any glibc from 2.17, whichever built them.
# Where glibc has libdl and libpthread apart, NVIDIA's library brings them in.
needed=()
for name in "$real" libc.so.6; do
	needed+=("empty${#needed[@]}.so")
	"${cc[@]}" -shared -nostdlib -Wl,-soname,"$name" -o "${needed[-1]}" -x c /dev/null
done

flags=(-std=gnu11 -O2 -s -Wall -Wextra -Werror -D_GNU_SOURCE)
front() {
	local name=$1 define=$2
	shift 2
	"${cc[@]}" "${flags[@]}" "$define" -U_FORTIFY_SOURCE -fPIC -fvisibility=hidden \
		-DREAL_PLACEHOLDER="\"$real\"" -DSHARED_PLACEHOLDER="\"$shared\"" -shared -nostdlib -o "$name" \
		-Wl,-soname,"${name%-turns}.so.1",-Bsymbolic,-z,nodelete,-z,now,--hash-style=both \
		"$limiter"/c/{front,tally}.c "${@/#/$limiter/c/}" -Wl,--no-as-needed "${needed[@]}" -lgcc
}
cuda=({cuda,contexts,blocks,virtual,pools,graphs,turns,table}.c)
front libcuda -UTAKES_TURNS "${cuda[@]}"
front libcuda-turns -DTAKES_TURNS "${cuda[@]}"
front libnvidia-ml -UTAKES_TURNS nvml.c
"${cc[@]}" "${flags[@]}" -o probe "$limiter/c/probe.c" -ldl

for name in libcuda libcuda-turns libnvidia-ml probe; do
	# A file that has not changed is left alone, as another build may be reading it.
	install --compare -m 644 "$name" "$out/$name-$arch"
done
