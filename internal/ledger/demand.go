package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// This file says how large a waiter's share is.

const (
	// shrinkLimit is the most foreign memory that shares make way for. A
	// desktop takes less; anything more is a program that may well end.
	shrinkLimit = 2 * size.GiB
	// leastChosen is the least that a learned share is cut to. CUDA's context takes half of it.
	leastChosen = size.GiB
	// patience is how long a waiter holds out for its own cards, or for a margin.
	// It covers a stop and the 1.5 s that memory lingers, with time to spare.
	patience = 5 * time.Second
)

// demand is a waiter's size, as far as that is the same on all cards.
type demand struct {
	memory   size.MiB
	fraction float64
	// least is what a rerun had, and most bounds a chosen share. floor is what the share may be cut to so that it fits. Each may be 0.
	least, most, floor size.MiB
	// uses is what must be free for its share and its loan together.
	uses size.MiB
	// ram is the waiter's, which a card with unified memory must hold too.
	ram size.MiB
}

// chosen is true if the ledger decides the share's size.
func (e *entry) chosen() bool { return (e.Auto || e.Wants > 0) && e.own != e }

func (l *Ledger) demand(e *entry) demand {
	d := demand{memory: e.Request.Memory, fraction: e.Request.Fraction, ram: e.Request.RAM}
	switch had := e.Grant; {
	case e.chosen():
		return l.choose(e)
	case had.Share > 0:
		// A rerun gets no less than it had, even if the default share or the card has shrunk since.
		// Only a fraction that its own card can no longer hold is taken anew, or it would wait for ever.
		for _, uuid := range had.Cards {
			if usable := l.card(uuid).Usable; had.Fraction > 0 && e.own != e && usable > 0 && usable < had.Share {
				had.Share = demand{fraction: had.Fraction}.of(usable)
			}
		}
		if d = (demand{fraction: had.Fraction, least: had.Share, ram: d.ram}); had.Fraction == 0 || e.Sleeps || e.own == e {
			d.memory = had.Share
		}
	case d.memory == 0 && d.fraction == 0:
		d.fraction = l.defaultFraction(e)
	}
	if e.own != nil && d.memory == 0 && d.fraction == e.own.booking.Fraction {
		d.floor = e.own.booking.Share // it may have shrunk for a desktop, whose room others have taken since
	}
	return d
}

func (l *Ledger) defaultFraction(e *entry) float64 {
	return 1 / float64(max(1, l.pools[e.Request.Pool].RunsPerCard))
}

// choose bounds a learned or raised share by what can be guaranteed. The task borrows the rest.
func (l *Ledger) choose(e *entry) demand {
	least := max(e.Request.Memory, min(leastChosen, cmp.Or(e.Wants, leastChosen)))
	share, use := l.most(e, (*card).open)
	d := demand{memory: e.Wants, most: min(e.Request.Max, max(least, share)), ram: e.Request.RAM}
	if e.Wants == 0 {
		d.fraction = l.defaultFraction(e)
	}
	if e.Needs > 0 {
		d.floor = max(least, e.Needs)
	}
	if e.Refused {
		d.uses = e.Needs
	} else if e.Attempt > 0 {
		d.uses = min(e.Needs, use)
	}
	return d
}

// lasts is true of a holder that will not end by itself. One of unknown lifespan counts if it has run for long.
func (l *Ledger) lasts(h *hold) bool {
	return h.kind == Full && (h.Lifespan == Stays || h.Lifespan == Unknown && h.State == Running && l.now.Sub(h.Since) >= earmarkPeriod)
}

// stays reports whether a holder will keep its room from the waiter for good.
func (l *Ledger) stays(h *hold, e *entry) bool {
	return l.lasts(h) && !h.Sleeps && !preempts(e, h.entry)
}

// most is the largest share that e could have on some of these cards beside the tenants that stay, and the most that it could use while services sleep.
func (l *Ledger) most(e *entry, among func(*card) bool) (share, use size.MiB) {
	shares, uses := make([]size.MiB, 0, 16), make([]size.MiB, 0, 16)
	for _, c := range l.cards {
		room := c.roomFor(e.Request.RAM, func(h *hold) bool { return l.stays(h, e) || h.kind == Foreign && h.size <= shrinkLimit })
		if among(c) && c.serves(&e.Request) {
			shares, uses = append(shares, room-c.sleepersRoom(e)), append(uses, room)
		}
	}
	worst := len(shares) - e.Request.Count
	if worst < 0 {
		return e.Request.Max, e.Request.Max
	}
	use = slices.Sorted(slices.Values(uses))[worst]
	for i := range shares {
		if e.Attempt > 0 && uses[i] < min(e.Needs, use) {
			shares[i] = 0 // it will not start there
		}
	}
	slices.Sort(shares)
	if limit := l.pools[e.Request.Pool].MaxPerOwner; limit > 0 {
		shares[worst] = min(shares[worst], (limit-l.lastingOf(e.account))/size.MiB(e.Request.Count))
	}
	return shares[worst], use
}

// cannotFit ends the wait of a task that has failed for want of more than it could ever have.
func (l *Ledger) cannotFit(e *entry) bool {
	_, most := l.most(e, func(*card) bool { return true })
	// A card that is missing may be the one that it ran on.
	if e.Needs <= most || slices.ContainsFunc(e.Grant.Cards, func(uuid string) bool { return l.card(uuid).Usable == 0 }) {
		return false
	}
	o := Order{Verb: CannotFit, Most: max(0, most)}
	for _, c := range l.cards {
		for _, h := range c.holds {
			if c.serves(&e.Request) && l.stays(&h, e) {
				o.Beside = append(o.Beside, c.show(h))
			}
		}
	}
	l.give(e, o)
	return true
}

// of returns the demand as a part of the given amount.
func (d demand) of(amount size.MiB) size.MiB {
	share := d.memory
	if share == 0 {
		share = max(1, size.MiB(d.fraction*float64(amount)))
	}
	return min(share, cmp.Or(d.most, share))
}

// share is what the demand comes to on a card, of which other bookings leave this much.
// It takes fractions of what a desktop leaves, so that four quarters still fit beside it. The waiter's own overflow counts as that does.
func (c *card) share(d demand, unbooked size.MiB) size.MiB {
	nominal, desktop := d.of(c.Usable), c.spill(c.Steady)+c.overflow(d.ram)
	if desktop == 0 || c.Steady > shrinkLimit {
		return nominal
	}
	share, left := d.of(c.Usable-desktop), unbooked-desktop
	// If the desktop grew after the neighbours were sized, the last one in takes what is left.
	if nominal <= unbooked && left >= d.of(c.Usable-c.spill(shrinkLimit)) {
		return min(share, left)
	}
	return share
}

// drift is the memory outside the shares that a rerun overlooks. It waits for a neighbour's excess to go.
func (k *lack) drift() size.MiB {
	if k.Excess > 0 {
		return 0
	}
	return min(Drift, k.Usable-k.empty())
}
