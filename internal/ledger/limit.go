package ledger

import (
	"slices"

	"github.com/gpushare/gpushare/internal/size"
)

// This file holds a pool's max_per_owner.

// overLimit reports whether max_per_owner holds the waiter back.
func (l *Ledger) overLimit(e *entry, d demand) bool {
	needs := l.needsOfLimit(e, d)
	if needs == 0 {
		return false
	}
	limit := l.pools[e.Request.Pool].MaxPerOwner
	if needs <= limit && e.account.booked+e.account.earmarked+needs > limit {
		e.account.atLimit = l.pass
	}
	// An allocation that holds a share waits for no turn: its owner's earlier waiters may be waiting for its sidecar.
	if l.allocHolds(e) {
		return e.account.booked+needs > limit
	}
	return needs > limit || e.account.atLimit == l.pass
}

// needsOfLimit is how much of max_per_owner the waiter must find free.
func (l *Ledger) needsOfLimit(e *entry, d demand) size.MiB {
	// A service must always be able to wake.
	if l.pools[e.Request.Pool].MaxPerOwner == 0 || e.Sleeps {
		return 0
	}
	var share size.MiB
	for _, c := range l.cards {
		if c.serves(&e.Request) {
			share = max(share, c.share(d))
		}
	}
	return share * size.MiB(e.Request.Count)
}

// earmarkLimit counts a waiter that has just earmarked cards toward its owner's limit, or the
// owner's later tasks would push it over. One that only goes from service to service would hold them for hours.
func (l *Ledger) earmarkLimit(e *entry) {
	if len(e.earmarks) == 0 || e.earmarks[0].earmarkedBy != e {
		return
	}
	d := l.demand(e)
	if e.lapses == 0 || !slices.ContainsFunc(e.earmarks, func(c *card) bool { return c.servicesKeepOut(e, d, l.serial) }) {
		e.account.earmarked += l.needsOfLimit(e, d)
	}
}

// withinLimit reports whether the waiter could start if its owner had only this much booked.
func (l *Ledger) withinLimit(e *entry, d demand, booked size.MiB) bool {
	needs := l.needsOfLimit(e, d)
	return needs == 0 || booked+needs <= l.pools[e.Request.Pool].MaxPerOwner
}
