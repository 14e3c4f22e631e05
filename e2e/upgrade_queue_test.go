package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// claims lists who holds, keeps, sleeps on and waits for the first card.
func claims(s control.Status) (lines []string) {
	card := s.Cards[0]
	for _, h := range card.Holders {
		lines = append(lines, fmt.Sprint("holds ", h.Task, h.Driver, h.Share, h.Limit, h.Loan, h.Attempt))
	}
	for _, k := range card.Kept {
		lines = append(lines, fmt.Sprint("keeps ", k.Task, k.Share))
	}
	for _, a := range card.Asleep {
		lines = append(lines, fmt.Sprint("sleeps ", a.Task, a.Share))
	}
	for _, w := range s.Queue {
		lines = append(lines, fmt.Sprint("waits ", w.Task, w.Needs, w.Priority, w.Owner, w.Since.UnixNano()))
	}
	slices.Sort(lines)
	return lines
}

func (n node) awaitInQueueFile(text string) {
	n.t.Helper()
	eventually(n.t, func() error {
		saved, err := os.ReadFile(filepath.Join(n.StateDir, "queue.json"))
		return expect(strings.Contains(string(saved), text), "the queue's file has %s (%v)", saved, err)
	})
}

func TestUpgradeFromReleaseKeepsEveryKindOfClaim(t *testing.T) {
	n := lastRelease.startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true, Drivers: []string{"raw_exec"}})
	const twoGiB = `memory = "2GiB"`
	guest := mixedNode{node: n.node}.guest("raw_exec", 2, "use 1GiB say ready await "+n.signal("gorge")+" use 16GiB forever")
	n.awaitHolder(guest, 1024)
	running := n.share(twoGiB, "use 1GiB say ready await "+n.signal("done"))
	keeperJob := rig.Job{Type: "service", Steps: "say ready say end forever", Config: gpuBlock(twoGiB + "\nkeep = \"1h\"")}
	keeper := n.submit(keeperJob)
	keeper.whenRunning()
	keeper.stop()
	n.awaitKept(1)
	borrower := n.submit(rig.Job{
		Config: gpuBlock(twoGiB + "\nmemory_max = \"8GiB\"\nretries = 0"),
		Shell:  fmt.Sprintf("trap 'echo saved; exit' TERM; %s use 6000MiB say ready await %s & wait $!", n.Sim.Workload(), n.signal("done")),
	})
	n.awaitHolder(borrower, 6000)
	n.awaitHolder(running, 1024)
	slept := n.sleeper(n.sleeperJob(6, `after = "1s"`)).awaitHealthy()
	// The release starts a new service only if its memory is free already.
	n.awaitStatus(func(s control.Status) bool { return len(s.Cards[0].Asleep) == 1 && s.Cards[0].Room >= 10240 })
	awake := n.sleeper(n.sleeperJob(10, "")).awaitHealthy()
	neverStarted := n.sleeper(n.sleeperJob(10, ""))
	neverStarted.event("Asleep from the start")
	// It fits once the services have gone and the loan is back.
	waiter := n.share(`memory = "15GiB"`, "use 15GiB")
	waiter.event("Waiting for GPU")
	n.awaitInQueueFile(keeper.ID)
	before := claims(n.awaitLoad(4, 1))
	must.Len(t, 8, before)

	n.upgradeFromRelease(func() {}, running, borrower, slept.run, awake.run, neverStarted.run, waiter)
	eventually(t, func() error {
		s, err := n.Control.Status()
		if err != nil || len(s.Cards) == 0 {
			return fmt.Errorf("the status has no card (%w)", err)
		}
		return expect(slices.Equal(before, claims(s)), "the claims were %q, and are %q", before, claims(s))
	})

	awake.answers("/", http.StatusOK, "attempt 1")
	neverStarted.answers("/", http.StatusOK, "attempt 1")
	slept.answers("/", http.StatusOK, "attempt 2")
	keeperJob.Name, keeperJob.Exact = keeper.ID, true
	n.submit(keeperJob)
	n.awaitKept(0)
	// Only its reservation's file says what a guest's next start may have.
	must.NoError(t, n.Cluster.API.Allocations().Restart(guest.whenRunning(), rig.TaskName, nil))
	n.awaitStatus(func(s control.Status) bool {
		return slices.ContainsFunc(s.Cards[0].Holders, func(h control.Holder) bool { return h.Job == guest.ID && h.Attempt == 2 && h.Share == 2048 })
	})
	waiter.hasNotStarted()

	for _, s := range []sleeper{awake, neverStarted, slept} {
		s.stop()
	}
	waiter.meetsNoError()
	borrower.isReady(2)
	n.raise("gorge")
	guest.isKilledForItsExcess("16,384 MiB", "2,048 MiB")
	n.raise("done")
	succeedsWith("ready", "saved", "ready")(t, borrower)
	succeedsWith("ready")(t, running)
	n.leavesNothing()
}

func TestUpgradeFromReleaseKeepsUsageTurnsUsersAndReports(t *testing.T) {
	n := lastRelease.startNode(t, rig.NodeConfig{Cards: oneCard})
	sweep := n.submit(rig.Job{
		Job: "parameterized {}", Config: gpuBlock("memory = \"auto\"\nowner = \"otters\""),
		Shell: fmt.Sprintf("id -u; exec %s env GPUSHARE_MEMORY_MIB use 1200MiB await %s", n.Sim.Workload(), n.signal("measured")),
	})
	blocker := n.share("fraction = 0.75", fmt.Sprintf("use 3GiB say ready await %s use 1GiB await %s", n.signal("measured"), n.signal("open")))
	n.awaitHolder(blocker, 3072)
	first := n.dispatch(sweep, nil)
	n.awaitUsage(sweep, hasUsed(1.2))
	n.raise("measured")
	first.succeeds()
	uid, _, _ := strings.Cut(first.prints("stdout", "\n"), "\n")
	n.awaitHolder(blocker, 1024)
	blocker.hasReport(`"task_mib": 3072`)
	before := n.awaitOutcomes(sweep, outcomes{"succeeded": 1})
	n.awaitInQueueFile("otters")
	n.upgradeFromRelease(func() {}, blocker)

	after := n.awaitOutcomes(sweep, outcomes{"succeeded": 1})
	must.InDelta(t, before.Booked, after.Booked, 1e-6)
	must.InDelta(t, *before.Used, *after.Used, 1e-6)
	must.Eq(t, 1200, *after.Peak)
	_, err := os.Readlink(filepath.Join(n.StateDir, "users", uid))
	must.NoError(t, err)
	otters := n.share("fraction = 1\nowner = \"otters\"", "say ran")
	n.awaitLoad(1, 1)
	herons := n.share("fraction = 1\nowner = \"herons\"", "say ran")
	must.Eq(t, herons.ID, n.awaitLoad(1, 2).Queue[0].Job)
	n.raise("open")
	blocker.event("GPU peak", "3,072 MiB")
	blocker.hasReport(`"exit_code": 0`, `"task_mib": 3072`)
	otters.succeeds()
	n.dispatch(sweep, nil).outputIs(uid + "\nGPUSHARE_MEMORY_MIB=1344\n")
	n.leavesNothing()
}
