package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// ownNetwork gives a group a network from addCNINetwork. Nomad 1.11 fails any group with mode = "none".
const ownNetwork = "network {\nmode = \"cni/test\"\n}\n"

// bridges counts those of all nodes, which share the tests' network namespace.
var bridges atomic.Int32

// addCNINetwork offers mode = "cni/test": a bridge of the real CNI plugins that leads nowhere.
func addCNINetwork(t *testing.T) func(*rig.Node, *rig.NodeConfig) error {
	plugins := os.Getenv("GPUSHARE_TEST_CNI")
	if plugins == "" {
		testenv.Missing(t, "the CNI plugins, in the folder GPUSHARE_TEST_CNI")
	}
	return func(n *rig.Node, config *rig.NodeConfig) error {
		dir := filepath.Join(n.Dir, "cni")
		network := fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "test", "plugins": [{"type": "bridge", "bridge": "test%d", "isGateway": true,
			"ipam": {"type": "host-local", "subnet": "198.18.%[1]d.0/24", "dataDir": %q, "routes": [{"dst": "0.0.0.0/0"}]}}]}`, bridges.Add(1), dir)
		config.Client += fmt.Sprintf("cni_path = %q\ncni_config_dir = %q\n", plugins, dir)
		return errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(filepath.Join(dir, "test.conflist"), []byte(network), 0o644))
	}
}

// shouter is a server that answers each connection with what it was sent, in capitals, once the client has finished.
func shouter(port string) string {
	return `exec perl -MIO::Socket::INET -e '$| = 1; $s = IO::Socket::INET->new(LocalPort => ` + port + `, Listen => 9, ReuseAddr => 1) or die $!;
		print "ready\n"; undef $/; while ($c = $s->accept) { print $c uc <$c>; close $c }'`
}

func shoutsAt(t *testing.T, address string) {
	t.Helper()
	conn, err := (&net.Dialer{}).DialContext(patient(t), "tcp", address)
	must.NoError(t, err)
	defer func() { _ = conn.Close() }()
	_, err = io.WriteString(conn, strings.Repeat("a", 1<<20))
	must.NoError(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	answer, err := io.ReadAll(conn)
	must.NoError(t, err)
	must.True(t, string(answer) == strings.Repeat("A", 1<<20), must.Sprint("the answer has ", len(answer), " bytes"))
}

func allocatedAddress(a *api.Allocation) string {
	port := a.AllocatedResources.Shared.Ports[0]
	return net.JoinHostPort(port.HostIP, fmt.Sprint(port.Value))
}

func TestAnAllocatedPortReachesTheServerOnTheHostsNetwork(t *testing.T) {
	n := startNode(t, rig.NodeConfig{})
	server := func(to int) run {
		return n.submit(rig.Job{
			Shell: shouter(fmt.Sprint(to)), Config: `ports = ["api"]`, Group: fmt.Sprintf("network {\nport \"api\" {\nto = %d\n}\n}", to),
		})
	}
	first := server(11434)
	address := allocatedAddress(first.whenRunning())
	shoutsAt(t, address)
	server(11434).fails(`port "api" has to = 11434`, "taken", `mode = "bridge"`)
	n.submit(rig.Job{Shell: shouter("$ENV{NOMAD_HOST_PORT_api}"), Config: `ports = ["api"]`, Group: "network {\nport \"api\" {\nto = 11435\n}\n}"}).
		fails("May be listening on the wrong port", "11435")
	server(80).fails("no task may listen", `mode = "bridge"`)

	must.NoError(t, n.Cluster.API.Allocations().Restart(first.whenRunning(), rig.TaskName, nil))
	first.prints("stdout", "ready\nready")
	shoutsAt(t, address)
	first.stop()
	first.await(rig.Ended)
	shoutsAt(t, allocatedAddress(server(11434).whenRunning()))
}

func TestATaskInItsGroupsNetworkListensOnPort80(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Prepare: addCNINetwork(t)})
	r := n.submit(rig.Job{Shell: shouter("80"), Group: ownNetwork})
	r.whenRunning()
	eventually(t, func() error { return expect(r.whenRunning().NetworkStatus != nil, "it has no address yet") })
	shoutsAt(t, r.whenRunning().NetworkStatus.Address+":80")
	n.submit(rig.Job{Shell: shouter("80"), Config: noNetwork}).whenRunning()
	onHost := n.submit(rig.Job{Shell: shouter("80")})
	onHost.fails()
	onHost.prints("stderr", "Permission denied")
}

// answerNames says that every name has this address.
func answerNames(t *testing.T, address [4]byte) {
	conn, err := (&net.ListenConfig{}).ListenPacket(t.Context(), "udp4", ":53")
	must.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			var m dnsmessage.Message
			n, client, err := conn.ReadFrom(buffer)
			if err != nil || m.Unpack(buffer[:n]) != nil {
				return
			}
			m.Response, m.RecursionAvailable = true, true
			if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
				m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: address}}}
			}
			answer, _ := m.Pack()
			_, _ = conn.WriteTo(answer, client)
		}
	}()
}

// Not parallel, as it changes the tests' own view of /etc/resolv.conf.
func TestAStubResolverIsNotHandedToATaskThatCannotReachIt(t *testing.T) {
	testenv.Root(t)
	const resolved = "/run/systemd/resolve"
	stub, err := filepath.EvalSymlinks("/etc/resolv.conf")
	must.NoError(t, err)
	must.NoError(t, cmp.Or(os.MkdirAll(resolved, 0o755), unix.Mount("test", resolved, "tmpfs", 0, "mode=755")))
	t.Cleanup(func() { _, _ = unix.Unmount(resolved, unix.MNT_DETACH), os.Remove(resolved) })
	ours := filepath.Join(resolved, "stub-resolv.conf")
	must.NoError(t, os.WriteFile(ours, []byte("nameserver 127.0.0.53\noptions edns0\n"), 0o644))
	if stub != ours {
		must.NoError(t, unix.Mount(ours, stub, "", unix.MS_BIND, ""))
		t.Cleanup(func() { _ = unix.Unmount(stub, unix.MNT_DETACH) })
	}
	answerNames(t, [4]byte{192, 0, 2, 9})

	n := anotherNode(t, rig.NodeConfig{Prepare: addCNINetwork(t)})
	n.submit(rig.Job{Shell: "true", Group: ownNetwork}).event("No name server", "`dns`")
	gateway := fmt.Sprintf("nameserver 198.18.%d.1", bridges.Load())
	must.NoError(t, os.WriteFile(filepath.Join(resolved, "resolv.conf"), []byte(gateway+"\n"), 0o644))
	n.runCases([]jobCase{
		{"in its group's network", rig.Job{Shell: "grep nameserver /etc/resolv.conf; getent hosts model.test | cut -d' ' -f1", Group: ownNetwork},
			succeedsWith(gateway, "192.0.2.9")},
		{"on the host's", rig.Job{Shell: "grep nameserver /etc/resolv.conf"}, succeedsWith("nameserver 127.0.0.53")},
	})
}
