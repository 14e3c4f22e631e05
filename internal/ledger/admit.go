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
}

// Admit grants every share that can be granted now, first come, first served.
// Call it after any change, and now and then as time passes.
func (l *Ledger) Admit(now time.Time) []Admission {
	admitted := l.resumeVictims(now)
	for _, c := range l.cards {
		if c.earmarkedBy == nil {
			c.stalledSince = now
		}
		c.earmarkedBy = nil
	}
	scratch := make([]*card, 0, len(l.cards))
	l.queue = slices.DeleteFunc(l.queue, func(e *entry) bool {
		d := l.demand(&e.Request)
		fitting := scratch[:0]
		for _, c := range l.cards {
			if l.available(c, e, now) && c.fits(d) {
				fitting = append(fitting, c)
			}
		}
		if len(fitting) < e.Request.Count || now.Before(e.notBefore) {
			l.earmark(e, d, scratch[:0], now)
			return false
		}
		l.book(e, l.place(e, d, fitting), now)
		admitted = append(admitted, Admission{e.ID, e.grant})
		return true
	})
	return admitted
}

func (l *Ledger) available(c *card, e *entry, now time.Time) bool {
	return c.earmarkedBy == nil && c.open() && c.serves(&e.Request) && !l.barred(c, e, now)
}

func byMostRoom(a, b *card) int { return cmp.Compare(b.room(), a.room()) }

func (l *Ledger) place(e *entry, d demand, fitting []*card) Grant {
	order := byMostRoom
	if l.pools[e.Request.Pool].Pack {
		order = func(a, b *card) int { return byMostRoom(b, a) }
	}
	slices.SortStableFunc(fitting, order)
	fitting = fitting[:e.Request.Count]

	g := Grant{Share: fitting[0].share(d), Fraction: d.fraction, Whole: true}
	for _, c := range fitting {
		g.Cards, g.Share = append(g.Cards, c.UUID), min(g.Share, c.share(d))
	}
	for _, c := range fitting {
		g.Whole = g.Whole && (c.Exclusive || g.Share >= c.Usable-c.spill(c.Steady))
	}
	return g
}
