package ledger

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

// lending has a card with two borrowers of 4,000 MiB and an owner of 6,000, so that 10,000 can be lent.
func lending() *node {
	n := newNode("A")
	n.arrive(Request{Count: 1, Memory: 4000, Max: 12000}, "a", "b")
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
	n.observe("A", Pressure{Steady: reserved + 100})
	n.uses("a", 9000)
	n.lends(t, "b", 1000, 3000, 1900, false)

	n.exit("a")
	n.observe("A", Pressure{Lingering: 9000})
	n.lends(t, "b", 8000, 8000, 0, true)
	n.observe("A", Pressure{})
	n.lends(t, "b", 8000, 8000, 8000, false)
}

func TestLentMemoryIsNotBookedUntilItIsBack(t *testing.T) {
	n := lending()
	n.lends(t, "a", 8000, 8000, 8000, false)
	must.Eq(t, 10000, n.Claims("A").Room, must.Sprint("nobody is stopped for a loan that is not used"))
	n.arrive(fixed(5000), "waiter")
	must.MapNotContainsKey(t, n.running, "waiter")
	must.SliceEmpty(t, n.yielders())

	// A borrower that neither uses its loan nor gives it back cannot keep the waiter out.
	n.pass(repaidWithin)
	must.Len(t, 1, n.yielders())
	n.exit("a")
	must.MapContainsKey(t, n.running, "waiter")
}

func TestMemoryTakenUnaskedIsNotLentOverAnothersLoan(t *testing.T) {
	n := lending()
	n.lends(t, "a", 8000, 8000, 8000, false)
	n.uses("b", 12000)
	n.lends(t, "b", 8000, 8000, 0, false)
}
