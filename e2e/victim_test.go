package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const ownFault = "GPU out of memory: the task needed more than its own share"

func TestATextStopsNoNeighbourWithinItsTolerance(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ neighbours, over int }{{3, 150}, {7, 200}} {
		t.Run(fmt.Sprint(c.neighbours), func(t *testing.T) {
			n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: fmt.Sprintf("runs_per_card = %d\nwatchdog { grace = \"0s\" }", c.neighbours+1)})
			claimant := n.submit(rig.Job{Config: gpuBlock(""), Shell: fmt.Sprintf(
				"[ $GPUSHARE_ATTEMPT = 2 ] || exec %s use 500MiB await %s warn 'CUDA out of memory' exit 1", n.Sim.Workload(), n.signal("full"))})
			n.awaitLoad(1, 0)
			var neighbours []run
			for i := range c.neighbours {
				neighbours = append(neighbours, n.submit(rig.Job{Config: gpuBlock(""), Shell: fmt.Sprintf(
					"exec %s await %s use $((GPUSHARE_MEMORY_MIB + %d))MiB say full await %s%d", n.Sim.Workload(), n.signal("fill"), c.over, n.signal("done"), i)}))
			}
			n.awaitLoad(c.neighbours+1, 0)
			n.raise("fill")
			for _, neighbour := range neighbours {
				neighbour.prints("stdout", "full")
			}
			later := n.share("", "use 1GiB")
			n.awaitLoad(c.neighbours+1, 1)
			n.awaitLists(0, 1)
			n.raise("full")

			must.Eq(t, claimant.ID, n.awaitLoad(c.neighbours, 2).Queue[0].Job)
			n.awaitLists(0, 3)
			for i, neighbour := range neighbours {
				n.raise(fmt.Sprint("done", i))
				neighbour.succeeds()
			}
			claimant.succeeds()
			later.succeeds()
		})
	}
}

func TestARequestThatWouldHavePassedTheShareIsTheTasksOwnFaultEvenInABurst(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	// The first asks for more than any quarter, the second only for more than it has left.
	greedy := []run{n.share("", "use 1GiB await "+n.signal("burst")+" use 21GiB"), n.share("", "use 4GiB await "+n.signal("burst")+" use 9GiB")}
	n.awaitUsedAbove(5 << 10)
	n.foreign(0, "use 18GiB forever")
	n.awaitForeign(18 << 10)
	n.raise("burst")
	for _, r := range greedy {
		r.fails(ownFault)
	}
}

func TestVictimThatRepeatsItsErrorMuchLaterIsRerunOnABusyCard(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	victim := n.submit(rig.Job{Config: gpuBlock(""), Shell: fmt.Sprintf(
		"%[1]s %[2]s || { %[1]s touch %[3]s await %[4]s; echo '1 failed: CUDA out of memory'; exit 1; }",
		n.Sim.Workload(), n.victimSteps("use 5GiB"), n.signal("failed"), n.signal("summary"))})
	n.awaitSignal("ready")
	pid, stop := n.foreign(0, "use 20GiB touch "+n.signal("burst")+" forever")
	n.awaitSignal("failed")
	n.awaitForeign(20 << 10)
	stop()
	over := n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used < 100 }).Time

	// Memory with no owner comes and goes, so that no two samples are alike.
	restless := ""
	for range 400 {
		restless += "managed 900MiB sleep 50ms managed 0MiB sleep 50ms "
	}
	n.foreign(0, restless)
	n.awaitStatus(func(s control.Status) bool { return s.Time.Sub(over) > 30*time.Second })
	n.raise("summary")
	victim.event(retrying, fmt.Sprint("pid ", pid))
	victim.succeeds()
}

func TestRerunGetsWhatItHadThoughAForeignProgramShrankTheCard(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	const fill = `exec %s env GPUSHARE_MEMORY_MIB await %s use "$GPUSHARE_MEMORY_MIB"MiB await %s`
	victim := n.submit(rig.Job{Config: gpuBlock("fraction = 0.25"), Shell: fmt.Sprintf(fill, n.Sim.Workload(), n.signal("shrunk"), n.signal("shrunk"))})
	victim.prints("stdout", "GPUSHARE")
	rest := n.submit(rig.Job{Config: gpuBlock("fraction = 0.75"), Shell: fmt.Sprintf(fill, n.Sim.Workload(), n.Sim.Workload(), n.signal("done"))})
	n.awaitUsedAbove(17000)
	n.foreign(0, "use 1900MiB forever")
	n.awaitForeign(1900)
	n.raise("shrunk")
	n.awaitLoad(1, 1)
	n.raise("done")
	rest.succeeds()
	succeedsWith("GPUSHARE_MEMORY_MIB=5984", "GPUSHARE_MEMORY_MIB=5984")(t, victim)
}

func TestDesktopThatGrewALittleIsNoCulprit(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	n.foreign(0, "use 900MiB await "+n.signal("grow")+" use 910MiB forever")
	n.awaitForeign(900)
	whole := n.share("fraction = 1", "use 1GiB say ready await "+n.signal("fail")+" warn cudaErrorMemoryAllocation exit 1")
	whole.prints("stdout", "ready")
	n.raise("grow")
	n.awaitForeign(910)
	n.raise("fail")
	whole.fails(ownFault)
	must.Eq(t, "ready\n", whole.output("stdout"), must.Sprint("it must not be rerun"))
}

func TestUseThatNVMLGivesAsUnknownIsCountedOnce(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	n.Sim.Card(0).Set(simcard.UnknownUsage)
	for range 4 {
		n.share("", "use 5GiB say ready forever").prints("stdout", "ready")
		n.awaitLists(0, 1)
	}
	for _, holder := range n.awaitLoad(4, 0).Cards[0].Holders {
		must.Eq(t, quarterText, holder.Share.String())
	}
}

func TestEveryRestartedOffenderStaysOffTheCardDuringTheRerun(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: lingering(4 * time.Second)})
	// It is still on its way out when Nomad restarts them.
	victim := n.submit(rig.Job{Config: gpuBlock(""), Shell: fmt.Sprintf("%[1]s use 1GiB await %[2]s0 await %[2]s1 use 5GiB say trained await %[3]s || %[1]s await %[4]s exit 1",
		n.Sim.Workload(), n.signal("hog"), n.signal("done"), n.signal("restarted"))})
	victim.event("GPU share granted")
	var hogs []run
	for i := range 2 {
		hogs = append(hogs, n.submit(rig.Job{
			Restart: "attempts = 1\ndelay = \"0s\"\nmode = \"fail\"", Config: gpuBlock(`memory = "2GiB"`),
			Steps: fmt.Sprintf("await %s use 10GiB touch %s%d forever", n.signal("go"), n.signal("hog"), i),
		}))
	}
	n.awaitLoad(3, 0)
	n.raise("go")
	bothKeptOff := func(s control.Status) bool {
		const excluded = "a task whose memory it took is being rerun first, or may need to be"
		return len(s.Queue) == 2 && s.Queue[0].Reason == excluded && s.Queue[1].Reason == excluded
	}
	n.awaitStatus(bothKeptOff)
	n.raise("restarted")
	victim.prints("stdout", "trained")
	n.awaitStatus(bothKeptOff)
	n.raise("done")
	victim.succeeds()
	for _, hog := range hogs {
		hog.fails()
	}
}
