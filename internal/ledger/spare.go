package ledger

import (
	"cmp"
	"slices"

	"github.com/gpushare/gpushare/internal/model"
)

// A spare task holds devices that Nomad does not count against the ordinary ones. It ranks below every other task.

// spareRanks is more than any two priorities differ by.
const spareRanks = 1000

// rank decides who yields to whom. Priorities order spare tasks only among themselves.
func (e *entry) rank() int { return e.Priority - spareRanks*one(e.Request.Spare) }

// isAwaited is true of an ordinary reservation whose task has yet to come.
func (e *entry) isAwaited() bool { return e.State == Reserved && e.Attempt == 0 && !e.Request.Spare }

// clearSpares has spare tasks yield to those that cannot queue: a task for which Nomad has reserved
// ordinary devices, or one of another driver that has overbooked the card. Loans never count against them.
func (l *Ledger) clearSpares(c *card) {
	var offers []offer
	for i := range c.holds {
		if h := &c.holds[i]; h.isShare() && h.Request.Spare {
			offers = append(offers, offer{entry: h.entry, cause: Priority, givesShare: true})
		}
	}
	awaited := slices.ContainsFunc(c.holders, (*entry).isAwaited)
	// A card that the config has made smaller is overbooked too, and nobody needs its room.
	if offers == nil || !c.working() || !awaited && !slices.ContainsFunc(c.holders, func(h *entry) bool { return h.Guest && h.State == Running }) {
		return
	}
	enough := func(offers []offer) bool {
		return 0 <= c.room(func(h *hold) bool {
			// A share that is kept is most likely kept for the task that is awaited.
			stays := h.kind == Full || h.kind == KeptShare && (!awaited || h.Request.Spare) || h.kind == Foreign && awaited || h.kind == Reservation && h.isAwaited()
			return stays && !h.isAmong(offers, true)
		})
	}
	if enough(nil) {
		return
	}
	if slices.SortStableFunc(offers, sooner); !awaited {
		// Kept shares go first, and then the newest task, since it may be the one that has overbooked the card.
		slices.SortStableFunc(offers, func(a, b offer) int {
			return cmp.Or(one(a.State == Running)-one(b.State == Running), b.Since.Compare(a.Since))
		})
	}
	for _, o := range fewest(offers, enough) {
		if o.order.Verb == 0 { // one that has yet to take its grant is asked once it has
			l.ask(o, model.Task{})
		}
	}
}
