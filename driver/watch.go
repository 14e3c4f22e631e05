package driver

import (
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// keptVerdicts is how many `gpushare status` can show.
const keptVerdicts = 50

func (t *task) startWatch() {
	t.publish()
	t.watchedFrom = time.Now()
	t.watch = t.node.watchdog.Watch(enforcer.Tenant{
		Task: t.who(), Grant: t.Grant, Pids: t.Cgroup.Pids, Kill: t.killProcesses, Chart: t.recorder().Sample,
	})
	t.publish()
}

// endWatch takes the watchdog's last word on an attempt whose processes are gone.
func (t *task) endWatch(exit sandbox.Exit) (culprit enforcer.Culprit, isVictim bool) {
	if t.watch == nil {
		return culprit, false
	}
	if t.failedOfGPUError(exit) && t.Verdict == "" {
		culprit, isVictim = t.watch.Blame(t.stopped, exit.GPUErrorAt)
	}
	t.watch.End()
	for len(t.watch.Notices) > 0 {
		// A card's trouble does not undo a success.
		if n := <-t.watch.Notices; n.Kind == enforcer.Exceeded || n.Kind != enforcer.Near && exit.Code != 0 {
			t.hear(n)
		}
	}
	t.notePeak()
	t.recorder().Ended(exit.At, exit.Code)
	t.watch = nil
	return culprit, isVictim
}

// notePeak reports whether the peak has grown.
func (t *task) notePeak() bool {
	if t.watch == nil {
		return false
	}
	u := t.watch.Usage("")
	grown := u.Measured && (t.Peak == nil || u.Peak > *t.Peak)
	if grown {
		t.Peak = &u.Peak
	}
	return grown
}

// hear acts on a notice from the watchdog, which has done any killing itself.
func (t *task) hear(n enforcer.Notice) {
	card := t.node.card(n.Card)
	var (
		kind    control.VerdictKind
		message string
	)
	switch n.Kind {
	case enforcer.Near:
		if !t.ToldNear {
			t.ToldNear = true
			t.emit(nearShare(n.Used, t.Grant.Share))
			t.save()
		}
		return
	case enforcer.Unreadable:
		kind, message = control.Unreadable, cardUnreadable(card, n)
	case enforcer.Faulty:
		kind, message = control.Fault, cardFault(card, n)
	default:
		kind, message = control.ShareExceeded, shareExceeded(card, n, t.Grant.Share, t.Job)
	}
	if !n.Stopped {
		t.emit(t.pronounce(control.Reported, message))
		return
	}
	if n.Kind == enforcer.Exceeded {
		t.node.metrics.Stopped(n.After)
	}
	if t.Verdict == "" {
		t.Verdict = t.pronounce(kind, message)
		t.save()
	}
}

func (t *task) blameOf(c enforcer.Culprit) string {
	return blame(c, t.node.card(c.Card), t.Task.Namespace)
}

// pronounce makes a verdict known to the operator, and returns the message for the task's owner.
func (t *task) pronounce(kind control.VerdictKind, message string) string {
	n, now := t.node, time.Now()
	t.log().Info("verdict", "kind", kind, "namespace", t.Task.Namespace, "attempt", t.Attempt,
		"cards", t.Grant.Cards, "share_mib", int64(t.Grant.Share), "reason", message)
	n.metrics.Verdict(kind)
	if t.wantsCard() {
		t.recorder().Verdict(now, kind, message)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.verdicts = append(n.verdicts[max(0, len(n.verdicts)+1-keptVerdicts):], control.Verdict{Task: t.who(), Time: now, Kind: kind, Message: message})
	return message
}

// emit may be called from any goroutine. Nomad may drop any event, so one that
// finds the queue full is dropped too.
func (t *task) emit(message string) {
	task := t.view.Load().Task
	select {
	case t.node.events <- nomadplugin.Event{TaskID: task.ID, AllocID: task.AllocID, TaskName: task.Name, Time: time.Now(), Message: message}:
	default:
	}
}
