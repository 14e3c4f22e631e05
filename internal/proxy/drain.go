package proxy

import (
	"context"
	"sync/atomic"
	"time"
)

// This file is a service's way to sleep: Drain, and then Shut or Reopen.

// Drain holds new requests back, and returns when those in flight have ended, or when the context has.
// While mayCut is true, it also returns once they have had as long as a wake may take.
// With cutsStreams, it does not wait for event streams.
func (p *Proxy) Drain(ctx context.Context, mayCut *atomic.Bool, cutsStreams bool) {
	p.mu.Lock()
	if p.open, p.slept = false, true; p.server != nil {
		p.server.draining = true
	}
	p.mu.Unlock()
	for began := time.Now(); ctx.Err() == nil && !p.drained(began, mayCut.Load(), cutsStreams); {
		time.Sleep(10 * time.Millisecond)
	}
}

func (p *Proxy) drained(began time.Time, mayCut, cutsStreams bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	busy, due := p.inFlight > 0, time.Since(began) >= p.WakeTimeout
	subscribed := false
	for t := range p.tunnels {
		if t.isActive() {
			busy, subscribed = busy || !t.subscription, subscribed || t.subscription && !cutsStreams
		}
	}
	if !busy {
		// An event stream may never end, but it may carry the result of the last request. A waiter must still have time for its wake.
		due = time.Since(p.state.LastUse) >= p.WakeTimeout/2
	}
	p.holdsTunnels = !busy && !subscribed || mayCut && due
	return p.holdsTunnels
}

// Reopen undoes Drain.
func (p *Proxy) Reopen() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.server != nil {
		p.server.draining = false
		p.openIfReady()
	}
}

// Shut follows Drain. It ends the requests that are left, since many servers would wait for them before they exit.
// A service that parks keeps its streams on ignored paths.
func (p *Proxy) Shut(parks bool) {
	p.mu.Lock()
	s, ready := p.server, !p.state.Ready.IsZero()
	p.mu.Unlock()
	if s == nil {
		return
	}
	if ready {
		p.pages.refresh(s, p.IgnorePaths)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retire(s)
	if parks {
		for exec := range p.execs {
			go p.wakeFor(exec)
		}
	} else {
		p.endStreams()
		p.streams, p.endStreams = context.WithCancel(context.Background())
	}
	s.endWork()
}

// wakeFor queues an exec that has been parked with the service, as nobody else may ask for it.
func (p *Proxy) wakeFor(exec context.Context) {
	for ; exec.Err() == nil; time.Sleep(time.Second) {
		if _, err := p.await(exec, holdNothing); err == nil {
			p.leave()
			return
		}
	}
}

// Asleep lets health checks pass. A failure is why the waiting requests will not be served.
func (p *Proxy) Asleep(failure string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slept = true; p.state.AsleepSince.IsZero() && p.server == nil {
		p.state.AsleepSince = time.Now()
	}
	if failure != "" {
		p.fail(failure)
		p.answerWaiters(nil, p.failure)
	}
}
