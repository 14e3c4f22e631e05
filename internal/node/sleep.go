package node

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	// lookAtServiceEvery is how soon it is seen that an awake service has been idle for long enough.
	lookAtServiceEvery = 250 * time.Millisecond
	// A busy service's turn is as long as its start took, within these bounds, so that it serves at least half of the time.
	shortestTurn, longestTurn = 2 * time.Second, 30 * time.Second
	// busyLasts covers the time between two readings of how busy a card is.
	busyLasts = 3 * time.Second
)

func (t *Task) service() sandbox.Service {
	return sandbox.Service{Config: *t.Job.Sleep, Namespace: t.Task.Network.Namespace}
}

// openPort may be repeated.
func (t *Task) openPort() error {
	if t.Job.Sleep == nil {
		return nil
	}
	return t.supervisor.Serve(t.service())
}

// lookAtService tells the ledger whether an awake service may be asked to make way, and sends it to sleep when it is time.
func (t *Task) lookAtService() {
	use, config, now := t.status.Service, t.Job.Sleep, time.Now()
	busyAt := t.restoredAt // what an earlier driver saw of the card is lost
	if t.watch != nil {
		busyAt = cmp.Or(t.watch.Usage("").BusyAt, busyAt)
	}
	// One that never gets ready has its turn until a wake would have timed out.
	s := ledger.Service{IdleSince: t.Since.Add(config.WakeTimeout), TurnEnds: t.Since.Add(config.WakeTimeout)}
	if !use.Ready.IsZero() {
		s.IdleSince = slices.MaxFunc([]time.Time{use.Ready, use.LastUse, busyAt}, time.Time.Compare)
		s.TurnEnds = use.Ready.Add(min(max(use.Ready.Sub(t.Since), shortestTurn), longestTurn))
	}
	working := now.Sub(busyAt) < busyLasts && busyAt.After(use.Ready)
	if working && !use.Busy && !use.LastUse.IsZero() {
		// It has answered, and is still at work on what it was asked.
		s.TurnEnds = use.LastUse.Add(config.WakeTimeout)
	}
	if use.Busy || !use.Wanted.IsZero() || working {
		s.IdleSince = time.Time{}
	}
	if s != t.asService {
		t.asService = s
		t.node.changeLedger(func(l *ledger.Ledger, _ time.Time) { l.SetService(t.key, s) })
	}
	if !s.IdleSince.IsZero() && now.Sub(s.IdleSince) >= config.After {
		t.beginYield(ledger.Yield{Cause: ledger.Idle})
	}
}

// fallAsleep frees the share. A failure is why the wake came to nothing.
func (t *Task) fallAsleep(failure string) {
	if t.Slept = true; failure != "" {
		t.FailedAt = time.Now()
	}
	service := t.service()
	service.Asleep, service.Failure = true, failure
	_ = t.supervisor.Serve(service) // its death is seen through updates
	t.enter(asleep)
	t.node.changeLedger(func(l *ledger.Ledger, now time.Time) {
		t.dropYield()
		l.Sleep(t.key, now)
	})
}

// wakeFailed reports whether an attempt that has ended was a wake that never served. At the first start, that fails the task.
func (t *Task) wakeFailed() bool {
	return t.Slept && !t.Stopping && t.status.Exit != nil && t.status.Service.Ready.Before(t.Since)
}

// sleep leaves the asleep phase.
func (t *Task) sleep() {
	for !t.status.Service.Wanted.After(t.FailedAt) {
		select {
		case <-t.stopped.Done():
			t.end(nomadplugin.Exit{})
			return
		case status, alive := <-t.updates:
			if t.status = status; !alive {
				t.fail(supervisorDied(t.supervisor.LastWords()))
				return
			}
		}
	}
	t.Arrived = time.Now()
	t.enter(waiting)
	t.node.changeLedger(func(l *ledger.Ledger, now time.Time) { l.Wake(t.key, now) })
}
