package node

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

// This file is what the simulation's programs do.

// behaviour is what a task's program does with its share.
type behaviour string

const (
	honest behaviour = "honest"
	// careless goes over its share, but within the tolerance.
	careless behaviour = "careless"
	// hog takes all that is free, and keeps it.
	hog behaviour = "hog"
	// greedy asks for more than any card has.
	greedy behaviour = "greedy"
	// liar prints an out-of-memory text without cause.
	liar behaviour = "liar"
	// finder is greedy, handles the error, and later exits with finderCode.
	finder behaviour = "finder"
	// borrower keeps within its limit, but not its share.
	borrower behaviour = "borrower"
	// retrier is a borrower that grows in two steps. It catches an error in the second, and tries again.
	retrier behaviour = "retrier"
	// server answers requests.
	server behaviour = "server"
	// mute is a server that never gets ready.
	mute behaviour = "mute"
)

const contextSize size.MiB = 400

const (
	finderCode = 3
	// A retrier gives up after retryFor, which is far longer than the node may leave two of them to it.
	retryEvery, retryFor = 500 * time.Millisecond, 20 * time.Second
)

// pause reports whether the context has lasted that long.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// play is the program. It returns the exit code.
func (m *machine) play(a *fakeAttempt) int {
	f := a.task
	if !m.allocate(a, contextSize) || !pause(a.ctx, f.growAfter) || !m.grow(a) {
		pause(a.ctx, f.diesAfter)
		return 1
	}
	var left time.Duration
	m.locked(func() {
		if a.workingSince, left = time.Now(), f.runFor-f.worked; f.behaviour == server {
			f.status.Service.Ready = time.Now()
			m.serve(a)
		}
	})
	if f.stays {
		<-a.ctx.Done()
	}
	// A card that does not answer holds its programs up too.
	for pause(a.ctx, left); m.stalls(a) && pause(a.ctx, simStep); {
	}
	switch f.behaviour {
	case liar:
		m.locked(func() { a.sight(oomtext.Sighting{}) })
		return 1
	case finder:
		return finderCode
	default:
		return 0
	}
}

// grow reports whether the program has got the memory that it works with.
func (m *machine) grow(a *fakeAttempt) bool {
	// What a desktop may take without being blamed is left out.
	f, want := a.task, a.share-ledger.Drift
	switch f.behaviour {
	case careless:
		want = a.share + 200
	case hog:
		m.locked(func() { want = max(a.share+1000, a.used+a.free()-100) })
	case greedy:
		want = 2 * fakeTotal
	case finder:
		m.allocate(a, 2*fakeTotal)
		return f.wants == 0 || m.allocate(a, f.wants)
	case borrower:
		want = min(f.wants, a.most-ledger.Drift)
	case retrier:
		return m.allocate(a, min(f.wants*2/3, a.most-ledger.Drift)) && pause(a.ctx, 2*time.Second) && m.insist(a, min(f.wants, a.most-ledger.Drift))
	default:
	}
	return m.allocate(a, want)
}

func (m *machine) insist(a *fakeAttempt, want size.MiB) bool {
	defer m.locked(func() { a.refusedSince = time.Time{} })
	for began := time.Now(); !m.allocate(a, want); {
		m.locked(func() { a.refusedSince = began })
		if time.Since(began) >= retryFor || !pause(a.ctx, retryEvery) {
			return false
		}
	}
	return true
}

// allocate brings the attempt's use to this much, or else notes the error.
func (m *machine) allocate(a *fakeAttempt, want size.MiB) bool {
	if f := a.task; a.terms != nil && f.behaviour != hog && f.behaviour != careless {
		return m.allocateUnderLimiter(a, want)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.take(a, want) {
		return true
	}
	a.sight(oomtext.Sighting{Asked: want - a.used})
	return false
}

// take is the card's side of an allocation. It needs the machine's lock.
func (m *machine) take(a *fakeAttempt, want size.MiB) bool {
	if a.ctx.Err() != nil || a.limit > 0 && want > a.limit {
		return false
	}
	if lack := want - a.used - a.free(); lack > 0 {
		m.audit.foundNoMemory(a, want)
		return false
	}
	a.used, a.usedAt = want, time.Now()
	a.wentOver = a.wentOver || want > a.most+simConfig.Watchdog.Tolerance
	m.audit.grew(a)
	return true
}

// sight notes an out-of-memory error. It needs the machine's lock.
func (a *fakeAttempt) sight(e oomtext.Sighting) {
	f := a.task
	if f.running() != a {
		return
	}
	e.At = time.Now()
	if a.errors = append(a.errors, e); e.Source == oomtext.Text && time.Since(f.status.LastGPUError.At) >= time.Second {
		f.status.LastGPUError = e
		f.publish(f.status.Attempt, nil)
	}
}

// serve answers the waiting requests, unless the service is on its way to sleep. It needs the machine's lock.
func (m *machine) serve(a *fakeAttempt) {
	f := a.task
	if f.running() != a || a.toldToYield || f.status.Parked || f.status.Service.Ready.IsZero() {
		return
	}
	m.audit.tally["a request was answered"] += f.asked
	f.asked, f.status.Service.Wanted, f.status.Service.LastUse = 0, time.Time{}, time.Now()
	f.publish(f.status.Attempt, nil)
}

// request is one for a service. It needs the machine's lock.
func (m *machine) request(f *fakeTask) {
	if f.asked++; f.asked == 1 {
		f.askedAt = time.Now()
	}
	f.status.Service.Wanted = time.Now()
	if a := f.running(); a != nil {
		m.serve(a)
	}
	f.publish(f.status.Attempt, f.status.Exit)
}

// makeWay is a program that saves its work and exits cleanly, or whose supervisor kills it for taking too long.
func (m *machine) makeWay(a *fakeAttempt, timeout time.Duration) {
	f := a.task
	if pause(a.ctx, min(f.savesFor, timeout)) {
		m.locked(func() {
			if f.savesFor < timeout {
				a.end(0)
			} else {
				f.whenThawed(func() { a.end(killedCode) })
			}
		})
	}
}

func (m *machine) stalls(a *fakeAttempt) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(a.cards, func(c *fakeCard) bool { return errors.Is(c.err, errUnreadable) })
}
