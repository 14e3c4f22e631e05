#!/usr/bin/env bash
# Usage: unpack-debs.sh FOLDER PACKAGE...
# Unpacks Debian's packages into FOLDER. Installing them would start their daemons, and replace what the machine has.
set -euo pipefail

out=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${@:2}"
rm -rf "$out" && mkdir -p "$out"
for deb in *.deb; do
	dpkg-deb --extract "$deb" "$out"
done
