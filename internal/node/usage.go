package node

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/usage"
)

// readWithin is how long a client has to read an answer. It is told at each tellAgainEvery, as Nomad may drop an event.
const readWithin, tellAgainEvery = 30 * time.Second, 3 * time.Second

// Each save of a task first counts the time since the last one, as spent on what
// the task was doing then. So usage needs to know nothing of how a task moves between its phases.

// Usage is `gpushare usage`.
func (n *Node) Usage(q usage.Query) (usage.Report, error) { return n.usage.Report(q) }

// AnswerUsage is this node's part of `gpushare usage -cluster`. It leaves the answer in the task's allocation,
// and then waits for the context's end or for readWithin, since Nomad may remove an allocation as it ends.
func (n *Node) AnswerUsage(ctx context.Context, t nomadplugin.Task, q usage.Query) error {
	readers := n.config.UsageReaders
	answer, err := n.usage.Answer(ctx, q, t.Namespace, slices.Contains(readers, t.Namespace) || slices.Contains(readers, "*"))
	if err != nil {
		return err
	}
	if err := report.Leave(t.AllocDir, usage.AnswerFile, answer); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, readWithin)
	defer cancel()
	for again := time.Tick(tellAgainEvery); ctx.Err() == nil; {
		send(n.events, t, news{Time: time.Now(), Message: usage.Answered})
		select {
		case <-again:
		case <-ctx.Done():
		}
	}
	return nil
}

func (n *Node) newUsageStore() *usage.Store {
	return usage.New(usage.Options{
		StateDir: n.config.StateDir, Retention: n.config.UsageRetention, Live: n.liveRuns, CardIndexes: n.cardIndexes, Note: n.inventory.Note,
	})
}

func (n *Node) cardIndexes() map[string]int {
	indexes := map[string]int{}
	for _, c := range n.layout.Load().Cards {
		indexes[c.UUID] = c.Index
	}
	return indexes
}

func (n *Node) liveRuns() (runs []usage.Record) {
	now := time.Now()
	for _, t := range n.allTenants() {
		if v := t.view.Load(); v.wantsCard() && (v.Phase != ended || t.driver == "") {
			runs = append(runs, v.asRun(now))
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

// peak is nil if neither an earlier attempt nor this one was measured.
func (v *state) peak() *size.MiB {
	peak := v.Peak
	for _, w := range v.watches {
		if u := w.Usage(""); u.Measured && (peak == nil || u.Peak > *peak) {
			peak = &u.Peak
		}
	}
	return peak
}

// usageJob is the job that a task's runs count under.
func (r *record) usageJob() string { return cmp.Or(r.Task.ParentID, r.Task.JobID, r.Task.Job) }

// meter begins each save.
func (t *tenant) meter(until time.Time) {
	before := t.view.Load()
	if !t.wantsCard() || before.Phase == ended {
		return
	}
	if t.Meter, t.Peak = before.metered(until), t.peak(); t.Phase == ended {
		// At once, so that its peak is known before its share goes to another.
		t.node.usage.Add(t.publish().asRun(until))
	}
}

// recordRun is for a tenant that has ended, perhaps under an earlier driver.
func (t *tenant) recordRun() {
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

func (v *state) metered(until time.Time) usage.Meter {
	m := v.Meter
	m.At = cmp.Or(m.At, v.Since)
	switch v.Phase {
	case ended:
		return m
	case running:
		var doing usage.Activity
		for i, grant := range v.grants() {
			for _, uuid := range grant.Cards {
				h := usage.Holding{UUID: uuid, Share: grant.Share}
				if v.watches != nil {
					h.Reading = usage.Reading(v.watches[i].Integral(uuid, until))
				}
				doing.Holds = append(doing.Holds, h)
			}
		}
		return m.Advance(until, doing)
	}
	return m.Advance(until, usage.Activity{Waiting: v.Phase == waiting || v.Phase == rerunning})
}

func (v *state) asRun(until time.Time) usage.Record {
	m := v.metered(until)
	r := usage.Record{
		Key: usage.KeyOf(v.Task.ID, v.Started), Namespace: v.Task.Namespace, Job: v.usageJob(),
		Task: v.Task.Name, Owner: v.owner(), Until: m.At, Spans: m.Spans,
		Share: v.Grant.Share, Peak: v.peak(), Yields: v.Yields, Busy: m.Busy(), Pause: m.Work.Pause,
	}
	if v.Phase == ended {
		r.Outcome = cmp.Or(v.Outcome, usage.Ended) // an earlier release wrote none
	}
	for _, d := range v.Job.Devices {
		r.Devices = max(r.Devices, d.Count)
	}
	return r
}
