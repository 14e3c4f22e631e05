package sandbox

import (
	"context"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/proxy"
)

// The supervisor carries out a yield and holds a sleeping service's port, so that neither needs a driver that stays alive.

// tellUseEvery is how stale the driver's idea of a service's use may be. A request for a wake is told at once.
const tellUseEvery = 250 * time.Millisecond

// Yield asks an attempt to make way. A service first finishes its requests.
type Yield struct {
	Attempt int            `json:"attempt"`
	Signal  syscall.Signal `json:"signal"`
	Timeout time.Duration  `json:"timeout_ns"`
}

// Service is the port of a task that sleeps.
type Service struct {
	proxy.Config
	// Namespace is the group's network, or empty for the host's.
	Namespace string `json:"namespace"`
	// Asleep is true once it sleeps. Failure is then why its waiting requests will not be served, if they will not.
	Asleep  bool   `json:"asleep"`
	Failure string `json:"failure"`
}

// Yield may be repeated.
func (s *Supervisor) Yield(y Yield) error { return s.call(request{Op: opYield, Yield: &y}) }

// Serve opens the service's port, unless it is open.
func (s *Supervisor) Serve(service Service) error {
	return s.call(request{Op: opServe, Service: &service})
}

// FreePort returns one that nothing on the service's loopback has now.
func (s Service) FreePort() (port int, err error) {
	err = Network{Namespace: s.Namespace}.within(func() error {
		probe, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		port = probe.Addr().(*net.TCPAddr).Port
		return probe.Close()
	})
	return port, err
}

func (a *attempt) yield(y Yield, p *proxy.Proxy) {
	if y.Attempt != a.Attempt || a.yielding.Swap(true) {
		return
	}
	go func() {
		if p != nil {
			p.Drain(a.running)
		}
		if a.running.Err() != nil {
			return
		}
		a.yielded.Store(true)
		a.windDown(y)
	}()
}

// windDown delivers the signal, and kills the attempt if it outlasts the timeout.
func (a *attempt) windDown(y Yield) {
	go a.deliver(y.Signal)
	select {
	case <-a.running.Done():
	case <-time.After(y.Timeout):
		a.kill()
	}
}

func (s *supervisor) servePort(service Service) error {
	s.launching.Lock()
	defer s.launching.Unlock()
	if s.proxy.Load() == nil {
		network := Network{Namespace: service.Namespace}
		if err := network.raiseLoopback(); err != nil {
			return fmt.Errorf("raising the group's loopback: %w", err)
		}
		var listener net.Listener
		if err := network.within(func() (err error) { listener, err = net.Listen("tcp", service.Address); return err }); err != nil {
			return fmt.Errorf("opening sleep.port: %w", err)
		}
		s.proxy.Store(proxy.Serve(listener, service.Config, func(ctx context.Context, port int) (conn net.Conn, err error) {
			err = network.within(func() (err error) {
				conn, err = new(net.Dialer).DialContext(ctx, "tcp", fmt.Sprint("127.0.0.1:", port))
				return err
			})
			return conn, err
		}))
		go s.tellUse(s.proxy.Load())
	}
	if service.Asleep {
		s.proxy.Load().Asleep(service.Failure)
	}
	return nil
}

func (s *supervisor) tellUse(p *proxy.Proxy) {
	for told := (proxy.State{}); ; {
		if use := p.State(); use != told {
			told = use
			s.update(func(*Status) {})
		}
		status, changed := s.snapshot()
		var soon <-chan time.Time
		if status.Attempt > 0 && status.Exit == nil {
			soon = time.After(tellUseEvery)
		}
		select {
		case <-p.Wake:
		case <-soon:
		case <-changed:
		}
	}
}
