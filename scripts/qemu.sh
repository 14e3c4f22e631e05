#!/usr/bin/env bash
# Usage: qemu.sh COMMAND [ARG...]
# Runs a command as root on cgroup v2, in a virtual machine with no network that
# sees this machine's files and changes none. Exits with the command's status.
set -euo pipefail

guest=$(dirname "$0")/../.tools/guest
[[ -e $guest/vmlinuz ]] || { echo "There is no guest yet: run 'make .tools/guest/vmlinuz'." >&2 && exit 1; }
command -v qemu-system-x86_64 >/dev/null || { echo "QEMU is missing: install qemu-system-x86." >&2 && exit 1; }

job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
{
	echo "export HOME=/root TMPDIR=/var/tmp"
	for name in PATH "${!GPUSHARE_@}"; do
		echo "export $name=${!name@Q}"
	done
	echo "cd ${PWD@Q} && exec ${*@Q}"
} >"$job/run"
# The guest's TMPDIR. It is sparse, but large, as Nomad books 300 MB for each task.
PATH=$PATH:/usr/sbin mkfs.ext4 -q -O ^has_journal -N 200000 "$job/disk" 64G >/dev/null

# Emulated, not KVM, which build machines lack or hang on. --foreground lets Ctrl-C through.
# With norandmaps a program keeps its addresses, so QEMU translates it only once.
timeout --foreground 35m qemu-system-x86_64 \
	-accel tcg,thread=multi -cpu qemu64,+rdrand -smp 2 -m 8G \
	-nodefaults -nic none -display none -no-reboot \
	-kernel "$guest/vmlinuz" -initrd "$guest/initrd" \
	-append 'console=ttyS0 loglevel=0 panic=-1 mitigations=off cryptomgr.notests tsc=reliable norandmaps' \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
	-virtfs "local,path=$job,mount_tag=job,security_model=none,readonly=on" \
	-drive "file=$job/disk,if=virtio,format=raw,cache=unsafe" \
	-serial stdio -serial "file:$job/status" </dev/null

status=$(tr -dc 0-9 <"$job/status")
exit "${status:?the guest stopped before the command ended}"
