package node

import (
	"cmp"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// Preemption, lending and sleep all end an attempt this way: a signal, a kill
// after a timeout, and then the queue or sleep, in the same allocation.

const (
	// yieldSlack is how long after the timeout the driver kills an attempt that its supervisor has not.
	yieldSlack = time.Second
	// changeOver allows for a service's end once its requests are cut, and for its memory to come free.
	changeOver = 2 * time.Second
)

// yield is why an attempt has been asked to make way. For is zero if it is for no known task.
type yield struct {
	Cause ledger.Cause `json:"Cause"`
	For   model.Task   `json:"For"`
	// At is zero in the records of earlier releases.
	At time.Time `json:"at,omitzero"`
	// Park is nil if the attempt is to end.
	Park *sandbox.Park `json:"park,omitempty"`
}

// isSleep is true of what a service may do all day.
func (y yield) isSleep() bool {
	return y.Cause == ledger.Idle || y.Cause == ledger.Turn || y.Cause == ledger.Outsider || y.Cause == ledger.Asked
}

// isForReservation is true when a spare task makes way for a task that is not in the queue.
func (y yield) isForReservation() bool { return y.Cause == ledger.Priority && y.For.Alloc == "" }

// beginYield is for a running attempt.
func (t *Task) beginYield(cause ledger.Cause, waiter model.Task) {
	if t.Yield != nil {
		return
	}
	t.Yield, t.MadeWayFor = &yield{cause, waiter, time.Now(), t.planPark(cause)}, waiter
	t.save()
	t.askToYield()
	if t.Yield != nil && !t.Yield.isSleep() && !t.putsOffFirstStart() {
		t.tell(news{Verdict: control.Yield, Message: yieldingTo(*t.Yield, t.Job.Request.Spare, t.Task.Namespace, t.yieldOrder()), Event: true})
	}
}

func (t *Task) putsOffFirstStart() bool {
	return t.Job.Sleep != nil && !t.hasServed() && (t.MadeWayFor.Alloc != "" || t.Yield != nil && t.Yield.isForReservation())
}

func (t *Task) yieldOrder() sandbox.Yield {
	signal, _ := jobspec.ParseSignal(t.Job.YieldSignal) // checked at the start
	return sandbox.Yield{Attempt: t.Attempt, Signal: cmp.Or(signal, syscall.SIGTERM), Timeout: min(t.Job.YieldTimeout, t.node.config.MaxYieldTimeout)}
}

// askToYield is repeated by each process that takes the attempt over, and for a service at each look.
// It takes a service's yield back once nobody wants it, so that the service answers again.
func (t *Task) askToYield() {
	if t.Yield == nil || t.status.Attempt != t.Attempt {
		return
	}
	order, wanted := t.yieldOrder(), true
	if order.Park, order.Parks = t.Yield.Park, t.Parks; t.Job.Sleep != nil {
		wanted, order.Patient = t.weighYield()
		order.CutsStreams = t.Yield.Cause == ledger.Asked
	}
	if order.Patient {
		t.patientAt = time.Now()
	}
	if !wanted {
		select {
		case err := <-t.post(func() error { return t.supervisor.Stay(order) }):
			if err == nil {
				t.Yield, t.MadeWayFor = nil, model.Task{}
				t.save()
				return
			}
		default: // the next look tries again
			return
		}
	}
	t.post(func() error { return t.supervisor.Yield(order) }) // killIfDue follows in any case
}

// weighYield says whether anyone still wants a service's room. patient is true unless cutting its requests would get someone served.
func (t *Task) weighYield() (wanted, patient bool) {
	use, n := t.status.Service, t.node
	switch {
	case t.Yield.Cause == ledger.Asked:
		return !use.Answering, use.Answering
	case t.Yield.isForReservation():
		return true, false
	case t.Yield.For.Alloc == "":
		return !use.Busy, true
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for key, other := range n.tasks {
		if v := other.saved.Load(); v.who() == t.Yield.For && n.ledger.Promised(key) && !n.isGuard {
			// A first start goes on after its requests have gone.
			return true, v.Slept && time.Until(other.use.Load().Wanted.Add(v.Job.Sleep.WakeTimeout)) < v.StartTook+changeOver
		}
	}
	return false, true
}

// yieldIsOverdue allows for a service's requests and for parking too, unless the supervisor has been silent for the whole timeout.
func (t *Task) yieldIsOverdue() bool {
	if t.Yield == nil {
		return false
	}
	// The last driver may have died before it asked.
	allowed, since := t.yieldOrder().Timeout+yieldSlack, min(time.Since(t.Yield.At), time.Since(t.restoredAt))
	if t.supervisorAnswers() || time.Since(t.postedAt) < allowed {
		if t.MayPark {
			// A restore may come first, and another after a failure.
			allowed += 3 * t.copyTime(t.Grant.Share*size.MiB(len(t.Grant.Cards)))
		}
		if t.Job.Sleep != nil {
			since = min(since-t.Job.Sleep.WakeTimeout, time.Since(t.patientAt))
		}
	}
	return since >= allowed
}

// resume leaves the running phase for a task that runs again at no cost to its retries.
func (t *Task) resume(left time.Time) {
	sleeps, why := t.Job.Sleep != nil && !t.putsOffFirstStart(), control.Yielded
	if y := t.Yield; y != nil {
		if y.Cause != ledger.Idle && y.Cause != ledger.Asked || y.For.Alloc != "" {
			t.Yields++
		}
		if t.putsOffFirstStart() {
			t.event(firstStartYields(*y, t.Task.Namespace))
		} else if y.isSleep() {
			t.routineEvent(fellAsleep(*y, t.Job.Sleep.After, t.Task.Namespace, t.Parked))
		}
	}
	if sleeps {
		why = control.Slept
	}
	if t.recorder().Paused(left, why, t.Parked); t.Parked {
		t.Yield, t.Notes = nil, nil
	} else {
		t.FreeAttempts++
		t.forgetAttempt()
	}
	if sleeps {
		t.fallAsleep("")
	} else {
		t.enter(waiting)
	}
}
