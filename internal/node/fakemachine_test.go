package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// This file is the simulation's truth: cards and programs, which outlive any driver.

const (
	fakeTotal    size.MiB = 24256
	fakeReserved size.MiB = 256
	fakeLinger            = 500 * time.Millisecond
	foreignPID            = 1
)

type machine struct {
	// mu guards everything in the simulation. Nobody sleeps while holding it.
	mu    sync.Mutex
	cards []*fakeCard
	tasks map[string]*fakeTask // by key
	// live are those that Nomad still has.
	live     map[string]*fakeTask
	lastPID  int
	diskFull bool
	// actor is the driver or guard that is alive, or was last.
	actor *process
	// standingBy is true while a guard waits for the driver's end.
	standingBy bool
	audit      *audit
}

type fakeCard struct {
	gpu.Card
	attempts  []*fakeAttempt
	lingering []leftBehind
	// foreign is a program outside Nomad, which has had that size since foreignAt.
	foreign   size.MiB
	foreignAt time.Time
	// err fails every call, and has since errAt.
	err    error
	errAt  time.Time
	action gpu.Action
	watch  *fakeWatch
}

type leftBehind struct {
	amount, share size.MiB
	until         time.Time
	task          *fakeTask
	attempt       int
}

func (c *fakeCard) used() size.MiB {
	c.lingering = slices.DeleteFunc(c.lingering, func(l leftBehind) bool { return !time.Now().Before(l.until) })
	used := c.foreign
	for _, a := range c.attempts {
		used += a.used
	}
	for _, l := range c.lingering {
		used += l.amount
	}
	return used
}

func (m *machine) card(uuid string) *fakeCard {
	return m.cards[slices.IndexFunc(m.cards, func(c *fakeCard) bool { return c.UUID == uuid })]
}

// behaviour is what a task's program does with its share.
type behaviour int

const (
	honest behaviour = iota
	// careless goes over its share, but within the tolerance.
	careless
	// hog takes all that is free, and keeps it.
	hog
	// greedy asks for more than any card has.
	greedy
	// liar prints an out-of-memory text without cause.
	liar
	// borrower keeps within its limit, but not its share.
	borrower
	// service answers requests, and never ends.
	service
)

// fakeTask is a program and its supervisor.
type fakeTask struct {
	id        string
	behaviour behaviour
	// Its program grows after growAfter, then runs for runFor. It outlives an error by diesAfter.
	growAfter, runFor, diesAfter time.Duration
	cancelled                    bool
	job                          Job
	// wants is what a borrower uses, and savesFor how long the program takes to make way.
	wants    size.MiB
	savesFor time.Duration
	// asked counts the requests that wait for a service. askedAt is when the first of them came.
	asked   int
	askedAt time.Time
	// brokenIn is the last attempt in which one of its cards broke.
	brokenIn int
	// heir replaces it, heirAfter its end.
	heir      *fakeTask
	heirAfter time.Duration
	// homed is true once the node has let it sleep.
	homed bool
	// waitingSince is zero unless the node has recorded it as waiting.
	waitingSince time.Time

	supervised bool
	status     sandbox.Status
	changed    chan struct{}
	hardLimit  size.MiB
	// booking is what the node last recorded, and has no cards unless the task is in the running phase.
	booking ledger.Grant
	granted int
	had     size.MiB
	// attempts are all that were launched.
	attempts []*fakeAttempt
}

func (f *fakeTask) running() *fakeAttempt {
	if len(f.attempts) == 0 || f.status.Exit != nil {
		return nil
	}
	return f.attempts[len(f.attempts)-1]
}

func (f *fakeTask) publish(attempt int, exit *sandbox.Exit) {
	f.status.Attempt, f.status.Exit = attempt, exit
	close(f.changed)
	f.changed = make(chan struct{})
}

// fakeAttempt is one process, which uses the same on each of its cards.
type fakeAttempt struct {
	task               *fakeTask
	pid                int
	cards              []*fakeCard
	share, limit, used size.MiB
	// usedAt is when its use last changed.
	usedAt time.Time
	errors []oomtext.Sighting
	cancel context.CancelFunc
	// most is its share, and what it may borrow.
	most                   size.MiB
	toldToYield, signalled bool

	// These are the audit's: why it may be stopped, and what may have hidden a burst from the node.
	wentOver, onBrokenCard, sharedBlindCard, sawUnreadable, killed, recalled bool
}

func (m *machine) launch(f *fakeTask, l sandbox.Launch) {
	m.lastPID++
	ctx, cancel := context.WithCancel(context.Background())
	a := &fakeAttempt{task: f, pid: foreignPID + m.lastPID, share: f.booking.Share, most: f.booking.Limit, limit: f.hardLimit, cancel: cancel}
	for _, uuid := range f.booking.Cards {
		c := m.card(uuid)
		a.cards, c.attempts = append(a.cards, c), append(c.attempts, a)
	}
	f.attempts = append(f.attempts, a)
	f.status.Service.Ready = time.Time{}
	f.publish(l.Attempt, nil)
	go func() {
		code := m.play(ctx, a)
		m.mu.Lock()
		defer m.mu.Unlock()
		m.audit.noteTrouble()
		a.end(code)
	}()
}

// play is the program. It returns the exit code.
func (m *machine) play(ctx context.Context, a *fakeAttempt) int {
	f := a.task
	sleep := func(d time.Duration) bool {
		select {
		case <-time.After(d):
			return true
		case <-ctx.Done():
			return false
		}
	}
	if !m.allocate(ctx, a, func() size.MiB { return 400 }) || !sleep(f.growAfter) || !m.allocate(ctx, a, a.appetite) {
		sleep(f.diesAfter)
		return 1
	}
	if f.behaviour == service {
		for m.serve(a, true); sleep(simStep); m.serve(a, false) {
		}
	}
	// A card that does not answer holds its programs up too.
	for sleep(f.runFor); m.stalls(a) && sleep(simStep); {
	}
	if f.behaviour == liar {
		m.mu.Lock()
		defer m.mu.Unlock()
		a.errors = append(a.errors, oomtext.Sighting{At: time.Now()})
		return 1
	}
	return 0
}

// serve answers the waiting requests, unless the service is on its way to sleep.
func (m *machine) serve(a *fakeAttempt, first bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := a.task
	if f.running() != a || a.toldToYield || f.asked == 0 && !first {
		return
	}
	if first {
		f.status.Service.Ready = time.Now()
	}
	m.audit.answered += f.asked
	f.asked, f.status.Service.Wanted, f.status.Service.LastUse = 0, time.Time{}, time.Now()
	f.publish(f.status.Attempt, nil)
}

// request is one for a service. The machine's lock is held.
func (f *fakeTask) request() {
	if f.asked++; f.asked == 1 {
		f.askedAt = time.Now()
	}
	f.status.Service.Wanted = time.Now()
	f.publish(f.status.Attempt, f.status.Exit)
}

// makeWay is a program that saves its work and exits cleanly, or is killed for taking too long.
func (m *machine) makeWay(a *fakeAttempt, timeout time.Duration) {
	m.mu.Lock()
	a.signalled = true
	m.mu.Unlock()
	time.Sleep(min(a.task.savesFor, timeout))
	m.mu.Lock()
	defer m.mu.Unlock()
	a.end(0)
}

func (m *machine) stalls(a *fakeAttempt) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(a.cards, func(c *fakeCard) bool { return errors.Is(c.err, errUnreadable) })
}

func (a *fakeAttempt) appetite() size.MiB {
	switch a.task.behaviour {
	case careless:
		return a.share + 200
	case hog:
		return max(a.share+1000, a.used+a.free()-100)
	case borrower:
		return min(a.task.wants, a.most-ledger.Drift)
	case greedy:
		return 2 * fakeTotal
	default:
		// What a desktop may take without being blamed is left out.
		return a.share - ledger.Drift
	}
}

func (a *fakeAttempt) borrowing() bool {
	return a.most > a.share && a.used > a.share+simConfig.Watchdog.Tolerance
}

func (a *fakeAttempt) free() size.MiB {
	free := fakeTotal
	for _, c := range a.cards {
		free = min(free, fakeTotal-c.used())
	}
	return free
}

func (m *machine) allocate(ctx context.Context, a *fakeAttempt, total func() size.MiB) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if ctx.Err() != nil {
		return false
	}
	want := total()
	if want-a.used > a.free() || a.limit > 0 && want > a.limit {
		a.errors = append(a.errors, oomtext.Sighting{At: time.Now(), Asked: want - a.used})
		return false
	}
	a.used, a.usedAt = want, time.Now()
	a.wentOver = a.wentOver || want > a.most+simConfig.Watchdog.Tolerance
	return true
}

// end does nothing to an attempt that has ended.
func (a *fakeAttempt) end(code int) {
	if a.task.running() != a {
		return
	}
	a.cancel()
	for _, c := range a.cards {
		c.attempts = slices.DeleteFunc(c.attempts, func(other *fakeAttempt) bool { return other == a })
		c.lingering = append(c.lingering, leftBehind{a.used, a.share, time.Now().Add(fakeLinger), a.task, a.task.status.Attempt})
	}
	a.task.hardLimit = 0
	a.task.publish(a.task.status.Attempt, &sandbox.Exit{At: time.Now(), Code: code, GPUErrors: a.errors, Yielded: a.signalled})
}

var errUnreadable = errors.New("the card does not answer")

func newMachine(cards int) *machine {
	m := &machine{tasks: map[string]*fakeTask{}, live: map[string]*fakeTask{}}
	for i := range cards {
		m.cards = append(m.cards, &fakeCard{Card: gpu.Card{
			UUID: fmt.Sprint("GPU-", i), Index: i, Model: "Fake", Total: fakeTotal, HardLimit: i == cards-1,
		}})
	}
	return m
}
