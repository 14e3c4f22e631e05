package driver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// start refuses what can be known to fail, and leaves all waiting to the task's goroutine.
func (n *node) start(nomadTask nomadplugin.Task, config nomadplugin.Config) error {
	n.starting.Lock()
	defer n.starting.Unlock()
	t := n.newTask(keyOf(nomadTask.ID))
	t.Task = nomadTask
	if already, err := n.makeWayFor(t); already || err != nil {
		return err
	}
	var err error
	if t.record, err = n.newRecord(nomadTask, config); err != nil {
		return err
	}
	if err := t.spawn(); err != nil {
		return nomadplugin.Recoverable(errors.Join(fmt.Errorf("starting the task's supervisor: %w", err), t.supervisor.Remove()))
	}
	t.publish()
	n.mu.Lock()
	n.tasks[t.key] = t
	n.mu.Unlock()
	if t.Phase == waiting {
		// Here rather than in its goroutine, so that the queue has the order of the starts.
		t.enqueue()
	}
	go t.live()
	return nil
}

// makeWayFor finds the task if this start is a repeat. It removes an earlier
// start of the same task that Nomad has lost, which must not run beside this one.
func (n *node) makeWayFor(t *task) (already bool, err error) {
	for _, other := range n.allTasks() {
		v := other.view.Load()
		// A start that Nomad never heard back from has run nothing, and may be half done.
		if other.key == t.key && (v.Attempt > 0 || other.claimed.Err() != nil) {
			return true, nil
		}
		if other.key == t.key || lineage(v.who()) == lineage(t.who()) {
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			err := other.destroy(ctx)
			cancel()
			if err != nil {
				return false, nomadplugin.Recoverable(fmt.Errorf("removing an earlier start of this task: %w", err))
			}
		}
	}
	return false, nil
}

func (n *node) allTasks() []*task {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.tasks))
}

func (n *node) newRecord(nomadTask nomadplugin.Task, config nomadplugin.Config) (record, error) {
	now := time.Now()
	r := record{
		Version: formatVersion, Task: nomadTask, Cgroup: sandbox.TaskCgroup(keyOf(nomadTask.ID), nomadTask.CgroupPath),
		Phase: waiting, Started: now, Since: now, Arrived: now,
	}
	var block jobBlock
	if err := config.Decode(&block); err != nil {
		return r, err
	}
	devices, err := fingerprint.Reservations(nomadTask.DeviceEnv)
	if err != nil {
		return r, err
	}
	if r.Job, err = block.read(devices); err != nil {
		return r, err
	}
	if !n.config.allowHostNetwork && !r.Job.NoNetwork && nomadTask.Network.Namespace == "" {
		return r, errHostNetwork
	}
	if r.User, err = n.config.userOf(nomadTask); err != nil {
		return r, err
	}
	var clamped string
	if r.Job.Request, clamped, err = n.fit(r.Job); clamped != "" {
		r.Remarks = append(r.Remarks, clamped)
	}
	if r.Job.Image != "" {
		r.Phase = pulling
	}
	return r, err
}

func (t *task) spawn() error {
	if err := os.Mkdir(t.dir, 0o700); err != nil {
		return err
	}
	return t.supervisor.Start(sandbox.Task{
		AllocDir: t.Task.AllocDir, Name: t.Task.Name, Stdout: t.Task.Stdout, Stderr: t.Task.Stderr, Memo: t.write(),
	})
}
