package ledger

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func spare(c *Claim) { c.Request.Spare, c.Owner.Spare, c.Preemptible = true, true, true }

func (n *node) reserve(id string, share size.MiB, edits ...func(*Claim)) {
	n.add(Claim{ID: id, State: Reserved, Grant: Grant{Cards: []string{"A"}, Share: share}}, edits...)
	n.pass(time.Millisecond)
}

func TestSpareTasksYieldBeforeAnyOtherWhateverThePriorities(t *testing.T) {
	n := newNode("A")
	n.join("low", fixed(12000), preemptible, priority(1))
	n.join("spare1", fixed(12000), spare, priority(99))
	n.join("spare2", fixed(24000), spare, priority(100))
	must.SliceEmpty(t, n.yielders())
	n.join("ordinary", fixed(12000), priority(2))
	must.Eq(t, []string{"spare1"}, n.yielders())
	must.Eq(t, BySpare, n.waiter("spare2").Rule)
}

func TestASpareServicesWakeKeepsNoOtherTaskOut(t *testing.T) {
	n := newNode("A")
	n.join("spare", fixed(20000), spare, sleeps)
	n.sleep("spare")
	n.join("first", fixed(10000), ends)
	n.wake("spare")
	n.join("second", fixed(10000), ends)
	must.True(t, n.runs("first") && n.runs("second"))
	must.SliceEmpty(t, n.yielders())
}

func TestAnOwnersSpareTasksDoNotKeepItsOthersAtTheLimit(t *testing.T) {
	n := newNode("A")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 8000}
	n.join("a1", fixed(8000), spare)
	n.join("a2", fixed(8000), spare)
	n.join("a3", fixed(8000))
	must.True(t, n.AtOwnersLimit("a2"))
	must.True(t, n.runs("a1") && n.runs("a3"))
}

func TestOnlyAnOrdinaryReservationTakesSpareTasksRoomAndKeepsIt(t *testing.T) {
	n := newNode("A")
	for _, id := range []string{"a", "b", "c"} {
		n.join(id, fixed(8000), spare)
	}
	n.reserve("spare device", 8000, spare)
	must.SliceEmpty(t, n.yielders())
	n.exit("spare device")

	n.reserve("device", 8000)
	must.Eq(t, []string{"c"}, n.yielders())
	must.True(t, n.MakingWay("device"))
	n.move("c", Waiting)
	n.pass(time.Millisecond)
	must.False(t, n.MakingWay("device"))
	must.Eq(t, Reservation, n.obstacle("c"))
	n.exit("device")
	must.True(t, n.runs("c"))
}

func TestAReservationDoesNotWaitForTheRestartOfASpareGuestThatWasStopped(t *testing.T) {
	n := newNode("A")
	n.join("guest", fixed(20000), spare)
	n.reserve("device", 20000)
	must.True(t, n.MakingWay("device"))
	n.exit("guest")
	n.reserve("restart", 20000, spare, func(c *Claim) { c.Attempt = 1 })
	must.False(t, n.MakingWay("device"))
}

func TestALoanGoesBeforeASpareTasksShare(t *testing.T) {
	n := newNode("A")
	n.join("spare", fixed(8000), spare)
	n.join("borrower", borrowing(4000, 20000))
	n.uses("borrower", 16000)
	n.reserve("device", 8000)
	must.Eq(t, []string{"borrower"}, n.yielders())
}

func guest(c *Claim) { c.Guest = true }

func TestOnACardThatIsOverbookedSpareTasksYieldOnlyForAGuest(t *testing.T) {
	n := newNode("A")
	n.join("spare", fixed(usable), spare)
	n.list[0].Usable -= 2000
	n.pass(time.Second)
	must.SliceEmpty(t, n.yielders())
	n.reserve("guest", 4000, guest, func(c *Claim) { c.State = Running })
	must.Eq(t, []string{"spare"}, n.yielders())
}

func TestADeviceThatLeavesItsOwnersLimitLeavesNomadsNextReservationItsRoom(t *testing.T) {
	n := newNode("A")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 16000}
	device := Request{Count: 1, Memory: 14000, Cards: []string{"A"}}
	n.join("a1", device)
	n.join("a2", device)
	n.exit("a1")
	n.pass(time.Second)
	n.reserve("device", 14000, guest)
	n.pass(handedOnWithin)
	must.Eq(t, Reservation, n.obstacle("a2"))
	n.exit("device")
	must.True(t, n.runs("a2"))
}
