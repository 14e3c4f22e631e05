package ledger

import (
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

// Holders lists a card's bookings, oldest first.
func (l *Ledger) Holders(uuid string) []Holding {
	var holdings []Holding
	for _, e := range l.card(uuid).holders {
		holdings = append(holdings, Holding{e.ID, e.grant.Share})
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
	// Barred: it fits only beside a task that it ran out of memory.
	Barred
	// Behind: it fits, but only on cards kept for earlier waiters.
	Behind
	// Settling: the bookings leave room, but the memory is not yet free.
	Settling
	// Full: other tasks have booked the memory.
	Full
)

// Waiter is a place in the queue.
type Waiter struct {
	Ticket
	// Place counts from 1 among waiters for the same pool.
	Place    int
	Needs    size.MiB
	Obstacle Obstacle
	// Cards are those that it may use.
	Cards []string
}

// Queue lists the waiters in order, as the last Admit left them.
func (l *Ledger) Queue(now time.Time) []Waiter {
	waiters := make([]Waiter, 0, len(l.queue))
	places := map[string]int{}
	for _, e := range l.queue {
		places[e.Request.Pool]++
		w := l.explain(e, now)
		w.Place = places[e.Request.Pool]
		waiters = append(waiters, w)
	}
	return waiters
}

func (l *Ledger) explain(e *entry, now time.Time) Waiter {
	w, d := Waiter{Ticket: e.Ticket}, l.demand(&e.Request)
	var open, whenEmpty, fit, unbarred, onPaper int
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
		unbarred += one(c.fits(d) && !l.barred(c, e, now))
		onPaper += one(!c.taken() && c.share(d) <= c.Usable-c.booked-c.spill(c.Steady))
	}
	switch need := e.Request.Count; {
	case open < need:
		w.Obstacle = Closed
	case whenEmpty < need:
		w.Obstacle = Foreign
	case unbarred >= need && now.Before(e.notBefore):
		w.Obstacle = Settling
	case unbarred >= need:
		w.Obstacle = Behind
	case fit >= need:
		w.Obstacle = Barred
	case onPaper >= need:
		w.Obstacle = Settling
	default:
		w.Obstacle = Full
	}
	return w
}

func one(b bool) int {
	if b {
		return 1
	}
	return 0
}
