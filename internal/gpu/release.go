package gpu

import (
	"errors"
	"fmt"
	"time"
)

// enter counts a caller in, unless the session is being shut down. NVML must
// have no call in flight then. The caller calls leave if this returns true.
func (s *session) enter() bool {
	if s.callers.Add(1); s.closed.Load() {
		s.leave()
		return false
	}
	return true
}

func (s *session) leave() { s.callers.Add(-1) }

// inSession is within, for a call that needs NVML to stay initialised.
func inSession[T any](s *session, g gate, deadline time.Duration, call func() (T, error)) (T, error) {
	return within(g, deadline, func() (none T, _ error) {
		if !s.enter() {
			return none, ErrReleased
		}
		defer s.leave()
		return call()
	})
}

// Release shuts NVML down, as an open NVML keeps the cards from being reset.
// Every call then fails with ErrReleased, until Resume and the next Discover.
func (l *Library) Release() error {
	l.released.Store(true)
	s, err := within(l.system, l.callDeadline, func() (*session, error) { return l.session.Load(), nil })
	if err == nil && s != nil {
		err = l.shutDown(s)
	}
	if err != nil {
		l.Resume()
		return fmt.Errorf("letting go of NVML: %w; stop the Nomad agent to reset the card", err)
	}
	return nil
}

func (l *Library) shutDown(s *session) error {
	s.closed.Store(true)
	s.totals.interrupt()
	for deadline := time.Now().Add(eventWait + l.callDeadline); s.callers.Load() > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.closed.Store(false)
			return errors.New("a call into it is stuck")
		}
	}
	l.discovering.Lock()
	defer l.discovering.Unlock()
	l.session.Store(nil)
	l.mu.Lock()
	l.slots, l.devices, l.absence = nil, map[string]*device{}, ErrReleased
	l.mu.Unlock()
	_, err := within(l.system, l.startDeadline, func() (struct{}, error) {
		return struct{}{}, failure("shutting it down", s.nvml.Shutdown())
	})
	return err
}

// Resume lets the next Discover start NVML again, and look at every card afresh.
func (l *Library) Resume() {
	l.released.Store(false)
	l.mu.Lock()
	defer l.mu.Unlock()
	if errors.Is(l.absence, ErrReleased) {
		l.absence = errStarting
	}
}
