package node

import (
	"os"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	deadlockEvery = 5 * time.Second
	// idleCPU is 5% of a core over that time.
	idleCPU = deadlockEvery / 20
	// idleFor is how long the sidecars in a deadlock must have been idle.
	idleFor = 30 * time.Second
)

// activity is a task's CPU time, and when that last grew by more than idleCPU.
type activity struct {
	cpu    time.Duration
	busyAt time.Time
}

// peersOf lists the tasks that Nomad has begun to prepare in an allocation. It
// makes a task's folder only once the tasks of earlier lifecycle stages run.
func peersOf(allocDir string) (names []string) {
	entries, _ := os.ReadDir(allocDir) // the launch reports a missing folder
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// breakDeadlocks fails one waiter when allocations wait for the memory of each
// other's sidecars. Nomad does not say which tasks are sidecars, so this takes
// for one a task that began at an earlier stage than a waiter, and sits idle.
func (n *Node) breakDeadlocks() {
	var sidecars map[string]activity
	_ = nomadplugin.Every(n.ctx, deadlockEvery, func() error {
		before := sidecars
		sidecars = map[string]activity{}
		for key, cpu := range n.cpuOfSidecars() {
			last, known := before[key]
			if !known || cpu-last.cpu >= idleCPU {
				last.busyAt = time.Now()
			}
			sidecars[key] = activity{cpu, last.busyAt}
		}
		var idle []string
		for key, a := range sidecars {
			if time.Since(a.busyAt) >= idleFor {
				idle = append(idle, key)
			}
		}
		if idle != nil {
			n.changeLedger(func(l *ledger.Ledger, _ time.Time) { l.BreakDeadlock(idle) })
		}
		return nil
	})
}

// cpuOfSidecars gives the CPU time of each running task that began before a waiter of its allocation.
func (n *Node) cpuOfSidecars() map[string]time.Duration {
	tasks, waiters := n.allTasks(), map[string][]string{}
	for _, t := range tasks {
		if v := t.view.Load(); v.Phase == waiting || v.Phase == rerunning {
			waiters[v.Task.AllocID] = append(waiters[v.Task.AllocID], v.Task.Name)
		}
	}
	cpu := map[string]time.Duration{}
	for _, t := range tasks {
		v := t.view.Load()
		// The first release noted no peers.
		if v.Phase == running && v.Peers != nil && slices.ContainsFunc(waiters[v.Task.AllocID], func(name string) bool { return !slices.Contains(v.Peers, name) }) {
			used := t.Usage()
			cpu[t.key] = used.User + used.System
		}
	}
	return cpu
}

// placeInQueue is right behind the allocation's first task that wants a card. An
// allocation that is served in one piece cannot deadlock with a later one.
func (n *Node) placeInQueue(t *Task) time.Time {
	place := time.Now()
	if _, restarted := sandbox.HomeOwner(t.Task.Dir()); restarted {
		return place // or a task that keeps failing would always go first
	}
	for _, other := range n.allTasks() {
		v := other.view.Load()
		sibling := v.Task.AllocID == t.Task.AllocID && v.Task.Name != t.Task.Name
		if sibling && v.wantsCard() && v.Phase != pulling && v.Phase != ended && v.Arrived.Before(place) {
			place = v.Arrived.Add(time.Nanosecond)
		}
	}
	return place
}
