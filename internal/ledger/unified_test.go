package ledger

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"pgregory.net/rapid"

	"github.com/gpushare/gpushare/internal/size"
)

const hostRoom size.MiB = 4000

func unifiedNode() *node {
	n := newNode("A")
	n.list[0].Unified = true
	n.see("A", Pressure{HostRoom: hostRoom})
	return n
}

func withRAM(r Request, ram size.MiB) Request {
	r.RAM = ram
	return r
}

func TestAUnifiedCardNeverHasMoreSharesAndRAMThanTheHostAndEveryWaitEnds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := unifiedNode()
		requests := rapid.SampledFrom([]Request{quarter, whole, fixed(2000), fixed(12000), borrowing(4000, usable)})
		for i := range rapid.IntRange(1, 8).Draw(t, "tasks") {
			r := withRAM(requests.Draw(t, "request"), size.MiB(rapid.IntRange(0, 16000).Draw(t, "ram")))
			n.join(fmt.Sprint("a", i), r, ends)
		}
		for len(n.claims) > 0 {
			var shares, loans, ram size.MiB
			for id, g := range n.running {
				lent, _ := n.Lend(id, "A", 1, usable, n.now)
				shares, loans, ram = shares+g.Share, loans+lent, ram+n.claims[id].Request.RAM
			}
			must.LessEq(t, usable, shares+max(0, ram-hostRoom))
			must.LessEq(t, usable+reserved, shares+loans+max(0, ram-hostRoom))
			must.MapNotEmpty(t, n.running)
			n.exit(rapid.SampledFrom(slices.Sorted(maps.Keys(n.running))).Draw(t, "ends"))
			n.pass(time.Second)
		}
	})
}

func TestATaskYieldsForAWaiterThatLacksOnlyItsRAM(t *testing.T) {
	n := unifiedNode()
	n.join("low", withRAM(fixed(2000), 4000), preemptible, priority(10))
	n.join("high", withRAM(fixed(21000), 4000))
	must.Eq(t, []string{"low"}, n.yielders())
	n.exit("low")
	must.True(t, n.runs("high"))
}

func TestAWakeOverlooksALittleGrowthOfTheHost(t *testing.T) {
	n := unifiedNode()
	n.join("service", withRAM(whole, 6000), sleeps)
	must.Eq(t, usable-2000, n.running["service"].Share)
	n.sleep("service")
	n.see("A", Pressure{HostRoom: hostRoom - Drift})
	n.wake("service")
	must.True(t, n.runs("service"))
}

func TestRAMTakesNothingOfAnOrdinaryCard(t *testing.T) {
	n := newNode("A")
	n.join("a", withRAM(whole, 100000))
	must.Eq(t, usable, n.running["a"].Share)
}
