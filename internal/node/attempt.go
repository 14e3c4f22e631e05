package node

import (
	"errors"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// savePeakEvery bounds what a restart of the driver forgets of a task's peak and use.
const savePeakEvery = 30 * time.Second

// attempt leaves the running phase.
func (t *Task) attempt() {
	if cards := t.node.cards(t.Grant.Cards); len(cards) > 0 {
		var shares []report.Card
		for _, c := range cards {
			shares = append(shares, report.Card{Name: cardName(c), Share: t.Grant.Share, Total: c.Total})
		}
		t.recorder().Attempt(t.Attempt, t.Since, shares)
		if t.borrows() {
			t.recorder().MayBorrow(t.Grant.Limit)
		}
		if t.watch == nil {
			t.startWatch(false)
		}
	}
	exit, problem := t.supervise()
	if exit == nil {
		// A launch may yet be on its way to the supervisor.
		t.killSupervisor()
		// The share stays booked for as long as a process could hold memory.
		for err := t.cgroup().Remove(); err != nil; err = t.cgroup().Remove() {
			t.log().Error("still waiting for the task's processes to end", "error", err)
			time.Sleep(time.Second)
		}
		exit = &sandbox.Exit{At: time.Now(), Code: noExitCode}
	}
	t.conclude(*exit, problem, t.endWatch(*exit))
}

// supervise launches the attempt, unless an earlier driver has, and follows it
// to its end. It returns the exit, or else why there is none.
func (t *Task) supervise() (*sandbox.Exit, string) {
	var (
		launched         bool
		claimed, stopped = t.claimed.Done(), t.stopped.Done()
		notices          <-chan enforcer.Notice
		noted            <-chan struct{}
		yields           <-chan ledger.Yield
		looks            <-chan time.Time
	)
	// The guard could not wake a service again.
	if t.Job.Sleep != nil && !t.node.isGuard {
		ticker := time.NewTicker(lookAtServiceEvery)
		defer ticker.Stop()
		looks = ticker.C
	}
	if t.watch != nil {
		notices, noted = t.watch.Notices, t.watch.Noted
	}
	// Only the supervisor knows whether an earlier driver launched the attempt.
	// A new task goes straight to its launch, which gives up on one that never answers.
	if t.status.Protocol == 0 && !t.restoredAt.IsZero() {
		var alive bool
		if t.status, alive = <-t.updates; !alive {
			return t.lastExit()
		}
	}
	peaks := time.NewTicker(untilNextSave(time.Since(t.Since)))
	defer peaks.Stop()
	for t.status.Attempt != t.Attempt || t.status.Exit == nil {
		if launched = launched || t.status.Attempt == t.Attempt; launched && yields == nil {
			yields = t.yields
			defer t.attendLimiter()()
			t.askToYield()
		}
		select {
		case y := <-yields:
			t.beginYield(y)
		case <-looks:
			if t.status.Attempt == t.Attempt {
				t.lookAtService()
			}
		case <-claimed:
			if claimed = nil; launched || t.stopped.Err() != nil {
				continue
			}
			launched = true
			if err := t.launch(); errors.Is(err, sandbox.ErrNoAnswer) {
				return t.lastExit()
			} else if err != nil {
				return nil, couldNotStart(err.Error())
			}
		case status, alive := <-t.updates:
			if t.status = status; !alive {
				return t.lastExit()
			}
		case notice := <-notices:
			t.onNotice(notice)
		case <-noted:
			t.Notes = t.watch.Notes()
			t.save()
		case <-stopped:
			if !launched {
				return nil, stoppedUnstarted(t.Attempt - 1)
			}
			// After a restart of the driver, the signal has been sent already.
			if stopped = nil; !t.Stopping {
				t.Stopping, t.KillAt = true, time.Unix(0, t.killAt.Load())
				t.save()
				_ = t.supervisor.Stop(t.signalToStop()) // the kill follows in any case
			}
		case <-peaks.C:
			peaks.Reset(untilNextSave(time.Since(t.Since)))
			if t.notePeak(); t.wantsCard() {
				t.save()
			}
		}
	}
	return t.status.Exit, ""
}

// lastExit is the exit that a lost supervisor wrote down, or else why there is none.
func (t *Task) lastExit() (*sandbox.Exit, string) {
	if last, err := t.supervisor.LastStatus(); err == nil && last.Attempt == t.Attempt && last.Exit != nil {
		return last.Exit, ""
	}
	return nil, supervisorDied(t.supervisor.LastWords())
}
