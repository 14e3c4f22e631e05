package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// Sizes lists the usable memory of each card that the request may use, open or not, largest first.
func (l *Ledger) Sizes(r Request) []size.MiB {
	var sizes []size.MiB
	for _, c := range l.cards {
		if c.serves(&r) {
			sizes = append(sizes, c.Usable)
		}
	}
	slices.Sort(sizes)
	slices.Reverse(sizes)
	return sizes
}

// Holding is one task's share of a card.
type Holding struct {
	ID    string
	Share size.MiB
}

// Holders lists the tasks that have a booking on a card, oldest first.
func (l *Ledger) Holders(uuid string) []Holding {
	var holdings []Holding
	for _, e := range l.card(uuid).holders {
		if e.keptUntil.IsZero() {
			holdings = append(holdings, Holding{e.ID, e.grant.Share})
		}
	}
	return holdings
}

// Obstacle is the main thing that a waiter waits for.
type Obstacle int

// The obstacles.
const (
	// Closed: too few of its cards are healthy and undrained.
	Closed Obstacle = iota
	// Foreign: programs outside Nomad leave too little, even with every task gone.
	Foreign
	// Excluded: it fits only beside a task that it ran out of memory.
	Excluded
	// Behind: it fits, but only on cards kept for earlier waiters.
	Behind
	// Settling: the bookings leave room, but the memory is not yet free.
	Settling
	// Full: other tasks have booked the memory.
	Full
	// BehindWaiters: the memory is booked by allocations that are waiting too.
	BehindWaiters
	// OwnerLimit: its owner would pass max_per_owner.
	OwnerLimit
	// Yielders: other tasks are making way for it.
	Yielders
	// KeptShare: it fits but for shares that are kept for other tasks' restarts.
	KeptShare
	// Sleepers: with it on the card, a sleeping service could not wake.
	Sleepers
)

// Waiter is a place in the queue.
type Waiter struct {
	Ticket
	// Place counts from 1 among waiters for the same pool.
	Place    int
	Needs    size.MiB
	Obstacle Obstacle
	// Rule is what puts another waiter before it, if Place is above 1.
	Rule Rule
	// Cards are those that it may use.
	Cards []string
}

// Queue lists the waiters in order, as the last Admit left them.
func (l *Ledger) Queue(now time.Time) []Waiter {
	waiters := make([]Waiter, 0, len(l.queue))
	places, first := map[string]int{}, map[string]*entry{}
	for _, e := range l.queue {
		pool := e.Request.Pool
		w, before := l.explain(e, now)
		places[pool], first[pool] = places[pool]+1, cmp.Or(first[pool], e)
		w.Place = places[pool]
		_, w.Rule = compare(cmp.Or(before, first[pool]), e)
		waiters = append(waiters, w)
	}
	return waiters
}

// explain also returns a waiter that has earmarked a card on which e fits.
func (l *Ledger) explain(e *entry, now time.Time) (w Waiter, before *entry) {
	w, d := Waiter{Ticket: e.Ticket}, l.demand(e)
	var open, whenEmpty, besideSleepers, fit, wakeable, allowed, onPaper, butForKept int
	for _, c := range l.cards {
		if !c.serves(&e.Request) {
			continue
		}
		w.Cards, w.Needs = append(w.Cards, c.UUID), max(w.Needs, c.share(d))
		if !c.open() {
			continue
		}
		open++
		whenEmpty += one(c.fitsWhenEmpty(d))
		fit += one(c.fits(d))
		besideSleepers += one(c.fitsBeside(d, c.spare(e)))
		if c.fits(d) && c.wakeLack(e, d) == 0 {
			wakeable++
			allowed += one(!l.excluded(c, e, now))
			before = cmp.Or(before, c.earmarkedBy)
		}
		booked := c.booked
		for _, h := range c.holders {
			booked -= h.grant.Share * size.MiB(one(!h.keptUntil.IsZero()))
		}
		butForKept += one(c.fitsBeside(d, booked))
		onPaper += one(c.fitsBeside(d, c.booked))
	}
	switch need := e.Request.Count; {
	case open < need:
		w.Obstacle = Closed
	case whenEmpty < need:
		w.Obstacle = Foreign
	case e.awaitsKept == l.pass:
		w.Obstacle = Settling
	case e.limited:
		w.Obstacle = OwnerLimit
	case e.promised:
		w.Obstacle = Yielders
	case besideSleepers < need, fit >= need && wakeable < need:
		w.Obstacle = Sleepers
	case e.behindWaiters:
		w.Obstacle = BehindWaiters
	case allowed >= need && now.Before(e.notBefore):
		w.Obstacle = Settling
	case allowed >= need:
		w.Obstacle = Behind
	case fit >= need:
		w.Obstacle = Excluded
	case onPaper >= need:
		w.Obstacle = Settling
	case butForKept >= need:
		w.Obstacle = KeptShare
	default:
		w.Obstacle = Full
	}
	return w, before
}

func one(b bool) int {
	if b {
		return 1
	}
	return 0
}
