package e2e

import (
	"fmt"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const borrowing = "memory = \"4GiB\"\nmemory_max = \"20GiB\"\nretries = 0"

func TestABorrowerHasWhatIsFreeUntilATaskNeedsIt(t *testing.T) {
	t.Parallel()
	for name, limited := range map[string]bool{"under caps": false, "under the hard limit": true} {
		t.Run(name, func(t *testing.T) {
			// Under the hard limit, CUDA gives the task's limit as the card's size.
			cards, total := oneCard, "24192"
			if limited {
				cards, total = hardLimitCard(t), "20480"
			}
			n := startNode(t, rig.NodeConfig{Cards: cards, Plugin: `watchdog { grace = "0s" }`})
			borrower := n.share(borrowing, "total env GPUSHARE_MEMORY_MIB env GPUSHARE_MEMORY_MAX_MIB use 15000MiB say ready await "+n.signal("done"))
			borrower.event("GPU share granted", "4,096 MiB", "borrow up to 20,480 MiB")
			borrower.whenRunning()
			n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Holders[0].Loan == 15000-4096 })
			containsAll(t, n.gpushareSays("status"), "of which borrowed", "10,904")
			n.share(`memory = "6GiB"`, "use 6GiB").succeeds()
			n.awaitLists(0, 2)
			must.SliceEmpty(t, borrower.alloc().Messages("Yielding"))

			newcomer := n.share(`memory = "12GiB"`, "use 12GiB say filled")
			borrower.event("Yielding", newcomer.ID, "borrowed")
			succeedsWith("filled")(t, newcomer)
			must.Eq(t, "", newcomer.output("stderr"))
			borrower.prints("stdout", "GPUSHARE_MEMORY_MIB=18752")
			n.raise("done")
			succeedsWith(total, "GPUSHARE_MEMORY_MIB=4096", "GPUSHARE_MEMORY_MAX_MIB=20480", "ready",
				total, "GPUSHARE_MEMORY_MIB=18752", "GPUSHARE_MEMORY_MAX_MIB=20480", "ready")(t, borrower)
		})
	}
}

func TestBookedMemoryIsNeverLentAndCostsItsOwnerNoRetry(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: lingering(longLinger)})
	owner := n.share("memory = \"10GiB\"\nretries = 0", n.victimSteps("use 10GiB say trained"))
	steady := n.share(borrowing, "use 5GiB say ready await "+n.signal("done"))
	steady.whenRunning()
	grower := n.share(borrowing, fmt.Sprintf("await %s use 14GiB touch %s await %s", n.signal("ready"), n.signal("burst"), n.signal("done")))
	grower.event("Yielding at once", "14,336 MiB")
	succeedsWith("GPUSHARE_ATTEMPT=1", "GPUSHARE_ATTEMPT=2", "trained")(t, owner)
	n.raise("done")
	must.SliceEmpty(t, steady.succeeds().Messages("Yielding"))
	grower.succeeds()
}

func TestLimitsOfLending(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: twoCards, DevicePlugin: true, Plugin: "pool {\nname = \"strict\"\ncards = [\"1\"]\nlending = false\n}"})
	const tell = "echo $GPUSHARE_MEMORY_MIB $GPUSHARE_MEMORY_MAX_MIB"
	strict := func(gpu string) string { return gpuBlock("pool = \"strict\"\n" + gpu) }
	n.runCases([]jobCase{
		{"beside a fraction", rig.Job{Shell: tell, Config: gpuBlock("fraction = 0.25\nmemory_max = \"1TiB\"")}, succeedsWith("5984 23936")},
		{"beside a device", rig.Job{Shell: tell, Resources: deviceBlock("gib", 2), Config: gpuBlock(`memory_max = "8GiB"`)}, succeedsWith("2048 8192")},
		{"auto under a low maximum", rig.Job{Shell: tell, Config: gpuBlock("memory = \"Auto\"\nmemory_max = \"2GiB\"")}, succeedsWith("2048 2048")},
		{"below the share", rig.Job{Shell: tell, Config: gpuBlock("memory = \"4GiB\"\nmemory_max = \"2GiB\"")}, failsWith("less than the share")},
		{"no lending", rig.Job{Shell: tell, Config: strict(borrowing)}, succeedsWith("20480 20480")},
		{"no lending never shrinks a share", rig.Job{Shell: tell, Config: strict("fraction = 0.5\nmemory_max = \"2GiB\"")}, succeedsWith("11968 11968")},
		{"auto with no lending", rig.Job{Shell: tell, Config: strict(`memory = "auto"`)}, succeedsWith("23936 23936")},
	})
	n.share("memory = \"1GiB\"\nmemory_max = \"4GiB\"", "use 8GiB forever").fails("GPU share exceeded", "raise gpu.memory_max")
}

func TestAutoLearnsAJobsSizeAndForgivesAnOutlier(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	parent := n.submit(rig.Job{
		Job: "parameterized {\nmeta_required = [\"steps\"]\n}", Config: gpuBlock("memory = \"auto\"\nretries = 0"),
		Shell: "echo $GPUSHARE_FRAMEWORK_FRACTION; exec " + n.Sim.Workload() + " $NOMAD_META_steps",
	})
	dispatch := func(steps string) run { return n.dispatch(parent, map[string]string{"steps": steps}) }
	usual := func(signal string) string { return "use 1200MiB await " + n.signal(signal) }
	first := dispatch(usual("first"))
	first.event("GPU share granted", quarterText, "the pool's default")
	var others []run
	for range 15 {
		others = append(others, dispatch(usual("rest")))
	}
	n.awaitLoad(4, 12)
	n.awaitUsedAbove(4*1200 - 1)

	// One run's end shows that four of the waiters fit in its place.
	n.raise("first")
	n.awaitLoad(7, 8)
	n.awaitUsedAbove(7*1200 - 1)
	n.raise("rest")
	others[14].event("GPU share granted", "1,344 MiB", "learned from")
	// What vLLM is offered must not follow what is learned.
	must.Eq(t, first.prints("stdout", "\n"), others[14].prints("stdout", "\n"))
	n.awaitLoad(0, 0)

	// The outlier finds too little to borrow, and runs again when there is room.
	n.share(`memory = "18GiB"`, "use 18GiB say ready await "+n.signal("room")).whenRunning()
	outlier := dispatch("use 1200MiB sleep 300ms use 9000MiB sleep 300ms")
	outlier.event("Retrying with a larger share")
	n.raise("room")
	outlier.succeeds()
	dispatch(usual("rest")).event("GPU share granted", "1,344 MiB")
}

func TestAutoGivesUpOnAProgramThatNoCardBesideADesktopCanHold(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	n.foreign(0, "use 800MiB forever")
	n.awaitForeign(800)
	n.share(`memory = "auto"`, "use 30GiB").fails(ownFault)
}

func TestWhatABorrowerYieldsWhileTheAgentIsDownStillGoesToTheWaiter(t *testing.T) {
	n := startFragileNode(t, oneCard)
	borrower := n.submit(rig.Job{Config: gpuBlock(borrowing + "\nyield_timeout = \"1m\""), Shell: fmt.Sprintf(
		"trap '%[1]s await %[2]s; kill $!; exit' TERM; %[1]s use 15000MiB say ready forever & wait", n.Sim.Workload(), n.signal("saved"))})
	borrower.whenRunning()
	n.awaitUsedAbove(14000)
	waiter := n.share(`memory = "12GiB"`, "use 12GiB")
	borrower.event("Yielding")
	n.stopAgent(func() {
		n.raise("saved")
		n.awaitRecord(borrower, `"phase":"waiting"`)
	})
	waiter.succeeds()
}
