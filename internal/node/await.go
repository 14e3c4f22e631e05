package node

import (
	"errors"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
)

// quietWait is a wait too short to spend one of Nomad's ten events on.
const quietWait = 500 * time.Millisecond

func (t *Task) enqueue() {
	if t.wantsCard() {
		t.node.changeLedger(func(l *ledger.Ledger, _ time.Time) {
			l.Enqueue(t.ticket())
			t.node.learn(t.key, &t.record)
		})
	}
}

// await leaves the waiting or rerunning phase.
func (t *Task) await() {
	var (
		claimed    = t.claimed.Done()
		granted    <-chan ledger.Admission
		tell       <-chan time.Time
		deadline   <-chan time.Time
		rearranged <-chan struct{}
	)
	for {
		if t.Unchecked {
			rearranged = t.node.layout.Load().Replaced
			if err := t.checkRequest(); err != nil {
				t.fail(couldNotStart(err.Error()))
				return
			}
		}
		select {
		case <-rearranged:
			rearranged = nil
		case <-t.deadlocked.Done():
			t.GaveWay = true
			t.fail(gaveWay)
			return
		case <-claimed:
			if err := t.removeEarlierStarts(); err != nil && t.stopped.Err() == nil {
				t.fail(couldNotStart(err.Error()))
				return
			}
			if err := t.openPort(); err != nil {
				t.fail(couldNotStart(err.Error()))
				return
			}
			if !t.wantsCard() {
				t.begin(ledger.Grant{})
				return
			}
			claimed, granted = nil, t.granted
			if !t.ToldWaiting {
				tell = time.After(quietWait)
			}
			if t.Job.MaxWait > 0 && !t.Slept {
				deadline = time.After(time.Until(t.Since.Add(t.Job.MaxWait)))
			}
		case a := <-granted:
			if !a.Asleep {
				t.begin(a.Grant)
				return
			}
			t.Grant = a.Grant
			t.event(startsAsleep(a.Grant.Share, t.node.cards(a.Grant.Cards)))
			t.fallAsleep("")
			return
		case <-tell:
			if wait, queued := t.node.waitOf(t.key); queued {
				t.tellWait(wait)
			} else {
				tell = time.After(quietWait) // a victim that still has its booking
			}
		case wait := <-t.waits:
			if t.ToldWaiting && time.Since(t.Since) >= quietWait && t.Told.outdatedBy(wait.Waiter, time.Now()) {
				t.tellWait(wait)
			}
		case <-deadline:
			if len(granted) > 0 {
				continue
			}
			wait, _ := t.node.waitOf(t.key)
			t.fail(t.verdict(control.WaitedTooLong, waitedTooLong(t.Job.MaxWait, wait, t.Task.Namespace)))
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

// checkRequest makes up for the check at the task's start, once the cards have answered.
func (t *Task) checkRequest() error {
	request, clamped, err := t.node.fit(t.Job)
	if errors.Is(err, errCardsMissing) {
		return nil
	}
	t.Unchecked = false
	t.node.changeLedger(func(l *ledger.Ledger, _ time.Time) {
		if err == nil && len(t.granted) == 0 {
			if t.Job.Request = request; clamped != "" {
				t.Remarks = append(t.Remarks, clamped)
			}
			l.Resize(t.key, request)
			t.node.learn(t.key, &t.record)
		}
	})
	t.save()
	return err
}

// begin takes a grant for the next attempt.
func (t *Task) begin(grant ledger.Grant) {
	if t.stopped.Err() != nil {
		t.fail(stoppedUnstarted(t.Attempt))
		return
	}
	if t.wantsCard() {
		waited := time.Since(t.Since)
		t.node.metrics.Waited(t.Job.Request.Pool, waited)
		resumes := t.Phase == waiting && !t.Slept
		if !slices.Equal(grant.Cards, t.Grant.Cards) || grant.Share != t.Grant.Share || resumes {
			remarks := append(t.Remarks, t.sizeRemark()...) //nolint:gocritic // t.Remarks is dropped below
			if grant.Limit > grant.Share {
				remarks = append(remarks, mayBorrow(grant.Limit))
			}
			if t.Attempt == 0 && t.Restart == 0 {
				remarks = append(remarks, seePresentUse(t.who()))
			} else {
				remarks = append(remarks, attemptStarts(t.Attempt+1, t.Restart))
			}
			t.event(shareGranted(grant.Share, t.node.cards(grant.Cards), waited, remarks))
		} else {
			t.event(attemptStarts(t.Attempt+1, t.Restart))
		}
		// A later attempt needs what this one had, whatever the default or the history says by then.
		if t.Job.Request.Fraction = grant.Fraction; grant.Fraction == 0 {
			t.Job.Request.Memory = grant.Share
		}
	}
	t.Told.Place = 0 // a later wait is news, whatever its place
	t.asService, t.MadeWayFor = ledger.Service{}, model.Task{}
	t.Attempt, t.Grant, t.Remarks, t.Unchecked = t.Attempt+1, grant, nil, false
	t.enter(running)
}
