#!/usr/bin/env bash
# Usage: get-nvidia-smi.sh FILE
# Unpacks nvidia-smi from Debian's non-free area to FILE. It installs nothing, and
# leaves apt's sources and lists as they are.
set -euo pipefail

# shellcheck disable=SC2016 # apt fills these in
source=$(apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian' 'Label: Debian' 'Component: main' | sed -n 1p)
[[ $source ]] || { echo "apt knows no Debian mirror: this needs Debian, and 'apt-get update' first." >&2 && exit 1; }

out=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial none
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $source non-free" >sources.list
apart=(-qq -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/none"
	-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
apt-get "${apart[@]}" update
apt-get "${apart[@]}" download nvidia-smi
dpkg-deb --extract nvidia-smi_*.deb root
install -D root/usr/lib/nvidia/current/nvidia-smi "$out"
