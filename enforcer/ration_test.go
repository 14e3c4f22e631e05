package enforcer

import (
	"fmt"
	"maps"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

// pacedNode has two tenants on each card, with pids 1 and 2.
type pacedNode struct {
	plainCard
	*Watchdog
	cards   map[string]*pacedCard
	watches map[string]*Watch
	lists   atomic.Int64
}

func (n *pacedNode) Used(uuid string) (size.MiB, error) { return n.cards[uuid].Used(uuid) }

func (n *pacedNode) List(uuid string, quick bool) (gpu.Listing, error) {
	n.lists.Add(1)
	return n.cards[uuid].List(uuid, quick)
}

func paceNode(t *testing.T, cards int) *pacedNode {
	n := &pacedNode{cards: map[string]*pacedCard{}, watches: map[string]*Watch{}}
	for i := range cards {
		n.cards[fmt.Sprint(i)] = &pacedCard{listed: listedCard{1: 1000, 2: 1000}}
	}
	n.Watchdog = New(t.Context(), testConfig, n, func(r Reading) ledger.Claims { return ledger.Claims{Booked: 2 * share, Room: -r.Pressure.Excess} })
	n.Identify = func(int) Identity { return Identity{Started: "1"} }
	for uuid := range n.cards {
		for _, pid := range []int{2, 1} {
			n.watches[uuid] = n.Watch(tenantOn([]string{uuid}, pid))
		}
		n.Add(uuid, 4*share)
	}
	time.Sleep(20*time.Second + time.Millisecond)
	return n
}

// stir moves the second tenant of every card, well within its share.
func (n *pacedNode) stir(d time.Duration) {
	for i := range size.MiB(d / (100 * time.Millisecond)) {
		for _, c := range n.cards {
			c.use(2, 1100+i%2*100)
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func (n *pacedNode) listsDuring(f func()) int64 {
	synctest.Wait()
	n.lists.Store(0)
	f()
	return n.lists.Load()
}

func TestRestlessCardsShareOneRationAndABurstWaitsForNone(t *testing.T) {
	for _, cards := range []int{8, 56} {
		for name, steps := range map[string][]listedCard{
			"at once":       {{1: 3 * share}},
			"behind a fall": {{2: 100}, {1: share + testConfig.Tolerance + 1}},
			"step by step":  {{1: share / 2}, {1: share}, {1: share + testConfig.Tolerance + 1}},
		} {
			t.Run(fmt.Sprint(cards, " cards, ", name), func(t *testing.T) {
				bubble.Test(t, func(t *testing.T) {
					n := paceNode(t, cards)
					n.stir(10 * time.Second)
					must.Between(t, 190, n.listsDuring(func() { n.stir(10 * time.Second) }), 240)
					for _, step := range steps {
						must.False(t, n.watches["0"].stopping())
						for pid, amount := range step {
							n.cards["0"].use(pid, amount)
						}
						time.Sleep(DefaultInterval)
					}
					must.True(t, n.watches["0"].stopping())
					must.False(t, n.watches["1"].stopping())
				})
			})
		}
	}
}

func TestFalseAlarmsAreRationedForTheNodeAndASureBurstIsNot(t *testing.T) {
	for _, cards := range []int{8, 56} {
		bubble.Test(t, func(t *testing.T) {
			n := paceNode(t, cards)
			// Beside a tenant that is near its share, any of a neighbour's rises could be a burst.
			swing := func(d time.Duration) {
				for i := range size.MiB(d / (100 * time.Millisecond)) {
					for _, c := range n.cards {
						c.use(1, share-100)
						c.use(2, 2000-i%2*1000)
					}
					time.Sleep(100 * time.Millisecond)
				}
			}
			swing(10 * time.Second)
			must.Between(t, 190, n.listsDuring(func() { swing(10 * time.Second) }), 240)
			n.cards["0"].use(1, 3*share)
			time.Sleep(DefaultInterval)
			must.True(t, n.watches["0"].stopping())

			// This one is within what its neighbour could have taken.
			n.cards["1"].use(1, share+testConfig.Tolerance+1)
			time.Sleep(min(time.Duration(cards)*listGap, longestUnlisted) + DefaultInterval)
			must.True(t, n.watches["1"].stopping())
		})
	}
}

func TestABurstInTheSameReadingAsAFallWaitsForNoOtherCard(t *testing.T) {
	for _, cards := range []int{8, 56} {
		for _, fallTo := range []size.MiB{100, share - 2100} { // the total falls far, and by next to nothing
			bubble.Test(t, func(t *testing.T) {
				n := paceNode(t, cards)
				card := n.cards["0"]
				card.use(1, share)
				card.use(2, share)
				restless := &pacedNode{cards: maps.Clone(n.cards)}
				delete(restless.cards, "0")
				restless.stir(10 * time.Second)
				card.use(2, share-50)
				restless.stir(100 * time.Millisecond)
				card.use(2, fallTo)
				card.use(1, share+2000)
				time.Sleep(DefaultInterval)
				must.True(t, n.watches["0"].stopping())
			})
		}
	}
}

func TestStillCardsAreListedEightASecondAndLeaveNoGapInAHistory(t *testing.T) {
	for _, cards := range []int{8, 56} {
		bubble.Test(t, func(t *testing.T) {
			n := paceNode(t, cards)
			must.Eq(t, 14*stillLists, n.listsDuring(sleep(14*time.Second)))
			for _, w := range n.watches {
				for on := range w.locked("") {
					must.Len(t, 1, on.history)
					must.LessEq(t, listEvery, time.Since(on.history.last().until))
				}
			}
		})
	}
}

func TestARemovedCardIsReadOnlyWhileItHasTenantsOrOnceItIsBack(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := &pacedCard{}
		watch := pace(t, testConfig, card, share, share)[0]
		w := watch.cards[0].sampler.Watchdog
		w.Remove("A", nil)
		must.Positive(t, card.during(sleep(time.Second)).totals)
		watch.End()
		synctest.Wait()
		must.False(t, watch.cards[0].sampler.running)
		must.Eq(t, counts{}, card.during(sleep(time.Minute)))
		must.Eq(t, 1, card.during(func() { w.Add("A", share) }).fullLists)
	})
}
