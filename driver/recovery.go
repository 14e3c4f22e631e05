package driver

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/statefile"
)

const (
	// claimWithin is how long Nomad has to ask for a task after a restart. It
	// does so within seconds, unless it has lost the task.
	claimWithin = 5 * time.Minute
	// answerWithin is how long a supervisor has to say what it remembers.
	answerWithin = 5 * time.Second
)

// restoreTasks puts the tasks of this boot back in the ledger and under watch.
func (n *node) restoreTasks() error {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	n.tasksDir = filepath.Join(n.config.stateDir, "tasks", strings.TrimSpace(string(bootID)))
	if err := os.MkdirAll(n.tasksDir, 0o700); err != nil {
		return err
	}
	n.dropEarlierBoots()

	folders, err := os.ReadDir(n.tasksDir)
	if err != nil {
		return err
	}
	for _, folder := range folders {
		t := n.load(folder.Name())
		if t.Version > formatVersion {
			return fmt.Errorf("a newer gpushare started the tasks in %s: install it again, or drain the node with it before you downgrade", n.tasksDir)
		}
		n.tasks[t.key] = t
	}
	for _, t := range n.tasks {
		t.restore()
	}
	return nil
}

// dropEarlierBoots makes Nomad's RecoverTask fail for them, so that it starts them afresh.
func (n *node) dropEarlierBoots() {
	boots, _ := os.ReadDir(filepath.Dir(n.tasksDir)) // it has just been made
	for _, boot := range boots {
		dir := filepath.Join(filepath.Dir(n.tasksDir), boot.Name())
		if dir == n.tasksDir {
			continue
		}
		n.note("the tasks of an earlier boot were not removed", os.RemoveAll(dir))
	}
}

// load prefers what the supervisor remembers: the file may be damaged, or out
// of date after a full disk.
func (n *node) load(key string) *task {
	t := n.newTask(key)
	t.connect()
	select {
	case status, alive := <-t.updates:
		if t.status = status; alive && json.Unmarshal(status.Memo, &t.record) == nil {
			return t
		}
	case <-time.After(answerWithin):
	}
	var err error
	if t.record, err = statefile.Read[record](filepath.Join(t.dir, recordName)); err != nil {
		// With no record and no supervisor, all that can be saved is the exit
		// code. Forgetting the task would have Nomad run it a second time.
		n.log.Error("a task's record and its supervisor are both lost", "error", err)
		last, _ := t.supervisor.LastStatus()
		t.record = record{Phase: running, Attempt: last.Attempt, Cgroup: sandbox.TaskCgroup(key, "")}
	}
	return t
}

// restore runs before the task's goroutine, and before any card is sampled.
func (t *task) restore() {
	defer t.publish()
	if t.Stopping {
		t.markStopping()
	}
	if t.ImageID != "" && t.Phase != ended {
		var err error
		if t.image, err = t.node.images.Hold(t.key, t.ImageID); err != nil {
			t.log().Warn("the task's image is gone from the cache", "error", err)
		}
	}
	if !t.wantsCard() {
		return
	}
	switch l := t.node.ledger; t.Phase {
	case waiting:
		l.Enqueue(t.ticket())
	case paused:
		// Its booking may have lapsed and gone to another; first place in the queue is as good.
		ticket := t.ticket()
		ticket.Request.Fraction = t.Grant.Fraction
		l.EnqueueVictim(ticket, t.Bar)
	case running:
		l.Restore(t.ticket(), t.Grant, time.Now())
		if t.Attempt > 1 {
			l.Protect(t.key, t.Bar)
		}
		t.startWatch()
	}
}

// resumeTasks starts the restored tasks' goroutines.
func (n *node) resumeTasks() {
	for _, t := range n.allTasks() {
		// A card that was not found again reads as failing, which stops its tasks.
		for _, c := range n.cards(t.Grant.Cards) {
			n.watchdog.Add(c.UUID, c.Total-c.Reserve)
		}
		go t.live()
		go func() {
			select {
			case <-t.claimed.Done():
			case <-time.After(claimWithin):
				n.log.Warn("removing a task that Nomad has not asked for", "task", t.key, "error", t.destroy(context.Background()))
			}
		}()
	}
}
