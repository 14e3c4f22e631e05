package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// A size that gpushare chooses can always be granted.

const autoSized = "memory = \"auto\"\nretries = 0"

// learnsFrom returns a parameterized `auto` job, whose one run so far has used 1 MiB less than this.
// Each run prints its share, and ends at the signal "end", which is then raised.
func (n waitNode) learnsFrom(used size.MiB) (parent run) {
	n.t.Helper()
	parent = n.submit(rig.Job{
		Job: "parameterized {}", Config: gpuBlock(autoSized),
		Shell: n.expand(fmt.Sprintf("exec HOG env GPUSHARE_MEMORY_MIB use %dMiB await @end", used)),
	})
	first := n.dispatch(parent, nil)
	n.awaitUse(first, used)
	n.raise("end")
	first.meetsNoError()
	return parent
}

func TestWaitsAutoTaskThatNoCardCanHoldFailsAtOnce(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		n.cuda(`memory = "2GiB"`, "use 2GiB say ready forever").isReady(1)
		huge := n.cuda(`memory = "auto"`, "use 400GiB")
		huge.endsUnretried()
		huge.runsOutOfMemory()
		n.cuda(`memory = "1GiB"`, "use 1GiB").meetsNoError()
	})
}

func TestWaitsLearnedShareFitsBesideAService(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(waitNode){
		"awake":  func(n waitNode) { n.service() },
		"asleep": func(n waitNode) { n.asleep(12) },
	} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
				start(n)
				next := n.dispatch(n.learnsFrom(11000), nil)
				next.meetsNoError()
				must.Between(t, 11000, sumOf(t, `MIB=(\d+)`, next.prints("stdout", "\n")), besideService)
			})
		})
	}
}

func TestWaitsBorrowerBesideAServiceStartsAgainAfterAYield(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		n.service()
		borrower := n.cuda(borrowing, "use 10000MiB say ready await @done")
		borrower.isReady(1)
		n.awaitUse(borrower, 10000)
		brief := n.cuda(fourGiB+intolerant, "use 4GiB sleep 1s")
		borrower.event("Yielding", brief.ID)
		brief.meetsNoError()
		borrower.isReady(2)
		n.raise("done")
		borrower.succeeds()
	})
}

func TestWaitsBorrowerStartsAgainAfterAWake(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		s := n.asleep(10)
		borrower := n.cuda(borrowing, "use 15000MiB say ready await @done")
		borrower.isReady(1)
		n.awaitUse(borrower, 15000)
		s.answers("/", http.StatusOK, "attempt 2")
		borrower.event("Yielding", s.ID)
		borrower.isReady(2)
		n.raise("done")
		borrower.succeeds()
	})
}

func TestWaitsBorrowerThatNeedsMoreThanAServiceLeavesFails(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		service := n.service()
		n.cuda(borrowing, "use 15000MiB").runsOutOfMemory(service.ID)
	})
}

func TestWaitsTwoBorrowersThatInsistBothFinish(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		start := func() run {
			r := n.cuda(borrowing, "use 11000MiB await @grow insist 16000MiB")
			n.awaitUse(r, 11000)
			return r
		}
		older, younger := start(), start()
		n.raise("grow")
		younger.event("Yielding")
		must.SliceEmpty(t, older.succeeds().Messages("Yielding"))
		younger.succeeds()
	})
}

func TestWaitsAutoTaskThatHandledAnErrorReportsItsOwnExitCode(t *testing.T) {
	bothWays(t, rig.NodeConfig{Plugin: "runs_per_card = 16"}, func(t *testing.T, n waitNode) {
		n.cuda(`memory = "14GiB"`, "use 14GiB say ready forever").isReady(1)
		var finders []run
		// The first size fits once the neighbour has gone, and the second fits no card.
		for _, steps := range []string{"try 12GiB", "try 12GiB use 1400MiB", "try 30GiB", "try 30GiB use 1400MiB"} {
			finders = append(finders, n.cuda(`memory = "auto"`, "env GPUSHARE_ATTEMPT use 1GiB "+steps+" sleep 4s exit 3"))
		}
		for _, r := range finders {
			r.endsUnretried()
			code, message := r.fails().Exit()
			must.Eq(t, 3, code)
			must.StrNotContains(t, message, "out of memory")
			must.Eq(t, "GPUSHARE_ATTEMPT=1\n", r.prints("stdout", "\n"))
			r.prints("stderr", "CUDA out of memory")
		}
		must.SliceEmpty(t, n.status().Verdicts)
	})
}

func TestWaitsAutoTaskGetsItsLearnedSizeAfterARestart(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		parent := n.learnsFrom(1200)
		open := n.closeCard()
		waiter := n.dispatch(parent, nil)
		waiter.event("Waiting for GPU")
		// The new driver finds room for the waiter at its first look.
		n.fragile.stopAgent(func() {
			open()
			n.awaitProcesses(filepath.Base(n.Sim.Workload()), 0)
		})
		waiter.outputIs("GPUSHARE_MEMORY_MIB=1344\n")
	})
}
