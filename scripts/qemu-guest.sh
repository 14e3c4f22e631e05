#!/usr/bin/env bash
# Usage: qemu-guest.sh DIR [ARCH]
# Writes the kernel and initrd of qemu.sh's guest to DIR, and for arm64 a root file system too.
# They come from Debian's packages, unpacked and never installed, so the host boots as before.
set -euo pipefail
PATH=$PATH:/usr/sbin

for tool in apt-get depmod cpio; do
	command -v "$tool" >/dev/null || { echo "The guest is built on Debian, with kmod and cpio installed; $tool is missing." >&2 && exit 1; }
done

mkdir -p "$1"
out=$(realpath "$1") arch=${2:-amd64}
init=$(realpath "$(dirname "$0")/qemu-init.sh")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# unpack FOLDER DEB...
unpack() {
	# Debian 12 uses /lib and /bin, its successors /usr/lib and /usr/bin.
	mkdir -p "$1"/usr/{bin,sbin,lib}
	ln -s usr/{bin,sbin,lib} "$1"
	for deb in "${@:2}"; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$1"
	done
}

apt=(-o APT::Sandbox::User="$(id -un)")
if [[ $arch != amd64 ]]; then
	# With lists of its own and nothing installed, apt fetches all that the packages need, and the host's apt learns nothing.
	mkdir -p apt/{lists,archives}/partial
	apt+=(-o APT::Architecture="$arch" -o APT::Architectures="$arch" -o Dir::State="$work/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$work/apt")
	apt-get "${apt[@]}" -qq update
	apt-get "${apt[@]}" -qq install --download-only --no-install-recommends \
		base-files base-passwd bash coreutils dash findutils gcc grep libc-bin libc6-dev sed util-linux
	rm -rf "$out/root"
	unpack "$out/root" apt/archives/*.deb
	# The packages' scripts would have made these.
	ln -s gcc "$out/root/usr/bin/cc"
	for file in passwd group; do
		cp "$out/root/usr/share/base-passwd/$file.master" "$out/root/etc/$file"
	done
fi

image=$(apt-cache "${apt[@]}" depends "linux-image-$arch" | awk '/Depends: linux-image-/ { print $2; exit }')
release=${image#linux-image-}
apt-get "${apt[@]}" download "$image" busybox-static
unpack root ./*.deb

mkdir -p initrd/{bin,modules}
depmod -b root "$release"
# The emulated processor lacks what crc32c-intel needs.
modprobe -d "$work/root" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay virtio_blk crc32c_generic ext4 |
	awk '$1 == "insmod" && $2 !~ /crc32c-intel/ && !seen[$2]++ { print $2 }' |
	while read -r module; do
		cp "$module" initrd/modules/
		basename "$module"
	done >initrd/modules/order

cp root/bin/busybox initrd/bin/
install -m 755 "$init" initrd/init
(cd initrd && find . | cpio --quiet -o -H newc) >"$out/initrd"
cp "root/boot/vmlinuz-$release" "$out/vmlinuz"
