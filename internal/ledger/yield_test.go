package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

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
