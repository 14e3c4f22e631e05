package driver

import (
	"context"
	"encoding/json"
	"errors"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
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

	// claimed ends once Nomad is known to have the task. Until then no attempt
	// starts, as Nomad might start the task again.
	claimed, stopped, killed, removed context.Context
	claim, markStopping, kill, remove context.CancelFunc
	stopSignal                        atomic.Int32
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

func (t *task) connect() { t.updates = t.supervisor.Watch(t.removed) }

// live is the task's state machine. Each step returns in a new phase.
func (t *task) live() {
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
	}
	close(t.done)
}

func (t *task) enter(p phase) {
	t.Phase, t.Since = p, time.Now()
	t.save()
}

// end records the exit, and only then frees the share.
func (t *task) end(exit nomadplugin.Exit) {
	t.Exit = exit
	t.enter(ended)
	t.node.book(func(l *ledger.Ledger, now time.Time) { l.Remove(t.key, now) })
}

// fail ends a task that has no process.
func (t *task) fail(message string) { t.end(nomadplugin.Exit{Code: noExitCode, Message: message}) }

// save needs only one of its two copies to succeed.
func (t *task) save() {
	t.publish()
	memo, err := json.Marshal(t.record)
	if err == nil {
		err = errors.Join(t.supervisor.Remember(memo), statefile.Write(filepath.Join(t.dir, recordName), json.RawMessage(memo)))
	}
	if err != nil {
		t.log().Warn("a copy of the task's record is out of date", "error", err)
	}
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

// stop signals the task, and kills it after the timeout. Signal 0 is the task's default.
func (t *task) stop(ctx context.Context, signal syscall.Signal, timeout time.Duration) error {
	t.stopSignal.Store(int32(signal))
	t.markStopping()
	time.AfterFunc(timeout, t.kill)
	return t.wait(ctx)
}

func (t *task) wait(ctx context.Context) error {
	select {
	case <-t.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// destroy kills the task if need be, and removes all that the driver has of it.
func (t *task) destroy(ctx context.Context) error {
	t.kill()
	if err := t.wait(ctx); err != nil {
		return err
	}
	t.destroying.Lock()
	defer t.destroying.Unlock()
	if t.removed.Err() != nil {
		return nil
	}
	if err := errors.Join(t.Cgroup.Remove(), t.supervisor.Remove()); err != nil {
		return err
	}
	t.remove()
	t.node.images.Release(t.key)
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	delete(t.node.tasks, t.key)
	return nil
}
