package ledger

import (
	"fmt"
	"slices"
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

func sleeping(cards []string, shares ...size.MiB) *node {
	n := newNode(cards...)
	for i, share := range shares {
		n.join(fmt.Sprint("service", i), fixed(share), sleeps)
		n.sleep(fmt.Sprint("service", i))
	}
	return n
}

func TestSleepersShareAsFewCardsAsTheyCan(t *testing.T) {
	for _, r := range []Request{fixed(12000), {Count: 1, Memory: 12000, Cards: []string{"A"}}, {Count: 1, Memory: 12000, Cards: []string{"B"}}} {
		n := sleeping([]string{"A", "B"}, 16000, 16000)
		n.join("first", r)
		n.join("second", fixed(12001))
		must.True(t, n.runs("first"))
		must.False(t, n.runs("second"))
		n.wake("service1")
		must.True(t, n.runs("service1"))
	}

	n := sleeping([]string{"A", "B"}, 16000)
	n.join("pair", Request{Count: 2, Memory: 12000})
	must.Eq(t, Sleepers, n.obstacle("pair"))
}

func TestSleepersRoomIsOpenToATaskThatYieldsOrOutranks(t *testing.T) {
	for name, c := range map[string]struct {
		edits          []func(*Claim)
		starts, yields bool
	}{
		"ordinary":               {},
		"preemptible":            {[]func(*Claim){preemptible}, true, true},
		"preemptible and lower":  {[]func(*Claim){preemptible, priority(40)}, true, true},
		"preemptible and higher": {[]func(*Claim){preemptible, priority(60)}, true, false},
		"higher":                 {[]func(*Claim){priority(60)}, true, false},
	} {
		t.Run(name, func(t *testing.T) {
			n := sleeping([]string{"A"}, 16000)
			n.join("task", fixed(12000), c.edits...)
			must.Eq(t, c.starts, n.runs("task"))
			n.wake("service0")
			must.Eq(t, c.yields, len(n.yielders()) == 1)
			must.Eq(t, !c.starts, n.runs("service0"))
			if c.yields {
				n.move("task", Waiting)
				n.pass(0)
				n.idle("service0")
				must.SliceEmpty(t, n.yielders(), must.Sprint("the two would take turns for ever"))
			}
		})
	}
}

func TestPreemptibleTaskStaysWhereServicesCanTakeTurnsBesideIt(t *testing.T) {
	n := sleeping([]string{"A"}, 10000, 10000)
	n.join("task", fixed(6000), preemptible)
	n.wake("service0")
	n.wake("service1")
	must.SliceEmpty(t, n.yielders())
	n.idle("service0")
	must.Eq(t, []string{"service0"}, n.yielders())
}

func TestTaskTakesItsTurnAmongServicesThatKeepWaking(t *testing.T) {
	for services, share := range map[int]size.MiB{3: 10000, 8: 4000} {
		n := sleeping([]string{"A"}, slices.Repeat([]size.MiB{share}, services)...)
		for i := range services {
			n.wake(fmt.Sprint("service", i))
			n.pass(time.Second / 2)
		}
		n.join("task", fixed(usable-share))
		for seconds := 0; !n.runs("task"); seconds++ {
			must.Less(t, 20, seconds)
			for id := range n.running {
				n.edit(id, func(c *Claim) { c.Service.TurnEnds = c.Since.Add(2 * time.Second) })
			}
			n.pass(time.Second)
			for _, id := range n.yielders() {
				n.wake(id)
			}
		}
	}
}

func TestFirstStartThatNobodyAskedForYieldsOnlyToAWake(t *testing.T) {
	n := sleeping([]string{"A"}, 16000)
	n.join("new", fixed(16000), sleeps)
	n.edit("new", func(c *Claim) { c.Service = Service{TurnEnds: n.now, Unasked: true} })
	n.join("newer", fixed(16000), sleeps)
	must.SliceEmpty(t, n.yielders())
	n.wake("service0")
	must.Eq(t, []string{"new"}, n.yielders())
}

func TestIdleServiceSleepsForAForeignProgramThatGrows(t *testing.T) {
	n := newNode("A")
	n.join("busy", fixed(2000), sleeps)
	n.join("idle", fixed(12000), sleeps)
	n.idle("idle")
	n.see("A", Pressure{Steady: 8000})
	must.SliceEmpty(t, n.yielders())
	n.see("A", Pressure{Steady: 9000})
	must.Eq(t, []string{"idle"}, n.yielders())

	n.sleep("idle")
	n.pass(growsFor)
	n.wake("idle")
	n.idle("idle")
	must.SliceEmpty(t, n.yielders(), must.Sprint("the program has stopped growing"))
}

func TestKeptShareGivesWayAsItsTaskWould(t *testing.T) {
	n := newNode("A")
	n.join("old", whole, preemptible)
	n.end("old", 720*time.Hour)
	n.join("equal", whole)
	must.Eq(t, KeptShare, n.obstacle("equal"))
	n.join("urgent", whole, priority(90))
	must.True(t, n.runs("urgent"))
}

func TestKeptShareLapses(t *testing.T) {
	keep := func(keep time.Duration, successors ...string) *node {
		n := newNode("A")
		n.join("old1", whole)
		n.join("waiter", whole)
		n.end("old1", keep)
		for _, id := range successors {
			n.join(id, whole, pulling)
		}
		return n
	}
	lapsesAfter := func(n *node, want time.Duration, eachSecond func()) {
		t.Helper()
		began := n.now
		for ; !n.runs("waiter") && n.now.Sub(began) < time.Hour; n.pass(time.Second) {
			eachSecond()
		}
		must.Eq(t, want, n.now.Sub(began))
	}
	lapsesAfter(keep(720*time.Hour), 10*time.Minute, func() {})
	lapsesAfter(keep(720*time.Hour, "old2"), pullSilence, func() {})
	n := keep(time.Second, "old2")
	lapsesAfter(n, 10*time.Minute, func() { n.edit("old2", func(c *Claim) { c.Since = n.now }) })
}

func TestOrderStandsUntilTheClaimMovesOn(t *testing.T) {
	n := newNode("A")
	n.add(Claim{ID: "task", Request: whole})
	must.Eq(t, []string{"task"}, n.Admit(n.now))
	n.edit("task", ends)
	n.BreakDeadlock(nil)
	must.SliceEmpty(t, n.Admit(n.now))
	must.Eq(t, Start, n.Order("task").Verb)
	must.Eq(t, usable, n.Claims("A").Booked)

	n.move("task", Asleep)
	must.Eq(t, Order{}, n.Order("task"))
	must.Zero(t, n.Claims("A").Booked)
}

func TestWaiterIsToldOfThoseThatMakeWayAndOfNoBystander(t *testing.T) {
	n := newNode("A", "B")
	n.join("bystander", fixed(23000))
	n.join("low", fixed(12000), preemptible, priority(10))
	n.join("waiter", fixed(20000))
	w := n.waiter("waiter")
	must.Eq(t, Yielders, w.Obstacle)
	must.Len(t, 1, w.Holds)
	must.Eq(t, "low", w.Holds[0].ID)
}

func TestWhoYields(t *testing.T) {
	for name, c := range map[string]struct {
		needs size.MiB
		edits []func(*Claim)
		want  []string
	}{
		"the longest idle first":            {1000, nil, []string{"idlest"}},
		"then the largest loan":             {3300, nil, []string{"idle", "idlest", "loan"}},
		"a borrower's share is never taken": {5300, nil, []string{"idle", "idlest", "loan", "lowest", "young"}},
		"nobody unless that is enough":      {6301, nil, nil},
		"a busy service only for a service": {6301, []func(*Claim){sleeps}, []string{"busy", "idle", "idlest", "loan", "lowest", "old", "young"}},
		"no service that would push it out": {2000, []func(*Claim){preemptible, priority(5)}, nil},
		"but one that could not":            {2000, []func(*Claim){priority(5)}, []string{"idle", "idlest"}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode("A")
			n.list[0].Usable = 11300
			n.join("old", fixed(1000), preemptible, priority(20))
			n.join("young", fixed(1000), preemptible, priority(20))
			n.join("lowest", fixed(1000), preemptible, priority(10))
			n.join("equal", fixed(1000), preemptible)
			n.join("small loan", borrowing(1000, 9000))
			n.join("loan", borrowing(1000, 9000))
			for _, id := range []string{"idlest", "idle", "between requests", "busy"} {
				n.join(id, fixed(1000), sleeps)
			}
			n.uses("small loan", 1300)
			n.uses("loan", 2000)
			n.idle("idlest")
			n.idle("idle")
			n.edit("between requests", func(c *Claim) { c.Service = Service{IdleSince: n.now, TurnEnds: n.now.Add(time.Second)} })
			n.edit("busy", func(c *Claim) { c.Service.TurnEnds = n.now })
			n.join("waiter", fixed(c.needs), c.edits...)
			must.Eq(t, fmt.Sprint(c.want), fmt.Sprint(n.yielders()))
		})
	}
}

func named(w Waiter) (ids []string) {
	for _, h := range w.Holds {
		ids = append(ids, h.ID)
	}
	return ids
}

func TestWaiterIsToldOfEachSleeperInItsWayOnce(t *testing.T) {
	n := sleeping([]string{"A"}, 16000, 14000, 13000, 4000)
	n.wake("service1")
	n.edit("service1", func(c *Claim) { c.Service.TurnEnds = n.now.Add(time.Hour) })
	n.join("waiter", fixed(12000))
	must.Eq(t, []string{"service0", "service1", "service2"}, named(n.waiter("waiter")))
}

func TestWaiterIsNotToldOfAHolderThatWouldMakeWay(t *testing.T) {
	n := newNode("A")
	n.join("firm", fixed(12000))
	n.join("low", fixed(12000), preemptible, priority(10))
	n.join("waiter", fixed(16000))
	must.Eq(t, []string{"firm"}, named(n.waiter("waiter")))

	n = newNode("A", "B")
	n.join("firm", whole)
	n.join("low", whole, preemptible, priority(10))
	n.join("pair", Request{Count: 2})
	must.Eq(t, []string{"firm"}, named(n.waiter("pair")))
}

func TestKeptShareLapsesOnlyIfAGuestHasItsRoom(t *testing.T) {
	for guest, kept := range map[size.MiB]int{10000: 1, 12000: 0} {
		n := newNode("A")
		n.join("old", fixed(4000))
		n.join("borrower", borrowing(4000, 20000))
		n.uses("borrower", 10000)
		n.stop("old")
		n.Set(Claim{ID: "guest", State: Running, Grant: Grant{Cards: []string{"A"}, Share: guest}}, n.now)
		must.Len(t, kept, n.Kept())
		must.NonNegative(t, n.Claims("A").Room, must.Sprint("the watchdog would stop the borrower"))
	}
}

func TestNewLedgerGoesByTheListedOrderOfCardsAndReadsAllBeforeAYield(t *testing.T) {
	old := newNode("A", "B", "C")
	for _, id := range []string{"a", "b"} {
		old.join(id, whole, preemptible, priority(10))
	}
	n := blankNode(old.list, old.pools)
	for _, id := range []string{"b", "a"} {
		n.add(old.claims[id])
	}
	n.join("first", whole)
	n.join("second", whole)
	must.Eq(t, []string{"C", "A", "B"}, n.waiter("first").Cards, must.Sprint("the emptiest first, and then as listed"))
	n.observe("A", Pressure{})
	n.see("B", Pressure{})
	must.SliceEmpty(t, n.yielders())
	n.see("C", Pressure{})
	must.Eq(t, "C", n.on("first"))
	must.Len(t, 1, n.yielders())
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

func TestWaiterThatOnlyAReservationKeepsOutHoldsNobodyUp(t *testing.T) {
	n := newNode("A")
	n.Set(Claim{ID: "device", State: Reserved, Grant: Grant{Cards: []string{"A"}, Share: 12000}}, n.now)
	n.join("auto", borrowing(0, usable), learned(15000))
	n.join("later", fixed(1000))
	must.Eq(t, Reservation, n.obstacle("auto"))
	must.True(t, n.runs("later"))
}

func TestWaiterIsToldOfAnEarmarkOnTheCardWhereItFits(t *testing.T) {
	n := newNode("A", "B")
	n.join("small", fixed(4000))
	n.join("large", fixed(20000))
	n.join("first", whole)
	n.join("second", fixed(9000))
	must.Eq(t, Behind, n.obstacle("second"))
}

func TestWaiterAtItsOwnersLimitIsToldWhatElseIsInItsWay(t *testing.T) {
	n := newNode("A")
	n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 16000}
	n.join("a1", fixed(4000))
	n.join("b1", fixed(16000))
	n.join("a2", fixed(16000))
	must.Eq(t, OwnerLimit, n.obstacle("a2"))
	must.Eq(t, []string{"a1", "b1"}, named(n.waiter("a2")))
}

func TestReservationWaitsForMemoryThatLingersUnlessItsShareIsKept(t *testing.T) {
	for keep, waits := range map[time.Duration]bool{0: true, time.Second: false} {
		n := newNode("A")
		n.join("old", fixed(16000))
		n.end("old", keep)
		n.Set(Claim{ID: "device", State: Reserved, Grant: Grant{Cards: []string{"A"}, Share: 12000}}, n.now)
		n.see("A", Pressure{Lingering: 16000})
		must.Eq(t, waits, n.MakingWay("device"))
		n.see("A", Pressure{})
		must.False(t, n.MakingWay("device"))
	}
}

func TestWaiterThatOthersWouldYieldToIsToldOfTheEarmark(t *testing.T) {
	n := newNode("A")
	n.join("firm", fixed(12000))
	n.join("low", fixed(12000), preemptible, priority(10))
	n.join("first", whole, priority(90))
	n.join("second", fixed(6000))
	must.Eq(t, Behind, n.obstacle("second"))
	must.Eq(t, []string{"first"}, named(n.waiter("second")))
}

func TestNoCardIsEarmarkedBesideAKnownServiceThatLeavesTooLittle(t *testing.T) {
	for lifespan, passes := range map[Lifespan]bool{Stays: true, Unknown: false, Ends: false} {
		n := newNode("A")
		n.join("holder", fixed(2000), func(c *Claim) { c.Lifespan = lifespan })
		n.join("first", whole)
		n.join("second", fixed(6000))
		must.Eq(t, passes, n.runs("second"))
	}
}

func TestTaskOnEveryCardLeavesASleeperTheRoomiest(t *testing.T) {
	n := sleeping([]string{"A", "B"}, 10000)
	n.join("neighbour", fixed(12000), stays)
	n.join("pair", Request{Count: 2, Memory: 6000})
	must.True(t, n.runs("pair"))
	n.wake("service0")
	must.True(t, n.runs("service0"))
}

func TestEarmarkLapsesBesideAServiceAndABatchJobsSidecar(t *testing.T) {
	n := newNode("A")
	n.join("service", fixed(12000), stays)
	n.arrive(fixed(3000), "job/side")
	n.edit("job/side", ends)
	n.arrive(fixed(12000), "job/main")
	n.arrive(fixed(6000), "later")
	must.False(t, n.runs("later"))
	n.pass(earmarkPeriod)
	must.True(t, n.runs("later"))
}

func TestWaiterThatItsOwnersServiceKeepsOverTheLimitHoldsNobodyUp(t *testing.T) {
	for lifespan, passes := range map[Lifespan]bool{Stays: true, Ends: false} {
		n := newNode("A")
		n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: 12000}
		n.join("a1", fixed(4000), func(c *Claim) { c.Lifespan = lifespan })
		n.join("a2", fixed(10000))
		n.join("a3", fixed(2000))
		must.Eq(t, passes, n.runs("a3"))
	}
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

func TestEarmarkLapsesThoughASleeperComesAndGoes(t *testing.T) {
	for _, lifespan := range []Lifespan{Stays, Unknown} {
		n := sleeping([]string{"A"}, 10000)
		n.join("holder", fixed(12000), func(c *Claim) { c.Lifespan = lifespan })
		n.join("first", fixed(6000))
		n.join("second", fixed(2000))
		for began := n.now; !n.runs("second"); n.pass(5 * time.Second) {
			must.Less(t, earmarkPeriod*time.Duration(1+one(lifespan == Unknown)), n.now.Sub(began))
			n.wake("service0")
			n.sleep("service0")
		}
	}
}

func TestWakeGoesBeforeAWaiterThatWouldBorrowItsRoom(t *testing.T) {
	n := sleeping([]string{"A"}, 16000)
	n.join("borrower", borrowing(4000, 20000))
	n.wake("service0")
	n.raise("borrower", 11000, true)
	n.edit("service0", func(c *Claim) { c.Yielding = true })
	n.pass(time.Second)
	n.move("service0", Waiting, func(c *Claim) { c.Wakes, c.Yielding = true, false })
	n.pass(0)
	must.True(t, n.runs("service0"))
	must.False(t, n.runs("borrower"))
}

func TestOutrankedTaskStartsAmongWakesOnlyIfTheyWouldLeaveItAlone(t *testing.T) {
	for share, starts := range map[size.MiB]bool{16000: true, 10000: false} {
		n := sleeping([]string{"A"}, share, share, share)
		for i := range 3 {
			n.wake(fmt.Sprint("service", i))
		}
		n.join("task", fixed(6000), preemptible, priority(20))
		for range 30 {
			for id := range n.running {
				n.edit(id, func(c *Claim) { c.Service.TurnEnds = c.Since.Add(2 * time.Second) })
			}
			n.pass(time.Second)
			for _, id := range n.yielders() {
				must.NotEq(t, "task", id)
				n.wake(id)
			}
		}
		must.Eq(t, starts, n.runs("task"))
	}
}

func TestGrantThatWasNeverTakenIsNotKept(t *testing.T) {
	n := newNode("A")
	n.add(Claim{ID: "task", Request: whole})
	must.Eq(t, []string{"task"}, n.Admit(n.now))
	n.stop("task")
	must.SliceEmpty(t, n.Kept())
}

func TestBorrowerThatEachWakePushesOutStopsHoldingOthersUp(t *testing.T) {
	n := sleeping([]string{"A"}, 10000)
	n.join("borrower", borrowing(4000, 20000), ends)
	for wakes := 1; wakes <= 3; wakes++ {
		n.uses("borrower", 15000)
		n.wake("service0")
		n.raise("borrower", 15000, false)
		n.join(fmt.Sprint("borrower", wakes), fixed(2000))
		must.Eq(t, wakes == 3, n.runs(fmt.Sprint("borrower", wakes)))
		n.exit(fmt.Sprint("borrower", wakes))
		n.sleep("service0")
	}
}

func TestBorrowerThatFindsNoGapBetweenWakesStopsHoldingOthersUp(t *testing.T) {
	n := sleeping([]string{"A"}, 10000)
	n.join("borrower1", borrowing(4000, 20000), ends)
	n.wake("service0")
	n.raise("borrower1", 15000, true)
	n.join("borrower2", fixed(2000))
	must.False(t, n.runs("borrower2"))
	n.pass(earmarkPeriod)
	n.wake("service0")
	n.join("borrower3", fixed(2000))
	must.True(t, n.runs("borrower3"))
}

func TestYielderDoesNotTakeBackTheRoomThatItHasMade(t *testing.T) {
	n := newNode("A", "B")
	n.join("middle", fixed(10000), preemptible)
	n.join("firm", fixed(12000))
	n.join("low", Request{Count: 1, Memory: 12000, Cards: []string{"B"}}, preemptible, priority(10))
	n.join("high", fixed(16000), priority(90))
	must.Eq(t, []string{"middle"}, n.yielders())
	n.observe("A", Pressure{Lingering: 20000})
	n.move("middle", Waiting)
	n.pass(0)
	must.Eq(t, []string{"low"}, n.yielders())
	n.see("A", Pressure{})
	must.True(t, n.runs("high"))
}
