package node

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// noExitCode is for a task that has none: it never ran, or its end was not seen.
const noExitCode = -1

// Task is one start of a Nomad task. Its goroutine, run, owns the first group
// of fields. Others read its view, and steer it through the contexts.
type Task struct {
	record
	status  sandbox.Status
	updates <-chan sandbox.Status
	image   image.Image
	watch   *enforcer.Watch
	// killer carries out the watchdog's orders for this attempt.
	killer *killer
	// readings are the watchdog's, for this attempt's limiter.
	readings chan limiter.Reading
	// watchedFrom is since when the attempt has been watched without a break.
	watchedFrom time.Time
	// restoredAt is when this process took the task over, and zero if it started it.
	restoredAt time.Time
	report     Report
	// asService is what the ledger was last told of an awake service.
	asService ledger.Service
	// endedBy is the verdict that ends the task, if one does.
	endedBy control.VerdictKind
	// mendedAt is when it last told a mend.
	mendedAt time.Time

	node       *Node
	key, dir   string
	supervisor Supervisor
	// saved is the last view that a new driver would find.
	view, saved atomic.Pointer[view]
	granted     chan ledger.Admission
	yields      chan ledger.Yield
	waits       chan wait
	// pulled is how much of its image is here, and the whole size.
	pulled     atomic.Pointer[[2]size.MiB]
	done       chan struct{}
	destroying sync.Mutex

	sending       sync.Mutex
	holdingEvents bool
	unsent        []news

	// claimed ends once Nomad has the task on its disk. Until then no attempt
	// starts, as an agent that crashed would start the task again.
	claimed, stopped, killed, removed context.Context
	claim, markStopping, kill, remove context.CancelFunc
	// deadlocked ends when the task must stop waiting, so that others can start.
	deadlocked context.Context
	giveWay    context.CancelFunc
	stopSignal atomic.Int32
	// killAt is in Unix nanoseconds.
	killAt atomic.Int64
}

// view is a task as its goroutine last left it.
type view struct {
	record
	watch  *enforcer.Watch
	report Report
}

func (n *Node) newTask(key string) *Task {
	t := &Task{node: n, key: key, dir: filepath.Join(n.tasksDir, key), granted: make(chan ledger.Admission, 1), yields: make(chan ledger.Yield, 1), waits: make(chan wait), done: make(chan struct{})}
	t.supervisor = n.host.Supervisor(t.dir)
	t.claimed, t.claim = context.WithCancel(context.Background())
	t.killed, t.kill = context.WithCancel(context.Background())
	t.stopped, t.markStopping = context.WithCancel(t.killed)
	t.removed, t.remove = context.WithCancel(n.ctx)
	t.deadlocked, t.giveWay = context.WithCancel(context.Background())
	return t
}

// save needs only one of its two copies to succeed.
func (t *Task) save() {
	t.meter()
	t.Revision++
	v := t.publish()
	if memo := t.write(); memo != nil {
		// Its death is seen through updates.
		if err := t.supervisor.Remember(memo); errors.Is(err, os.ErrDeadlineExceeded) {
			t.log().Warn("the task's supervisor does not answer", "error", err)
		}
	}
	t.saved.Store(v)
}

// write puts the record on disk if it can, and returns it for the supervisor.
func (t *Task) write() json.RawMessage {
	memo, err := json.Marshal(t.record)
	if err == nil {
		err = t.node.host.WriteFile(filepath.Join(t.dir, recordName), json.RawMessage(memo))
	}
	if err != nil {
		// A copy that is out of date must not be taken for the record.
		_ = os.Remove(filepath.Join(t.dir, recordName))
		t.log().Warn("the task's record is only in its supervisor's memory", "error", err)
	}
	return memo
}

func (t *Task) publish() *view {
	v := &view{t.record, t.watch, t.report}
	t.view.Store(v)
	return v
}

func (t *Task) log() hclog.Logger {
	return t.node.log.With("alloc_id", t.Task.AllocID, "job", t.Task.Job, "task", t.Task.Name)
}

// cgroup may be called from any goroutine.
func (t *Task) cgroup() Cgroup { return t.node.host.Cgroup(t.view.Load().Cgroup) }

// recorder opens the report only for tasks that ask for a card.
func (t *Task) recorder() Report {
	if t.report == nil {
		t.report = t.node.host.OpenReport(report.Subject{AllocDir: t.Task.AllocDir, Task: t.Task.Name, Job: t.Task.Job, Alloc: t.Task.AllocID, Started: t.Started})
	}
	return t.report
}

func (t *Task) closeReport() {
	switch {
	case t.report == nil:
	case t.Phase == ended:
		t.report.Finish(t.now(t.view.Load(), wait{}))
	default:
		t.report.Close()
	}
	t.report = nil
}

func (t *Task) awaitEnd(ctx context.Context) error {
	select {
	case <-t.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
