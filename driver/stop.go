package driver

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"
)

const (
	// insistEvery is how soon a kill reaches an attempt that was being launched.
	insistEvery = 200 * time.Millisecond
	// claimWithin is how long Nomad has to ask for a task. It does so within
	// seconds, unless it has lost the task.
	claimWithin = 5 * time.Minute
	// keptExits is far more tasks than end in the moment before an agent's crash.
	keptExits = 64
)

// stop signals the task, and kills it after the timeout. Signal 0 is the task's default.
func (t *task) stop(ctx context.Context, signal syscall.Signal, timeout time.Duration) error {
	t.stopSignal.Store(int32(signal))
	t.stopBy(time.Now().Add(timeout))
	return t.awaitEnd(ctx)
}

func (t *task) stopBy(killAt time.Time) {
	t.killAt.Store(killAt.UnixNano())
	t.markStopping()
	time.AfterFunc(time.Until(killAt), t.kill)
}

// insist kills until the task has ended. It runs beside the task's goroutine,
// which may be waiting for a frozen supervisor.
func (t *task) insist() {
	for {
		t.killProcesses()
		select {
		case <-t.done:
			return
		case <-time.After(insistEvery):
		}
		if _, answered := t.supervisor.Status(answerWithin); !answered {
			t.killSupervisor()
		}
	}
}

// killProcesses may be called from any goroutine.
func (t *task) killProcesses() {
	if err := t.view.Load().Cgroup.Kill(); err != nil {
		t.node.log.Error("could not kill a task", "task", t.key, "error", err)
	}
}

func (t *task) killSupervisor() {
	if err := t.supervisor.Kill(); err != nil {
		t.node.log.Error("could not kill a supervisor", "task", t.key, "error", err)
	}
}

// destroy kills the task if need be, and removes all that the host has of it.
func (t *task) destroy(ctx context.Context) error {
	t.kill()
	if err := t.awaitEnd(ctx); err != nil {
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
	t.node.forget(t)
	return nil
}

// forget keeps the last few tasks that ended by themselves. Nomad destroys a
// task before it writes down its end, so an agent killed in between asks for
// it again, and would rerun a task that it is not given.
func (n *node) forget(t *task) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if t.Stopping || t.claimed.Err() == nil {
		delete(n.tasks, t.key)
		return
	}
	if n.destroyed = append(n.destroyed, t.key); len(n.destroyed) > keptExits {
		delete(n.tasks, n.destroyed[0])
		n.destroyed = n.destroyed[1:]
	}
}

// removeIfAbandoned destroys a task that Nomad does not ask for: in the end,
// or as soon as Nomad has deleted its allocation.
func (t *task) removeIfAbandoned() {
	allocDir := t.view.Load().Task.AllocDir
	for deadline := time.Now().Add(claimWithin); time.Now().Before(deadline); {
		select {
		case <-t.claimed.Done():
			return
		case <-t.removed.Done():
			return
		case <-time.After(time.Second):
		}
		if _, err := os.Stat(allocDir); allocDir != "" && errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	t.node.log.Warn("removing a task that Nomad has not asked for", "task", t.key)
	if err := t.destroy(context.Background()); err != nil {
		t.node.log.Error("could not remove a task", "task", t.key, "error", err)
	}
}
