package ledger

import (
	"slices"

	"github.com/gpushare/gpushare/internal/size"
)

// Deadlocked lists, in the queue's order, the waiters that other allocations keep
// out for good, given which holders are sidecars: tasks that end only after the rest of their allocation.
func (l *Ledger) Deadlocked(sidecar func(id string) bool) (ids []string) {
	// Start from all allocations that both hold and wait. Drop each whose waiters
	// could start, since its sidecars then end and make room for others.
	stuck := l.holdingWaiters()
	for before := 0; before != len(stuck); {
		before, stuck = len(stuck), l.keptOut(stuck, sidecar)
	}
	for _, e := range stuck {
		// One that does not even fit beside its own allocation may be meant to run after it.
		if len(l.keptOut([]*entry{e}, sidecar)) == 0 {
			ids = append(ids, e.ID)
		}
	}
	return ids
}

// markBehindWaiters must assume that any holder is a sidecar. It only costs a waiter its earmark.
func (l *Ledger) markBehindWaiters() {
	for _, e := range l.queue {
		e.behindWaiters = false
	}
	for _, e := range l.keptOut(l.holdingWaiters(), func(string) bool { return true }) {
		e.behindWaiters = true
	}
}

// holdingWaiters are the waiters whose allocations hold a share already.
func (l *Ledger) holdingWaiters() (waiters []*entry) {
	for _, e := range l.queue {
		if l.allocHolds(e) {
			waiters = append(waiters, e)
		}
	}
	return waiters
}

// allocHolds reports whether the waiter's allocation holds a share already.
func (l *Ledger) allocHolds(e *entry) bool { return e.Alloc != "" && l.holding[e.Alloc] > 0 }

// keptOut returns those of the waiters that would fit, but for the sidecars of all their allocations.
func (l *Ledger) keptOut(waiters []*entry, sidecar func(id string) bool) []*entry {
	allocs, held, owned := map[string]bool{}, map[*card]size.MiB{}, map[*account]size.MiB{}
	for _, e := range waiters {
		allocs[e.Alloc] = true
	}
	for _, c := range l.cards {
		for _, h := range c.holders {
			if allocs[h.Alloc] && sidecar(h.ID) {
				held[c] += h.grant.Share
				owned[h.account] += h.grant.Share
			}
		}
	}
	return slices.DeleteFunc(waiters, func(e *entry) bool { return l.fitsBeside(e, held, owned[e.account]) || !l.fitsBeside(e, nil, 0) })
}

// fitsBeside reports whether the waiter could start if only this much stayed booked, on each
// card and by its owner. It leaves foreign memory out, as that can go by itself.
func (l *Ledger) fitsBeside(e *entry, held map[*card]size.MiB, owned size.MiB) bool {
	d, cards := l.demand(e), 0
	for _, c := range l.cards {
		bare := *c
		bare.Pressure = Pressure{}
		cards += one(bare.open() && c.serves(&e.Request) && bare.fitsBeside(d, held[c]))
	}
	return cards >= e.Request.Count && l.withinLimit(e, d, owned)
}
