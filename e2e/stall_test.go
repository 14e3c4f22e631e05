package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestCancellingWaitersDelaysNoOne(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	holder := n.share("fraction = 1", "await "+n.signal("free"))
	n.awaitLoad(1, 0)
	var waiters []run
	for i := range 25 {
		waiters = append(waiters, n.submit(rig.Job{
			Name: fmt.Sprint(n.Name, "/dispatch-", i), Exact: true, Config: gpuBlock("fraction = 1"), Steps: "forever",
		}))
		n.awaitLoad(1, i+1)
	}
	// One cancellation follows another from before the card is free until it is taken.
	for i, last := range slices.Backward(waiters) {
		must.Positive(t, i, must.Sprint("the card stayed empty for as long as there were waiters to cancel"))
		last.stop()
		last.await(rig.Ended)
		n.raise("free")
		s, err := n.Control.Status()
		must.NoError(t, err)
		if holders := s.Cards[0].Holders; len(holders) == 1 && holders[0].Job != holder.ID {
			must.Eq(t, waiters[0].ID, holders[0].Job)
			break
		}
	}
}

// otherTask is one more task for the group.
func (n node) otherTask(name, lifecycle, gpu, script string) string {
	return fmt.Sprintf("task %q {\ndriver = \"gpushare\"\n%s\nconfig {\ncommand = \"/bin/sh\"\nargs = %s\n%s}\n}\n",
		name, lifecycle, rig.List("-c", script), gpuBlock(gpu))
}

// withSidecar is a job of a sidecar with 0.4 of a card and a main task with 0.5, which starts at the signal.
func (n node) withSidecar(gate string) rig.Job {
	return rig.Job{
		Steps: "use 1GiB", Config: gpuBlock("fraction = 0.5"), Restart: "attempts = 2\ndelay = \"0s\"\nmode = \"fail\"",
		Group: n.otherTask("sidecar", "lifecycle {\nhook = \"prestart\"\nsidecar = true\n}", "fraction = 0.4", "exec "+n.Sim.Workload()+" use 1GiB forever") +
			n.otherTask("gate", "lifecycle {\nhook = \"prestart\"\n}", "count = 0", "exec "+n.Sim.Workload()+" await "+n.signal(gate)),
	}
}

func TestDeadlockOfSidecarsIsBrokenAndLookalikesAreLeftAlone(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: slices.Repeat(oneCard, 3), Plugin: poolBlock("turns", "1", "") + poolBlock("after", "2", "")})
	idle := "exec " + n.Sim.Workload() + " await " + n.signal("done")
	// In each of these an idle task holds the memory that another of its allocation waits for.
	const turns, after = "fraction = 1\npool = \"turns\"", "fraction = 0.6\npool = \"after\""
	lookalikes := []run{
		n.submit(rig.Job{Shell: idle, Config: gpuBlock(turns), Group: n.otherTask("peer", "", turns, idle)}),
		n.submit(rig.Job{Shell: idle, Config: gpuBlock(after), Group: n.otherTask("later", "lifecycle {\nhook = \"poststart\"\n}", after, idle)}),
	}
	n.awaitLoad(2, 2)

	first := n.submit(n.withSidecar("mains"))
	n.awaitLoad(3, 2)
	second := n.submit(n.withSidecar("mains"))
	n.awaitLoad(4, 2)
	n.raise("mains")
	n.awaitLoad(4, 4)
	n.share(`memory = "2GiB"`, "use 1GiB").succeeds()
	second.fails("GPU deadlock", "sidecar", "`device` blocks")
	first.succeeds()

	n.raise("done")
	for _, r := range lookalikes {
		for _, task := range r.succeeds().TaskStates {
			must.Eq(t, 0, task.Restarts)
		}
	}
}

func TestDeadlockOfSidecarsThatFillTheirOwnersLimitIsBroken(t *testing.T) {
	// Each allocation would fit on a card of its own.
	n := startNode(t, rig.NodeConfig{Cards: twoCards, Plugin: `max_per_owner = "24GiB"`})
	first := n.submit(n.withSidecar("mains"))
	n.awaitLoad(1, 0)
	second := n.submit(n.withSidecar("mains"))
	n.awaitLoad(2, 0)
	n.raise("mains")
	n.awaitLoad(2, 2)
	second.fails("GPU deadlock")
	first.succeeds()
}

func TestAllocationsInTheQueueAreServedInOnePiece(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	n.share("fraction = 1", "await "+n.signal("free"))
	n.awaitLoad(1, 0)
	first, second := n.submit(n.withSidecar("mains")), n.submit(n.withSidecar("mains"))
	n.awaitLoad(1, 2)
	n.raise("mains")
	n.awaitLoad(1, 4)
	n.raise("free")
	first.succeeds()
	second.succeeds()
}
