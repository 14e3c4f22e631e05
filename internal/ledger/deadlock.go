package ledger

import (
	"cmp"
	"slices"

	"github.com/gpushare/gpushare/internal/size"
)

// BreakDeadlock fails a waiter if allocations keep each other out for good. Sidecars are
// the holders that end only after the rest of their allocation. The next Admit returns the order.
func (l *Ledger) BreakDeadlock(sidecars []string) {
	l.Trace("BreakDeadlock", sidecars)
	isSidecar := func(id string) bool { return slices.Contains(sidecars, id) }
	// Start from all allocations that both hold and wait. Drop each whose waiters
	// could start, since its sidecars then end and make room for others.
	stuck := l.holdingWaiters()
	for before := 0; before != len(stuck); {
		before, stuck = len(stuck), l.keptOut(stuck, isSidecar)
	}
	// The latest has waited least, and the rest may then fit.
	for _, e := range slices.Backward(stuck) {
		// One that does not even fit beside its own allocation may be meant to run after it.
		if len(l.keptOut([]*entry{e}, isSidecar)) == 0 {
			l.give(e, Order{Verb: BreakDeadlock})
			return
		}
	}
}

// markBehindWaiters must assume that any holder is a sidecar. It only costs a waiter its earmark.
func (l *Ledger) markBehindWaiters() {
	waiters := l.holdingWaiters()
	l.unfinished = allocsOf(waiters)
	for _, e := range l.keptOut(waiters, func(string) bool { return true }) {
		e.behindWaiters = l.pass
	}
}

// holdingWaiters are the waiters whose allocations hold a share already.
func (l *Ledger) holdingWaiters() (waiters []*entry) {
	for _, e := range l.queue {
		if e.own == nil && l.allocHolds(e) {
			waiters = append(waiters, e)
		}
	}
	return waiters
}

// allocHolds reports whether the waiter's allocation holds a share already.
func (l *Ledger) allocHolds(e *entry) bool { return e.Task.Alloc != "" && l.holding[e.Task.Alloc] > 0 }

func allocsOf(waiters []*entry) map[string]bool {
	allocs := map[string]bool{}
	for _, e := range waiters {
		allocs[e.Task.Alloc] = true
	}
	return allocs
}

// keptOut returns those of the waiters that would fit, but for the sidecars of all their allocations.
func (l *Ledger) keptOut(waiters []*entry, isSidecar func(id string) bool) []*entry {
	allocs := allocsOf(waiters)
	return slices.DeleteFunc(waiters, func(e *entry) bool {
		return l.fitsBeside(e, func(h *hold) bool { return h.kind == Full && allocs[h.Task.Alloc] && isSidecar(h.ID) }) ||
			!l.fitsBeside(e, func(*hold) bool { return false })
	})
}

// fitsBeside reports whether the waiter could start if only these shares stayed, on the cards and in its owner's limit.
func (l *Ledger) fitsBeside(e *entry, stays func(*hold) bool) bool {
	d, cards, owned := l.demand(e), 0, size.MiB(0)
	for _, c := range l.cards {
		room := c.roomFor(d.ram, func(h *hold) bool {
			if stays(h) && h.account == e.account {
				owned += h.booking.Share
			}
			return stays(h)
		})
		cards += one((c.Problem == "" || c.Unconfirmed) && !c.Drained && c.serves(&e.Request) && cmp.Or(d.floor, max(d.least, c.share(d, room))) <= room)
	}
	return cards >= e.Request.Count && l.withinLimit(e, d, owned)
}
