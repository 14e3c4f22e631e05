package node

import (
	"cmp"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// Preemption, lending and sleep all end an attempt this way: a signal, a kill
// after a timeout, and then the queue or sleep, in the same allocation.

// beginYield is for a running attempt. With no task in y.For, a service has been idle long enough.
func (t *Task) beginYield(y ledger.Yield) {
	if t.Yield != nil {
		return
	}
	t.Yield, t.MadeWayFor = &y, y.For
	t.node.changeLedger(func(l *ledger.Ledger, _ time.Time) { l.SetYielding(t.key) })
	t.save()
	t.askToYield()
	switch {
	case y.For.Alloc == "":
		t.event(fallingAsleep(t.Job.Sleep.After))
	case y.Cause == ledger.Idle || y.Cause == ledger.Turn:
		// Services may take turns all day, which would crowd out the node's verdicts.
		t.event(sleepingFor(y, t.Task.Namespace))
	default:
		t.tell(news{Verdict: control.Yield, Message: yieldingTo(y, t.Task.Namespace, t.yieldOrder()), Event: true})
	}
}

func (t *Task) yieldOrder() sandbox.Yield {
	signal, _ := parseSignal(t.Job.YieldSignal) // checked at the start
	return sandbox.Yield{Attempt: t.Attempt, Signal: cmp.Or(signal, syscall.SIGTERM), Timeout: min(t.Job.YieldTimeout, t.node.config.MaxYieldTimeout)}
}

// askToYield is repeated by each process that takes the attempt over.
func (t *Task) askToYield() {
	if t.Yield != nil {
		_ = t.supervisor.Yield(t.yieldOrder()) // its death is seen through updates
	}
}

// resume leaves the running phase for a task that runs again at no cost to its retries.
func (t *Task) resume() {
	t.Free++
	t.forgetAttempt()
	if t.Job.Sleep != nil {
		t.fallAsleep("")
		return
	}
	t.enter(waiting)
	t.node.changeLedger(func(l *ledger.Ledger, now time.Time) {
		t.dropYield()
		l.Requeue(t.ticket(), t.Grant.Share, now)
	})
}

// dropYield forgets an order that came too late for its attempt. It needs the node's lock, under which orders are given.
func (t *Task) dropYield() {
	select {
	case <-t.yields:
	default:
	}
}
