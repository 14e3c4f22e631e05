package ledger

import (
	"testing"
	"time"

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

func TestOneOfTwoStarvedBorrowersYieldsAndWaitsForTheOther(t *testing.T) {
	n, starves := newNode("A"), func(c *Claim) { c.StarvedUntil = c.Since.Add(time.Minute) }
	for _, id := range []string{"older", "younger"} {
		n.join(id, borrowing(4000, 20000), ends)
		n.uses(id, 11000)
	}
	n.edit("younger", starves)
	n.pass(time.Second)
	must.SliceEmpty(t, n.yielders())
	n.edit("older", starves)
	n.pass(time.Second)
	must.Eq(t, []string{"younger"}, n.yielders())
	n.uses("older", 16000)
	n.raise("younger", 16000, true)
	n.pass(time.Hour)
	must.SliceEmpty(t, n.yielders())
	n.exit("older")
	must.Eq(t, 20000, n.running["younger"].Share)
}

func TestStarvedBorrowerYieldsToOneThatIsWithinItsShare(t *testing.T) {
	n := newNode("A")
	n.join("lent", borrowing(4000, 20000))
	n.uses("lent", 11000)
	n.join("within", borrowing(11000, 20000))
	for _, id := range []string{"lent", "within"} {
		n.edit(id, func(c *Claim) { c.StarvedUntil = n.now.Add(time.Minute) })
	}
	n.pass(0)
	must.Eq(t, []string{"lent"}, n.yielders())
	must.Eq(t, "within", n.Order("lent").For.Alloc)
}

func TestBorrowerPreemptsForItsShareButNotForItsLoan(t *testing.T) {
	for low, yielders := range map[size.MiB]int{16000: 1, 10000: 0} {
		n := sleeping([]string{"A"}, 10000)
		n.join("low", fixed(low), preemptible, priority(20))
		n.join("borrower", borrowing(4000, 20000))
		n.raise("borrower", 15000, true)
		must.Len(t, yielders, n.yielders())
	}
}

func TestReservationOfATaskThatHasEndedIsNotLentAndRecallsNothing(t *testing.T) {
	n := newNode("A")
	n.join("borrower", borrowing(4000, 20000))
	n.uses("borrower", 13000)
	n.Set(Claim{ID: "device", State: Reserved, Attempt: 1, Grant: Grant{Cards: []string{"A"}, Share: 12000}}, n.now)
	n.pass(0)
	must.SliceEmpty(t, n.yielders())
	n.lends(t, "borrower", 10000, 10000, 0, false)
}

func TestSmallLoansYieldToo(t *testing.T) {
	n := newNode("A")
	for _, id := range []string{"a", "b", "c"} {
		n.join(id, borrowing(4000, 20000))
		n.uses(id, 4250)
	}
	n.join("rest", fixed(12000))
	must.Len(t, 1, n.yielders(), must.Sprint("its share goes with its loan"))
}

func TestLoansMakeWayForAReservationAndStayAway(t *testing.T) {
	n := newNode("A")
	n.join("borrower", borrowing(4000, 20000))
	n.uses("borrower", 18000)
	n.Set(Claim{ID: "device", State: Reserved, Grant: Grant{Cards: []string{"A"}, Share: 12000}}, n.now)
	n.pass(0)
	must.Eq(t, []string{"borrower"}, n.yielders())
	must.NonNegative(t, n.Claims("A").Room, must.Sprint("it has its time to save"))
	must.True(t, n.MakingWay("device"))
	n.observe("A", Pressure{Lingering: 18000})
	n.raise("borrower", 18000, false)
	must.True(t, n.MakingWay("device"))
	n.see("A", Pressure{})
	must.False(t, n.MakingWay("device"))
	must.Eq(t, Reservation, n.obstacle("borrower"))

	n.join("sized", fixed(20000), priority(60))
	must.True(t, n.runs("sized"), must.Sprint("the device's task may never come"))
}
