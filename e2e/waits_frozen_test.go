package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// No stop, yield or verdict depends on a supervisor's answer, or on a record that is out of date.

// burstsAtGorge goes round the limiter at the signal "gorge", and ends well at "done".
const burstsAtGorge = "WORKLOAD await @gorge use 20GiB forever & exec HOG use 1GiB say ready await @done"

// freeze stops the supervisor until thaw is called, or the test ends.
func (n waitNode) freeze(p supervisorProcess) (thaw func()) {
	n.t.Helper()
	must.NoError(n.t, unix.Kill(p.PID, unix.SIGSTOP))
	thaw = sync.OnceFunc(func() { _ = unix.Kill(p.PID, unix.SIGCONT) }) // the driver may have ended it
	n.t.Cleanup(thaw)
	return thaw
}

func TestWaitsYieldEndsThoughTheSupervisorIsFrozen(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		yielder := n.cuda(sixteenGiB+"\npreemptible = true\nyield_timeout = \"2s\"\nretries = 0", "env GPUSHARE_RESUMED use 16GiB say ready await @done")
		yielder.isReady(1)
		thaw := n.freeze(n.fragile.supervisorOf(yielder))
		arrived := time.Now()
		n.cuda(sixteenGiB+"\npriority = 90"+intolerant, "use 16GiB").meetsNoError()
		tookAbout(t, 2*time.Second, 3*time.Second, arrived)

		thaw()
		n.raise("done")
		succeedsWith("GPUSHARE_RESUMED is unset", "ready", "GPUSHARE_RESUMED=1", "ready")(t, yielder)
	})
}

func TestWaitsBurstIsStoppedThoughTheSupervisorIsFrozen(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		hog := n.shell(sixteenGiB, burstsAtGorge)
		hog.isReady(1)
		waiter := n.cuda(sixteenGiB+intolerant, "use 16GiB")
		n.freeze(n.fragile.supervisorOf(hog))
		n.raise("gorge")
		waiter.meetsNoError()
		hog.fails("GPU share exceeded")
	})
}

func TestWaitsJobStopsThoughTheSupervisorIsFrozen(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		task := n.submit(rig.Job{Config: gpuBlock(sixteenGiB), Shell: n.expand("exec HOG use 16GiB say ready forever"), Task: `kill_timeout = "1s"`})
		task.isReady(1)
		waiter := n.cuda(sixteenGiB+intolerant, "use 16GiB")
		n.freeze(n.fragile.supervisorOf(task))
		task.stop()
		task.await(rig.Ended)
		waiter.meetsNoError()
	})
}

// oldRecord is a task's task.json as it once was.
type oldRecord struct {
	supervisor supervisorProcess
	path       string
	text       []byte
}

func (n waitNode) copyRecord(r run, phase string) oldRecord {
	n.t.Helper()
	n.fragile.awaitRecord(r, `"phase":"`+phase+`"`)
	supervisor := n.fragile.supervisorOf(r)
	path := filepath.Join(supervisor.folder, "task.json")
	text, err := os.ReadFile(path)
	must.NoError(n.t, err)
	return oldRecord{supervisor, path, text}
}

// startedSince returns a running task, and its record from when it waited.
func (n waitNode) startedSince(gpu string) (run, oldRecord) {
	n.t.Helper()
	open := n.closeCard()
	task := n.shell(gpu, burstsAtGorge)
	task.event("Waiting for GPU")
	old := n.copyRecord(task, "waiting")
	open()
	task.isReady(1)
	return task, old
}

// restartWith has a new driver find the old record, and its supervisor frozen. It calls meanwhile when both are in place.
func (n waitNode) restartWith(old oldRecord, meanwhile func(thaw func())) {
	n.t.Helper()
	guard := n.awaitProcesses(sandbox.GuardName, 1)
	n.fragile.stopAgent(func() {
		n.fragile.kill(guard...) // or it would write the record anew
		must.NoError(n.t, os.WriteFile(old.path, old.text, 0o600))
		meanwhile(n.freeze(old.supervisor))
	})
}

// restartWithSlowSupervisor thaws the supervisor 2 s after the new driver has opened the old record.
func (n waitNode) restartWithSlowSupervisor(old oldRecord) {
	n.t.Helper()
	n.restartWith(old, func(thaw func()) {
		fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		must.NoError(n.t, err)
		opens := os.NewFile(uintptr(fd), "inotify")
		n.t.Cleanup(func() { _ = opens.Close() })
		_, err = unix.InotifyAddWatch(fd, old.path, unix.IN_OPEN)
		must.NoError(n.t, err)
		go func() {
			_, _ = opens.Read(make([]byte, 4096)) // it fails only at the test's end
			time.AfterFunc(2*time.Second, thaw)
		}()
	})
}

// awaitOnly waits until this attempt of the job's task is the card's only holder.
func (n node) awaitOnly(card int, r run, attempt int) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool {
		return slices.EqualFunc(s.Cards[card].Holders, []run{r}, func(h control.Holder, r run) bool { return h.Job == r.ID && h.Attempt == attempt })
	})
}

func TestWaitsTaskIsPolicedThoughItsRecordSaysThatItWaits(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		task, old := n.startedSince(sixteenGiB)
		// It would go first if both were waiting.
		rival := n.cuda(sixteenGiB+"\npriority = 90", "say ready forever")
		rival.event("Waiting for GPU")
		n.restartWithSlowSupervisor(old)
		n.awaitOnly(0, task, 1)
		rival.hasNotStarted()

		n.raise("gorge")
		task.fails("GPU share exceeded")
		must.Eq(t, "ready\n", task.output("stdout"))
		rival.isReady(1)
	})
}

func TestWaitsTaskIsPolicedThoughItsRecordHasAnotherCard(t *testing.T) {
	bothWays(t, rig.NodeConfig{Cards: twoCards}, func(t *testing.T, n waitNode) {
		n.gpushareSays("drain", "1")
		task := n.shell(sixteenGiB+"\npreemptible = true", burstsAtGorge)
		task.isReady(1)
		old := n.copyRecord(task, "running")
		urgent := n.cuda(sixteenGiB+"\npriority = 90", "say ready forever")
		urgent.isReady(1)
		n.gpushareSays("undrain", "1")
		task.isReady(2)
		n.restartWithSlowSupervisor(old)
		n.awaitOnly(1, task, 2)
		n.awaitOnly(0, urgent, 1)

		n.raise("gorge")
		task.fails("GPU share exceeded")
		must.Eq(t, "ready\nready\n", task.output("stdout"))
	})
}

func TestWaitsAttemptThatNoRecordKnowsIsKilledAndRunsAgain(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		task, old := n.startedSince(sixteenGiB + "\nretries = 0")
		var thaw func()
		n.restartWith(old, func(f func()) { thaw = f })
		n.awaitProcesses("cudahog", 0)
		thaw()
		n.raise("done")
		succeedsWith("ready", "ready")(t, task)
	})
}
