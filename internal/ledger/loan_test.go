package ledger

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// lending has a card with two borrowers of 4,000 MiB and an owner of 6,000, so that 10,000 can be lent.
func lending() *node {
	n := newNode("A")
	for _, id := range []string{"a", "b"} {
		n.Enqueue(Ticket{ID: id, Alloc: id, Task: model.Task{Alloc: id}, Request: Request{Count: 1, Memory: 4000, Max: 12000}})
	}
	n.arrive(fixed(6000), "owner")
	return n
}

func (n *node) lends(t *testing.T, id string, least, most, want size.MiB, wantSoon bool) {
	t.Helper()
	lent, soon := n.Lend(id, "A", least, most, n.now)
	must.Eq(t, want, lent)
	must.Eq(t, wantSoon, soon)
}

func TestOnlyMemoryThatNobodyHasIsLent(t *testing.T) {
	n := lending()
	n.lends(t, "owner", 1, 1, 0, false)
	n.lends(t, "gone", 1, 1, 0, false)
	n.lends(t, "a", 8001, 8001, 0, false)
	n.lends(t, "a", 7000, 9000, 8000, false)
	n.lends(t, "b", 2001, 2001, 0, false)

	// A loan counts once, whether or not a reading shows it.
	n.Observe("A", Pressure{Excess: 5000, Steady: reserved + 100})
	n.ObserveExcess("A", map[model.Task]size.MiB{{Alloc: "a"}: 5000})
	n.lends(t, "b", 1000, 3000, 1900, false)

	n.Remove("a", n.now)
	n.Observe("A", Pressure{Lingering: 9000})
	n.ObserveExcess("A", nil)
	n.lends(t, "b", 8000, 8000, 0, true)
	n.Observe("A", Pressure{})
	n.lends(t, "b", 8000, 8000, 8000, false)
}

func TestLentMemoryIsNotBookedUntilItIsBack(t *testing.T) {
	n := lending()
	n.WhoYields = func(_ *Ticket, _ Lack, holders []Holder, _ time.Time) []Yield {
		return []Yield{{ID: holders[0].ID, Cause: Loan}}
	}
	n.lends(t, "a", 8000, 8000, 8000, false)
	must.Eq(t, 10000, n.Claims("A").Room, must.Sprint("nobody is stopped for a loan that is not used"))
	n.arrive(fixed(5000), "waiter")
	must.MapNotContainsKey(t, n.running, "waiter")
	must.SliceEmpty(t, n.TakeYields())

	// A borrower that neither uses its loan nor gives it back cannot keep the waiter out.
	n.pass(repaidWithin)
	must.Len(t, 1, n.TakeYields())
	n.SetLoan("a", "A", 0, n.now)
	n.pass(0)
	must.MapContainsKey(t, n.running, "waiter")
}

func TestMemoryTakenUnaskedIsNotLentOverAnothersLoan(t *testing.T) {
	n := lending()
	n.lends(t, "a", 8000, 8000, 8000, false)
	n.Observe("A", Pressure{Excess: 8000})
	n.ObserveExcess("A", map[model.Task]size.MiB{{Alloc: "b"}: 8000})
	n.lends(t, "b", 8000, 8000, 0, false)
}
