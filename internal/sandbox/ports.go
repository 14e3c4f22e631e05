package sandbox

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// This file chooses the port for a service's program, which may load for minutes before it listens.

// lowestPort is above the ports that Nomad hands out.
const lowestPort, ports = 1 << 15, 1 << 16

// ClaimPort returns a free port that no other task is given until the claim is closed.
// Where it can, it keeps clear of the range from which the kernel gives ports to other programs.
func (s Service) ClaimPort() (port int, claim io.Closer, err error) {
	err = Network{Namespace: s.Namespace}.within(func() error {
		var first, last int
		text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range") // every kernel has it
		_, _ = fmt.Sscan(string(text), &first, &last)
		const tries = 2000
		for try := range tries {
			if port = lowestPort + rand.N(ports-lowestPort); try < tries/2 && port >= first && port <= last || port == s.To || !isFree(port) {
				continue
			}
			if claim, err = namePort(port); err == nil {
				return nil
			}
		}
		return errors.New("nearly all ports are in use")
	})
	return port, claim, err
}

// namePort fails while another task has the name. The name lives in the thread's network namespace.
func namePort(port int) (net.Listener, error) {
	return net.Listen("unix", fmt.Sprint("@gpushare-port-", port))
}

// isFree binds without SO_REUSEADDR, as some programs do. A connection that has just ended then keeps the port too.
func isFree(port int) bool {
	for family, address := range map[int]unix.Sockaddr{unix.AF_INET: &unix.SockaddrInet4{Port: port}, unix.AF_INET6: &unix.SockaddrInet6{Port: port}} {
		if fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err == nil {
			err = unix.Bind(fd, address)
			if _ = unix.Close(fd); errors.Is(err, unix.EADDRINUSE) {
				return false
			}
		}
	}
	return true
}

// lostPort reports whether another program has taken the port before the attempt could listen.
func (a *attempt) lostPort() (lost bool) {
	if a.ServicePort != 0 && a.listener.Load() == nil {
		_ = a.Network.within(func() error { lost = !isFree(a.ServicePort); return nil })
	}
	return lost
}
