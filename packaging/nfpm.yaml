# scripts/dist.sh sets the variables. There are no install scripts: dpkg and rpm
# replace the binary by rename, and the operator chooses when Nomad restarts.
name: gpushare
version: ${VERSION}
arch: ${ARCH}
section: admin
maintainer: The gpushare authors
license: MPL-2.0
description: |
  Nomad task driver that lets tasks share an NVIDIA card
  Each task gets a share of a card's memory and is held to it.

contents:
  - src: dist/stage/nomad-driver-gpushare
    dst: /opt/nomad/data/plugins/nomad-driver-gpushare
  - src: nomad-driver-gpushare
    dst: /opt/nomad/data/plugins/nomad-device-gpushare
    type: symlink
  - src: ../../opt/nomad/data/plugins/nomad-driver-gpushare
    dst: /usr/bin/gpushare
    type: symlink
  - src: packaging/gpushare.hcl
    dst: /usr/share/gpushare/gpushare.hcl
  - src: LICENSE
    dst: /usr/share/doc/gpushare/copyright

overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})"]
    suggests: [fonts-unifont]
  rpm:
    depends: ["glibc >= ${GLIBC}"]
