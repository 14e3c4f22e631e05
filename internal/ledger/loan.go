package ledger

import "github.com/gpushare/gpushare/internal/size"

// A loan is granted before the borrower allocates, out of memory that nobody has booked.
// From then on it takes room as an excess does, whether or not a reading shows it yet.

// Lend raises a holder's loan on a card to most, or as near to it as there is room for.
// If that is below least it returns 0, and soon is true if memory that is about to be free would do.
func (l *Ledger) Lend(id, uuid string, least, most size.MiB) (loan size.MiB, soon bool) {
	e, c := l.entries[id], l.card(uuid)
	if e == nil || e.grant.Share+least > e.grant.Limit {
		return 0, false
	}
	inTheEnd := c.beyondShare(e) + max(0, c.lendable())
	now := max(c.beyondShare(e), inTheEnd-c.Lingering-c.spill(c.Steady+c.Fresh)+c.spill(c.Steady))
	if now < least || !c.working() {
		return 0, inTheEnd >= least
	}
	loan = min(most, now, e.grant.Limit-e.grant.Share)
	l.SetLoan(id, uuid, loan)
	return loan, false
}

// SetLoan records a loan whether or not there is room: one that has shrunk, or that an earlier driver granted.
func (l *Ledger) SetLoan(id, uuid string, loan size.MiB) {
	e, c := l.entries[id], l.card(uuid)
	if e == nil || e.grant.Cards == nil {
		return
	}
	if e.loans == nil {
		e.loans = map[*card]size.MiB{}
	}
	e.loans[c] = min(loan, e.grant.Limit-e.grant.Share)
	c.countLoans()
}

// beyondShare is what a holder has, or has been promised, above its share.
func (c *card) beyondShare(h *entry) size.MiB { return max(c.excess[h.Task], h.loans[c]) }

// lendable leaves the reserve alone, as that absorbs what holders use within the tolerance.
func (c *card) lendable() size.MiB {
	return c.Usable - c.booked - c.Excess - c.unusedLoans - c.spill(c.Steady)
}

func (c *card) countLoans() {
	c.unusedLoans = 0
	for _, h := range c.holders {
		c.unusedLoans += c.beyondShare(h) - c.excess[h.Task]
	}
}
