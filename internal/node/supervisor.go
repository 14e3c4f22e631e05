package node

import (
	"encoding/json"
	"errors"
	"os"
	"time"

	"github.com/gpushare/gpushare/internal/sandbox"
)

// This file is how a task's goroutine talks to its supervisor, which may be frozen.

// postWithin is how long a task waits for a call that takes a millisecond.
const postWithin = 250 * time.Millisecond

// post makes a call once those before it have returned. It waits a moment for the answer, unless the supervisor is behind already.
func (t *Task) post(call func() error) <-chan error {
	before, done, answer, prompt := t.posted, make(chan struct{}), make(chan error, 1), t.supervisorAnswers()
	if t.posted = done; prompt {
		t.postedAt = time.Now()
	}
	go func() {
		defer close(done)
		<-before
		err := sandbox.ErrNoAnswer
		if t.removed.Err() == nil { // a repeated start has the same socket
			err = call()
		}
		if answer <- err; errors.Is(err, os.ErrDeadlineExceeded) {
			t.log().Warn("the task's supervisor does not answer", "error", err)
		}
	}()
	if prompt {
		select {
		case <-done:
		case <-time.After(postWithin):
		}
	}
	return answer
}

func (t *Task) supervisorAnswers() bool {
	select {
	case <-t.posted:
		return true
	default:
		return false
	}
}

// hasHeard is false until the supervisor of a restored task has answered. It may know more than the record.
func (t *Task) hasHeard() bool { return t.restoredAt.IsZero() || t.status.Protocol != 0 }

// hear takes a status. If that shows a later attempt than the record has, or the record was lost, it takes the supervisor's copy of the record, and reports so.
func (t *Task) hear(status sandbox.Status) (replaced bool) {
	t.status = status
	t.use.Store(&status.Service)
	var memo storedRecord
	lost := t.Task.ID == ""
	if replaced = (lost || status.Attempt > t.Attempt) && json.Unmarshal(status.Memo, &memo) == nil && (lost && memo.Task.ID != "" || memo.Attempt > t.Attempt); replaced {
		if !lost {
			t.endWatch(t.onNotice)
		}
		memo.Revision = max(memo.Revision, t.Revision)
		t.record, t.watches = memo.current(), nil
		t.save()
	}
	if t.Parked && status.Exit != nil {
		t.unpark()
	}
	if at := status.Service.TimedOutAt; t.Slept && at.After(t.Arrived) && !t.CountedAt.After(t.Arrived) {
		t.noteFailedWake(wakeTimedOut(status.Service.TimedOut))
		t.save()
	}
	t.show(func(s *signs) {
		s.wanted = !status.Service.Wanted.IsZero()
		s.unreaped = s.unreaped && status.Attempt > 0 && status.Exit == nil && t.Phase != running
	})
	return replaced
}

// leftBy takes a status of a task that has no process, and reports whether that has ended the phase.
func (t *Task) leftBy(status sandbox.Status, alive bool) bool {
	if !alive {
		t.fail(supervisorDied(t.supervisor.LastWords()))
	}
	return !alive || t.hear(status)
}
