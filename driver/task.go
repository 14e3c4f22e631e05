package driver

import (
	"context"
	"encoding/json"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/statefile"
)

// noExitCode is for a task that has none: it never ran, or its end was not seen.
const noExitCode = -1

// task is one start of a Nomad task. Its goroutine, live, owns the first group
// of fields. Others read its view, and steer it through the contexts.
type task struct {
	record
	status  sandbox.Status
	updates <-chan sandbox.Status
	image   image.Image
	watch   *enforcer.Watch
	// watchedFrom is when this driver began to watch the attempt.
	watchedFrom time.Time
	report      *report.Recorder

	node       *node
	key, dir   string
	supervisor *sandbox.Supervisor
	view       atomic.Pointer[view]
	granted    chan ledger.Grant
	done       chan struct{}
	destroying sync.Mutex

	// claimed ends once Nomad has the task on its disk. Until then no attempt
	// starts, as an agent that crashed would start the task again.
	claimed, stopped, killed, removed context.Context
	claim, markStopping, kill, remove context.CancelFunc
	stopSignal                        atomic.Int32
	// killAt is in Unix nanoseconds.
	killAt atomic.Int64
}

// view is a task as its goroutine last left it.
type view struct {
	record
	watch *enforcer.Watch
}

func (n *node) newTask(key string) *task {
	t := &task{node: n, key: key, dir: filepath.Join(n.tasksDir, key), granted: make(chan ledger.Grant, 1), done: make(chan struct{})}
	t.supervisor = sandbox.Attach(t.dir)
	t.claimed, t.claim = context.WithCancel(context.Background())
	t.killed, t.kill = context.WithCancel(context.Background())
	t.stopped, t.markStopping = context.WithCancel(t.killed)
	t.removed, t.remove = context.WithCancel(context.Background())
	return t
}

// live is the task's state machine. Each step returns in a new phase.
func (t *task) live() {
	t.updates = t.supervisor.Watch(t.removed)
	go t.removeIfAbandoned()
	defer context.AfterFunc(t.killed, t.insist)()

	for t.Phase != ended {
		switch t.Phase {
		case pulling:
			t.pull()
		case waiting, paused:
			t.await()
		default:
			t.attempt()
		}
	}
	// Nomad's collector must see the end of the logs before Nomad sees the end of the task.
	_ = t.supervisor.CloseLogs() // a dead supervisor has closed them
	if t.report != nil {
		t.report.Close()
		t.report = nil
	}
	close(t.done)
}

func (t *task) enter(p phase) {
	t.Phase, t.Since = p, time.Now()
	t.save()
}

// end records the exit, and only then frees the share.
func (t *task) end(exit nomadplugin.Exit) {
	t.Exit, t.Stopping = exit, t.stopped.Err() != nil
	t.enter(ended)
	t.node.release(t)
}

// fail ends a task that has no process.
func (t *task) fail(message string) { t.end(nomadplugin.Exit{Code: noExitCode, Message: message}) }

// save needs only one of its two copies to succeed.
func (t *task) save() {
	t.Revision++
	t.publish()
	if memo := t.write(); memo != nil {
		_ = t.supervisor.Remember(memo) // its death is seen through updates
	}
}

// write puts the record on disk if it can, and returns it for the supervisor.
func (t *task) write() json.RawMessage {
	memo, err := json.Marshal(t.record)
	if err == nil {
		err = statefile.Write(filepath.Join(t.dir, recordName), json.RawMessage(memo))
	}
	if err != nil {
		t.log().Warn("the task's record is only in its supervisor's memory", "error", err)
	}
	return memo
}

func (t *task) publish() { t.view.Store(&view{t.record, t.watch}) }

func (t *task) log() hclog.Logger {
	return t.node.log.With("alloc_id", t.Task.AllocID, "job", t.Task.Job, "task", t.Task.Name)
}

// recorder opens the report only for tasks that ask for a card.
func (t *task) recorder() *report.Recorder {
	if t.report == nil {
		t.report = report.Open(report.Subject{AllocDir: t.Task.AllocDir, Task: t.Task.Name, Job: t.Task.Job, Alloc: t.Task.AllocID})
	}
	return t.report
}

// wait is Nomad's, which waits only for a task that it has written down.
func (t *task) wait(ctx context.Context) error {
	t.claim()
	return t.awaitEnd(ctx)
}

func (t *task) awaitEnd(ctx context.Context) error {
	select {
	case <-t.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
