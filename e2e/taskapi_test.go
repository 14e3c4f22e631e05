package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const (
	noNetwork = "network = \"none\"\n"
	// askNomad prints the status with which the test's own agent answers on the task's socket.
	askNomad = `perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new(Peer => "/secrets/api.sock") or print("hidden\n"), exit;
		print $s "GET /v1/jobs HTTP/1.0\r\nX-Nomad-Token: anything\r\n\r\n"; print((split " ", <$s>)[1], "\n")'`
	// forgeIdentity writes a token that names the task's allocation.
	forgeIdentity = `echo "e30.$(printf '{"nomad_allocation_id":"%s"}' $NOMAD_ALLOC_ID | base64 -w0 | tr -d = | tr +/ -_).x" > /secrets/nomad_token`
)

func TestSandboxHidesNomadsSocketFromIsolatedTasks(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	n.runCases([]jobCase{
		{"on the host's network", rig.Job{Shell: askNomad}, succeedsWith("200")},
		{"task_api = false", rig.Job{Shell: askNomad, Config: "task_api = false"}, succeedsWith("hidden")},
		{"no network", rig.Job{Shell: askNomad, Config: noNetwork}, succeedsWith("hidden")},
		{"task_api = true", rig.Job{Shell: askNomad, Config: noNetwork + "task_api = true"}, succeedsWith("200")},
		{"an identity in a file", rig.Job{Shell: askNomad, Config: noNetwork, Task: "identity {\nfile = true\n}"}, succeedsWith("200")},
		{"an identity in a variable", rig.Job{Shell: askNomad, Config: noNetwork, Task: "identity {\nenv = true\n}"}, succeedsWith("200")},
		{"a token that is not Nomad's", rig.Job{Shell: askNomad, Config: noNetwork, Task: "env {\nNOMAD_TOKEN = \"anything\"\n}"}, succeedsWith("hidden")},
		{"an identity that it wrote for its next start", rig.Job{
			Config: noNetwork, Restart: "attempts = 1\ndelay = \"0s\"\nmode = \"fail\"",
			Shell: askNomad + "; [ -e /secrets/nomad_token ] && exit; rm -f /secrets/api.sock /.task-api-hidden; " + forgeIdentity + "; exit 1",
		}, succeedsWith("hidden", "hidden")},
		{"no other socket or pipe is open to it", rig.Job{
			Config: noNetwork + gpuBlock(""),
			Shell:  `find / \( -path /proc -o -path /sys -o -path /usr -o -path /etc -o -path "/lib*" -o -path "/*bin" \) -prune -o \( -type s -o -type p \) \( -readable -o -writable \) -print 2>/dev/null; echo end`,
		}, succeedsWith("end")},
	})
}

func TestNomadsSocketIsHiddenFromAllWhereTheHostsNetworkIsClosed(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Plugin: "allow_host_network = false", Prepare: addCNINetwork(t)})
	n.runCases([]jobCase{
		{"in the group's network", rig.Job{Shell: askNomad, Group: ownNetwork}, succeedsWith("hidden")},
		{"with an identity", rig.Job{Shell: askNomad, Group: ownNetwork, Task: "identity {\nenv = true\n}"}, succeedsWith("200")},
	})
}

func TestNomadsSocketStaysHiddenWhenARestartedAgentMakesItAnew(t *testing.T) {
	n := startFragileNode(t, oneCard)
	script := fmt.Sprintf("echo ready; %s await %s; %s", n.Sim.Workload(), n.signal("restarted"), askNomad)
	const keepDeleting = "while :; do rm -f /secrets/api.sock 2>/dev/null && break; sleep 0.05; done & "
	isolated, open := n.submit(rig.Job{Shell: keepDeleting + script, Config: noNetwork}), n.submit(rig.Job{Shell: script})
	isolated.whenRunning()
	socket := filepath.Join(n.AllocDir(open.whenRunning().ID), rig.TaskName, "secrets", "api.sock")
	n.restart(func() { must.NoError(t, os.RemoveAll(socket)) })
	eventually(t, func() error {
		log, _ := os.ReadFile(n.LogPath())
		_, err := os.Stat(socket)
		return errors.Join(err, expect(strings.Contains(string(log), "error creating task api socket"), "the agent has not tried to make the hidden one"))
	})
	n.raise("restarted")
	succeedsWith("ready", "hidden")(t, isolated)
	succeedsWith("ready", "200")(t, open)
	n.leavesNothing()
}

func TestConsulsSocketsAreHiddenFromATaskWithNoNetwork(t *testing.T) {
	n := startNode(t, rig.NodeConfig{})
	// Nomad makes this one only for a mesh, which needs a Consul server. A task of the group stands in for it.
	const mesh = `task "mesh" {
		driver = "gpushare"
		lifecycle {
			hook = "prestart"
		}
		config {
			command = "perl"
			args    = ["-MIO::Socket::UNIX", "-e", "IO::Socket::UNIX->new(Local => '/alloc/tmp/consul_http.sock', Listen => 1) or die"]
		}
	}`
	const look = "ls /alloc/tmp; echo end"
	n.runCases([]jobCase{
		{"with a network", rig.Job{Shell: look, Group: mesh}, succeedsWith("consul_http.sock", "end")},
		{"with none", rig.Job{Shell: look, Group: mesh, Config: noNetwork}, succeedsWith("end")},
	})
}
