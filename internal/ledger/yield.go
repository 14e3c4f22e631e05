package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// The ledger works out what a waiter lacks, and keeps what is freed for it. The policy says who yields.

// Lack is what must leave a card for a waiter to start. Each part may be 0 or less.
type Lack struct {
	// Booked counts shares. Used counts what holders use beyond them too.
	Booked, Used size.MiB
	// Fixed counts only the shares that no sleeper's wake could move.
	Fixed size.MiB
}

// Met reports whether nothing more is lacking.
func (l Lack) Met() bool { return max(l.Booked, l.Used, l.Fixed) <= 0 }

// Holder is a running task that has asked to be able to yield.
type Holder struct {
	*Ticket
	Service
	Since         time.Time
	Share, Excess size.MiB
	Borrows       bool
	Fixed         bool
}

// Cause is why a task yields. Their order is that in which tasks are asked, and their numbers are in tasks' records.
type Cause int

// The causes.
const (
	Idle Cause = iota
	Loan
	Priority
	// Turn: a busy service has had its turn, and another is wanted.
	Turn
)

// Yield tells a holder to make way.
type Yield struct {
	ID    string
	Cause Cause
	For   model.Task
}

// Policy picks holders that would meet the lack, or none.
type Policy func(waiter *Ticket, lack Lack, holders []Holder, now time.Time) []Yield

// TakeYields returns those that Admit has decided on since the last call.
func (l *Ledger) TakeYields() []Yield {
	yields := l.yields
	l.yields = nil
	return yields
}

// SetYielding notes that a holder is on its way out, so that no other is asked for the same memory.
func (l *Ledger) SetYielding(id string) {
	if e := l.entries[id]; e != nil && e.grant.Cards != nil {
		e.yielding = true
	}
}

// Promise puts a waiter first again, for which a task yielded before a restart.
func (l *Ledger) Promise(waiter model.Task) {
	for _, e := range l.queue {
		// Not as promised, which would lapse while the cards have yet to be read.
		e.heir = e.heir || e.Task == waiter
	}
}

// ObserveExcess records what each task uses beyond its share, if it may go on doing so.
func (l *Ledger) ObserveExcess(uuid string, excess map[model.Task]size.MiB) {
	c := l.card(uuid)
	c.excess = excess
	c.countLoans()
}

// Requeue frees the share of a task that has yielded. It waits for no less than it had.
func (l *Ledger) Requeue(t Ticket, had size.MiB, now time.Time) {
	l.Remove(t.ID, now)
	l.Enqueue(t)
	l.entries[t.ID].had = had
}

// outlook is a card as it will be once the tasks that are yielding have gone.
type outlook struct {
	pass           int
	booked, excess size.MiB
	leavingFixed   size.MiB
	holders        []Holder
}

func (l *Ledger) outlookOf(c *card, now time.Time) *outlook {
	if c.outlook.pass == l.pass {
		return &c.outlook
	}
	o := outlook{pass: l.pass, holders: c.outlook.holders[:0]}
	_, lowest := c.wakes()
	for _, h := range c.holders {
		if h.yielding {
			o.leavingFixed += h.grant.Share * size.MiB(one(h.fixed(lowest)))
			continue
		}
		excess, borrows := c.yieldsFor(h, now), h.grant.Limit > h.grant.Share
		o.booked, o.excess = o.booked+h.grant.Share, o.excess+excess
		if (h.Preemptible || h.Sleeps || borrows) && h.waitingSince.IsZero() && h.keptUntil.IsZero() {
			o.holders = append(o.holders, Holder{&h.Ticket, h.service, h.since, h.grant.Share, excess, borrows, h.fixed(lowest)})
		}
	}
	c.outlook = o
	return &c.outlook
}

// plan is a card that a waiter can have, and who must yield for that.
type plan struct {
	*card
	yields []Yield
}

// cost is lower for a plan that is under way, then for gentler causes, then for fewer tasks.
func (p plan) cost() (cost int) {
	for _, y := range p.yields {
		cost = max(cost, int(y.Cause+1)<<16)
	}
	return cost + len(p.yields)
}

// makeWay has tasks yield if that lets the waiter start, and earmarks their cards for it.
func (l *Ledger) makeWay(e *entry, d demand, now time.Time) bool {
	var plans []plan
	for _, c := range l.cards {
		if !l.available(c, e, now) {
			continue
		}
		o, needs := l.outlookOf(c, now), c.needs(d)
		lack := Lack{
			Booked: needs + o.booked + c.spill(c.Steady) - c.Usable,
			Used:   needs + o.booked + c.Steady + o.excess - c.reserved - c.Usable,
			Fixed:  c.wakeLack(e, d) - o.leavingFixed,
		}
		if c.taken() {
			lack.Booked = max(lack.Booked, o.booked)
		}
		// A new driver may take a dead task's memory for a foreign program's. Nobody yields for that.
		settled := c.spill(c.Steady) == 0 || now.Sub(c.watchedSince) >= gpu.LongestLinger
		if lack.Met() {
			plans = append(plans, plan{card: c})
		} else if len(o.holders) > 0 && c.fitsWhenEmpty(d) && settled {
			if yields := l.WhoYields(&e.Ticket, lack, o.holders, now); yields != nil {
				plans = append(plans, plan{c, yields})
			}
		}
	}
	if len(plans) < e.Request.Count {
		e.promised = false
		return false
	}
	slices.SortStableFunc(plans, func(a, b plan) int {
		return cmp.Or(cmp.Compare(a.cost(), b.cost()), one(slices.Contains(e.earmarks, b.card))-one(slices.Contains(e.earmarks, a.card)))
	})
	plans = plans[:e.Request.Count]
	if e.promised = e.promised || plans[len(plans)-1].yields != nil || slices.ContainsFunc(plans, func(p plan) bool { return p.outlook.booked < p.booked }); !e.promised {
		return false // it waits only for memory to settle
	}
	e.earmarks = e.earmarks[:0]
	for _, p := range plans {
		e.earmarks, p.earmarkedBy = append(e.earmarks, p.card), e
		for _, y := range p.yields {
			if h := l.entries[y.ID]; !h.yielding { // it may be on several of the cards
				h.yielding, y.For = true, e.Task
				l.yields = append(l.yields, y)
			}
		}
	}
	l.forgetOutlooks()
	return true
}

func (l *Ledger) forgetOutlooks() {
	for _, c := range l.cards {
		c.outlook.pass = 0
	}
}
