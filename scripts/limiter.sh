#!/usr/bin/env bash
# Usage: limiter.sh ARCH [FOLDER]
# Compiles the limiter's two fronts and its probe with $CC, by default into the folder that the binary embeds.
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
	local name=$1
	shift
	"${cc[@]}" "${flags[@]}" -U_FORTIFY_SOURCE -fPIC -fvisibility=hidden \
		-DREAL_PLACEHOLDER="\"$real\"" -DSHARED_PLACEHOLDER="\"$shared\"" -shared -nostdlib -o "$name" \
		-Wl,-soname,"$name.so.1",-Bsymbolic,-z,nodelete,-z,now,--hash-style=both \
		"$limiter"/c/{front,tally}.c "${@/#/$limiter/c/}" -Wl,--no-as-needed "${needed[@]}" -lgcc
}
front libcuda {cuda,contexts,blocks,virtual,pools,graphs,table}.c
front libnvidia-ml nvml.c
"${cc[@]}" "${flags[@]}" -o probe "$limiter/c/probe.c" -ldl

for name in libcuda libnvidia-ml probe; do
	# A file that has not changed is left alone, as another build may be reading it.
	install --compare -m 644 "$name" "$out/$name-$arch"
done
