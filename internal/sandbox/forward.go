package sandbox

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/net/netutil"

	"github.com/gpushare/gpushare/internal/proxy"
)

// maxForwarded bounds the supervisor's memory and files. Further connections wait in the kernel.
const maxForwarded = 1024

const useABridge = "give the group a network with mode = \"bridge\", or remove `to` and have the program listen on $NOMAD_PORT_%s"

// forwarder maps TCP ports for a task on the host's network.
type forwarder struct{ listeners []net.Listener }

func (f *forwarder) open(forwards []Forward) error {
	claimed := map[int]bool{}
	for _, port := range forwards {
		if !claimed[port.To] {
			if err := f.claim(port); err != nil {
				return fmt.Errorf("port %q has to = %d, %w: "+useABridge, port.Label, port.To, err, port.Label)
			}
		}
		claimed[port.To] = true
		listener, err := net.Listen("tcp", port.From)
		if err != nil {
			return fmt.Errorf("port %q: %w", port.Label, err)
		}
		f.listeners = append(f.listeners, listener)
		go forward(netutil.LimitListener(listener, maxForwarded), port)
	}
	return nil
}

// claim makes sure that whoever answers on the port will be this task.
func (f *forwarder) claim(port Forward) error {
	text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_unprivileged_port_start") // every supported kernel has it
	if lowest, _ := strconv.Atoi(strings.TrimSpace(string(text))); port.To < lowest {
		return errors.New("on which no task may listen on the host's network")
	}
	taken := errors.New("which is taken on the host's network")
	// Another task's server may not be listening yet, so each holds a name for its port.
	name, err := namePort(port.To)
	if err != nil {
		return taken
	}
	f.listeners = append(f.listeners, name)
	probe, err := net.Listen("tcp", fmt.Sprint(":", port.To))
	if err != nil {
		return taken
	}
	return probe.Close()
}

func (f *forwarder) close() {
	for _, l := range f.listeners {
		_ = l.Close()
	}
}

func forward(listener net.Listener, port Forward) {
	proxy.Accept(listener, func(client net.Conn) {
		// Until the task listens, the client sees its connection closed, as under Docker.
		if server, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port.To)); err == nil {
			proxy.Join(client, client, server.(*net.TCPConn))
		}
	})
}
