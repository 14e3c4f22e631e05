package driver

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/statefile"
)

// answerWithin is how long a supervisor has to say what it knows.
const answerWithin = 5 * time.Second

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
	// Together, so that frozen supervisors cost one wait in all.
	var loading sync.WaitGroup
	for _, folder := range folders {
		t := n.newTask(folder.Name())
		n.tasks[t.key] = t
		loading.Go(t.load)
	}
	loading.Wait()
	for _, t := range n.tasks {
		if t.Version > formatVersion {
			return fmt.Errorf("a newer gpushare started the tasks in %s: install it again, or drain the node with it before you downgrade", n.tasksDir)
		}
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

// load takes the later of the record's copies. The file may be damaged or,
// after a full disk, out of date; the supervisor may be dead or frozen.
func (t *task) load() {
	var remembered record
	status, _ := t.supervisor.Status(answerWithin)
	inMemory := json.Unmarshal(status.Memo, &remembered) == nil
	written, err := statefile.Read[record](filepath.Join(t.dir, recordName))
	// A later format need not decode, and is refused for its version.
	onDisk := err == nil && written.Version > 0 || written.Version > formatVersion
	switch {
	case inMemory && (!onDisk || remembered.Revision >= written.Revision):
		t.record = remembered
		if !onDisk || remembered.Revision > written.Revision {
			t.write()
		}
	case onDisk:
		t.record = written
	default:
		// All that can be saved is the exit code. Forgetting the task would have
		// Nomad run it a second time.
		t.node.log.Error("a task's record and its supervisor are both lost", "task", t.key, "error", err)
		last, _ := t.supervisor.LastStatus()
		t.record = record{Version: formatVersion, Phase: running, Attempt: last.Attempt, Cgroup: sandbox.TaskCgroup(t.key, "")}
	}
}

// restore runs before the task's goroutine, and before any card is sampled.
func (t *task) restore() {
	t.publish()
	if t.Stopping {
		t.stopBy(t.KillAt)
	}
	if t.Verdict != "" {
		// The last driver may have died between the verdict and the kill.
		t.killProcesses()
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
	}
}
