package enforcer

import (
	"context"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

// Tenant is one attempt of a task.
type Tenant struct {
	Task  control.Task
	Grant ledger.Grant
	// Pids lists the processes in its cgroup, and Kill ends them all.
	Pids func() ([]int, error)
	Kill func()
	// Chart gets each reading of its first card, and must not block.
	Chart func(at time.Time, own, others size.MiB)
}

// NoticeKind is what the watchdog has to say about a tenant.
type NoticeKind int

// Each kind is given at most once for a tenant.
const (
	// Near is 90% of the share.
	Near NoticeKind = iota
	Exceeded
	// Crowding is excess within the tolerance that alone keeps a victim from rerunning.
	Crowding
	Unreadable
	Faulty
	noticeKinds
)

// Notice is a warning or a verdict.
type Notice struct {
	Kind NoticeKind
	// Stopped is true if the tenant is being killed for it.
	Stopped bool
	Card    string
	Used    size.MiB
	// Cause is what is wrong with the card.
	Cause string
	// After is the time since the excess was first seen.
	After time.Duration
}

// Watch is the watchdog's view of one tenant.
type Watch struct {
	*Tenant
	// Notices has a verdict before the kill that follows from it.
	Notices <-chan Notice
	notices chan<- Notice
	cards   []*tenancy

	mu      sync.Mutex
	told    [noticeKinds]bool
	stopped bool
}

// tenancy is a tenant on one card. The sampler's lock guards it.
type tenancy struct {
	*Watch
	sampler    *sampler
	used, peak size.MiB
	// measured is true once a reading has given a figure for one of its processes.
	measured  bool
	overSince time.Time
	history   history
}

// Watch starts policing a tenant. Call it before the attempt's first instruction.
func (w *Watchdog) Watch(t Tenant) *Watch {
	notices := make(chan Notice, noticeKinds)
	watch := &Watch{Tenant: &t, Notices: notices, notices: notices}
	for _, uuid := range t.Grant.Cards {
		watch.cards = append(watch.cards, &tenancy{Watch: watch, sampler: w.sampler(uuid)})
	}
	for _, on := range watch.cards {
		on.sampler.moveIn(on)
	}
	return watch
}

// tell gives a notice unless it has been given, or the tenant is already stopped.
func (w *Watch) tell(n Notice) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.told[n.Kind] && !w.stopped {
		w.told[n.Kind], w.stopped = true, n.Stopped
		w.notices <- n
	}
}

// verdict reports whether the tenant is being killed, and whether it has been told of an excess.
func (w *Watch) verdict() (stopped, judged bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stopped, w.stopped || w.told[Exceeded] || w.told[Crowding]
}

// Usage is a tenant's memory on a card.
type Usage struct {
	Used, Peak size.MiB
	// Measured is false until the card has given a figure for one of its processes.
	Measured bool
}

// Usage is for one card, or with "" the most on any.
func (w *Watch) Usage(uuid string) Usage {
	var u Usage
	for _, on := range w.cards {
		if uuid == "" || uuid == on.sampler.uuid {
			on.sampler.mu.Lock()
			u = Usage{max(u.Used, on.used), max(u.Peak, on.peak), u.Measured || on.measured}
			on.sampler.mu.Unlock()
		}
	}
	return u
}

// Blame tells whether others left the tenant less than its share around the
// time of its out-of-memory error. Call it once the attempt has ended.
func (w *Watch) Blame(ctx context.Context, errorAt time.Time) (Culprit, bool) {
	for endedAt := time.Now(); ; {
		doubt := false
		for _, on := range w.cards {
			on.sampler.refresh()
			on.sampler.mu.Lock()
			culprit, found := on.history.blame(w.Grant.Share, errorAt, time.Since(endedAt) >= longestLinger)
			on.sampler.mu.Unlock()
			if found == neighbour {
				culprit.Card = on.sampler.uuid
				return culprit, true
			}
			doubt = doubt || found == tooEarly
		}
		if !doubt {
			return Culprit{}, false
		}
		select {
		case <-ctx.Done():
			return Culprit{}, false
		case <-time.After(2 * interval):
		}
	}
}

// End stops the watch. When it returns, what the attempt left on its cards has
// been observed, so its share can be released without overlapping the next.
func (w *Watch) End() {
	for _, on := range w.cards {
		on.sampler.mu.Lock()
		delete(on.sampler.tenants, w.Tenant)
		on.sampler.mu.Unlock()
		on.sampler.refresh()
		// A card's fault can end a task before the watchdog has seen it.
		if kind, problem := on.sampler.problem(); kind == Faulty {
			w.tell(Notice{Kind: Faulty, Stopped: true, Card: on.sampler.uuid, Cause: problem})
		}
	}
}
