package ledger

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// join enqueues a ticket whose owner and role are the letters of its id.
func (n *node) join(id string, r Request, edits ...func(*Ticket)) {
	name := strings.TrimRight(id, "0123456789")
	t := Ticket{ID: id, Name: id, Role: name, Owner: Owner{Name: name}, Arrived: n.now, Request: r, Priority: 50}
	for _, edit := range edits {
		edit(&t)
	}
	n.Enqueue(t)
	n.pass(time.Millisecond)
}

func (n *node) only() (id string) {
	for id = range n.running {
	}
	return id
}

func (n *node) line() (ids []string, rules []Rule) {
	for _, w := range n.Queue(n.now) {
		ids, rules = append(ids, w.ID), append(rules, w.Rule)
	}
	return ids, rules[1:]
}

func TestQueueGoesByPriorityThenDeviceThenUseThenArrival(t *testing.T) {
	n := newNode("A")
	n.join("heavy1", whole)
	n.join("low", whole, func(t *Ticket) { t.Priority = 49 })
	n.join("heavy2", whole)
	n.join("light1", whole)
	n.join("light2", whole)
	ids, rules := n.line()
	must.Eq(t, []string{"light1", "light2", "heavy2", "low"}, ids)
	must.Eq(t, []Rule{ByArrival, ByUse, ByPriority}, rules)

	n.join("heavy3", Request{Count: 1, Cards: []string{"A"}, Memory: 1024})
	n.join("heavy4", whole, func(t *Ticket) { t.Priority = 51 })
	ids, _ = n.line()
	must.Eq(t, []string{"heavy4", "heavy3", "light1"}, ids[:3])
}

func TestOwnersAlternateAlsoAmongStartsInOneInstant(t *testing.T) {
	n := newNode("A")
	n.join("x", whole)
	for _, id := range strings.Fields("a1 a2 a3 a4 b1 b2 b3 b4") {
		n.join(id, quarter)
	}
	n.exit("x")
	must.MapContainsKeys(t, n.running, []string{"a1", "a2", "b1", "b2"})
}

func TestUseHalvesInEachHalfLifeAndOutlastsARestart(t *testing.T) {
	n := newNode("A")
	n.join("a", fixed(1000))
	n.pass(10 * time.Second)
	n.exit("a")
	used := n.Uses(n.now)[0].Amount
	must.InDelta(t, 10_000, used, 20)

	next := newNode("A")
	next.RestoreUses(n.Uses(n.now))
	must.InDelta(t, used/4, next.Uses(n.now.Add(2 * time.Hour))[0].Amount, 1)
	must.SliceEmpty(t, next.Uses(n.now.Add(24*time.Hour)))
}

func TestARowOfNewOwnersOrOfDevicesStarvesNobody(t *testing.T) {
	for _, request := range []Request{whole, {Count: 1, Cards: []string{"A"}, Fraction: 1}} {
		n := newNode("A")
		n.join("heavy1", whole)
		n.join("heavy2", whole)
		began := n.now
		for i := 0; n.on("heavy2") == ""; i++ {
			must.Less(t, 62*time.Minute, n.now.Sub(began))
			n.join(fmt.Sprint("new", i, "x"), request)
			n.pass(time.Minute)
			n.exit(n.only())
		}
		must.Greater(t, 59*time.Minute, n.now.Sub(began))
	}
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

func TestWholeCardWaiterStartsWhenTheHourLongTasksThatWereThereHaveEnded(t *testing.T) {
	n, ends := newNode("A"), func(t *Ticket) { t.Ends = true }
	n.join("a1", quarter, ends)
	n.join("a2", quarter, ends)
	n.join("a3", whole)
	n.join("a4", quarter, ends)
	for _, id := range []string{"a1", "a2"} {
		for range 60 {
			n.pass(time.Minute)
		}
		n.exit(id)
	}
	must.Eq(t, "a3", n.only())
}

func TestAKeptShareGoesToItsHeirOrElseToTheQueue(t *testing.T) {
	large := Request{Count: 1, Fraction: 0.75}
	keep := func(waiters ...string) *node {
		n := newNode("A")
		n.join("service1", large)
		n.join("beside", quarter)
		for _, id := range waiters {
			n.join(id, large, func(t *Ticket) { t.Priority = 40 + len(id) })
		}
		delete(n.running, "service1")
		n.Keep("service1", n.now.Add(3*time.Second), n.now)
		n.pass(time.Second)
		must.Eq(t, KeptShare, n.obstacle(waiters[0]))
		return n
	}
	const urgent = "a-task-of-a-higher-priority"

	n := keep(urgent)
	n.see("A", Pressure{Lingering: 17000})
	n.join("service2", large)
	n.see("A", Pressure{})
	must.Eq(t, "A", n.on("service2"))

	n = keep(urgent)
	n.pass(2 * time.Second)
	must.Eq(t, "A", n.on(urgent))

	// A canary that was waiting gets it, but only once no restart has come.
	n = keep(urgent, "service2")
	n.pass(2 * time.Second)
	must.Eq(t, "A", n.on("service2"))

	n = keep(urgent)
	n.join("service2", whole)
	must.Eq(t, "A", n.on(urgent))
}

func TestNobodyComesBetweenAKeptShareAndItsHeir(t *testing.T) {
	// The heir has come, but the old task's memory lingers on A, so that B looks emptier.
	handingOver := func() *node {
		n := newNode("A", "B")
		n.join("service1", fixed(18000))
		n.join("beside", fixed(13000))
		delete(n.running, "service1")
		n.Keep("service1", n.now.Add(3*time.Second), n.now)
		n.see("A", Pressure{Lingering: 14000})
		n.join("service2", fixed(18000))
		must.Eq(t, Settling, n.obstacle("service2"))
		must.Len(t, 1, n.AllKept())
		return n
	}

	n := handingOver()
	n.join("batch", fixed(8000))
	n.see("A", Pressure{})
	must.Eq(t, []string{"A", "B"}, []string{n.on("service2"), n.on("batch")})

	// A victim is first in the queue, but the share is not the queue's to give.
	n = handingOver()
	n.list[1].Problem = "lost"
	n.rerun("beside")
	n.see("A", Pressure{})
	must.Eq(t, []string{"A", ""}, []string{n.on("service2"), n.on("beside")})

	// Neither a missed reading nor a desktop that grows a little costs the heir its card.
	n = handingOver()
	n.see("A", Pressure{Unreadable: true})
	n.see("A", Pressure{Lingering: 14000})
	n.join("batch", fixed(8000))
	n.see("A", Pressure{Steady: 300})
	must.Eq(t, []string{"A", "B"}, []string{n.on("service2"), n.on("batch")})

	// Its own stop may be on the way.
	n = handingOver()
	n.Delay("service2", n.now, time.Second)
	n.see("A", Pressure{})
	must.Eq(t, "", n.on("service2"))
	n.pass(time.Second)
	must.Eq(t, "A", n.on("service2"))

	// If the memory does not come, the heir is first for any card.
	n = handingOver()
	n.join("urgent", fixed(18000), func(t *Ticket) { t.Priority = 90 })
	n.pass(patience)
	n.exit("beside")
	must.Eq(t, "B", n.on("service2"))

	n = handingOver()
	n.list[0].Drained = true
	n.see("A", Pressure{})
	n.exit("beside")
	must.Eq(t, "B", n.on("service2"))
}

func TestAnHeirTakesAShrunkShareIfOthersHaveWhatTheDesktopLeft(t *testing.T) {
	n := newNode("A")
	n.see("A", Pressure{Steady: 1900})
	n.join("service1", quarter)
	had := n.running["service1"].Share
	n.see("A", Pressure{})
	n.join("beside", fixed(usable-had))
	n.join("batch", fixed(1000))
	n.Keep("service1", n.now.Add(3*time.Second), n.now)
	n.join("service2", quarter)
	must.Eq(t, had, n.running["service2"].Share)
}

func TestAnHeirGetsNoMoreThanWasKeptAtAnothersCost(t *testing.T) {
	keep := func(n *node) {
		delete(n.running, "service1")
		n.Keep("service1", n.now.Add(time.Minute), n.now)
	}

	t.Run("a borrower is asked to yield", func(t *testing.T) {
		n := newNode("A")
		n.WhoYields = func(_ *Ticket, _ Lack, holders []Holder, _ time.Time) []Yield { return []Yield{{ID: holders[0].ID}} }
		n.join("service1", fixed(4000))
		n.join("borrower", Request{Count: 1, Memory: 4000, Max: 20000})
		n.ObserveExcess("A", map[model.Task]size.MiB{{}: 12000})
		n.see("A", Pressure{Excess: 12000})
		keep(n)
		n.join("service2", fixed(12000))
		must.Len(t, 1, n.TakeYields())
		must.Eq(t, 4000, n.Claims("A").Booked)
	})

	t.Run("a victim goes first", func(t *testing.T) {
		n := newNode("A")
		n.join("service1", fixed(4000))
		keep(n)
		n.EnqueueVictim(Ticket{ID: "victim", Role: "victim", Request: fixed(16000)}, Grant{Share: 16000}, nil)
		n.join("service2", fixed(16000))
		must.Eq(t, "victim", n.only())
		must.MapLen(t, 1, n.running)
	})

	t.Run("the card that Nomad chose goes before spares", func(t *testing.T) {
		n := newNode("A", "B", "C")
		n.join("service1", Request{Count: 2, Memory: 4000, Cards: []string{"B", "C"}})
		keep(n)
		n.join("service2", Request{Count: 2, Memory: 4000, Cards: []string{"A"}, Spares: []string{"B", "C"}})
		must.Eq(t, "AB", n.on("service2"))
	})
}

func TestNobodyYieldsForMemoryThatANewDriverFindsLingering(t *testing.T) {
	n := newNode("A")
	n.WhoYields = func(_ *Ticket, _ Lack, holders []Holder, _ time.Time) []Yield { return []Yield{{ID: holders[0].ID}} }
	n.join("holder", fixed(8000), func(t *Ticket) { t.Preemptible = true })
	n.see("A", Pressure{Steady: 9000})
	n.join("waiter", fixed(8000))
	must.SliceEmpty(t, n.TakeYields())
	n.pass(gpu.LongestLinger)
	must.Len(t, 1, n.TakeYields())
	must.Eq(t, Yielders, n.obstacle("waiter"))
}

func TestAWaiterThatItsOwnersLaterTasksOvertakeIsOverdueAllTheSame(t *testing.T) {
	n := newNode("A", "B")
	n.join("service1", quarter)
	n.join("service2", quarter)
	n.join("heavy0", whole)
	for i := range 62 {
		id := fmt.Sprint("heavy", i+1)
		n.join(id, fixed(1000))
		n.pass(time.Minute)
		n.exit(id)
	}
	n.join("light", whole)
	ids, rules := n.line()
	must.Eq(t, "heavy0", ids[0])
	must.Eq(t, ByLongWait, rules[len(rules)-1])
}

func TestEachHeirThatPullsGetsItsOwnKeptShare(t *testing.T) {
	n := newNode("A")
	for _, id := range []string{"service1", "service2"} {
		n.join(id, quarter)
	}
	for i, id := range []string{"service1", "service2"} {
		n.Keep(id, n.now.Add(3*time.Second), n.now)
		n.Expect(Ticket{ID: fmt.Sprint("service", i+3), Role: "service"})
	}
	n.exit("service3")
	n.join("service4", quarter)
	n.pass(3 * time.Second)
	must.SliceEmpty(t, n.AllKept())
}

func TestNeitherAKeptShareNorAnOwnersLimitKeepsAServiceFromWaking(t *testing.T) {
	n, sleeps := newNode("A"), func(t *Ticket) { t.Sleeps, t.Owner = true, Owner{} }
	pool := n.pools[""]
	pool.MaxPerOwner = 16_000
	n.pools[""] = pool
	n.join("a", fixed(16_000), sleeps)
	n.join("b", fixed(16_000), sleeps)
	must.Len(t, 1, n.Sleepers("A"))
	n.Keep("a", n.now.Add(time.Hour), n.now)
	n.Wake("b", n.now)
	n.pass(time.Millisecond)
	must.True(t, n.Holds("b"))
}
