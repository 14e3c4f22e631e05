package enforcer

import (
	"errors"
	"sync"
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

// These tests run on synctest's clock, so their times are exact.

// pacedCard is fully booked, and counts how it is read.
type pacedCard struct {
	plainCard
	mu     sync.Mutex
	listed listedCard
	// unlisted is added to the total.
	unlisted size.MiB
	err      error
	counts
}

type counts struct{ totals, fullLists, quickLists int }

func (c *pacedCard) Used(string) (size.MiB, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.totals++
	used, _ := c.listed.Used("")
	return used + c.unlisted, c.err
}

func (c *pacedCard) List(_ string, quick bool) (l gpu.Listing, _ error) {
	l.Before, _ = c.Used("")
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.err != nil:
	case quick:
		c.quickLists++
	default:
		c.fullLists++
	}
	l.After = l.Before
	l.Processes, _ = c.listed.Processes("")
	return l, c.err
}

func (c *pacedCard) use(pid int, amount size.MiB) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listed[pid] = amount
}

// during counts the readings while f runs.
func (c *pacedCard) during(f func()) counts {
	take := func() (sofar counts) {
		synctest.Wait()
		c.mu.Lock()
		defer c.mu.Unlock()
		sofar, c.counts = c.counts, sofar
		return sofar
	}
	take()
	f()
	return take()
}

func sleep(d time.Duration) func() { return func() { time.Sleep(d) } }

// pace watches a card on which so much is booked, with a tenant for each limit. Their pids count from 1.
func pace(t *testing.T, config Config, cards Cards, booked size.MiB, limits ...size.MiB) (watches []*Watch) {
	w := New(t.Context(), config, cards, func(r Reading) ledger.Claims { return ledger.Claims{Booked: booked, Room: -r.Pressure.Excess} })
	w.Identify = func(int) Identity { return Identity{Started: "1"} }
	w.Add("A", 4*share)
	synctest.Wait()
	for i, limit := range limits {
		watches = append(watches, w.Watch(Tenant{
			Grant: ledger.Grant{Cards: []string{"A"}, Share: share, Limit: limit}, Pids: func() ([]int, error) { return []int{i + 1}, nil },
			Kill: func() {},
		}))
	}
	return watches
}

func TestTheTotalIsReadFastOnlyWhereABurstCouldTakeBookedMemory(t *testing.T) {
	for name, c := range map[string]struct {
		interval  time.Duration
		booked    size.MiB
		limits    []size.MiB
		hardLimit bool
		want      int
	}{
		"empty":                    {want: 4},
		"alone":                    {booked: share, limits: []size.MiB{share}, want: 20},
		"beside a kept share":      {booked: 2 * share, limits: []size.MiB{share}, want: 40},
		"shared":                   {limits: []size.MiB{share, share}, want: 40},
		"under hard limits":        {limits: []size.MiB{share, share}, hardLimit: true, want: 20},
		"a loan under hard limits": {limits: []size.MiB{share, 2 * share}, hardLimit: true, want: 40},
		"set shorter":              {interval: 2 * time.Millisecond, limits: []size.MiB{share, share}, want: 500},
		"set longer":               {interval: 500 * time.Millisecond, limits: []size.MiB{share}, want: 2},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				card := &pacedCard{}
				for _, w := range pace(t, Config{Interval: c.interval}, card, c.booked, c.limits...) {
					if c.hardLimit {
						w.SetLimited()
					}
				}
				time.Sleep(time.Second)
				must.Eq(t, counts{totals: 10 * c.want, fullLists: 10}, card.during(sleep(10*time.Second)))
			})
		})
	}
}

func TestABurstIsStoppedAtTheNextTickOnceTheTotalOrASecondListAgrees(t *testing.T) {
	for name, c := range map[string]struct {
		// unlisted is how much the total differs from the list after the burst.
		unlisted size.MiB
		lists    int
	}{
		"the total agrees":     {0, 1},
		"the total rises less": {-500, 2},
		"the total rises more": {500, 2},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				card := &pacedCard{listed: listedCard{1: 1000, 2: 1000}}
				hog := pace(t, testConfig, card, 2*share, share, share)[0]
				time.Sleep(time.Second + time.Millisecond)
				read := card.during(func() {
					card.mu.Lock()
					card.listed[1], card.unlisted = 3*share, c.unlisted
					card.mu.Unlock()
					time.Sleep(DefaultInterval)
				})
				must.Eq(t, c.lists, read.quickLists)
				must.Eq(t, 1, len(hog.Notices))
				must.True(t, (<-hog.Notices).Stopped)
			})
		})
	}
}

func TestProcessesAreLookedUpRarelyOnlyWhileAllAreTenantsWithinTheirShares(t *testing.T) {
	for name, c := range map[string]struct {
		listed listedCard
		want   int64
	}{
		"within its share": {listedCard{1: share}, 2},
		"above its share":  {listedCard{1: share + 1}, 10},
		"no tenant's":      {listedCard{2: 1000}, 10},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				var looks atomic.Int64
				card := &pacedCard{listed: c.listed}
				w := healthyWatchdog(t, card)
				w.Identify = func(int) Identity { looks.Add(1); return Identity{Started: "1"} }
				w.Watch(tenantOn([]string{"A"}, 1))
				w.Add("A", 4*share)
				time.Sleep(time.Second + time.Millisecond)
				looks.Store(0)
				time.Sleep(10 * time.Second)
				must.Eq(t, c.want, looks.Swap(0))

				card.use(3, 1000)
				time.Sleep(unhurried)
				must.Eq(t, 2, looks.Load(), must.Sprint("a new list is looked up at once"))
			})
		})
	}
}

func TestAnExcessThatLeavesTheTotalStillIsStoppedAListAndAGraceLater(t *testing.T) {
	for moveAfter := time.Duration(0); moveAfter < listWhileOver; moveAfter += 30 * time.Millisecond {
		bubble.Test(t, func(t *testing.T) {
			const outsider = 9
			card := &pacedCard{listed: listedCard{outsider: 2 * share}}
			hog := pace(t, testConfig, card, share, share)[0]
			time.Sleep(listEvery + time.Millisecond)
			began := time.Now()
			card.use(1, 2*share)
			card.use(outsider, 0)

			// A move during the grace shifts the times of the lists.
			time.Sleep(listEvery + moveAfter)
			card.use(outsider, 100)
			must.True(t, (<-hog.Notices).Stopped)
			must.Eq(t, listEvery+testConfig.Grace-time.Millisecond, time.Since(began))
		})
	}
}

func TestARestlessCardHasItsListsRationedAndItsBurstStillSeen(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := &pacedCard{listed: listedCard{}}
		hog := pace(t, testConfig, card, 2*share, share, share)[0]
		time.Sleep(time.Second + time.Millisecond)
		read := card.during(func() {
			for i := range size.MiB(1000) {
				card.use(2, 100+i%7*100)
				time.Sleep(10 * time.Millisecond)
			}
		})
		must.Between(t, 200, read.fullLists+read.quickLists, 200+spareLists+1)
		must.Between(t, 9, read.fullLists, 10)

		card.use(1, 3*share)
		time.Sleep(listGap)
		must.Eq(t, 1, len(hog.Notices))
	})
}

func TestAStillCardIsLeftAloneThoughItsProcessesSumToMoreThanItsTotal(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := &pacedCard{listed: listedCard{1: 1000, 2: 1000}, unlisted: -500}
		pace(t, testConfig, card, 2*share, share, share)
		time.Sleep(time.Second)
		must.Eq(t, counts{totals: 400, fullLists: 10}, card.during(sleep(10*time.Second)))
	})
}

func TestWhileMemoryLingersASmallRiseCostsNoListAndASmallFallDoes(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := &pacedCard{listed: listedCard{1: 1000, 2: 1000}}
		pace(t, testConfig, card, 2*share, share, share)
		time.Sleep(time.Second + time.Millisecond)
		card.mu.Lock()
		card.listed, card.unlisted = listedCard{2: 1000}, 1000
		card.mu.Unlock()
		time.Sleep(time.Second)
		lists := func(amount size.MiB) int {
			return card.during(func() { card.use(2, amount); time.Sleep(whileLingering) }).quickLists
		}
		must.Eq(t, []int{0, 0, 1}, []int{lists(1001), lists(1031), lists(999)})
	})
}

// watchedCard has news only when the test says so.
type watchedCard struct {
	pacedCard
	band gpu.Band
	news chan struct{}
}

func (c *watchedCard) WatchTotal(_ string, band gpu.Band) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.band = band
	return c.news
}

func TestACardThatWatchesItsOwnTotalIsLeftAloneUntilItHasNewsOrFails(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := &watchedCard{pacedCard: pacedCard{listed: listedCard{1: 1000}}, news: make(chan struct{})}
		hog := pace(t, testConfig, card, 2*share, share, share)[0]
		must.Eq(t, counts{totals: 10, fullLists: 10}, card.during(sleep(10*time.Second)))
		must.Eq(t, gpu.Band{Low: 969, High: 1031, Every: DefaultInterval}, card.band)

		card.use(1, 3*share)
		must.Eq(t, 1, card.during(func() { card.news <- struct{}{} }).quickLists)
		must.Eq(t, 1, len(hog.Notices))

		card.during(func() { card.err = errors.New("boom"); card.news <- struct{}{} })
		must.Eq(t, counts{totals: 20}, card.during(sleep(time.Second)))
	})
}
