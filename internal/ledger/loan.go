package ledger

import (
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// A loan is granted before the borrower allocates, out of memory that nobody has booked.
// From then on it takes room as an excess does, whether or not a reading shows it yet.

// repaidWithin is how soon a borrower gives back a loan that it has stopped using.
const repaidWithin = 3 * time.Second

type loan struct {
	size  size.MiB
	since time.Time
}

// Lend raises a holder's loan on a card to most, or as near to it as there is room for.
// If that is below least it returns 0, and soon is true if memory that is about to be free would do.
func (l *Ledger) Lend(id, uuid string, least, most size.MiB, now time.Time) (lent size.MiB, soon bool) {
	l.Trace("Lend", id, uuid, least, most, now)
	e, c := l.entries[id], l.card(uuid)
	// A task that parks comes back to its share alone.
	if e == nil || e.booking.Share+least > e.booking.Limit || e.Request.Pinned != nil && e.yielding() {
		return 0, false
	}
	// What it has taken unasked is lent to it only if there is room for that too.
	inTheEnd := max(e.loans[c].size, c.beyondShare(e)+c.claims().Lendable)
	atOnce := max(e.loans[c].size, inTheEnd-c.Lingering-c.spill(c.Steady+c.Fresh)+c.spill(c.Steady))
	if atOnce < least || !c.working() {
		return 0, inTheEnd >= least
	}
	lent = min(most, atOnce, e.booking.Limit-e.booking.Share)
	e.setLoan(c, lent, now)
	return lent, false
}

// SetLoan records a loan whether or not there is room: one that has shrunk, or that an earlier driver granted.
func (l *Ledger) SetLoan(id, uuid string, lent size.MiB, now time.Time) {
	l.Trace("SetLoan", id, uuid, lent, now)
	if e := l.entries[id]; e != nil && e.State == Running {
		e.setLoan(l.card(uuid), lent, now)
	}
}

func (e *entry) setLoan(c *card, lent size.MiB, now time.Time) {
	if e.loans == nil {
		e.loans = map[*card]loan{}
	}
	if e.loans[c].size > 0 {
		now = e.loans[c].since
	}
	e.loans[c] = loan{min(lent, e.booking.Limit-e.booking.Share), now}
}

// beyondShare is what a holder has, or has been promised, above its share.
func (c *card) beyondShare(h *entry) size.MiB { return max(c.excess[h.Task], h.loans[c].size) }

// yieldsFor is the part of that for which it can be asked to yield. A young loan that is not in use will come back by itself.
func (c *card) yieldsFor(h *entry, now time.Time) size.MiB {
	if now.Sub(h.loans[c].since) < repaidWithin {
		return c.excess[h.Task]
	}
	return c.beyondShare(h)
}
