package node

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// saveOrderWithin is how long a kill waits for its reason to be saved, which takes about a millisecond.
const saveOrderWithin = 50 * time.Millisecond

// killer kills one attempt for the watchdog. Once that attempt has ended, it must not reach the next.
type killer struct {
	mu           sync.Mutex
	attemptEnded bool
}

func (k *killer) kill(t *Task) {
	awaitRecord(func() bool {
		return t.saved.Load().Order != nil
	})
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.attemptEnded {
		t.killProcesses()
	}
}

// awaitRecord holds a kill back until its reasons are saved. After the kill no
// reading shows who took the memory, and the driver may die just then.
func awaitRecord(saved func() bool) {
	for began := time.Now(); !saved() && time.Since(began) < saveOrderWithin; {
		time.Sleep(time.Millisecond)
	}
}

// blameIsOnRecord reports whether each task's note against the offender is saved.
func (n *Node) blameIsOnRecord(offender model.Task) bool {
	blames := func(notes []enforcer.Note) bool {
		return slices.ContainsFunc(notes, func(note enforcer.Note) bool { return slices.Contains(note.Offenders, offender) })
	}
	return !slices.ContainsFunc(n.allTasks(), func(other *Task) bool {
		v := other.saved.Load()
		return v != nil && v.watch != nil && blames(v.watch.Notes()) && !blames(v.Notes)
	})
}

func (k *killer) retire() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.attemptEnded = true
}

// startWatch registers the attempt with the watchdog. watchedBefore is true if another driver or the guard had it until now.
func (t *Task) startWatch(watchedBefore bool) {
	// The watchdog may call back before Watch has returned.
	t.saved.Store(t.publish())
	k := &killer{}
	tenant := enforcer.Tenant{
		Task: t.who(), Grant: t.Grant, Notes: t.Notes,
		Pids: t.cgroup().Pids, Kill: func() { go k.kill(t) }, ChartEach: t.recorder().Sample, ChartBusy: t.recorder().Busy,
	}
	if t.Job.Limiter {
		t.readings = make(chan limiter.Reading, 4*len(t.Grant.Cards))
		tenant.Inform = inform(t.readings)
	}
	if t.killer, t.watchedFrom = k, time.Now(); watchedBefore {
		tenant.WatchedSince, t.watchedFrom = t.Since, t.Since
	}
	if t.watch = t.node.watchdog.Watch(tenant); t.HardLimit {
		t.watch.SetLimited()
	}
	t.saved.Store(t.publish())
}

// endWatch takes the watchdog's last word on an attempt whose processes are gone.
func (t *Task) endWatch(exit sandbox.Exit) (finding enforcer.Finding) {
	if t.watch == nil {
		return finding
	}
	t.killer.retire()
	stopped := t.Order != nil || t.OldVerdict != ""
	if exit.Code != 0 && !stopped && t.stopped.Err() == nil {
		// A card's fault can end a task before the next look at the card.
		t.node.inventory.CheckCards(t.Grant.Cards)
	}
	if t.failedOfGPUError(exit) && !stopped {
		t.Notes = t.watch.Notes()
		t.save()
		finding = t.watch.Judge(t.stopped, exit.RecentGPUErrors())
	}
	t.watch.End()
	for len(t.watch.Notices) > 0 {
		if n := <-t.watch.Notices; n.Kind != enforcer.Near {
			t.onNotice(n)
		}
	}
	t.notePeak()
	t.recorder().Ended(exit.At, exit.Code)
	t.watch = nil
	return finding
}

func (t *Task) notePeak() { t.Peak = highestPeak(t.Peak, t.watch) }

func (t *Task) onNotice(n enforcer.Notice) {
	switch {
	case n.Kind == enforcer.Near && !t.ToldNear:
		t.ToldNear = true
		t.event(nearShare(n.Used, t.Grant.Limit, t.Limiter))
	case n.Kind == enforcer.Near, !n.Stopped && slices.Contains(t.Reported, n.Kind):
		return
	case !n.Stopped:
		t.Reported = append(t.Reported, n.Kind)
		what := t.describe(n)
		what.Verdict, what.Event = control.Reported, true
		t.tell(what)
	default:
		// Whoever finds the order kills at once, so what the victims need is saved first.
		awaitRecord(func() bool { return t.node.blameIsOnRecord(t.who()) })
		t.Order = cmp.Or(t.Order, &n)
	}
	t.save()
}
