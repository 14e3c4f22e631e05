#!/bin/sh
# Usage: [PLUGIN_DIR=...] [PREFIX=...] [DESTDIR=...] install.sh [BINARY]
# Installs or upgrades gpushare. BINARY defaults to the one beside this script.
set -eu
umask 022

binary=${1:-$(dirname "$0")/nomad-driver-gpushare}
plugin_dir=${PLUGIN_DIR:-/opt/nomad/data/plugins}
prefix=${PREFIX:-/usr/local}
case $plugin_dir in
/*) ;;
*) echo "PLUGIN_DIR must be an absolute path, not '$plugin_dir'." >&2 && exit 1 ;;
esac
plugins=${DESTDIR:-}$plugin_dir
bin=${DESTDIR:-}$prefix/bin
sample=${DESTDIR:-}$prefix/share/gpushare/gpushare.hcl

# Running supervisors keep the old file, and Nomad never sees half of the new one.
install -D -m 755 "$binary" "$plugins/.new/nomad-driver-gpushare"
mv -f "$plugins/.new/nomad-driver-gpushare" "$plugins/"
rmdir "$plugins/.new"

mkdir -p "$bin"
ln -sf nomad-driver-gpushare "$plugins/nomad-device-gpushare"
ln -sf "$plugin_dir/nomad-driver-gpushare" "$bin/gpushare"
install -D -m 644 "$(dirname "$0")/gpushare.hcl" "$sample"

echo "Installed in $plugins."
echo "Copy $sample to Nomad's config folder if it is not there, and restart Nomad."
