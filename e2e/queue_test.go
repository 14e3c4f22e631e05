package e2e

import (
	"slices"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// awaitEmptyCard waits until nothing is booked on the card, and nothing lingers.
func (n node) awaitEmptyCard(card int) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool { return s.Cards[card].Room == s.Cards[card].Usable })
}

// awaitForeign waits until the driver has seen a process of this size on the first card.
func (n node) awaitForeign(used size.MiB) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool {
		return slices.ContainsFunc(s.Cards[0].Foreign, func(p control.Process) bool { return p.Used == used })
	})
}

func holdersByCard(s control.Status) (counts []int) {
	for _, c := range s.Cards {
		counts = append(counts, len(c.Holders))
	}
	return counts
}

func TestQueueOnANodeOfFourCards(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: slices.Repeat(oneCard, 4)})
	all := []*simcard.Card{n.Sim.Card(0), n.Sim.Card(1), n.Sim.Card(2), n.Sim.Card(3)}

	t.Run("five cards are refused or clamped", func(t *testing.T) {
		n := n.in(t)
		refused, clamped := n.share("count = 5", tellGrant), n.share("count = 5\nclamp = true", tellGrant+"forever")
		refused.fails("gpu.count = 5", "has 4 cards", "clamp")
		clamped.event("GPU share granted", "Clamped", "gpu.count = 5", "has 4 cards")
		clamped.hasGrant(5984, all...)
		clamped.stop()
		n.awaitLoad(0, 0)
	})

	t.Run("pairs of cards come together, and tasks that need none run beside them", func(t *testing.T) {
		n := n.in(t)
		// With three cards open, two tasks that each took a card and waited for a second would deadlock.
		n.gpushareSays("drain", "3")
		pairs := n.submit(rig.Job{Count: 3, Config: gpuBlock("count = 2\nfraction = 1"), Steps: "use 20GiB device 1 use 20GiB await " + n.signal("pairs")})
		must.Eq(t, []int{1, 1, 0, 0}, holdersByCard(n.awaitLoad(2, 2)))
		n.gpushareSays("undrain", "3")
		n.awaitLoad(4, 1)

		impatient := n.share(`max_wait = "1s"`, "touch "+n.signal("ran"))
		const look = `echo "[$CUDA_VISIBLE_DEVICES]" /dev/nvidia*`
		for _, r := range []run{n.submit(rig.Job{Shell: look}), n.submit(rig.Job{Shell: look, Config: gpuBlock("count = 0")})} {
			must.Eq(t, "[] /dev/nvidia*\n", r.prints("stdout", "\n"))
			r.succeeds()
		}
		impatient.fails("Waited too long", "within 1s", pairs.ID, "gpu.max_wait")
		must.FileNotExists(t, n.signal("ran"))

		n.raise("pairs")
		eventually(t, func() error {
			allocs, err := pairs.Allocs(patient(t))
			allocs = slices.DeleteFunc(allocs, func(a rig.Alloc) bool { return a.ClientStatus != "complete" })
			return expect(len(allocs) == 3, "complete: %v (%v)", allocs, err)
		})
	})

	t.Run("a whole-card waiter is not starved, and one that cannot run holds up no one", func(t *testing.T) {
		n := n.in(t)
		for card := range all {
			n.awaitEmptyCard(card)
		}
		n.gpushareSays("drain", "2")
		n.gpushareSays("drain", "3")
		stuck := n.share("count = 3\nfraction = 1", tellGrant)
		stuck.event("Waiting for GPU", "too few cards")
		n.submit(rig.Job{Count: 2, Config: gpuBlock(""), Steps: "await " + n.signal("old")})
		must.Eq(t, []int{1, 1, 0, 0}, holdersByCard(n.awaitLoad(2, 1)), must.Sprint("spread is the default"))

		whole := n.share("fraction = 1", tellGrant)
		n.awaitLoad(2, 2)
		stream := n.submit(rig.Job{Count: 5, Config: gpuBlock(""), Steps: "forever"})
		must.Eq(t, []int{1, 4, 0, 0}, holdersByCard(n.awaitLoad(5, 4)))
		n.raise("old")
		whole.hasGrant(23936, all[0])
		stuck.stop()
		stream.stop()
	})
}

func TestQueuePacksAndClampsOnUnlikeCards(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: []simcard.Spec{simcard.RTX4060, simcard.RTX4090}, Plugin: `placement = "pack"`})
	clamped := n.share("memory = \"40GiB\"\nclamp = true", tellGrant+"forever")
	clamped.event("GPU share granted", "Clamped", "40,960 MiB", "23,936 MiB")
	clamped.hasGrant(23936, n.Sim.Card(1))
	clamped.stop()
	n.awaitEmptyCard(1)

	n.submit(rig.Job{Count: 3, Config: gpuBlock(`memory = "3GiB"`), Steps: "forever"})
	must.Eq(t, []int{2, 1}, holdersByCard(n.awaitLoad(3, 0)))
}

func TestQueueOnAn8GBCardWithADesktopNeedsNoConfiguration(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: []simcard.Spec{simcard.RTX4060}, DevicePlugin: true})
	n.foreign(0, "use 900MiB forever")
	n.awaitForeign(900)
	fill := "exec " + n.Sim.Workload() + " " + tellGrant + `use "$GPUSHARE_MEMORY_MIB"MiB await ` + n.signal("done")

	quarters := n.submit(rig.Job{Count: 4, Shell: fill, Config: gpuBlock("")})
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used == simcard.RTX4060.Total-simcard.RTX4060.Reserve })
	wholes := []run{n.submit(rig.Job{Shell: fill, Config: gpuBlock("fraction = 1")}), n.submit(rig.Job{Shell: fill, Resources: deviceBlock("gib", 7)})}
	n.raise("done")
	quarters.hasGrant(1727, n.Sim.Card(0))
	for _, whole := range wholes {
		whole.hasGrant(6908, n.Sim.Card(0))
		whole.succeeds()
	}
	must.Eq(t, 0, n.Sim.Card(0).FailedAllocations())
}
