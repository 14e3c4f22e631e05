package ledger

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func learned(usual size.MiB) func(*Claim) {
	return func(c *Claim) { c.Auto, c.Wants, c.Needs = true, usual+usual/10, usual }
}

// raise puts a borrower back in the queue, as one that was seen to need this much.
func (n *node) raise(id string, needs size.MiB, refused bool) {
	waiter := n.Order(id).For
	n.move(id, Waiting, func(c *Claim) { c.Wants, c.Needs, c.Refused, c.MadeWayFor = needs+needs/4, needs, refused, waiter })
	n.pass(time.Millisecond)
}

func TestChosenShareIsWhatCanBeGuaranteedBesideAService(t *testing.T) {
	for name, edit := range map[string]func(*Claim){"learned": learned(14000), "the default": func(c *Claim) { c.Auto = true }} {
		n := newNode("A")
		n.join("service", fixed(20000), stays)
		n.join("auto", borrowing(0, usable), edit)
		must.Eq(t, Grant{Cards: []string{"A"}, Share: 4000, Limit: usable, Fraction: n.running["auto"].Fraction}, n.running["auto"], must.Sprint(name))
	}
}

func TestChosenShareWaitsForACardThatWillHaveRoom(t *testing.T) {
	n := newNode("A", "B")
	n.join("service", fixed(20000), stays)
	n.join("batch", fixed(20000), ends)
	n.join("auto", borrowing(0, usable), learned(10000))
	n.pass(time.Hour)
	must.Eq(t, "batch", n.waiter("auto").Holds[0].ID)
	n.exit("batch")
	must.Eq(t, 11000, n.running["auto"].Share)
}

func TestChosenShareGivesUpItsMarginOnAStillCard(t *testing.T) {
	n := newNode("A")
	n.join("batch", fixed(12500), ends)
	n.join("auto", borrowing(0, usable), learned(11000))
	must.False(t, n.runs("auto"))
	n.pass(patience)
	must.Eq(t, 11500, n.running["auto"].Share)
}

func TestChosenShareStaysWithinItsOwnersLimit(t *testing.T) {
	n := newNode("A")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 12000}
	n.join("a1", fixed(8000), stays)
	n.join("a2", borrowing(0, 12000), learned(10000))
	must.Eq(t, 4000, n.running["a2"].Share)
}

func TestRaisedShareBorrowsASleepersRoomOnceItSleeps(t *testing.T) {
	n := newNode("A")
	n.join("service", fixed(10000), sleeps)
	n.sleep("service")
	n.join("borrower", borrowing(4000, 20000))
	n.uses("borrower", 15000)
	n.wake("service")
	must.Eq(t, []string{"borrower"}, n.yielders())
	n.raise("borrower", 15000, false)
	n.idle("service")
	must.SliceEmpty(t, n.yielders(), must.Sprint("nobody gives up a share for a loan"))
	must.Eq(t, "service", n.waiter("borrower").Holds[0].ID)
	n.sleep("service")
	must.Eq(t, 14000, n.running["borrower"].Share)
}

func TestBorrowerThatCannotFitFailsOnlyBesideTenantsThatStay(t *testing.T) {
	for lifespan, after := range map[Lifespan][2]Verb{Stays: {CannotFit, CannotFit}, Unknown: {0, CannotFit}, Ends: {0, 0}, Unasked: {0, 0}} {
		n := newNode("A")
		n.join("neighbour", fixed(12000), func(c *Claim) { c.Lifespan = lifespan })
		n.join("borrower", borrowing(4000, 20000))
		n.raise("borrower", 15000, true)
		must.Eq(t, after[0], n.Order("borrower").Verb)
		n.pass(earmarkPeriod)
		must.Eq(t, after[1], n.Order("borrower").Verb)
	}

	n := newNode("A", "B")
	n.list[1].Drained = true
	n.join("service", fixed(12000), stays)
	n.join("borrower", borrowing(4000, 20000))
	n.raise("borrower", 15000, true)
	must.Eq(t, Full, n.obstacle("borrower"), must.Sprint("the other card may be opened"))
}

func TestRaisedShareIsSizedForTheCardThatHasWhatItNeeds(t *testing.T) {
	n := sleeping([]string{"A", "B"}, 16000)
	n.join("service", fixed(12000), stays)
	n.join("borrower", borrowing(4000, 20000))
	n.raise("borrower", 18000, true)
	must.Eq(t, 8000, n.running["borrower"].Share)
}

func TestChosenShareLeavesItsOwnersPreemptibleServiceItsPartOfTheLimit(t *testing.T) {
	n := newNode("A")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 12000}
	n.join("a1", fixed(8000), stays, preemptible, priority(10))
	n.join("a2", borrowing(0, 12000), learned(10000))
	must.Eq(t, 4000, n.running["a2"].Share)
}

func TestTwoBorrowersWhoseSharesAreCutDoNotTakeTurns(t *testing.T) {
	n := sleeping([]string{"A"}, 20000)
	n.join("older", borrowing(2000, usable), stays)
	n.uses("older", 15000)
	n.join("younger", borrowing(2000, usable), stays)
	n.raise("younger", 15000, true)
	must.SliceEmpty(t, n.yielders())
	must.Eq(t, Excess, n.obstacle("younger"))
}

func TestChosenShareGivesUpItsMarginBesideAReservation(t *testing.T) {
	n := newNode("A")
	n.Set(Claim{ID: "device", State: Reserved, Grant: Grant{Cards: []string{"A"}, Share: 12500}}, n.now)
	n.join("auto", borrowing(0, usable), learned(11000))
	n.pass(patience)
	must.Eq(t, 11500, n.running["auto"].Share)
}

func TestFractionFollowsACardThatCanNoLongerHoldWhatItHad(t *testing.T) {
	for _, state := range []State{Waiting, Rerunning} {
		n := newNode("A")
		n.join("whole", whole)
		n.list[0].Usable -= 1000
		n.move("whole", state)
		n.pass(patience)
		must.Eq(t, usable-1000, n.running["whole"].Share)
	}
}
