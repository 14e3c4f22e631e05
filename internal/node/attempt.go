package node

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	// savePeakEvery bounds what a restart of the driver forgets of a task's peak and use.
	savePeakEvery = 30 * time.Second
	// lookEveryWhileEnding is how soon a kill reaches an attempt that was being launched.
	lookEveryWhileEnding = 250 * time.Millisecond
	// launchWithin bounds how long a frozen supervisor keeps a share empty in a launch. At any other time it has twice that.
	launchWithin = time.Minute
	// reapWithin is how long a supervisor has to report the end of an attempt that the driver has killed.
	reapWithin = 2 * time.Second
)

// attempt leaves the running phase, unless its record turns out to be out of date, or it has parked in vain.
func (t *Task) attempt() {
	attempt := t.Attempt
	if t.allowKills(attempt); t.wantsCard() {
		if t.openAttempt(t.Grant); t.borrows() {
			t.recorder().MayBorrow(t.Grant.Limit)
		}
		if t.watches == nil {
			t.watchAttempt(false)
		}
	}
	// The kill needs neither the supervisor nor this goroutine, which may be waiting for the disk.
	defer context.AfterFunc(t.killed, func() { t.killAttempt(attempt) })()
	exit, problem := t.supervise()
	if t.port != nil {
		_ = t.port.Close()
		t.port = nil
	}
	if exit == nil && problem == "" {
		if t.hasParked() && t.watches != nil {
			t.park()
		}
		return
	}
	lost := exit == nil
	if lost {
		// A launch may yet be on its way to the supervisor.
		t.killSupervisor()
		// The share stays booked for as long as a process could hold memory.
		for err := t.cgroup().Remove(); err != nil; err = t.cgroup().Remove() {
			t.log().Error("still waiting for the task's processes to end", "error", err)
			time.Sleep(time.Second)
		}
		exit = &sandbox.Exit{At: time.Now(), Code: noExitCode}
	}
	t.conclude(*exit, problem, t.judge(*exit), lost)
}

// supervise launches the attempt, unless an earlier driver has, and follows it
// to its end. It returns the exit, or else why there is none, or neither if it has parked or the record has been replaced.
func (t *Task) supervise() (*sandbox.Exit, string) {
	var (
		launching, attending, silent bool
		launched                     <-chan error
		stopped                      = t.stopped.Done()
		notices                      <-chan enforcer.Notice
		noted                        <-chan struct{}
		looks                        <-chan time.Time
		goneSince                    time.Time
		refusals                     refusals
	)
	if t.watches != nil {
		notices, noted = t.watches[0].Notices, t.watches[0].Noted
	}
	checks := time.NewTicker(launchWithin)
	defer checks.Stop()
	peaks := time.NewTicker(untilNextSave(time.Since(t.Since)))
	defer peaks.Stop()
	for t.status.Attempt != t.Attempt || t.status.Exit == nil {
		var claimed <-chan struct{}
		switch {
		case t.hasParked():
			return nil, ""
		case t.status.Attempt == t.Attempt && !attending:
			launching, attending = true, true
			defer t.attendLimiter()()
			t.askToRestore()
			t.askToYield()
		// Only the supervisor knows whether an earlier driver launched the attempt.
		case !launching && t.hasHeard() && t.stopped.Err() == nil:
			claimed = t.claimed.Done()
		}
		if looks == nil && (t.Job.Sleep != nil || t.Yield != nil || t.Order != nil || t.Stopping) {
			looks = time.Tick(lookEveryWhileEnding)
		}
		select {
		case <-t.ordered:
			if o := t.order(); o.Verb == ledger.Yield {
				t.beginYield(o.Cause, o.For)
			}
		case <-looks:
			if attending && t.Job.Sleep != nil && !t.node.isGuard { // the guard could not wake a service again
				t.lookAtService()
			}
			if attending && (t.Job.Sleep != nil || t.MayPark) && t.supervisorAnswers() {
				t.askToYield()
			}
			if !t.killIfDue() {
				goneSince = time.Time{}
			} else if goneSince = cmp.Or(goneSince, time.Now()); time.Since(goneSince) >= reapWithin {
				return t.unreportedExit()
			}
		case <-claimed:
			l, err := t.prepare()
			if err != nil {
				return &sandbox.Exit{At: time.Now(), Code: noExitCode}, couldNotStart(err.Error())
			}
			launching, launched = true, t.post(func() error { return t.supervisor.Launch(l) })
			checks.Reset(launchWithin)
		case <-checks.C:
			pids, err := t.cgroup().Pids()
			wasSilent := silent
			if silent = err == nil && len(pids) == 0 && (!t.hasHeard() || !t.supervisorAnswers()); launching && !attending || silent && wasSilent {
				return nil, supervisorDied(neverAnswered)
			}
		case err := <-launched:
			if errors.Is(err, sandbox.ErrNoAnswer) {
				return t.lastExit()
			} else if err != nil {
				return nil, couldNotStart(err.Error())
			}
		case status, alive := <-t.updates:
			if !alive {
				return t.lastExit()
			}
			if status.LastGPUError.At.After(t.status.LastGPUError.At) {
				t.noteRefusal(&refusals)
			}
			if t.hear(status) {
				return nil, ""
			}
		case <-t.refused:
			t.noteRefusal(&refusals)
		case notice := <-notices:
			t.onNotice(notice)
		case <-noted:
			t.Notes = t.watches[0].Notes()
			t.save()
		case <-stopped:
			if !launching && t.hasHeard() {
				return nil, stoppedUnstarted(t.Attempt - 1)
			}
			// After a restart of the driver, the signal has been sent already.
			if stopped = nil; !t.Stopping {
				t.Stopping, t.KillAt = true, time.Unix(0, t.killAt.Load())
				t.save()
				signal := t.signalToStop()
				t.post(func() error { return t.supervisor.Stop(signal) }) // the kill follows in any case
			}
		case <-peaks.C:
			if peaks.Reset(untilNextSave(time.Since(t.Since))); t.wantsCard() {
				t.save()
			}
		}
	}
	return t.status.Exit, ""
}

// killIfDue kills an attempt that must be gone by now, and reports whether it is. No stop, yield or verdict depends on the supervisor.
func (t *Task) killIfDue() (gone bool) {
	if t.Order == nil && t.killed.Err() == nil && !t.yieldIsOverdue() {
		return false
	}
	pids, err := t.cgroup().Pids()
	if gone = err == nil && len(pids) == 0; !gone {
		t.killProcesses()
	}
	return gone
}

// unreportedExit stands for that of a killed attempt. A supervisor that has not even confirmed the launch might yet carry it out.
func (t *Task) unreportedExit() (*sandbox.Exit, string) {
	if t.status.Attempt != t.Attempt && t.hasHeard() {
		return nil, supervisorDied(neverAnswered)
	}
	t.unreaped = true
	return &sandbox.Exit{At: time.Now(), Code: 128 + int(syscall.SIGKILL), Signal: int(syscall.SIGKILL)}, ""
}

// lastExit is the exit that a lost supervisor wrote down, or else why there is none.
func (t *Task) lastExit() (*sandbox.Exit, string) {
	if last, err := t.supervisor.LastStatus(); err == nil && last.Attempt == t.Attempt && last.Exit != nil {
		return last.Exit, ""
	}
	return nil, supervisorDied(t.supervisor.LastWords())
}
