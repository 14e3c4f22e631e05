package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
)

func batchIn(alloc string) func(*Claim) {
	return func(t *Claim) { t.Task.Alloc, t.Lifespan = alloc, Ends }
}

func TestAnOwnersLimitHoldsItsOwnTasksInOrderAndNobodyElses(t *testing.T) {
	n := newNode("A")
	pool := n.pools[""]
	pool.MaxPerOwner = 10_000
	n.pools[""] = pool
	n.join("a1", fixed(6000))
	n.join("a2", fixed(6000))
	n.join("a3", fixed(1000))
	n.join("b1", fixed(6000))
	must.MapLen(t, 2, n.running)
	must.Eq(t, OwnerLimit, n.obstacle("a3"))
	n.exit("a1")
	must.MapContainsKeys(t, n.running, []string{"a2", "a3", "b1"})
}

func TestAnOwnersLaterTasksDoNotPushItsWaiterOverTheLimitAgainAndAgain(t *testing.T) {
	n := newNode("A", "B")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: usable}
	n.join("b1", quarter)
	n.join("c1", quarter)
	n.join("a1", whole)
	// It would fit on the card that a1 has not earmarked.
	n.join("a2", quarter)
	must.Eq(t, OwnerLimit, n.obstacle("a2"))
	n.join("d1", quarter)
	must.Eq(t, "B", n.on("d1"))
	n.exit("b1")
	must.Eq(t, "A", n.on("a1"))
}

func TestAnOwnersWaiterDoesNotHoldBackTheTaskThatASidecarWaitsFor(t *testing.T) {
	t.Run("one that has earmarked the sidecar's card", func(t *testing.T) {
		n := newNode("A", "B")
		n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 30000}
		n.join("service", fixed(6000))
		n.join("batch", fixed(8000), batchIn("w"))
		n.join("a1", fixed(20000), batchIn("x"))
		n.join("a2", quarter, batchIn("y"))
		n.join("a3", quarter, batchIn("y"))
		n.pass(2 * time.Minute)
		n.exit("batch")
		must.True(t, n.runs("a3"))
		n.exit("a3")
		n.exit("a2")
		must.Eq(t, "B", n.on("a1"))
	})

	t.Run("an urgent one that the sidecar puts over the limit", func(t *testing.T) {
		n := newNode("A", "B")
		n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: usable}
		n.join("a1", quarter, batchIn("x"))
		n.join("a2", whole, batchIn("y"), func(t *Claim) { t.Priority = 90 })
		n.join("a3", quarter, batchIn("x"))
		n.join("a4", quarter, batchIn("z"))
		must.True(t, n.runs("a3"))
		must.Eq(t, OwnerLimit, n.obstacle("a4"))
	})
}

func TestSidecarsThatFillTheirOwnersLimitAreADeadlock(t *testing.T) {
	n := newNode("A", "B")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 12000}
	n.join("a1", fixed(5000), batchIn("x"))
	n.join("a2", fixed(5000), batchIn("y"))
	n.join("a3", fixed(5000), batchIn("x"))
	n.join("a4", fixed(5000), batchIn("y"))
	must.Eq(t, OwnerLimit, n.obstacle("a3"))
	must.SliceEmpty(t, n.deadlocked(func(id string) bool { return id == "a1" }), must.Sprint("a2 will end by itself"))
	must.Eq(t, []string{"a4"}, n.deadlocked(func(string) bool { return true }))

	n.exit("a4")
	n.exit("a2")
	must.True(t, n.runs("a3"))

	// It may be meant to run after the other task of its allocation.
	n.exit("a3")
	n.join("a5", fixed(8000), batchIn("x"))
	must.Eq(t, OwnerLimit, n.obstacle("a5"))
	must.SliceEmpty(t, n.deadlocked(func(string) bool { return true }))
}

func TestAWaiterThatServicesKeepOutHoldsItsOwnersTasksForOnePeriod(t *testing.T) {
	for _, cards := range [][]string{{"A"}, {"A", "B", "C", "D", "E", "F", "G", "H"}} {
		n := newNode(cards...)
		n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: usable}
		for i := range cards {
			n.join(fmt.Sprint("service", i), quarter, func(t *Claim) { t.Owner.Name = t.ID })
		}
		n.join("a1", whole)
		n.join("a2", quarter)
		must.False(t, n.runs("a2"))
		n.pass(earmarkPeriod)
		must.True(t, n.runs("a2"))
	}
}
