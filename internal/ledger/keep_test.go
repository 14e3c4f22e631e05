package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// stop ends a task, and keeps its share for 3 s.
func (n *node) stop(id string) {
	delete(n.running, id)
	n.Keep(id, n.now.Add(3*time.Second), n.now)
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
		n.stop("service1")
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
		n.stop("service1")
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
	n.stop("service1")
	n.join("service2", quarter)
	must.Eq(t, had, n.running["service2"].Share)
}

func TestAnHeirGetsNoMoreThanWasKeptAtAnothersCost(t *testing.T) {
	t.Run("a borrower is asked to yield", func(t *testing.T) {
		n := newNode("A")
		n.WhoYields = func(_ *Ticket, _ Lack, holders []Holder, _ time.Time) []Yield { return []Yield{{ID: holders[0].ID}} }
		n.join("service1", fixed(4000))
		n.join("borrower", Request{Count: 1, Memory: 4000, Max: 20000})
		n.ObserveExcess("A", map[model.Task]size.MiB{{}: 12000})
		n.see("A", Pressure{Excess: 12000})
		n.stop("service1")
		n.join("service2", fixed(12000))
		must.Len(t, 1, n.TakeYields())
		must.Eq(t, 4000, n.Claims("A").Booked)
	})

	t.Run("a victim goes first", func(t *testing.T) {
		n := newNode("A")
		n.join("service1", fixed(4000))
		n.stop("service1")
		n.EnqueueVictim(Ticket{ID: "victim", Role: "victim", Request: fixed(16000)}, Grant{Share: 16000}, nil)
		n.join("service2", fixed(16000))
		must.Eq(t, "victim", n.only())
		must.MapLen(t, 1, n.running)
	})

	t.Run("a default share that has grown is more too", func(t *testing.T) {
		n := newNode("A")
		n.join("service1", quarter)
		n.pools[""] = model.Pool{RunsPerCard: 2}
		n.stop("service1")
		n.EnqueueVictim(Ticket{ID: "victim", Role: "victim", Request: fixed(16000)}, Grant{Share: 16000}, nil)
		n.join("service2", quarter)
		must.Eq(t, []string{"A", ""}, []string{n.on("victim"), n.on("service2")})
	})

	t.Run("a task of the job that was waiting already stays behind a victim", func(t *testing.T) {
		n := newNode("A")
		n.join("job1", fixed(18000))
		n.join("job2", fixed(18000))
		n.EnqueueVictim(Ticket{ID: "victim", Role: "victim", Request: fixed(18000)}, Grant{Share: 18000}, nil)
		n.stop("job1")
		n.pass(3 * time.Second)
		must.Eq(t, []string{"A", ""}, []string{n.on("victim"), n.on("job2")})
	})

	t.Run("the card that Nomad chose goes before spares", func(t *testing.T) {
		n := newNode("A", "B", "C")
		n.join("service1", Request{Count: 2, Memory: 4000, Cards: []string{"B", "C"}})
		n.stop("service1")
		n.join("service2", Request{Count: 2, Memory: 4000, Cards: []string{"A"}, Spares: []string{"B", "C"}})
		must.Eq(t, "AB", n.on("service2"))
	})
}

func TestEachHeirThatPullsGetsItsOwnKeptShare(t *testing.T) {
	n := newNode("A")
	for _, id := range []string{"service1", "service2"} {
		n.join(id, quarter)
	}
	for i, id := range []string{"service1", "service2"} {
		n.stop(id)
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

func TestAnHeirTakesAFreeCardAtOnceIfItCouldNeverStartOnTheKeptOne(t *testing.T) {
	for name, spoil := range map[string]func(*node){
		"drained":   func(n *node) { n.list[0].Drained = true },
		"lost":      func(n *node) { n.list[0].Problem = "lost" },
		"too full":  func(n *node) { n.Restore(Ticket{ID: "late"}, Grant{Cards: []string{"A"}, Share: 5000}, n.now) },
		"protected": func(n *node) { n.ProtectAlso("beside", Exclusion{"service2", n.now.Add(time.Minute)}) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode("A", "B")
			n.join("service1", fixed(18000))
			n.join("beside", Request{Count: 1, Memory: 1000, Cards: []string{"A"}})
			spoil(n)
			n.stop("service1")
			n.see("A", Pressure{Lingering: 14000})
			n.join("service2", fixed(20000))
			must.Eq(t, "B", n.on("service2"))
		})
	}
}

func TestAReplicaThatWakesIsNotItsSiblingsHeir(t *testing.T) {
	n, sleeps := newNode("A", "B"), func(t *Ticket) { t.Sleeps = true }
	n.join("service1", fixed(18000), sleeps)
	n.join("service2", fixed(18000), sleeps)
	n.Sleep("service2", n.now)
	delete(n.running, "service2")
	n.stop("service1")
	n.Wake("service2", n.now)
	n.see("A", Pressure{Lingering: 14000})
	must.Eq(t, "B", n.on("service2"))
	must.Len(t, 1, n.AllKept())
}

func TestEachReplicaInheritsTheShareOnItsOwnDevice(t *testing.T) {
	on := func(uuid string) Request { return Request{Count: 1, Memory: 18000, Cards: []string{uuid}} }
	for _, pulls := range []bool{false, true} {
		n := newNode("A", "B")
		n.join("service1", on("A"))
		n.join("service2", on("B"))
		n.join("batch", fixed(18000))
		n.stop("service1")
		n.stop("service2")
		if pulls {
			n.Expect(Ticket{ID: "service4", Role: "service", Request: on("B")})
		}
		n.join("service4", on("B"))
		n.join("service3", on("A"))
		must.Eq(t, []string{"A", "B", ""}, []string{n.on("service3"), n.on("service4"), n.on("batch")})
	}
}

func TestAShareStaysKeptWhileANewDriverWaitsForItsCards(t *testing.T) {
	old := newNode("A", "B")
	old.join("service1", fixed(18000))
	old.join("beside", fixed(13000))
	old.stop("service1")
	old.see("A", Pressure{Lingering: 10000})
	old.join("service2", fixed(18000))
	old.join("batch", fixed(12000), func(t *Ticket) { t.Priority = 10 })

	n := &node{Ledger: New(reserved), now: old.now, list: old.list, pools: old.pools, running: map[string]Grant{}}
	n.Restore(old.entries["beside"].Ticket, old.running["beside"], n.now)
	n.Enqueue(old.entries["service2"].Ticket)
	n.Enqueue(old.entries["batch"].Ticket)
	n.RestoreKept(old.AllKept()[0], n.now)
	for i := range n.list {
		n.list[i].Problem, n.list[i].Unconfirmed = "it has not answered yet", true
	}
	n.pass(100 * time.Millisecond)
	for i := range n.list {
		n.list[i].Problem, n.list[i].Unconfirmed = "", false
	}
	n.see("B", Pressure{})
	n.see("A", Pressure{Fresh: 10000})
	n.see("A", Pressure{})
	must.Eq(t, []string{"A", ""}, []string{n.on("service2"), n.on("batch")})
}

func TestAShareStaysKeptForACanaryThatIsHeldBack(t *testing.T) {
	n := newNode("A", "B", "C")
	n.join("service1", fixed(18000))
	n.join("long", fixed(13000), func(t *Ticket) { t.Ends = true })
	n.join("service2", fixed(18000))
	canaries := []string{"service3", "service4"}
	for _, id := range canaries {
		n.join(id, fixed(18000))
	}
	n.join("batch", fixed(18000), func(t *Ticket) { t.Priority = 10 })
	stop := func(old string) {
		for _, id := range canaries {
			n.Delay(id, n.now, 2*time.Second)
		}
		n.stop(old)
	}
	stop("service2")
	n.pass(2500 * time.Millisecond)
	// This holds the canaries back past the end of the first share's 3 s.
	stop("service1")
	for range 100 {
		n.pass(100 * time.Millisecond)
	}
	must.Eq(t, []bool{true, true, false}, []bool{n.Holds("service3"), n.Holds("service4"), n.Holds("batch")})
}

func TestAReplicaOnAnotherDeviceTakesOnlyAShareThatNoSiblingNeeds(t *testing.T) {
	on := func(uuid string) Request { return Request{Count: 1, Memory: 18000, Cards: []string{uuid}} }

	t.Run("two replicas swap devices", func(t *testing.T) {
		n := newNode("A", "B")
		n.join("service1", on("A"))
		n.join("service2", on("B"))
		n.join("batch", fixed(18000), func(t *Ticket) { t.Priority = 10 })
		n.stop("service1")
		n.join("service3", on("B"))
		n.pass(time.Second)
		n.stop("service2")
		n.join("service4", on("A"))
		n.pass(3 * time.Second)
		must.Eq(t, []string{"B", "A", ""}, []string{n.on("service3"), n.on("service4"), n.on("batch")})
	})

	t.Run("a lone one moves, and its old share does not put it over its owner's limit", func(t *testing.T) {
		n := newNode("A", "B")
		n.pools[""] = model.Pool{RunsPerCard: 4, MaxPerOwner: usable}
		n.join("service1", on("A"))
		n.stop("service1")
		n.join("service2", on("B"))
		must.Eq(t, "B", n.on("service2"))
		must.SliceEmpty(t, n.AllKept())
	})
}
