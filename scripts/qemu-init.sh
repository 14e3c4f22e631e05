#!/bin/busybox sh
# shellcheck shell=dash
# The first process of qemu.sh's guest. The root is the host's, read-only, under
# a writable layer in memory.
set -e
/bin/busybox --install -s /bin
export PATH=/bin

while read -r module; do
	insmod "/modules/$module"
done </modules/order

mkdir /host /layer /guest
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /guest

cd /guest
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs dev dev
mkdir dev/pts dev/shm
ln -s /proc/self/fd dev/fd
mount -t devpts -o ptmxmode=666 devpts dev/pts
mount -t tmpfs shm dev/shm
mount -t tmpfs -o mode=755 run run
# TMPDIR, since device nodes, overlays and idmapped mounts need a plain file
# system. /tmp stays the host's, as the checkout may be there.
mount -t ext4 -o noinit_itable dev/vda var/tmp
chmod 1777 var/tmp
mkdir run/job
mount -t 9p -o ro,trans=virtio job run/job
cp /bin/busybox run/
ip link set lo up
stty -onlcr

# The second serial port carries the exit status.
exec switch_root /guest /run/busybox sh -c '/bin/bash /run/job/run </dev/null; echo $? >/dev/ttyS1; /run/busybox reboot -f'
