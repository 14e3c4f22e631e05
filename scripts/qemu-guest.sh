#!/usr/bin/env bash
# Usage: qemu-guest.sh DIR
# Writes the kernel and initrd of qemu.sh's guest to DIR. They come from Debian's
# packages, unpacked and never installed, so the host boots as before.
set -euo pipefail
PATH=$PATH:/usr/sbin

for tool in apt-get depmod; do
	command -v "$tool" >/dev/null || { echo "The guest is built on Debian, with kmod installed; $tool is missing." >&2 && exit 1; }
done

mkdir -p "$1"
out=$(realpath "$1")
init=$(realpath "$(dirname "$0")/qemu-init.sh")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-/ { print $2; exit }')
release=${image#linux-image-}
apt-get download "$image" busybox-static
# Debian 12 uses /lib and /bin, its successors /usr/lib and /usr/bin.
mkdir -p root/usr/{bin,lib} initrd/{bin,modules}
ln -s usr/bin usr/lib root/
for deb in *.deb; do
	dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C root
done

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
(cd initrd && find . | bin/busybox cpio -o -H newc) >"$out/initrd"
cp "root/boot/vmlinuz-$release" "$out/vmlinuz"
