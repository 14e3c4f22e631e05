// Package report keeps gpu-reports/<task>.json and .png in an allocation's
// folder, where Nomad's Files tab shows them.
//
// A report is never worth failing a task for, so nothing here returns an
// error: trouble goes to hclog's default logger.
package report

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// eventDelay lets a verdict, an exit and a rerun share one write.
	eventDelay = time.Second
	// Readings alone are written after half of the task's age, within
	// these bounds. The upper one is the most that a killed driver loses.
	minDelay, maxDelay = 2 * time.Second, 30 * time.Second
)

// Subject names the task that a report is about.
type Subject struct {
	// AllocDir is the allocation's top folder.
	AllocDir         string
	Task, Job, Alloc string
}

// Recorder collects one task's history. Its methods are safe for concurrent
// use, and only Close waits for the disk. A task has one Recorder at a time.
type Recorder struct {
	files files

	saving sync.Mutex // held across a write, and taken before mu
	warned bool

	mu      sync.Mutex
	history history
	timer   *time.Timer // set while there are unsaved changes
	due     time.Time
	urgent  bool // the next chart has news that someone is waiting for
	closed  bool
}

// Open continues the task's report, or begins one if there is none to read.
func Open(s Subject) *Recorder {
	r := &Recorder{files: filesOf(s)}
	var err error
	if r.history, err = r.files.load(); err != nil {
		r.history = newHistory(s)
	}
	return r
}

// Attempt notes that an attempt started. Repeating the latest call, with the
// same number and time, changes nothing.
func (r *Recorder) Attempt(number int, at time.Time, cards []string, share, cardTotal size.MiB) {
	a := attempt{Number: number, Started: at.UTC(), Cards: append([]string{}, cards...), Share: share, CardTotal: cardTotal}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.begin(a)
	r.saveWithin(eventDelay)
}

// Sample notes the task's use of its card, and everything else's. Time without
// samples is shown as not measured.
func (r *Recorder) Sample(at time.Time, own, others size.MiB) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.sample(at, own, others)
	r.saveWithin(min(max(at.Sub(r.history.From)/2, minDelay), maxDelay))
}

// Verdict notes a decision, with the sentence that the task's owner saw.
func (r *Recorder) Verdict(at time.Time, kind control.VerdictKind, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.judge(verdict{Time: at.UTC(), Kind: kind, Message: clip(message)})
	r.urgent = true
	r.saveWithin(eventDelay)
}

// Ended notes the end of the current attempt, unless it has ended already.
func (r *Recorder) Ended(at time.Time, exitCode int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.end(at, exitCode)
	r.saveWithin(eventDelay)
}

// Close writes the JSON file and queues the chart. Later calls write nothing.
func (r *Recorder) Close() { r.save(true) }

// saveWithin needs r.mu.
func (r *Recorder) saveWithin(delay time.Duration) {
	due := time.Now().Add(delay)
	switch {
	case r.closed:
	case r.timer == nil:
		r.timer, r.due = time.AfterFunc(delay, func() { r.save(false) }), due
	case due.Before(r.due):
		r.timer.Reset(delay)
		r.due = due
	}
}

func (r *Recorder) save(final bool) {
	r.saving.Lock()
	defer r.saving.Unlock()

	r.mu.Lock()
	if r.closed {
		r.mu.Unlock()
		return
	}
	if r.timer != nil {
		r.timer.Stop()
	}
	h, urgent := r.history, r.urgent || final
	h.Attempts, h.Verdicts, h.Points = slices.Clone(h.Attempts), slices.Clone(h.Verdicts), slices.Clone(h.Points)
	r.timer, r.urgent, r.closed = nil, false, final
	r.mu.Unlock()

	if err := r.files.store(h); err == nil {
		charts.add(r.files, urgent)
	} else if !r.warned {
		r.warned = true
		r.files.warn(err)
	}
}

func (f files) warn(err error) {
	hclog.Default().Warn("cannot write a GPU report", "alloc_dir", f.allocDir, "report", f.name, "error", err)
}
