package ledger

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// earmarkPeriod is how long a waiter keeps a card from others while holders that
// may be services stay on it. It doubles at each lapse, so tasks that are not known
// to end are outwaited in the end, while a service costs the tasks behind one period.
const earmarkPeriod = time.Minute

// earmark keeps later waiters off the cards that e will run on, if there are
// enough that would fit it.
func (l *Ledger) earmark(e *entry, d demand, candidates []*card, now time.Time) {
	for _, c := range l.cards {
		if l.available(c, e, now) && c.fitsBeside(d, c.spare(e)) && l.worthWaitingFor(c, e, d, now) {
			candidates = append(candidates, c)
		}
	}
	if len(candidates) < e.Request.Count || e.behindWaiters {
		e.earmarks = e.earmarks[:0]
		return
	}
	// Earmarks stay put: one that chased the emptiest card would never see it drain.
	e.earmarks = slices.DeleteFunc(e.earmarks, func(c *card) bool { return !slices.Contains(candidates, c) })
	for _, c := range e.earmarks {
		c.earmarkedBy = e
	}
	slices.SortStableFunc(candidates, byMostRoom)
	for _, c := range candidates {
		if len(e.earmarks) < e.Request.Count && c.earmarkedBy == nil {
			e.earmarks, c.earmarkedBy = append(e.earmarks, c), e
		}
	}
}

// worthWaitingFor gives up on a card whose holders look like services. The time
// is the card's and not the waiter's, or a row of waiters would each stall it in turn.
func (l *Ledger) worthWaitingFor(c *card, e *entry, d demand, now time.Time) bool {
	if serial, lapsed := e.lapsed[c]; lapsed && c.servicesKeepOut(e, d, serial) {
		return false
	}
	// Twenty doublings are two years, and far from overflow.
	if now.Sub(c.stalledSince) < earmarkPeriod<<min(e.lapses, 20) || c.fits(d) || !c.servicesKeepOut(e, d, l.serial) {
		return true
	}
	if e.lapsed == nil {
		e.lapsed = map[*card]int{}
	}
	e.lapsed[c] = l.serial
	e.lapses++
	return false
}

// servicesKeepOut reports whether the holders up to this serial that may never end leave too little for e.
func (c *card) servicesKeepOut(e *entry, d demand, serial int) bool {
	var stayed size.MiB
	for _, h := range c.holders {
		if h.serial <= serial && !h.Ends {
			stayed += h.grant.Share
		}
	}
	return stayed > 0 && (c.taken() || c.needs(d)+c.spare(e) > c.Usable-stayed-c.spill(c.Steady+c.Excess))
}
