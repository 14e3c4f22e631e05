package node

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	// firstTry is how long a new service that nobody has asked for keeps a wake waiting. It doubles with each try.
	firstTry = 30 * time.Second
	// A busy service's turn is as long as its start took, within these bounds, so that it serves at least half of the time.
	shortestTurn, longestTurn = 2 * time.Second, 30 * time.Second
	// busyLasts covers the time between two readings of how busy a card is.
	busyLasts = 3 * time.Second
	// slowStart is when a first start says why it is not ready.
	slowStart = 10 * time.Second
	// mostLostPorts is far more than chance brings.
	mostLostPorts = 5
)

func (t *Task) asService() sandbox.Service {
	return sandbox.Service{Config: *t.Job.Sleep, Namespace: t.Task.Network.Namespace}
}

// openPort may be repeated.
func (t *Task) openPort() <-chan error {
	if t.Job.Sleep == nil {
		return needless()
	}
	port := t.asService()
	return t.post(func() error { return t.supervisor.Serve(port) })
}

// openPortEarly is for the task's start, after which Nomad lists the service. A TCP service's
// port stays closed during a pull, as nothing else could keep its check from passing.
func (t *Task) openPortEarly() <-chan error {
	if t.Phase == pulling && t.Job.Sleep != nil && t.Job.Sleep.TCP {
		return needless()
	}
	return t.openPort()
}

func needless() <-chan error {
	answer := make(chan error, 1)
	answer <- nil
	return answer
}

// hasServed is false until a service has got through its first start.
func (t *Task) hasServed() bool { return t.Slept || !t.status.Service.Ready.IsZero() }

// isReady is false again from each grant, until the program has answered.
func (t *Task) isReady() bool { return !t.status.Service.Ready.Before(t.Since) }

// lookAtService tells the ledger whether an awake service may be asked to make way, and sends it to sleep when it is time.
func (t *Task) lookAtService() {
	use, config, now := t.status.Service, t.Job.Sleep, time.Now()
	busyAt := t.restoredAt // what an earlier driver saw of the card is lost
	if t.watches != nil {
		busyAt = cmp.Or(t.watches[0].Usage("").BusyAt, busyAt)
	}
	// One that never gets ready has its turn until a wake would have timed out.
	s := ledger.Service{IdleSince: t.Since.Add(config.WakeTimeout), TurnEnds: t.Since.Add(config.WakeTimeout)}
	if t.isReady() {
		t.StartTook = use.Ready.Sub(t.Since)
		t.forgetKinds("Wake failed")
		s.IdleSince = slices.MaxFunc([]time.Time{use.Ready, use.LastUse, busyAt}, time.Time.Compare)
		s.TurnEnds = use.Ready.Add(min(max(t.StartTook, shortestTurn), longestTurn))
	} else if s.Unasked = !t.Slept && !t.wanted; s.Unasked {
		s.TurnEnds = t.Since.Add(firstTry << min(t.Yields, 20))
	}
	if !t.hasServed() && use.Unready != "" && now.Sub(t.Since) >= min(slowStart, config.WakeTimeout) {
		t.routineEvent(notReadyYet(use.Unready))
	}
	working := now.Sub(busyAt) < busyLasts && busyAt.After(use.Ready)
	if working && !use.Busy && !use.LastUse.IsZero() {
		// It has answered, and is still at work on what it was asked.
		s.TurnEnds = use.LastUse.Add(config.WakeTimeout)
	}
	if use.Busy || !use.Wanted.IsZero() || working {
		s.IdleSince = time.Time{}
	}
	s.Due = !s.IdleSince.IsZero() && now.Sub(s.IdleSince) >= ledger.IdleAfter
	t.show(func(shown *signs) { shown.service = s })
	if t.sleepAsked.Load() && t.isReady() && !use.Answering && use.Wanted.IsZero() {
		t.beginYield(ledger.Asked, model.Task{})
	} else if !s.IdleSince.IsZero() && now.Sub(s.IdleSince) >= config.After {
		t.beginYield(ledger.Idle, model.Task{})
	}
}

// fallAsleep frees the share. A failure is why the wake came to nothing.
func (t *Task) fallAsleep(failure string) {
	if t.Slept = true; failure != "" {
		t.FailedAt = time.Now()
	}
	t.tellPort(failure)
	t.enter(asleep)
}

func (t *Task) tellPort(failure string) {
	port := t.asService()
	port.Asleep, port.Failure = true, failure
	t.post(func() error { return t.supervisor.Serve(port) }) // its death is seen through updates
}

// noteFailedWake tells the report of each wake that fails, and Nomad of each kind of failure.
func (t *Task) noteFailedWake(message string) {
	if !t.CountedAt.After(t.Arrived) {
		t.FailedWakes, t.CountedAt = t.FailedWakes+1, time.Now()
	}
	t.tell(news{Verdict: control.WakeFailed, Message: message, Event: t.isNewKind(message)})
}

// counts is nil for a task that does not sleep.
func (t *Task) counts(v *state, now time.Time) *control.Service {
	if v.Job.Sleep == nil {
		return nil
	}
	use := *t.use.Load()
	if !use.AsleepSince.IsZero() {
		use.Asleep += max(0, now.Sub(use.AsleepSince))
	}
	return &control.Service{
		Requests: use.Requests, Wakes: use.Wakes, FailedWakes: v.FailedWakes,
		WakeSeconds: use.Waking.Seconds(), LastWakeSeconds: use.LastWake.Seconds(), AsleepSeconds: use.Asleep.Seconds(),
	}
}

// wakeFailed reports whether an attempt that has ended was a wake that never served. At the first start, that fails the task.
func (t *Task) wakeFailed() bool {
	return t.Slept && !t.Stopping && !t.isReady()
}

// sleep leaves the asleep phase.
func (t *Task) sleep() {
	for !t.status.Service.Wanted.After(t.FailedAt) {
		select {
		case <-t.stopped.Done():
			t.end(nomadplugin.Exit{})
			return
		case status, alive := <-t.updates:
			if t.leftBy(status, alive) {
				return
			}
		}
	}
	t.sleepAsked.Store(false)
	t.Arrived = time.Now()
	t.enter(waiting)
}
