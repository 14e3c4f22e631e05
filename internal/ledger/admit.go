package ledger

import (
	"cmp"
	"slices"
	"time"
)

// Admission lets one task start.
type Admission struct {
	ID    string
	Grant Grant
	// Asleep is true for a service that gets only its home for now.
	Asleep bool
}

// Admit grants every share that can be granted now, in the queue's order, and
// decides who yields. Call it after any change, and now and then as time passes.
func (l *Ledger) Admit(now time.Time) []Admission {
	l.pass++
	for _, a := range l.accounts {
		a.earmarked = 0
	}
	admitted := l.handOver(now)
	l.dropKeptForWakes(now)
	admitted = append(admitted, l.resumeVictims(now)...)
	for _, c := range l.cards {
		if c.earmarkedBy == nil {
			c.stalledSince = now
		}
		if c.observed && c.watchedSince.IsZero() {
			c.watchedSince = now
		}
		c.earmarkedBy = nil
	}
	l.markBehindWaiters()
	l.order(l.queue, now)
	scratch := make([]*card, 0, len(l.cards))
	for i := 0; i < len(l.queue); {
		e := l.queue[i]
		a, admit := l.consider(e, scratch, now)
		if !admit {
			l.earmarkLimit(e)
			i++
			continue
		}
		admitted, l.queue = append(admitted, a), slices.Delete(l.queue, i, i+1)
		l.noteTurn(e, now)
		l.forgetOutlooks()
		l.order(l.queue[i:], now)
	}
	return admitted
}

// consider books a waiter's share, or else does what it can to get it one.
func (l *Ledger) consider(e *entry, scratch []*card, now time.Time) (a Admission, admit bool) {
	if e.awaitsKept == l.pass {
		return a, false
	}
	d := l.demand(e)
	if e.limited = l.overLimit(e, d); e.limited {
		return a, false
	}
	fitting := scratch
	for _, c := range l.cards {
		if l.available(c, e, now) && c.fits(d) && c.wakeLack(e, d) == 0 {
			fitting = append(fitting, c)
		}
	}
	switch {
	case now.Before(e.notBefore):
	case len(fitting) >= e.Request.Count:
		e.account.settle(now, l.HalfLife)
		l.book(e, l.place(e, d, fitting), now)
		return Admission{ID: e.ID, Grant: e.grant}, true
	case e.Sleeps && e.home.Cards == nil && (!e.heir || !l.fitsOnPaper(e)):
		if l.startAsleep(e, d, scratch, now) {
			return Admission{e.ID, e.home, true}, true
		}
	case l.makeWay(e, d, now):
		return a, false
	}
	l.earmark(e, d, scratch, now)
	return a, false
}

func (l *Ledger) available(c *card, e *entry, now time.Time) bool {
	return c.earmarkedBy == nil && c.open() && c.serves(&e.Request) && !l.excluded(c, e, now)
}

func byMostRoom(a, b *card) int { return cmp.Compare(b.room(), a.room()) }

func (l *Ledger) place(e *entry, d demand, fitting []*card) Grant {
	order := byMostRoom
	if l.pools[e.Request.Pool].Placement == "pack" {
		order = func(a, b *card) int { return byMostRoom(b, a) }
	}
	// The cards that Nomad chose go before spares.
	slices.SortStableFunc(fitting, func(a, b *card) int {
		return cmp.Or(one(slices.Contains(e.Request.Spares, a.UUID))-one(slices.Contains(e.Request.Spares, b.UUID)), order(a, b))
	})
	fitting = fitting[:e.Request.Count]

	g := Grant{Share: fitting[0].share(d), Fraction: d.fraction, Whole: true}
	for _, c := range fitting {
		g.Cards, g.Share = append(g.Cards, c.UUID), min(g.Share, c.share(d))
	}
	for _, c := range fitting {
		g.Whole = g.Whole && (c.Exclusive || g.Share >= c.Usable-c.spill(c.Steady))
	}
	g.Limit = e.Request.Max
	for _, c := range fitting {
		g.Limit = min(g.Limit, c.Usable)
	}
	if g.Limit = max(g.Limit, g.Share); g.Whole {
		g.Limit = g.Share // what a desktop has is not to be borrowed
	}
	return g
}
