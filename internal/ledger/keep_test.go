package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func TestAKeptShareGoesToItsSuccessorOrElseToTheQueue(t *testing.T) {
	large := Request{Count: 1, Fraction: 0.75}
	keep := func(waiters ...string) *node {
		n := newNode("A")
		n.join("service1", large)
		n.join("beside", quarter)
		for _, id := range waiters {
			n.join(id, large, func(t *Claim) { t.Priority = 40 + len(id) })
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

func TestNobodyComesBetweenAKeptShareAndItsSuccessor(t *testing.T) {
	// The successor has come, but the old task's memory lingers on A, so that B looks emptier.
	handingOver := func() *node {
		n := newNode("A", "B")
		n.join("service1", fixed(18000))
		n.join("beside", fixed(13000))
		n.stop("service1")
		n.see("A", Pressure{Lingering: 14000})
		n.join("service2", fixed(18000))
		must.Eq(t, Settling, n.obstacle("service2"))
		must.Len(t, 1, n.Kept())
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

	// Neither a missed reading nor a desktop that grows a little costs the successor its card.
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

	// If the memory does not come, the successor is first for any card.
	n = handingOver()
	n.join("urgent", fixed(18000), func(t *Claim) { t.Priority = 90 })
	n.pass(patience)
	n.exit("beside")
	must.Eq(t, "B", n.on("service2"))

	n = handingOver()
	n.list[0].Drained = true
	n.see("A", Pressure{})
	n.exit("beside")
	must.Eq(t, "B", n.on("service2"))
}

func TestASuccessorTakesAShrunkShareIfOthersHaveWhatTheDesktopLeft(t *testing.T) {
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

func TestASuccessorGetsNoMoreThanWasKeptAtAnothersCost(t *testing.T) {
	t.Run("a borrower is asked to yield", func(t *testing.T) {
		n := newNode("A")
		n.join("service1", fixed(4000))
		n.join("borrower", Request{Count: 1, Memory: 4000, Max: 20000})
		n.uses("borrower", 16000)
		n.stop("service1")
		n.join("service2", fixed(12000))
		must.Len(t, 1, n.yielders())
		must.Eq(t, 4000, n.Claims("A").Booked)
	})

	t.Run("a victim goes first", func(t *testing.T) {
		n := newNode("A")
		n.join("service1", fixed(4000))
		n.stop("service1")
		n.addVictim(16000)
		n.join("service2", fixed(16000))
		must.Eq(t, "victim", n.only())
		must.MapLen(t, 1, n.running)
	})

	t.Run("a default share that has grown is more too", func(t *testing.T) {
		n := newNode("A")
		n.join("service1", quarter)
		n.pools[""] = model.Pool{RunsPerCard: 2}
		n.stop("service1")
		n.addVictim(16000)
		n.join("service2", quarter)
		must.Eq(t, []string{"A", ""}, []string{n.on("victim"), n.on("service2")})
	})

	t.Run("a task of the job that was waiting already stays behind a victim", func(t *testing.T) {
		n := newNode("A")
		n.join("job1", fixed(18000))
		n.join("job2", fixed(18000))
		n.addVictim(18000)
		n.stop("job1")
		n.pass(3 * time.Second)
		must.Eq(t, []string{"A", ""}, []string{n.on("victim"), n.on("job2")})
	})

	t.Run("the card that Nomad chose goes before spares", func(t *testing.T) {
		n := newNode("A", "B", "C")
		n.join("service1", Request{Count: 2, Memory: 4000, Cards: []string{"B", "C"}})
		n.stop("service1")
		n.join("service2", Request{Count: 2, Memory: 4000, Cards: []string{"A"}, StandIns: []string{"B", "C"}})
		must.Eq(t, "AB", n.on("service2"))
	})
}

func TestEachSuccessorThatPullsGetsItsOwnKeptShare(t *testing.T) {
	n := newNode("A")
	for _, id := range []string{"service1", "service2"} {
		n.join(id, quarter)
	}
	for i, id := range []string{"service1", "service2"} {
		n.stop(id)
		n.join(fmt.Sprint("service", i+3), quarter, pulling)
	}
	n.exit("service3")
	n.join("service4", quarter)
	n.pass(3 * time.Second)
	must.SliceEmpty(t, n.Kept())
}

func TestNeitherAKeptShareNorAnOwnersLimitKeepsAServiceFromWaking(t *testing.T) {
	n, sleeps := newNode("A"), func(t *Claim) { t.Sleeps, t.Owner = true, Owner{} }
	pool := n.pools[""]
	pool.MaxPerOwner = 16_000
	n.pools[""] = pool
	n.join("b", fixed(16_000), sleeps)
	n.sleep("b")
	n.join("a", fixed(16_000), sleeps)
	n.end("a", time.Hour)
	n.wake("b")
	n.pass(IdleAfter)
	must.True(t, n.runs("b"))
}

func TestASuccessorTakesAFreeCardAtOnceIfItCouldNeverStartOnTheKeptOne(t *testing.T) {
	for name, spoil := range map[string]func(*node){
		"drained": func(n *node) { n.list[0].Drained = true },
		"lost":    func(n *node) { n.list[0].Problem = "lost" },
		"too full": func(n *node) {
			n.Set(Claim{ID: "late", State: Running, Grant: Grant{Cards: []string{"A"}, Share: 5000}}, n.now)
		},
		"protected": func(n *node) { n.edit("beside", func(c *Claim) { c.Exclusions = n.exclude("service2") }) },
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

func TestAReplicaThatWakesIsNotItsSiblingsSuccessor(t *testing.T) {
	n, sleeps := newNode("A", "B"), func(t *Claim) { t.Sleeps = true }
	n.join("service1", fixed(18000), sleeps)
	n.join("service2", fixed(18000), sleeps)
	n.sleep("service2")
	n.stop("service1")
	n.see("A", Pressure{Lingering: 14000})
	n.wake("service2")
	must.Eq(t, "B", n.on("service2"))
	must.Len(t, 1, n.Kept())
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
			n.join("service4", on("B"), pulling)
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
	old.join("batch", fixed(12000), func(t *Claim) { t.Priority = 10 })

	n := blankNode(old.list, old.pools)
	n.now, n.claims = old.now, old.claims
	for _, c := range append(old.Kept(), old.claims["beside"], old.claims["service2"], old.claims["batch"]) {
		n.Set(c, n.now)
	}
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
	n.join("long", fixed(13000), func(t *Claim) { t.Lifespan = Ends })
	n.join("service2", fixed(18000))
	canaries := []string{"service3", "service4"}
	for _, id := range canaries {
		n.join(id, fixed(18000))
	}
	n.join("batch", fixed(18000), func(t *Claim) { t.Priority = 10 })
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
	must.Eq(t, []bool{true, true, false}, []bool{n.runs("service3"), n.runs("service4"), n.runs("batch")})
}

func TestAReplicaOnAnotherDeviceTakesOnlyAShareThatNoSiblingNeeds(t *testing.T) {
	on := func(uuid string) Request { return Request{Count: 1, Memory: 18000, Cards: []string{uuid}} }

	t.Run("two replicas swap devices", func(t *testing.T) {
		n := newNode("A", "B")
		n.join("service1", on("A"))
		n.join("service2", on("B"))
		n.join("batch", fixed(18000), func(t *Claim) { t.Priority = 10 })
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
		must.SliceEmpty(t, n.Kept())
	})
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

func TestGrantThatWasNeverTakenIsNotKept(t *testing.T) {
	n := newNode("A")
	n.add(Claim{ID: "task", Request: whole})
	must.Eq(t, []string{"task"}, n.Admit(n.now))
	n.stop("task")
	must.SliceEmpty(t, n.Kept())
}
