package ledger

import (
	"slices"

	"github.com/gpushare/gpushare/internal/size"
)

// This file holds a pool's max_per_owner.

// overLimit reports whether max_per_owner holds the waiter back.
func (l *Ledger) overLimit(e *entry, d demand) bool {
	needs, a := l.needsOfLimit(e, d), e.account
	if needs == 0 {
		return false
	}
	if a.pass != l.pass {
		a.pass, a.earmarked, a.atLimit = l.pass, 0, false
	}
	limit := l.pools[e.Request.Pool].MaxPerOwner
	over := a.booked+a.earmarked+needs > limit
	a.atLimit = a.atLimit || over && l.lastingOf(a)+needs <= limit
	// An allocation that holds a share waits for no turn: its owner's earlier waiters may be waiting for its sidecar.
	if l.allocHolds(e) {
		return a.booked+needs > limit
	}
	return over || a.atLimit
}

// AtOwnersLimit reports whether max_per_owner held a waiter back in the last pass.
func (l *Ledger) AtOwnersLimit(id string) bool {
	e := l.entries[id]
	return e != nil && e.waits() && e.limited
}

// lastingOf is what an owner has booked for good. Nobody yields for max_per_owner.
func (l *Ledger) lastingOf(a *account) (booked size.MiB) {
	for _, c := range l.cards {
		for i := range c.holds {
			if h := &c.holds[i]; l.lasts(h) && h.account == a {
				booked += h.booking.Share
			}
		}
	}
	return booked
}

// needsOfLimit is how much of max_per_owner the waiter must find free.
func (l *Ledger) needsOfLimit(e *entry, d demand) (share size.MiB) {
	// A service must always be able to wake.
	if l.pools[e.Request.Pool].MaxPerOwner == 0 || e.Sleeps {
		return 0
	}
	for _, c := range l.cards {
		if c.serves(&e.Request) {
			share = max(share, d.least, c.share(d, 0))
		}
	}
	return share * size.MiB(e.Request.Count)
}

// earmarkLimit counts a waiter that has just earmarked cards toward its owner's limit, or the
// owner's later tasks would push it over. One that only goes from service to service would hold them for hours.
func (l *Ledger) earmarkLimit(e *entry, d demand) {
	if len(e.earmarks) > 0 && (e.lapses == 0 || !slices.ContainsFunc(e.earmarks, func(c *card) bool {
		return l.servicesKeepOut(e, l.lack(e, d, c), l.serial)
	})) {
		e.account.earmarked += l.needsOfLimit(e, d)
	}
}

// withinLimit reports whether the waiter could start if its owner had only this much booked.
func (l *Ledger) withinLimit(e *entry, d demand, booked size.MiB) bool {
	needs := l.needsOfLimit(e, d)
	return needs == 0 || booked+needs <= l.pools[e.Request.Pool].MaxPerOwner
}

func (l *Ledger) holdsOf(a *account) (holds []Hold) {
	for _, c := range l.cards {
		for _, h := range c.holds {
			if h.entry != nil && !h.outside && h.account == a {
				holds = append(holds, c.show(h))
			}
		}
	}
	return holds
}
