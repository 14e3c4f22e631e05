package ledger

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
)

func (n *node) only() (id string) {
	for id = range n.running {
	}
	return id
}

func (n *node) line() (ids []string, rules []Rule) {
	for _, w := range n.Queue(all) {
		ids, rules = append(ids, w.ID), append(rules, w.Rule)
	}
	return ids, rules[1:]
}

func TestQueueGoesByPriorityThenDeviceThenUseThenArrival(t *testing.T) {
	n := newNode("A")
	n.join("heavy1", whole)
	n.join("low", whole, func(t *Claim) { t.Priority = 49 })
	n.join("heavy2", whole)
	n.join("light1", whole)
	n.join("light2", whole)
	ids, rules := n.line()
	must.Eq(t, []string{"light1", "light2", "heavy2", "low"}, ids)
	must.Eq(t, []Rule{ByArrival, ByUse, ByPriority}, rules)

	n.join("heavy3", Request{Count: 1, Cards: []string{"A"}, Memory: 1024})
	n.join("heavy4", whole, func(t *Claim) { t.Priority = 51 })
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

func TestWholeCardWaiterStartsWhenTheHourLongTasksThatWereThereHaveEnded(t *testing.T) {
	n, ends := newNode("A"), func(t *Claim) { t.Lifespan = Ends }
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

func TestNobodyYieldsForMemoryThatANewDriverFindsLingering(t *testing.T) {
	n := newNode("A")
	n.join("holder", fixed(8000), func(t *Claim) { t.Preemptible = true })
	n.see("A", Pressure{Steady: 9000})
	n.join("waiter", fixed(8000), priority(60))
	must.SliceEmpty(t, n.yielders())
	n.pass(model.LongestLinger)
	must.Len(t, 1, n.yielders())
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

func TestNewOwnersDoNotGiveANamespaceMoreTurns(t *testing.T) {
	n := newNode("A")
	n.ByNamespace = true
	// An id is the namespace, the owner and a number.
	for _, id := range []string{"ax1", "ax2", "ay1", "az1", "bx1", "bx2", "bx3"} {
		n.join(id, whole, func(c *Claim) { c.Owner = Owner{Namespace: id[:1], Name: id[1:2]} })
	}
	var turns []string
	for len(n.running) > 0 {
		turns = append(turns, n.only())
		n.pass(time.Minute)
		n.end(n.only(), 0)
		n.pass(time.Millisecond)
	}
	must.Eq(t, []string{"ax1", "bx1", "ay1", "bx2", "az1", "bx3", "ax2"}, turns)
}
