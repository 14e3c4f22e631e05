package ledger

import (
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func TestSpreadAlternatesAndPackFills(t *testing.T) {
	for placement, want := range map[string]string{"spread": "ABA", "pack": "AAA"} {
		n := newNode("A", "B")
		n.pools[""] = model.Pool{RunsPerCard: 4, Placement: placement}
		n.arrive(quarter, "a", "b", "c")
		must.Eq(t, want, n.on("a")+n.on("b")+n.on("c"))
	}
}

func TestWholeCardWaiterRunsBesideA900MiBDesktop(t *testing.T) {
	n := newNode("A")
	n.see("A", Pressure{Steady: 900})
	n.arrive(quarter, "small")
	n.arrive(whole, "big")
	n.exit("small")
	must.Eq(t, Grant{Cards: []string{"A"}, Share: usable + reserved - 900, Limit: usable + reserved - 900, Fraction: 1, Whole: true}, n.running["big"])
}

func TestFourQuartersFitBesideADesktopThatGrows(t *testing.T) {
	n := newNode("A")
	n.see("A", Pressure{Steady: 900})
	n.arrive(quarter, "a", "b", "c")
	n.see("A", Pressure{Steady: 1000})
	n.arrive(quarter, "d")
	must.Eq(t, 5839, n.running["a"].Share)
	must.Eq(t, 5739, n.running["d"].Share)
}

func TestSizesInBytesNeverShrink(t *testing.T) {
	n := newNode("A")
	n.see("A", Pressure{Steady: 900})
	n.arrive(fixed(usable), "big")
	n.arrive(quarter, "small")
	must.Eq(t, Foreign, n.obstacle("big"))
	must.Eq(t, "A", n.on("small"))
}

func TestTwoCardWaiterFreezesNothingWhileOneCardIsDrained(t *testing.T) {
	n := newNode("A", "B")
	n.list[1].Drained = true
	n.arrive(Request{Count: 2, Fraction: 1}, "pair")
	n.arrive(quarter, "small")
	must.Eq(t, Closed, n.obstacle("pair"))
	must.Eq(t, "A", n.on("small"))

	n.list[1].Drained = false
	n.exit("small")
	must.Eq(t, "AB", n.on("pair"))
}

func TestEarmarkMovesOffACardWithAService(t *testing.T) {
	n := newNode("A", "B")
	n.arrive(fixed(1024), "service")
	n.arrive(quarter, "b1")
	n.arrive(whole, "big")
	n.arrive(quarter, "b2")
	must.Eq(t, "ABB", n.on("service")+n.on("b1")+n.on("b2"))

	n.pass(earmarkPeriod)
	n.arrive(quarter, "a1")
	must.Eq(t, "A", n.on("a1"))
	n.exit("b1", "b2")
	must.Eq(t, "B", n.on("big"))
}

func TestWaiterBehindAServiceOnTheOnlyCardLetsOthersPass(t *testing.T) {
	n := newNode("A")
	n.arrive(fixed(1024), "service")
	n.arrive(whole, "big")
	n.arrive(quarter, "a")
	must.Eq(t, Behind, n.obstacle("a"))
	n.pass(earmarkPeriod)
	must.Eq(t, "A", n.on("a"))

	n.exit("service")
	n.arrive(quarter, "b")
	n.pass(earmarkPeriod)
	must.Eq(t, Behind, n.obstacle("b"), must.Sprint("the second period is twice as long"))
	n.exit("a")
	must.Eq(t, "A", n.on("big"))
}

func TestRowOfWaitersBehindAServiceCostsOthersOnePeriodInAll(t *testing.T) {
	n := newNode("A")
	n.arrive(fixed(1024), "service")
	n.arrive(whole, "big1", "big2", "big3")
	n.arrive(quarter, "small")
	n.pass(earmarkPeriod)
	must.Eq(t, "A", n.on("small"))

	n.exit("small", "service")
	must.Eq(t, "A", n.on("big1"))
}

func TestWholeCardStaysWholeWhenTheDesktopLeaves(t *testing.T) {
	n := newNode("A")
	n.see("A", Pressure{Steady: 2000})
	n.arrive(whole, "big")
	n.see("A", Pressure{})
	n.arrive(fixed(1024), "small")
	must.Eq(t, Full, n.obstacle("small"))
}

func TestVictimRerunsOnItsDrainedCard(t *testing.T) {
	n := newNode("A")
	n.arrive(quarter, "victim")
	n.list[0].Drained = true
	n.arrive(quarter, "newcomer")
	n.rerun("victim")
	must.Eq(t, "A", n.on("victim"))
	must.Eq(t, Closed, n.obstacle("newcomer"))
}

func TestDelayedWaiterKeepsItsPlace(t *testing.T) {
	n := newNode("A")
	n.arrive(whole, "holder", "delayed", "later")
	n.Delay("delayed", n.now, time.Second)
	n.exit("holder")
	n.pass(time.Second / 2)
	must.MapEmpty(t, n.running)
	n.Delay("delayed", n.now, time.Second) // makes it no longer
	n.pass(time.Second / 2)
	must.Eq(t, "A", n.on("delayed"))
}

func TestOldestWaiterStuckInAnotherPoolHoldsUpNoOne(t *testing.T) {
	n := newNode("A", "B:class")
	n.arrive(Request{Count: 1, Pool: "class"}, "lesson", "next lesson")
	n.arrive(quarter, "submission")
	must.Eq(t, Full, n.obstacle("next lesson"))
	must.Eq(t, "BA", n.on("lesson")+n.on("submission"))
}

func TestThreeNeighbours104MiBOverKeepAVictimWaiting(t *testing.T) {
	n := newNode("A")
	n.arrive(quarter, "a", "b", "c", "victim", "newcomer")
	n.see("A", Pressure{Excess: 3 * 104})
	n.rerun("victim")
	n.pass(patience)
	must.Eq(t, "victim", n.Queue(all)[0].ID)
	must.MapLen(t, 3, n.running)
	n.observe("A", Pressure{Excess: 2 * 104})
	n.exit("a")
	must.Eq(t, "A", n.on("victim"))
}

func TestVictimKeepsItsBookingThenTakesAnyCardFirst(t *testing.T) {
	n := newNode("A", "B")
	n.arrive(whole, "victim", "other", "earlier waiter")
	n.see("A", Pressure{Steady: 9000})
	n.rerun("victim")
	must.Eq(t, usable, n.Claims("A").Booked)
	n.pass(patience)
	n.exit("other")
	must.Eq(t, "B", n.on("victim"))
}

// A victim cannot queue while its supervisor is frozen, and gives up its booking meanwhile.
func TestVictimThatQueuesLateGetsItsBookingBackOnlyIfNobodyHasTheRoom(t *testing.T) {
	for other, booked := range map[size.MiB]size.MiB{4000: 20000, 16000: 16000} {
		n := newNode("A")
		n.join("victim", fixed(16000))
		n.move("victim", Asleep)
		n.join("other", fixed(other))
		n.move("victim", Rerunning)
		must.Eq(t, booked, n.Claims("A").Booked)
		n.exit("other")
		must.Eq(t, "A", n.on("victim"))
	}
}

func TestRestartedOffenderStaysOffItsVictimsCardForTenMinutes(t *testing.T) {
	n := newNode("A")
	n.arrive(quarter, "victim", "hog", "pig")
	n.exit("hog", "pig")
	n.rerun("victim", "hog", "pig")
	n.arrive(quarter, "hog'", "pig'", "bystander")
	must.Eq(t, Excluded, n.obstacle("hog'"))
	must.Eq(t, Excluded, n.obstacle("pig'"))
	must.Eq(t, "AA", n.on("victim")+n.on("bystander"))
	n.pass(excludeFor)
	must.Eq(t, "A", n.on("hog'"))
}

func TestRerunGetsAtLeastWhatItHad(t *testing.T) {
	for _, foreign := range []size.MiB{700, 2000} {
		n := newNode("A")
		n.arrive(quarter, "a", "b", "c", "victim")
		n.see("A", Pressure{Steady: foreign})
		n.rerun("victim")
		n.pass(patience)
		must.Eq(t, "", n.on("victim"))
		n.exit("a")
		must.Eq(t, usable/4, n.running["victim"].Share)
	}
}

func TestDesktopThatGrewALittleKeepsNoRerunWaiting(t *testing.T) {
	for _, burstLasts := range []time.Duration{time.Second, patience} {
		n := newNode("A")
		n.see("A", Pressure{Steady: 900})
		n.arrive(whole, "victim")
		had := n.running["victim"].Share
		n.see("A", Pressure{Steady: 9000})
		n.rerun("victim")
		n.pass(burstLasts)
		n.see("A", Pressure{Steady: 910})
		must.Eq(t, had, n.running["victim"].Share)
	}
}

func TestRerunOverlooksNoNeighboursExcess(t *testing.T) {
	n := newNode("A")
	n.see("A", Pressure{Steady: 900})
	n.arrive(quarter, "a", "b", "c", "victim")
	n.see("A", Pressure{Steady: 900, Excess: 120})
	n.rerun("victim")
	must.Eq(t, "", n.on("victim"))
}

func TestVictimOfAClosedCardMovesAtOnce(t *testing.T) {
	n := newNode("A", "B")
	n.arrive(quarter, "victim")
	n.list[0].Problem = "lost"
	n.pass(0)
	n.rerun("victim")
	must.Eq(t, "B", n.on("victim"))
}

func isSidecar(id string) bool { return strings.HasSuffix(id, "/sidecar") }

func TestDeadlockIsFoundAndHoldsUpNoOne(t *testing.T) {
	sidecar, main := Request{Count: 1, Fraction: 0.4}, Request{Count: 1, Fraction: 0.5}
	n := newNode("A", "drained")
	n.list[1].Drained = true
	n.arrive(sidecar, "1/sidecar", "2/sidecar")
	n.arrive(main, "1/main")
	must.SliceEmpty(t, n.deadlocked(isSidecar), must.Sprint("for all that is known, the second allocation will end"))

	n.arrive(main, "2/main")
	must.SliceEmpty(t, n.deadlocked(func(id string) bool { return id == "1/sidecar" }), must.Sprint("a holder that is no sidecar will end"))
	must.Eq(t, BehindWaiters, n.obstacle("1/main"))
	n.arrive(fixed(1024), "small")
	must.Eq(t, "A", n.on("small"))

	must.Eq(t, []string{"2/main"}, n.deadlocked(isSidecar))
	n.exit("2/main", "2/sidecar")
	must.Eq(t, "A", n.on("1/main"))
	must.SliceEmpty(t, n.deadlocked(isSidecar))
}

func TestWaitThatOtherTasksWillEndIsNoDeadlock(t *testing.T) {
	n := newNode("A")
	n.arrive(quarter, "1/sidecar", "2/sidecar", "a", "b")
	n.arrive(Request{Count: 1, Fraction: 0.75}, "1/main")
	n.arrive(Request{Count: 1, Fraction: 0.5}, "2/main")
	must.SliceEmpty(t, n.deadlocked(isSidecar), must.Sprint("the second can finish, and then the first"))
	n.exit("a", "b")
	must.Eq(t, "A", n.on("2/main"))

	n = newNode("A")
	n.arrive(quarter, "1/sidecar")
	n.see("A", Pressure{Steady: 20000})
	n.arrive(fixed(9000), "1/main")
	must.Eq(t, Foreign, n.obstacle("1/main"))
	must.SliceEmpty(t, n.deadlocked(isSidecar))

	n = newNode("A")
	n.arrive(quarter, "1/sidecar", "2/sidecar")
	n.see("A", Pressure{Steady: 4096})
	n.arrive(fixed(10000), "1/main", "2/main")
	must.SliceEmpty(t, n.deadlocked(isSidecar), must.Sprint("a foreign program can end"))

	n = newNode("A")
	n.arrive(fixed(10000), "1/sidecar", "2/sidecar")
	n.arrive(fixed(15000), "1/poststart", "2/poststart")
	must.SliceEmpty(t, n.deadlocked(isSidecar), must.Sprint("neither would fit even beside its own allocation"))
}

func TestLingeringMemoryDelaysTheNextTaskWithoutShrinkingIt(t *testing.T) {
	for _, p := range []Pressure{{Lingering: 500}, {Fresh: 500}} {
		n := newNode("A")
		n.see("A", p)
		n.arrive(whole, "next")
		must.Eq(t, Settling, n.obstacle("next"))
		n.see("A", Pressure{})
		must.Eq(t, usable, n.running["next"].Share)
	}
}

func TestWaitersFollowRunsPerCardAndHoldersDoNot(t *testing.T) {
	n := newNode("A")
	n.pools[""] = model.Pool{RunsPerCard: 1}
	n.arrive(quarter, "old", "a", "b", "c", "d")
	n.pools[""] = model.Pool{RunsPerCard: 4}
	n.pass(time.Second)
	must.MapLen(t, 1, n.running)
	n.exit("old")
	must.MapLen(t, 4, n.running)
}

func TestExclusiveCardTakesOneTaskAtATime(t *testing.T) {
	n := newNode("A")
	n.list[0].Exclusive = true
	n.arrive(quarter, "a", "b")
	must.Eq(t, Full, n.obstacle("b"))
	n.exit("a")
	must.Eq(t, "A", n.on("b"))
}
