package enforcer

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

// Tenant is anything with a booking, processes and a way to stop them, such as one attempt of a task.
type Tenant struct {
	Task  model.Task
	Grant ledger.Grant
	// Guest is true for a task of another driver.
	Guest bool
	// Pids lists its processes, and Kill ends them all.
	Pids func() ([]int, error)
	Kill func()
	// ChartEach, if set, gets each reading of its cards, each by its place in Grant.Cards. It must not block.
	ChartEach func(card int, at time.Time, own, others size.MiB)
	// ChartBusy, if set, gets each reading of how busy it keeps its first card, with the time that it covers.
	ChartBusy func(covered time.Duration, percent int)
	// Inform, if set, gets what its limiter needs of each reading, and must not block.
	Inform func(limiter.Reading)
	// RAM, if set, is what it holds of the RAM that is booked with its share. Only a card with unified memory asks.
	RAM func() size.MiB

	// WatchedSince is set if another watchdog has watched it since then, and Notes is what that one saw.
	WatchedSince time.Time
	Notes        []Note
}

// NoticeKind is what the watchdog has to say about a tenant.
type NoticeKind int

// Each kind is given at most once for a tenant. Their numbers are in tasks' records.
const (
	// Near is 90% of the share.
	Near NoticeKind = iota
	Exceeded
	_
	Unreadable
	Faulty
	// Recalled: its loan has reached into booked memory.
	Recalled
	noticeKinds
)

// Notice is a warning or a verdict.
type Notice struct {
	Kind NoticeKind `json:"kind"`
	// Stopped is true if the tenant is being killed for it.
	Stopped bool     `json:"stopped"`
	Card    string   `json:"card"`
	Used    size.MiB `json:"used_mib"`
	// Cause is what is wrong with the card.
	Cause string `json:"cause"`
	// After is the time since the excess was first seen.
	After time.Duration `json:"after_ns"`
}

// Watch is the watchdog's view of one tenant.
type Watch struct {
	*Tenant
	// Notices has a verdict before the kill that follows from it.
	Notices <-chan Notice
	// Noted has a value when Notes has news.
	Noted <-chan struct{}

	notices chan<- Notice
	noted   chan<- struct{}
	cards   []*tenancy
	limited atomic.Bool

	mu      sync.Mutex
	told    [noticeKinds]bool
	stopped bool
}

// tenancy is a tenant on one card. The sampler's lock guards it.
type tenancy struct {
	*Watch
	sampler *sampler
	// used is the card's figure, by which the policy goes. shown is the limiter's where the card lacks one, and peak its most.
	used, shown, peak size.MiB
	// counted is the limiter's figure. It is 0 while the card has a figure for each of its processes.
	counted    size.MiB
	lingering  size.MiB
	integrator integrator
	// measured is true once a reading has given a figure for one of its processes.
	measured bool
	// unknown is true while neither the card nor the limiter tells its use. used is then 0, so that it is stopped for nothing.
	unknown   bool
	overSince time.Time
	grewAt    time.Time
	confirmed bool
	history   history
	compute   compute
	// calmAt is when its last shortage ended.
	calmAt time.Time
	// informed is what Inform last got.
	informed limiter.Reading
	// foreignBefore was on the card when the tenant came.
	foreignBefore []Foreign
	// health is that of its own list of processes.
	health health
}

// Watch starts policing a tenant. Call it before the attempt's first instruction.
func (w *Watchdog) Watch(t Tenant) *Watch {
	t.Grant.Limit = max(t.Grant.Limit, t.Grant.Share)
	notices, noted := make(chan Notice, noticeKinds), make(chan struct{}, 1)
	watch := &Watch{Tenant: &t, Notices: notices, notices: notices, Noted: noted, noted: noted}
	for _, uuid := range t.Grant.Cards {
		watch.cards = append(watch.cards, &tenancy{Watch: watch, sampler: w.sampler(uuid), history: t.historyOn(uuid, time.Now())})
	}
	for _, on := range watch.cards {
		on.sampler.add(on)
	}
	return watch
}

// SetLimited notes that a hard limit holds the tenant, so that it can harm nobody while its card is unreadable.
func (w *Watch) SetLimited() { w.limited.Store(true) }

// SetCounted gives the limiter's figure for all the tenant's use of a card, by its place in Grant.Cards. It stands in
// while the card lacks a figure for one of the tenant's processes. The task can forge it, so it stops and blames nobody.
func (w *Watch) SetCounted(card int, used size.MiB) {
	if card < 0 || card >= len(w.cards) {
		return
	}
	on := w.cards[card]
	on.sampler.mu.Lock()
	defer on.sampler.mu.Unlock()
	on.counted = min(max(0, used), w.Grant.Limit)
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

func (w *Watch) stopping() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stopped
}

// state needs the sampler's lock.
func (on *tenancy) state() tenantState {
	on.mu.Lock()
	defer on.mu.Unlock()
	return tenantState{
		Tenant: on.Tenant, used: on.used, overSince: on.overSince, grewAt: on.grewAt, lingering: on.lingering, confirmed: on.confirmed, health: on.health,
		stopping: on.stopped, reported: on.told[Exceeded], limited: on.limited.Load(),
	}
}

// Usage is a tenant's use of a card.
type Usage struct {
	Used, Peak size.MiB
	// Measured is false until the card has given a figure for one of its processes.
	Measured bool
	// Current is true if Used is a figure for now. The card can stop giving one, and Peak then still holds.
	Current bool
	// Busy is the percent of about the last second in which it was computing, and nil when not measured.
	Busy *int
	// BusyAt is the last reading at which any of its processes was busy, and zero if there was none.
	BusyAt time.Time
}

// locked yields the tenant on one card, or with "" on each, under that card's lock.
func (w *Watch) locked(uuid string) iter.Seq[*tenancy] {
	return func(yield func(*tenancy) bool) {
		for _, on := range w.cards {
			if uuid != "" && uuid != on.sampler.uuid {
				continue
			}
			on.sampler.mu.Lock()
			more := yield(on)
			if on.sampler.mu.Unlock(); !more {
				return
			}
		}
	}
}

// Usage is for one card, or with "" the most on any. Busy is nil if one of them was not measured.
func (w *Watch) Usage(uuid string) (u Usage) {
	allBusyKnown := true
	for on := range w.locked(uuid) {
		u.Used, u.Peak, u.Measured = max(u.Used, on.shown), max(u.Peak, on.peak), u.Measured || on.measured
		u.Current, u.BusyAt = u.Current || on.measured && !on.unknown, latest(u.BusyAt, on.compute.busyAt)
		busy := on.compute.percent
		if allBusyKnown = allBusyKnown && busy != nil; !allBusyKnown {
			u.Busy = nil
		} else if u.Busy == nil || *busy > *u.Busy {
			u.Busy = new(*busy)
		}
	}
	return u
}

// Finding says whose fault an attempt's out-of-memory errors were.
type Finding struct {
	// Victim is true if others left it less than its share. Culprit took the most.
	Victim  bool
	Culprit Culprit
	// Offenders are all the tasks that were above their share and tolerance then.
	Offenders []model.Task
	// Unwatched is true if a card was not being read at an error, so that its cause is unknown.
	Unwatched bool
	// Recovered is true if the attempt got over each of its errors, and so failed of something else.
	Recovered bool
	// Held is what the attempt used at its last error, and 0 if that is unknown.
	Held size.MiB
}

// Judge looks at the cards as they were around each error, oldest first. Call it once the attempt has ended.
func (w *Watch) Judge(ctx context.Context, errors []oomtext.Sighting) Finding {
	for endedAt := time.Now(); ; {
		f, doubt := Finding{}, false
		for _, on := range w.cards {
			on.sampler.refresh()
			on.sampler.mu.Lock()
			here, tooEarly := on.history.judge(w.Grant.Share, errors, time.Since(endedAt) >= model.LongestLinger)
			on.sampler.mu.Unlock()
			if here.Victim && !f.Victim {
				f.Victim, f.Culprit = true, here.Culprit
				f.Culprit.Card = on.sampler.uuid
			}
			f.Held = max(f.Held, here.Held)
			f.Offenders, f.Unwatched, doubt = union(f.Offenders, here.Offenders), f.Unwatched || here.Unwatched, doubt || tooEarly
		}
		if f.Victim || !doubt {
			f.Recovered = !f.Victim && !slices.ContainsFunc(errors, w.stands)
			return f
		}
		select {
		case <-ctx.Done():
			return f
		case <-time.After(2 * listGap):
		}
	}
}

// stands reports whether an error that no shortage explains may be what the attempt failed of.
// A text is void once the attempt has been granted more memory, since programs log errors that they handle.
func (w *Watch) stands(e oomtext.Sighting) bool {
	void := e.Handled
	for on := range w.locked("") {
		void = void || on.history.grewAfter(e.At.Add(lookAhead))
	}
	return e.Source != oomtext.Text || !void
}

// Refresh returns once Usage has a reading from after the call.
func (w *Watch) Refresh() {
	for _, on := range w.cards {
		on.sampler.refresh()
	}
}

// End stops the watch. When it returns, what the attempt left on its cards has
// been observed, so its share can be released without overlapping the next.
func (w *Watch) End() {
	for _, on := range w.cards {
		on.sampler.mu.Lock()
		delete(on.sampler.tenants, w.Tenant)
		on.sampler.shareTime(time.Now())
		on.sampler.mu.Unlock()
		on.sampler.refresh()
		// A card's fault can end a task before the watchdog has seen it.
		if trouble, problem := on.sampler.problem(); trouble == broken {
			w.tell(Notice{Kind: Faulty, Stopped: true, Card: on.sampler.uuid, Cause: problem})
		}
	}
}
