package sandbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// The supervisor carries out a yield, so that it needs no driver that stays alive.

// Yield asks an attempt to make way. A service first finishes its requests.
type Yield struct {
	Attempt int            `json:"attempt"`
	Signal  syscall.Signal `json:"signal"`
	Timeout time.Duration  `json:"timeout_ns"`
	// Patient keeps a service's requests from being cut, until a repeat says otherwise.
	Patient bool `json:"patient,omitempty"`
	// CutsStreams does not wait for a service's event streams.
	CutsStreams bool `json:"cuts_streams,omitempty"`
	// Park is nil unless the attempt is to park. Parks is how often it has before.
	Park  *Park `json:"park,omitempty"`
	Parks int   `json:"parks,omitempty"`
}

// Yield may be repeated.
func (s *Supervisor) Yield(y Yield) error { return s.call(request{Op: opYield, Yield: &y}) }

// Stay takes back a service's yield. It fails once the service's requests have ended.
func (s *Supervisor) Stay(y Yield) error { return s.call(request{Op: opStay, Yield: &y}) }

var errTooLate = errors.New("the attempt is leaving its card already")

// way is how far an attempt has got in making way.
type way struct {
	// moving is held through a yield, and through a restore.
	moving sync.Mutex
	mayCut atomic.Bool
	// yielded is true once the attempt has had the signal, or has failed to be restored.
	yielded atomic.Bool

	mu sync.Mutex
	// stay is nil unless a yield is under way. It has no effect once that is committed.
	stay      context.CancelFunc
	committed bool
	// refusal is why the supervisor has killed the attempt.
	refusal string
	parking
}

func (a *attempt) isAskedTo(y Yield) bool {
	return y.Attempt == a.Attempt && y.Parks == a.parks && !a.parked
}

func (s *supervisor) yield(a *attempt, y Yield) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.isAskedTo(y) {
		return
	}
	if a.mayCut.Store(!y.Patient); a.stay == nil {
		var asked context.Context
		asked, a.stay = context.WithCancel(a.running)
		go s.makeWay(asked, a, y)
	}
}

func (a *attempt) stayAfterAll(y Yield) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.isAskedTo(y) || a.committed {
		return errTooLate
	}
	if a.stay != nil {
		a.stay()
		a.stay = nil
	}
	return nil
}

func (s *supervisor) makeWay(asked context.Context, a *attempt, y Yield) {
	a.moving.Lock()
	defer a.moving.Unlock()
	if asked.Err() != nil {
		return // the proxy may be another attempt's by now
	}
	p := s.proxy.Load()
	if p != nil {
		p.Drain(asked, &a.mayCut, y.CutsStreams)
	}
	a.mu.Lock()
	goes := asked.Err() == nil
	a.committed = a.committed || goes
	a.mu.Unlock()
	if !goes {
		if p != nil && a.running.Err() == nil {
			p.Reopen()
		}
		return
	}
	if p != nil {
		p.Shut(y.Park != nil)
	}
	if y.Park != nil && s.park(a, *y.Park) {
		return
	}
	if a.running.Err() == nil {
		a.yielded.Store(true)
		a.windDown(y)
	}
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
