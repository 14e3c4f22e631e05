package ledger

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

func TestSteadyGrowthIsCountedAhead(t *testing.T) {
	// Beside the service, 12,256 MiB are free.
	for every, sleepsAt := range map[time.Duration]size.MiB{500 * time.Millisecond: 8000, 5 * time.Second: 11000} {
		n := newNode("A")
		n.join("idle", fixed(12000), sleeps)
		n.idle("idle")
		var game size.MiB
		for len(n.yielders()) == 0 && game < usable {
			game += 1000
			n.pass(every)
			n.see("A", Pressure{Steady: game})
		}
		must.Eq(t, sleepsAt, game)
	}
}

func TestAYieldThatIsTakenBackCanBeAskedForAgain(t *testing.T) {
	n := newNode("A")
	n.join("asleep", fixed(16000), sleeps)
	n.sleep("asleep")
	n.join("busy", fixed(16000), sleeps)
	n.edit("busy", func(c *Claim) { c.Service.TurnEnds = n.now })
	for range 2 {
		n.wake("asleep")
		must.Eq(t, []string{"busy"}, n.yielders())
		must.True(t, n.Promised("asleep"))
		n.edit("busy", func(c *Claim) { c.Yielding = true })

		n.sleep("asleep")
		must.False(t, n.Promised("asleep"))
		n.edit("busy", func(c *Claim) { c.Yielding = false })
		n.pass(time.Second)
		must.SliceEmpty(t, n.yielders())
	}
}

func TestATaskThatParksKeepsToItsCardAndTakesNoNewLoan(t *testing.T) {
	n := newNode("A", "B")
	n.join("parks", borrowing(16000, usable), preemptible)
	own := n.on("parks")
	n.edit("parks", func(c *Claim) { c.Request.Pinned, c.Yielding = []string{own}, true })
	lent, _ := n.Lend("parks", own, 100, 100, n.now)
	must.Zero(t, lent)

	n.join("urgent", Request{Count: 1, Memory: 16000, Cards: []string{own}}, priority(90))
	n.move("parks", Waiting, func(c *Claim) { c.Yielding = false })
	n.pass(time.Minute)
	must.Eq(t, own, n.on("urgent"))
	must.Eq(t, []string{own}, n.waiter("parks").Cards)
	n.exit("urgent")
	must.Eq(t, own, n.on("parks"))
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

func TestTaskOnEveryCardLeavesASleeperTheRoomiest(t *testing.T) {
	n := sleeping([]string{"A", "B"}, 10000)
	n.join("neighbour", fixed(12000), stays)
	n.join("pair", Request{Count: 2, Memory: 6000})
	must.True(t, n.runs("pair"))
	n.wake("service0")
	must.True(t, n.runs("service0"))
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
