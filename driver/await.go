package driver

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
)

// quietWait is a wait too short to spend one of Nomad's ten events on.
const quietWait = 500 * time.Millisecond

func (t *task) enqueue() {
	if t.wantsCard() {
		t.node.book(func(l *ledger.Ledger, _ time.Time) { l.Enqueue(t.ticket()) })
	}
}

// await leaves the waiting or paused phase.
func (t *task) await() {
	var (
		claimed  = t.claimed.Done()
		granted  <-chan ledger.Grant
		tell     <-chan time.Time
		deadline <-chan time.Time
	)
	for {
		select {
		case <-claimed:
			if !t.wantsCard() {
				t.begin(ledger.Grant{})
				return
			}
			claimed, granted = nil, t.granted
			if !t.ToldWaiting {
				tell = time.After(quietWait)
			}
			if t.Job.MaxWait > 0 {
				deadline = time.After(time.Until(t.Since.Add(t.Job.MaxWait)))
			}
		case grant := <-granted:
			t.begin(grant)
			return
		case <-tell:
			if wait, queued := t.node.waitOf(t.key); queued {
				t.emit(waitingFor(wait, t.Task.Namespace))
				t.ToldWaiting = true
				t.save()
			} else {
				tell = time.After(quietWait) // a victim that still has its booking
			}
		case <-deadline:
			if len(granted) > 0 {
				continue
			}
			wait, _ := t.node.waitOf(t.key)
			t.fail(t.pronounce(control.WaitedTooLong, waitedTooLong(t.Job.MaxWait, wait, t.Task.Namespace)))
			return
		case <-t.stopped.Done():
			t.fail(stoppedUnstarted(t.Attempt))
			return
		case status, alive := <-t.updates:
			if t.status = status; !alive {
				t.fail(supervisorDied(t.supervisor.LastWords()))
				return
			}
		}
	}
}

// begin takes a grant for the next attempt.
func (t *task) begin(grant ledger.Grant) {
	if t.stopped.Err() != nil {
		t.fail(stoppedUnstarted(t.Attempt))
		return
	}
	if t.wantsCard() {
		waited := time.Since(t.Since)
		t.node.metrics.Waited(t.Job.Request.Pool, waited)
		if !slices.Equal(grant.Cards, t.Grant.Cards) || grant.Share != t.Grant.Share {
			t.emit(shareGranted(grant.Share, t.node.cards(grant.Cards), waited, t.Remarks))
		}
	}
	t.Attempt, t.Grant, t.Remarks = t.Attempt+1, grant, nil
	t.enter(running)
}
