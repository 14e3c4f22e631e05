#!/usr/bin/env bash
# Usage: [GUEST=arm64] qemu.sh COMMAND [ARG...]
# Runs a command as root on cgroup v2, in a virtual machine with no network that
# sees this machine's files and changes none. Exits with the command's status.
# The arm64 guest has a small Debian of its own, and sees only this checkout.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/..")
job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
shared=security_model=none,readonly=on,multidevs=remap

if [[ ${GUEST:-} == arm64 ]]; then
	guest=.tools/guest-arm64 package=qemu-system-arm root=$checkout/.tools/guest-arm64/root/
	# This board has no serial ports of the PC's kind, so it gets two on PCI.
	machine=(qemu-system-aarch64 -machine virt -cpu neoverse-n1 -device 'pci-serial,chardev=console' -device 'pci-serial,chardev=status'
		-virtfs "local,path=$checkout,mount_tag=checkout,$shared")
	echo "mkdir -p ${checkout@Q} && /run/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 checkout ${checkout@Q} && /sbin/ldconfig || exit" >"$job/run"
else
	guest=.tools/guest package=qemu-system-x86 root=/
	machine=(qemu-system-x86_64 -cpu 'qemu64,+rdrand' -serial chardev:console -serial chardev:status)
fi
[[ -e $checkout/$guest/vmlinuz ]] || { echo "There is no guest yet: run 'make $guest/vmlinuz'." >&2 && exit 1; }
command -v "${machine[0]}" >/dev/null || { echo "QEMU is missing: install $package." >&2 && exit 1; }

{
	echo "export HOME=/root TMPDIR=/var/tmp"
	for name in PATH "${!GPUSHARE_@}"; do
		echo "export $name=${!name@Q}"
	done
	echo "cd ${PWD@Q} && exec ${*@Q}"
} >>"$job/run"
# The guest's TMPDIR. It is sparse, but large, as Nomad books 300 MB for each task.
PATH=$PATH:/usr/sbin mkfs.ext4 -q -O ^has_journal -N 200000 "$job/disk" 64G >/dev/null

# Emulated, not KVM, which build machines lack or hang on. --foreground lets Ctrl-C through.
# With norandmaps a program keeps its addresses, so QEMU translates it only once.
timeout --foreground 35m "${machine[@]}" \
	-accel tcg,thread=multi -smp 2 -m 8G \
	-nodefaults -nic none -display none -no-reboot \
	-kernel "$checkout/$guest/vmlinuz" -initrd "$checkout/$guest/initrd" \
	-append 'console=ttyS0 loglevel=0 panic=-1 mitigations=off cryptomgr.notests tsc=reliable norandmaps' \
	-virtfs "local,path=$root,mount_tag=host,$shared" \
	-virtfs "local,path=$job,mount_tag=job,$shared" \
	-drive "file=$job/disk,if=virtio,format=raw,cache=unsafe" \
	-chardev stdio,id=console -chardev "file,id=status,path=$job/status" </dev/null

status=$(tr -dc 0-9 <"$job/status")
exit "${status:?the guest stopped before the command ended}"
