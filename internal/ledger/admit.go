package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// earmarkPeriod is how long a waiter keeps a card from others while none of
// its holders leaves. It doubles at each lapse, so long tasks are outwaited in
// the end, while a service costs the tasks behind one period.
const earmarkPeriod = time.Minute

type earmark struct {
	card  *card
	since time.Time
}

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
		if len(fitting) < e.Request.Count {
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

// earmark keeps later waiters off the cards that e will run on, if there are
// enough that would fit it.
func (l *Ledger) earmark(e *entry, d demand, candidates []*card, now time.Time) {
	l.lapse(e, d, now)
	for _, c := range l.cards {
		if l.available(c, e, now) && c.fitsWhenEmpty(d) && !e.gaveUpOn(c, d) {
			candidates = append(candidates, c)
		}
	}
	if len(candidates) < e.Request.Count {
		e.earmarks = e.earmarks[:0]
		return
	}
	// Earmarks stay put: one that chased the emptiest card would never see it drain.
	e.earmarks = slices.DeleteFunc(e.earmarks, func(m earmark) bool { return !slices.Contains(candidates, m.card) })
	for _, m := range e.earmarks {
		m.card.earmarkedBy = e
	}
	slices.SortStableFunc(candidates, byMostRoom)
	for _, c := range candidates {
		if len(e.earmarks) < e.Request.Count && c.earmarkedBy == nil {
			e.earmarks, c.earmarkedBy = append(e.earmarks, earmark{c, now}), e
		}
	}
}

// lapse gives up on earmarked cards whose holders look like services.
func (l *Ledger) lapse(e *entry, d demand, now time.Time) {
	// Twenty doublings are two years, and far from overflow.
	period := earmarkPeriod << min(e.lapses, 20)
	e.earmarks = slices.DeleteFunc(e.earmarks, func(m earmark) bool {
		if m.card.fits(d) || now.Sub(m.since) < period || now.Sub(m.card.changed) < period {
			return false
		}
		if e.lapsed == nil {
			e.lapsed = map[*card]int{}
		}
		e.lapsed[m.card] = l.serial
		e.lapses++
		return true
	})
}

// gaveUpOn reports whether the holders that outlasted e's earmark still keep it off the card.
func (e *entry) gaveUpOn(c *card, d demand) bool {
	serial, lapsed := e.lapsed[c]
	if !lapsed {
		return false
	}
	var stayed size.MiB
	for _, h := range c.holders {
		if h.serial <= serial {
			stayed += h.grant.Share
		}
	}
	return stayed > 0 && (c.Exclusive || c.share(d) > c.Usable-stayed-c.spill(c.Steady+c.Excess))
}
