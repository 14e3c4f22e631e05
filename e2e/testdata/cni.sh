#!/bin/sh
# A stand-in CNI plugin. Nomad makes the group's namespace; this only names an address in it.
if [ "$CNI_COMMAND" = ADD ]; then
	printf '{"cniVersion": "0.4.0", "interfaces": [{"name": "eth0", "sandbox": "%s"}], "ips": [{"version": "4", "address": "192.0.2.2/24", "interface": 0}]}' "$CNI_NETNS"
fi
