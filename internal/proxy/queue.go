package proxy

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/nudge"
)

// These reach clients, so they are sentences.
var (
	errCrowded = fmt.Errorf("The service is waking, and %d requests are waiting for it already.", MaxWaiting)
	errUnready = errors.New("The service has not started yet.")
	errCut     = errors.New("The request outlasted sleep.wake_timeout while another task waited for the GPU. Try again, or raise sleep.wake_timeout.")
	errEnded   = errors.New("The service has ended.")
)

// waiter is a request in the queue. Its server or its err is set before done closes.
type waiter struct {
	came   time.Time
	done   chan struct{}
	server *server
	err    error
}

// Use counts an exec as a request: it wakes the service, and keeps it awake until leave.
// In a first start it does not wait for readiness, since it may be how someone finds out what is wrong.
func (p *Proxy) Use(ctx context.Context) (leave func(), _ error) {
	p.mu.Lock()
	atOnce := p.unproven && p.server != nil || !p.slept
	if p.state.Requests++; atOnce {
		p.inFlight++
	}
	if p.mu.Unlock(); !atOnce {
		if _, err := p.await(ctx, holdNothing); err != nil {
			return nil, err
		}
	}
	ctx, end := context.WithCancel(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.execs[ctx] = struct{}{}
	return func() {
		end()
		p.leave()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.execs, ctx)
	}, nil
}

func holdNothing() error { return nil }

// admit is await for a new request.
func (p *Proxy) admit(ctx context.Context, hold func() error) (*server, error) {
	p.mu.Lock()
	p.state.Requests++
	p.mu.Unlock()
	return p.await(ctx, hold)
}

// await returns the server once it is open, and counts the request as in flight until leave.
// A request that must wait first runs hold, which may take memory, since it then has one of the queue's places.
func (p *Proxy) await(ctx context.Context, hold func() error) (*server, error) {
	s, w, err := p.enter()
	if w == nil {
		return s, err
	}
	timeout := time.NewTimer(p.WakeTimeout)
	defer timeout.Stop()
	gone := hold()
	if gone == nil {
		select {
		case <-w.done:
		case <-timeout.C:
		case <-ctx.Done():
			gone = ctx.Err()
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	_, unanswered := p.waiters[w]
	if unanswered {
		delete(p.waiters, w)
		nudge.Send(p.wake)
	}
	switch {
	case gone != nil:
		if w.server != nil {
			p.inFlight--
		}
		return nil, gone
	case unanswered:
		p.state.TimedOut, p.state.TimedOutAt = p.timedOut(), time.Now()
		p.fail(p.state.TimedOut)
		return nil, p.failure
	}
	return w.server, w.err
}

// enter returns one of an open server, a place in the queue and a refusal.
func (p *Proxy) enter() (*server, *waiter, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.ended:
		return nil, nil, errEnded
	case p.open:
		p.inFlight++
		return p.server, nil, nil
	case len(p.waiters) >= MaxWaiting:
		return nil, nil, errCrowded
	}
	if len(p.waiters) == 0 && (p.server == nil || p.server.draining) {
		p.wakeBegan = time.Now()
	}
	w := &waiter{came: time.Now(), done: make(chan struct{})}
	p.waiters[w] = struct{}{}
	nudge.Send(p.wake)
	return nil, w, nil
}

// answerWaiters needs p.mu.
func (p *Proxy) answerWaiters(s *server, err error) {
	for w := range p.waiters {
		w.server, w.err = s, err
		close(w.done)
	}
	clear(p.waiters)
	nudge.Send(p.wake)
}

// timedOut needs p.mu.
func (p *Proxy) timedOut() string {
	cause := strings.TrimSuffix("it has started, but is not ready, as "+p.state.Unready, ", as ")
	if p.server == nil || p.server.draining {
		cause = "it is still waiting for its GPU share, or for its image"
	}
	return fmt.Sprintf("The service did not wake within %s: %s. Try again, or raise sleep.wake_timeout.", p.WakeTimeout, cause)
}

func (p *Proxy) leave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inFlight--
	p.state.LastUse = time.Now()
}

// peek is for a health check: it returns the server if that is ready, and else whether all is well.
func (p *Proxy) peek() (*server, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.ended:
		return nil, errEnded
	case p.server != nil && !p.state.Ready.IsZero():
		return p.server, nil
	case p.failure != nil && time.Since(p.failedAt) < failureLasts:
		return nil, p.failure
	case !p.slept || p.unproven:
		return nil, errUnready // so that a job that never gets ready fails its deployment
	}
	return nil, nil
}
