package node

import (
	"cmp"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/usage"
)

// Each save of a task first counts the time since the last one, as spent on what
// the task was doing then. So usage needs to know nothing of how a task moves between its phases.

// Usage is `gpushare usage`.
func (n *Node) Usage(q usage.Query) (usage.Report, error) {
	report, err := n.usage.Report(q)
	for _, c := range n.layout.Load().Cards {
		for i := range report.Rows {
			if report.Rows[i].Card == c.UUID {
				report.Rows[i].CardIndex = &c.Index
			}
		}
	}
	return report, err
}

func (n *Node) newUsageStore() *usage.Store {
	return usage.New(usage.Options{StateDir: n.config.StateDir, Retention: n.config.UsageRetention, Live: n.liveRuns, Note: n.inventory.Note})
}

func (n *Node) liveRuns() (runs []usage.Record) {
	now := time.Now()
	for _, t := range n.allTasks() {
		if v := t.view.Load(); v.wantsCard() {
			runs = append(runs, v.asRun(now))
		}
	}
	for _, g := range n.allGuests() {
		if r := g.saved.Load(); !r.Ended {
			runs = append(runs, r.asRun(g.watches, now))
		}
	}
	return runs
}

// recordRun may be repeated, by this process or the next.
func (n *Node) recordRun(r usage.Record) {
	err := n.host.WriteFile(usage.SlipPath(n.config.StateDir, r), r)
	if n.usage.Add(r); err != nil {
		n.usage.Hurry() // on a full disk, the store may still have room within its file
	}
}

// untilNextSave is short for a young attempt, whose last saved reading may say nothing of its use.
func untilNextSave(age time.Duration) time.Duration { return min(max(age, time.Second), savePeakEvery) }

// holdings takes a nil watch for an attempt that is not watched yet.
func holdings(grant ledger.Grant, watch *enforcer.Watch, until time.Time) (all []usage.Holding) {
	for _, uuid := range grant.Cards {
		h := usage.Holding{UUID: uuid, Share: grant.Share}
		if watch != nil {
			h.Reading = usage.Reading(watch.Integral(uuid, until))
		}
		all = append(all, h)
	}
	return all
}

// highestPeak is nil if neither the earlier figure nor any watch was measured.
func highestPeak(peak *size.MiB, watches ...*enforcer.Watch) *size.MiB {
	for _, w := range watches {
		if w == nil {
			continue
		}
		if u := w.Usage(""); u.Measured && (peak == nil || u.Peak > *peak) {
			peak = &u.Peak
		}
	}
	return peak
}

// usageJob is the job that a task's runs count under.
func (r *record) usageJob() string { return cmp.Or(r.Task.ParentID, r.Task.JobID, r.Task.Job) }

// meter begins each save.
func (t *Task) meter() {
	before, until := t.view.Load(), time.Now()
	if !t.wantsCard() || before.Phase == ended {
		return
	}
	if exit := t.status.Exit; before.Phase == running && t.status.Attempt == before.Attempt && exit != nil {
		until = exit.At // there may have been no driver since
	}
	if t.Meter = before.metered(until); t.Phase == ended {
		t.Outcome = t.outcome()
		// At once, so that its peak is known before its share goes to another.
		t.node.usage.Add((&view{record: t.record}).asRun(until))
	}
}

// recordRun is for a task that has ended, perhaps under an earlier driver.
func (t *Task) recordRun() {
	if t.wantsCard() {
		t.node.recordRun(t.view.Load().asRun(time.Now()))
	}
}

// withdrawRun is for a start that has run nothing, and that Nomad now repeats.
func (t *Task) withdrawRun() {
	if v := t.view.Load(); v.wantsCard() {
		r := v.asRun(time.Now())
		r.Outcome = usage.Withdrawn
		t.node.recordRun(r)
	}
}

func (t *Task) outcome() usage.Outcome {
	switch {
	case t.Order != nil && t.Order.Kind == enforcer.Exceeded && t.Exit.Code != 0:
		return usage.ShareExceeded
	case t.endedBy == control.OutOfMemory:
		return usage.OutOfMemory
	case t.endedBy == control.WaitedTooLong:
		return usage.WaitedTooLong
	case t.Stopping:
		return usage.Stopped
	case t.Exit.Code == 0 && t.Exit.Message == "":
		return usage.Succeeded
	}
	return usage.Failed
}

func (v *view) metered(until time.Time) usage.Meter {
	m := v.Meter
	m.At = cmp.Or(m.At, v.Since)
	switch v.Phase {
	case ended:
		return m
	case running:
		return m.Advance(until, usage.Activity{Holds: holdings(v.Grant, v.watch, until)})
	}
	return m.Advance(until, usage.Activity{Waiting: v.Phase == waiting || v.Phase == rerunning})
}

func (v *view) asRun(until time.Time) usage.Record {
	m := v.metered(until)
	r := usage.Record{
		Key: usage.KeyOf(v.Task.ID, v.Started), Namespace: v.Task.Namespace, Job: v.usageJob(),
		Task: v.Task.Name, Owner: cmp.Or(v.Job.Owner, v.Task.Namespace), Until: m.At, Spans: m.Spans,
		Share: v.Grant.Share, Peak: highestPeak(v.Peak, v.watch), Yields: v.Yields, Busy: m.Busy(), Pause: m.Work.Pause,
	}
	if v.Phase == ended {
		r.Outcome = cmp.Or(v.Outcome, usage.Ended) // an earlier release wrote none
	}
	for _, d := range v.Job.Devices {
		r.Devices = max(r.Devices, d.Count)
	}
	return r
}

// seen notes that the guest still runs. It is counted no further than that, since it may have ended in a reboot long ago.
func (g *Guest) seen() {
	saved := cmp.Or(g.Meter.At, g.Since)
	if g.seenAt = time.Now(); g.seenAt.Sub(saved) >= untilNextSave(saved.Sub(g.Since)) {
		g.save()
	}
}

// meter begins each save. An end is recorded before it is saved, as no driver looks at the guest again after that.
func (g *Guest) meter() {
	if g.watches == nil {
		return // it had ended before this process began
	}
	g.Meter, g.Peak = g.metered(g.watches, g.seenAt), highestPeak(g.Peak, g.watches...)
	if g.Ended {
		g.node.recordRun(g.asRun(g.watches, g.seenAt))
	}
}

func (r guestRecord) metered(watches []*enforcer.Watch, until time.Time) usage.Meter {
	var doing usage.Activity
	for _, w := range watches {
		doing.Holds = append(doing.Holds, holdings(w.Grant, w, until)...)
	}
	r.Meter.At = cmp.Or(r.Meter.At, r.Since)
	return r.Meter.Advance(until, doing)
}

func (r guestRecord) asRun(watches []*enforcer.Watch, until time.Time) usage.Record {
	m, task := r.metered(watches, until), r.Task
	run := usage.Record{
		Key: usage.KeyOf(r.key(), r.Since), Namespace: task.Namespace, Job: cmp.Or(task.ParentID, task.JobID, task.Job),
		Task: task.Name, Owner: task.Namespace, Until: m.At, Spans: m.Spans, Peak: highestPeak(r.Peak, watches...),
		Busy: m.Busy(), Pause: m.Work.Pause,
	}
	for _, grant := range grantsOf(r.Reservations) {
		run.Share = max(run.Share, grant.Share)
	}
	for _, e := range r.Reservations {
		run.Devices = max(run.Devices, len(e.Instances))
	}
	if r.Ended {
		if run.Outcome = usage.Ended; r.Order != nil {
			run.Outcome = usage.ShareExceeded
		}
	}
	return run
}
