package node

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/gpushare/gpushare/internal/jobspec"
)

const (
	// claimWithin is how long Nomad has to ask for a task. It does so within
	// seconds, unless it has lost the task.
	claimWithin = 5 * time.Minute
	// claimLostWithin is for a task whose record is lost. It has no process, and most likely never started.
	claimLostWithin = 30 * time.Second
	// keptExits is far more tasks than end in the moment before an agent's crash.
	keptExits = 64
)

// Stop signals the task, and kills it after the timeout. With no name it sends the task's default signal.
func (t *Task) Stop(ctx context.Context, signalName string, timeout time.Duration) error {
	signal, err := jobspec.ParseSignal(signalName)
	if err != nil && signalName != "" {
		// A task must stop even if its kill_signal is misspelt.
		t.event(unknownKillSignal(err))
	}
	t.stopSignal.Store(int32(signal))
	t.stopBy(time.Now().Add(timeout))
	return t.awaitEnd(ctx)
}

func (t *Task) stopBy(killAt time.Time) {
	t.killAt.Store(killAt.UnixNano())
	t.markStopping()
	time.AfterFunc(time.Until(killAt), t.kill)
}

func (t *Task) killSupervisor() {
	if err := t.supervisor.Kill(); err != nil {
		t.node.log.Error("could not kill a supervisor", "task", t.key, "error", err)
	}
}

// Destroy kills the task if need be, and removes all that the host has of it.
func (t *Task) Destroy(ctx context.Context) error {
	t.kill()
	if err := t.awaitEnd(ctx); err != nil {
		return err
	}
	t.destroying.Lock()
	defer t.destroying.Unlock()
	if t.removed.Err() != nil {
		return nil
	}
	if err := t.cgroup().Remove(); err != nil {
		return err
	}
	if err := t.supervisor.Remove(); err != nil {
		// As on a read-only disk. The next driver finds the folder, and removes it then.
		t.node.log.Warn("could not remove all of an ended task", "task", t.key, "error", err)
	}
	t.remove()
	if t.node.images != nil {
		t.node.images.Release(t.key)
	}
	t.node.forget(t)
	return nil
}

// forget keeps the last few tasks that ended by themselves. Nomad destroys a
// task before it writes down its end, so an agent killed in between asks for
// it again, and would rerun a task that it is not given.
func (n *Node) forget(t *Task) {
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
func (t *Task) removeIfAbandoned() {
	allocDir, patience := t.view.Load().Task.AllocDir, claimWithin
	if t.view.Load().Task.ID == "" {
		patience = claimLostWithin
	}
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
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
	if err := t.Destroy(t.node.ctx); err != nil {
		t.node.log.Error("could not remove a task", "task", t.key, "error", err)
	}
}
