package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	// replaceWithin is how long a repeated start waits for the half-done one to go.
	replaceWithin = 3 * time.Second
	// listenWithin is how long a start waits for a new supervisor to open a service's port.
	listenWithin = 3 * time.Second
)

// Start refuses what can be known to fail, and leaves all waiting to the task's goroutine.
func (n *Node) Start(nomadTask nomadplugin.Task, job Job) error {
	if err := unpackFiles(nomadTask, job.Session.Files); err != nil {
		return errUnpacking(err)
	}
	job.Session.Files = nil
	t, err := n.addTask(nomadTask, job)
	if t == nil {
		return err
	}
	opened := t.openPortEarly()
	go t.run()
	go t.removeIfAbandoned()
	go n.adjustGuard()
	select {
	case <-opened: // await reports a failure, as only then has an earlier start let go of the port
	case <-time.After(listenWithin):
	}
	return nil
}

// addTask returns no task if the start is refused, or is a repeat.
func (n *Node) addTask(nomadTask nomadplugin.Task, job Job) (*Task, error) {
	t := n.newTask(keyOf(nomadTask.ID))
	n.starting.Lock()
	defer n.starting.Unlock()
	var refusal error
	t.record, refusal = n.newRecord(nomadTask, job)
	if already, err := n.makeWayFor(t); already || err != nil {
		return nil, err
	}
	if refusal != nil {
		return nil, refusal
	}
	t.Arrived = n.placeInQueue(t)
	t.publish()
	if err := t.spawn(); err != nil {
		n.inventory.CheckStateDir()
		return nil, nomadplugin.Recoverable(errors.Join(fmt.Errorf("starting the task's supervisor: %w", err), t.supervisor.Remove()))
	}
	t.saved.Store(t.publish())
	// Here rather than in its goroutine, so that the queue has the order of the starts.
	n.changeLedger(func(*ledger.Ledger, time.Time) {
		n.tasks[t.key] = t
		n.claim(&t.tenant)
	})
	return t, nil
}

// makeWayFor finds the task if this start is a repeat. It kills an earlier start
// of the same task that Nomad has lost, which must not run beside this one.
func (n *Node) makeWayFor(t *Task) (already bool, err error) {
	if n.unfit != nil {
		return false, nomadplugin.Recoverable(n.unfit)
	}
	for _, other := range n.allTasks() {
		switch v := other.view.Load(); {
		case other.key == t.key && (v.Attempt > 0 || other.claimed.Err() != nil):
			return true, nil
		case other.key == t.key:
			// A start that Nomad never heard back from has run nothing, and may be half done.
			if err := other.withdraw(); err != nil {
				return false, nomadplugin.Recoverable(fmt.Errorf("removing an earlier start of this task: %w", err))
			}
		case v.who().Lineage() == t.who().Lineage() && v.GaveWay:
			// A restart would wait beside the same sidecar. A refusal ends the allocation, and so the sidecar.
			return false, errors.New(gaveWay)
		case v.who().Lineage() == t.who().Lineage():
			other.kill()
		}
	}
	return false, nil
}

// withdraw removes the task last, so that a driver that dies meanwhile leaves the next one to do it all again.
func (t *Task) withdraw() error {
	ctx, cancel := context.WithTimeout(context.Background(), replaceWithin)
	defer cancel()
	t.kill()
	if err := t.awaitEnd(ctx); err != nil {
		return err
	}
	t.withdrawRun()
	return t.Destroy(ctx)
}

// removeEarlierStarts returns once those that makeWayFor killed are gone.
func (t *Task) removeEarlierStarts() error {
	for _, other := range t.node.allTasks() {
		if v := other.view.Load(); v.who().Lineage() == t.who().Lineage() && v.Started.Before(t.Started) {
			if err := other.Destroy(t.stopped); err != nil {
				return fmt.Errorf("removing an earlier start of this task: %w", err)
			}
		}
	}
	return nil
}

func (n *Node) newRecord(nomadTask nomadplugin.Task, job Job) (record, error) {
	now := time.Now()
	r := record{
		Version: formatVersion, Task: nomadTask, Job: job, Cgroup: sandbox.TaskCgroup(keyOf(nomadTask.ID), nomadTask.CgroupPath),
		Phase: waiting, Started: now, Since: now, Peers: peersOf(nomadTask.AllocDir),
	}
	var err error
	if !n.config.AllowHostNetwork && !r.Job.NoNetwork && nomadTask.Network.Namespace == "" {
		return r, errHostNetwork
	}
	switch c := n.config; {
	case c.MaxDisk > 0 && job.Disk > c.MaxDisk:
		return r, errAboveNodeLimit("disk", job.Disk, "max_disk", c.MaxDisk)
	case job.Processes > c.MaxProcesses:
		return r, errAboveNodeLimit("pids_limit", job.Processes, "max_processes", c.MaxProcesses)
	}
	if r.Job, err = n.config.underPoolRules(nomadTask.Namespace, job); err != nil {
		return r, err
	}
	if r.Job.Priority, err = n.config.priorityOf(nomadTask.Namespace, job.Priority); err != nil {
		return r, err
	}
	r.Job.Disk = cmp.Or(job.Disk, n.config.DefaultDisk, n.config.MaxDisk)
	if r.User, err = n.userOf(nomadTask, job); err != nil {
		n.inventory.CheckStateDir()
		return r, err
	}
	r.Job.Request.RAM = nomadTask.Memory
	var clamped string
	if r.Job.Request, clamped, err = n.fit(r.Job); clamped != "" {
		r.Remarks = append(r.Remarks, clamped)
	}
	if r.Unchecked = errors.Is(err, errCardsMissing); r.Unchecked {
		err = nil
	}
	if r.Job.Image != "" {
		r.Phase = pulling
	}
	return r, err
}

func (t *Task) spawn() error {
	if err := os.MkdirAll(t.dir, 0o700); err != nil {
		return err
	}
	return t.supervisor.Start(sandbox.Task{
		AllocDir: t.Task.AllocDir, Name: t.Task.Name, Stdout: t.Task.Stdout, Stderr: t.Task.Stderr, Memo: t.write(),
	})
}
