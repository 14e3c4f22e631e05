package ledger

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
)

func TestWaiterThatOnlyAReservationKeepsOutHoldsNobodyUp(t *testing.T) {
	n := newNode("A")
	n.Set(Claim{ID: "device", State: Reserved, Grant: Grant{Cards: []string{"A"}, Share: 12000}}, n.now)
	n.join("auto", borrowing(0, usable), learned(15000))
	n.join("later", fixed(1000))
	must.Eq(t, Reservation, n.obstacle("auto"))
	must.True(t, n.runs("later"))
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
