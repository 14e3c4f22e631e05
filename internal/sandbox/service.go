package sandbox

import (
	"context"
	"fmt"
	"net"
	"runtime/debug"
	"time"

	"github.com/gpushare/gpushare/internal/proxy"
)

// The supervisor holds a sleeping service's port, so that it stays open while there is no driver.

// tellUseEvery is how stale the driver's idea of a service's use may be. A request for a wake is told at once.
const tellUseEvery = 250 * time.Millisecond

// Service is the port of a task that sleeps.
type Service struct {
	proxy.Config
	// Namespace is the group's network, or empty for the host's.
	Namespace string `json:"namespace"`
	// Asleep is true once it sleeps. Failure is then why its waiting requests will not be served, if they will not.
	Asleep  bool   `json:"asleep"`
	Failure string `json:"failure"`
}

// Serve opens the service's port, unless it is open.
func (s *Supervisor) Serve(service Service) error {
	return s.call(request{Op: opServe, Service: &service})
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
		err := network.within(func() (err error) {
			if service.Namespace != "" && service.To != 0 {
				// If the kernel cannot, a program that listens on `to` is told to use $GPUSHARE_PORT.
				if listener, err = listenBeside(service.To); err == nil {
					return nil
				}
			}
			listener, err = net.Listen("tcp", service.Address)
			return err
		})
		if err != nil {
			return fmt.Errorf("opening sleep.port: %w", err)
		}
		s.proxy.Store(proxy.Serve(listener, service.Config))
		go s.tellUse(s.proxy.Load())
	}
	if service.Asleep {
		s.proxy.Load().Asleep(service.Failure)
		debug.SetGCPercent(25) // health checks would else fill the heap with garbage, for a month
	}
	return nil
}

// startProxy follows a launch or a restore.
func (s *supervisor) startProxy(a *attempt) {
	if p := s.proxy.Load(); p != nil {
		debug.SetGCPercent(100)
		p.Started(a.running, func(ctx context.Context) (net.Conn, error) { return a.dialProgram(ctx, p.To) })
	}
}

func (s *supervisor) tellUse(p *proxy.Proxy) {
	for told := (proxy.State{}); ; {
		if use := p.State(); use != told {
			told = use
			s.update(func(*Status) {})
		}
		status, changed := s.snapshot()
		var soon <-chan time.Time
		if status.Attempt > 0 && status.Exit == nil && !status.Parked {
			soon = time.After(tellUseEvery)
		}
		select {
		case <-p.Wake:
		case <-soon:
		case <-changed:
		}
	}
}
