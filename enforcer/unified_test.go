package enforcer

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

// unifiedCard is the two steps of a sample on a card whose host has a reserve of 8,000 MiB.
type unifiedCard struct {
	history levels
	attribution
	tenant       *Tenant
	now          time.Time
	ram, counted size.MiB
}

func newUnifiedCard() *unifiedCard {
	return &unifiedCard{tenant: &Tenant{Grant: ledger.Grant{Share: 20000}}, now: time.Unix(1000, 0)}
}

// look is given all that the machine uses, and the tenant's processes.
func (c *unifiedCard) look(after time.Duration, inUse size.MiB, processes ...gpu.Process) breakdown {
	const reserve = 8000
	c.now = c.now.Add(after)
	snap := snapshot{at: c.now, used: [2]size.MiB{inUse - reserve, inUse - reserve}, hostReserve: reserve}
	for _, p := range processes {
		snap.processes = append(snap.processes, process{Process: p, tenant: c.tenant, started: "1"})
	}
	host := takeOut(&snap, &c.history, c.ram, c.counted)
	t := c.attribute(snap)
	t.host = host
	return t
}

func TestTheHostIsForeignOnlyBeyondItsReserveAndTheTenantsRAM(t *testing.T) {
	c, task := newUnifiedCard(), gpu.Process{PID: 7, Used: 2000, Known: true}
	b := c.look(0, 5000, task)
	must.Eq(t, []size.MiB{2000, 0, 3000, 4000}, []size.MiB{b.used, b.unowned, b.host.Host, b.host.room})

	c.ram = 4000
	c.look(time.Second, 15000, task)
	c.look(model.LongestLinger, 15000, task)
	b = c.look(model.LongestLinger, 15000, task)
	must.Eq(t, []size.MiB{3000, 1000, 9000, 0}, []size.MiB{b.used, b.steady, b.host.Host, b.host.room})
}

func TestAProcessCountsInFullBeforeTheKernelShowsItsMemory(t *testing.T) {
	c := newUnifiedCard()
	must.Eq(t, 9000, c.look(0, 3000, gpu.Process{PID: 7, Used: 9000, Known: true}).inUse[c.tenant])
}

func TestTheReserveDoesNotHideWhatAnEndedProcessHasLeft(t *testing.T) {
	c := newUnifiedCard()
	c.look(0, 7000, gpu.Process{PID: 7, Used: 4000, Known: true})
	must.Eq(t, 4000, c.look(time.Second, 7000).lingering[c.tenant])
	must.Zero(t, c.look(time.Second, 3000).used)

	// This time no process was seen, so it may be the host's. It is never taken for foreign.
	b := c.look(time.Second, 7000)
	must.Eq(t, []size.MiB{4000, 0, 4000}, []size.MiB{b.fresh, b.steady, b.host.room})
	b = c.look(model.LongestLinger, 7000)
	must.Eq(t, []size.MiB{0, 0, 1000}, []size.MiB{b.used, b.steady, b.host.room})
}

func TestALimitersFigureOnlyKeepsWaitersOut(t *testing.T) {
	// The tenant has 10,000 MiB, and the host is 5,000 MiB past its reserve. No reading can tell the two apart.
	for counted, doubted := range map[size.MiB]size.MiB{10000: 5000, 0: 15000, 20000: 0} {
		c := newUnifiedCard()
		c.look(0, 3000)
		c.counted = counted
		c.look(time.Second, 23000, gpu.Process{PID: 7})
		b := c.look(time.Minute, 23000, gpu.Process{PID: 7})
		must.Eq(t, doubted, b.doubted())
		must.Eq(t, []size.MiB{0, 0, 0, 0}, []size.MiB{b.steady, b.unowned, b.of(c.tenant), b.host.room})
	}
}

func TestATenantAloneIsStoppedOnAnUnreadableCardOnlyIfItCouldHarmTheHost(t *testing.T) {
	now := time.Unix(1000, 0)
	card := cardState{tenants: []tenantState{{Tenant: &Tenant{}}}}
	card.health.failed(now.Add(-time.Minute), gpu.ErrTimeout)
	config := Config{UnreadableAfter: time.Second}
	must.SliceEmpty(t, config.stopsForTrouble(card, now))
	card.hasHost = true
	must.Len(t, 1, config.stopsForTrouble(card, now))
}

// hostedCard has a reserve of 8,000 MiB, and calls meanwhile as its lists are read.
type hostedCard struct {
	workingCards
	inUse     size.MiB
	meanwhile func()
}

func (c *hostedCard) List(string, bool) (gpu.Listing, error) {
	c.meanwhile()
	return gpu.Listing{Before: c.inUse - 8000, After: c.inUse - 8000, HostReserve: 8000}, nil
}

func TestRAMThatATenantFreesIsNotTakenOffTheHostsUse(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const host = 7000
		ram, card := size.MiB(4000), &hostedCard{inUse: host + 4000, meanwhile: func() {}}
		w, tenant := healthyWatchdog(t, card), tenantOn([]string{"A"})
		tenant.RAM = func() size.MiB { return ram }
		w.Watch(tenant)
		for range 4 {
			w.sampler("A").refresh()
			time.Sleep(time.Second)
		}
		card.meanwhile = func() { ram, card.inUse = 0, host }
		for range 2 {
			w.sampler("A").refresh()
			must.Eq(t, 8000-host, w.sampler("A").last.host.room)
		}
	})
}
