package node

import (
	"cmp"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// Preemption, lending and sleep all end an attempt this way: a signal, a kill
// after a timeout, and then the queue or sleep, in the same allocation.

// yieldSlack is how long after the timeout the driver kills an attempt that its supervisor has not.
const yieldSlack = time.Second

// yield is why an attempt has been asked to make way. For is zero if it is for no known task.
type yield struct {
	Cause ledger.Cause `json:"Cause"`
	For   model.Task   `json:"For"`
	// At is zero in the records of earlier releases.
	At time.Time `json:"at,omitzero"`
}

// beginYield is for a running attempt.
func (t *Task) beginYield(cause ledger.Cause, waiter model.Task) {
	if t.Yield != nil {
		return
	}
	t.Yield, t.MadeWayFor = &yield{cause, waiter, time.Now()}, waiter
	t.save()
	t.askToYield()
	switch {
	case cause == ledger.Idle && waiter.Alloc == "":
		t.event(fallingAsleep(t.Job.Sleep.After))
	case t.Job.Sleep != nil && !t.hasServed():
		t.event(firstStartYields(*t.Yield, t.Task.Namespace))
	case cause == ledger.Idle || cause == ledger.Turn || cause == ledger.Outsider:
		// Services may take turns all day, which would crowd out the node's verdicts.
		t.event(sleepingFor(*t.Yield, t.Task.Namespace))
	default:
		t.tell(news{Verdict: control.Yield, Message: yieldingTo(*t.Yield, t.Task.Namespace, t.yieldOrder()), Event: true})
	}
}

func (t *Task) yieldOrder() sandbox.Yield {
	signal, _ := parseSignal(t.Job.YieldSignal) // checked at the start
	return sandbox.Yield{Attempt: t.Attempt, Signal: cmp.Or(signal, syscall.SIGTERM), Timeout: min(t.Job.YieldTimeout, t.node.config.MaxYieldTimeout)}
}

// askToYield is repeated by each process that takes the attempt over.
func (t *Task) askToYield() {
	if t.Yield != nil && t.status.Attempt == t.Attempt {
		order := t.yieldOrder()
		t.post(func() error { return t.supervisor.Yield(order) }) // killIfDue follows in any case
	}
}

// yieldIsOverdue allows for a service's requests too, unless its supervisor is in no state to pass them on.
func (t *Task) yieldIsOverdue() bool {
	if t.Yield == nil {
		return false
	}
	allowed := t.yieldOrder().Timeout + yieldSlack
	if t.Job.Sleep != nil && t.supervisorAnswers() {
		allowed += t.Job.Sleep.WakeTimeout
	}
	// The last driver may have died before it asked.
	return time.Since(t.Yield.At) >= allowed && time.Since(t.restoredAt) >= allowed
}

// resume leaves the running phase for a task that runs again at no cost to its retries.
func (t *Task) resume() {
	sleeps := t.Job.Sleep != nil && (t.hasServed() || t.MadeWayFor.Alloc == "")
	t.FreeAttempts++
	if t.forgetAttempt(); sleeps {
		t.fallAsleep("")
	} else {
		t.enter(waiting)
	}
}
