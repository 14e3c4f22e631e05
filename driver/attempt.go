package driver

import (
	"cmp"
	"errors"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	// savePeakEvery bounds what a restart of the driver forgets of a task's peak.
	savePeakEvery = 30 * time.Second
	// staleError is how long a task can outlive an out-of-memory text and still
	// have failed of it. Programs log such errors and carry on.
	staleError = 5 * time.Minute
)

// attempt leaves the running phase.
func (t *task) attempt() {
	if cards := t.node.cards(t.Grant.Cards); len(cards) > 0 {
		t.recorder().Attempt(t.Attempt, t.Since, cardNames(cards), t.Grant.Share, cards[0].Total)
		if t.watch == nil {
			t.startWatch()
		}
	}
	exit, problem := t.supervise()
	if exit == nil {
		// A launch may yet be on its way to the supervisor.
		t.killSupervisor()
		// The share stays booked for as long as a process could hold memory.
		for err := t.Cgroup.Remove(); err != nil; err = t.Cgroup.Remove() {
			t.log().Error("still waiting for the task's processes to end", "error", err)
			time.Sleep(time.Second)
		}
		exit = &sandbox.Exit{At: time.Now(), Code: noExitCode}
	}
	culprit, isVictim := t.endWatch(*exit)
	t.Stopping = t.stopped.Err() != nil

	if isVictim && t.Attempt <= t.Job.Retries && t.Verdict == "" && !t.Stopping {
		t.emit(t.pronounce(control.Rerun, retrying(t.blameOf(culprit), t.Attempt+1, t.Job.Retries+1)))
		t.Bar = ledger.Bar{}
		if culprit.Share > 0 {
			t.Bar = ledger.Bar{Lineage: lineage(culprit.Task), Until: time.Now().Add(ledger.BarFor)}
		}
		t.enter(paused)
		t.node.book(func(l *ledger.Ledger, now time.Time) { l.Rerun(t.key, t.Bar, now) })
		return
	}
	if t.wantsCard() && problem == "" && exit.StartError == "" {
		t.emit(gpuPeak(t.Peak, t.Grant.Share))
	}
	result := nomadplugin.Exit{Code: exit.Code, Signal: exit.Signal, OOMKilled: exit.OutOfRAM && exit.Code != 0}
	if result.Message = cmp.Or(t.Verdict, problem); result.Message == "" && !t.Stopping {
		result.Message = t.explain(*exit, culprit, isVictim)
	}
	t.end(result)
}

// supervise launches the attempt, unless an earlier driver has, and follows it
// to its end. It returns the exit, or else why there is none.
func (t *task) supervise() (*sandbox.Exit, string) {
	var (
		launched         bool
		claimed, stopped = t.claimed.Done(), t.stopped.Done()
		notices          <-chan enforcer.Notice
	)
	if t.watch != nil {
		notices = t.watch.Notices
	}
	if t.status.Protocol == 0 {
		// Only the supervisor knows whether the attempt has been launched.
		var alive bool
		if t.status, alive = <-t.updates; !alive {
			return t.lastExit()
		}
	}
	peaks := time.NewTicker(savePeakEvery)
	defer peaks.Stop()
	for t.status.Attempt != t.Attempt || t.status.Exit == nil {
		launched = launched || t.status.Attempt == t.Attempt
		select {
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
			t.hear(notice)
		case <-stopped:
			if !launched {
				return nil, stoppedUnstarted(t.Attempt - 1)
			}
			// After a restart of the driver, the signal has been sent already.
			if stopped = nil; !t.Stopping {
				t.Stopping, t.KillAt = true, time.Unix(0, t.killAt.Load())
				t.save()
				_ = t.supervisor.Signal(t.signalToStop()) // the kill follows in any case
			}
		case <-peaks.C:
			if t.notePeak() {
				t.save()
			}
		}
	}
	return t.status.Exit, ""
}

// lastExit is the exit that a lost supervisor wrote down, or else why there is none.
func (t *task) lastExit() (*sandbox.Exit, string) {
	if last, err := t.supervisor.LastStatus(); err == nil && last.Attempt == t.Attempt && last.Exit != nil {
		return last.Exit, ""
	}
	return nil, supervisorDied(t.supervisor.LastWords())
}

// explain gives the exit message of an attempt that ended by itself.
func (t *task) explain(exit sandbox.Exit, culprit enforcer.Culprit, isVictim bool) string {
	switch {
	case exit.StartError != "":
		return couldNotStart(exit.StartError)
	case exit.TimedOut:
		return t.pronounce(control.TimeLimit, timeLimit(t.Job.TimeLimit))
	case exit.Code == 0:
		return ""
	case isVictim:
		return t.pronounce(control.OutOfMemory, outOfRetries(t.blameOf(culprit), t.Job.Retries))
	case t.failedOfGPUError(exit) && exit.GPUErrorAt.Before(t.watchedFrom):
		return t.pronounce(control.OutOfMemory, outOfMemoryUnwatched(t.Grant.Share))
	case t.failedOfGPUError(exit):
		return t.pronounce(control.OutOfMemory, shareTooSmall(t.Grant, t.Peak, t.Job))
	case exit.OutOfRAM:
		return outOfRAM(t.limits().Memory)
	default:
		return crashed(exit.Code)
	}
}

func (t *task) failedOfGPUError(exit sandbox.Exit) bool {
	killedOtherwise := exit.TimedOut || exit.OutOfRAM && exit.Code == 128+int(syscall.SIGKILL)
	return t.wantsCard() && exit.Code != 0 && exit.At.Sub(exit.GPUErrorAt) < staleError && !killedOtherwise
}
