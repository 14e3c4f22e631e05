// Package ledger knows who holds how much of which card, and who waits. It
// does no I/O and reads no clock, and is not safe for concurrent use.
package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// Pool is how a set of cards is shared.
type Pool struct {
	RunsPerCard int
	// Pack fills one card before the next, which keeps whole cards free.
	Pack bool
}

// Request is what a task asks for. With neither Memory nor Fraction, it asks
// for the pool's default share as that stands when the task is admitted.
type Request struct {
	Pool     string   `json:"pool"`
	Count    int      `json:"count"`
	Memory   size.MiB `json:"memory_mib"`
	Fraction float64  `json:"fraction"`
	// Cards are the ones that Nomad's scheduler picked. They replace Pool.
	Cards []string `json:"cards"`
	// MinCard rules out cards with less usable memory than this.
	MinCard size.MiB `json:"min_card_mib,omitempty"`
}

// Grant is the same share on each of some cards.
type Grant struct {
	Cards []string `json:"cards"`
	Share size.MiB `json:"share_mib"`
	// Fraction is 0 for a size in bytes.
	Fraction float64 `json:"fraction"`
	// Whole is true when no other task can be on these cards.
	Whole bool `json:"whole"`
}

// Ticket is one task's claim.
type Ticket struct {
	ID string
	// Lineage stays the same when Nomad restarts the task under a new ID.
	Lineage string
	// Arrived orders the queue.
	Arrived time.Time
	Request Request
}

type entry struct {
	Ticket
	grant Grant
	// serial tells holders that came before an earmark lapsed from later ones.
	serial int

	// victim entries go to the head of the queue.
	victim bool
	// pausedAt is when a victim that still has its booking began to wait.
	pausedAt time.Time
	bar      Bar

	// notBefore keeps a waiter from starting, but not from its place.
	notBefore time.Time
	earmarks  []*card
	// lapsed holds the newest serial at the time each card's earmark lapsed.
	lapsed map[*card]int
	lapses int
}

// Ledger is one node's bookings and queue.
type Ledger struct {
	reserved size.MiB
	pools    map[string]Pool
	cards    []*card
	entries  map[string]*entry
	queue    []*entry
	victims  []*entry
	serial   int
}

// New returns an empty ledger. Reserved is what each card keeps back for
// memory outside the shares; Card.Usable already leaves it out.
func New(reserved size.MiB) *Ledger {
	return &Ledger{reserved: reserved, entries: map[string]*entry{}}
}

// Configure replaces the cards and pools. Holders keep their shares, also on
// cards that are no longer listed.
func (l *Ledger) Configure(cards []Card, pools map[string]Pool) {
	l.pools = pools
	for _, c := range l.cards {
		c.Card = Card{UUID: c.UUID, Closed: true}
	}
	for _, c := range cards {
		l.card(c.UUID).Card = c
	}
}

// Observe records the latest reading of a card.
func (l *Ledger) Observe(uuid string, p Pressure) {
	c := l.card(uuid)
	c.Pressure, c.observed = p, true
}

func (l *Ledger) card(uuid string) *card {
	for _, c := range l.cards {
		if c.UUID == uuid {
			return c
		}
	}
	c := &card{Card: Card{UUID: uuid, Closed: true}, reserved: l.reserved}
	l.cards = append(l.cards, c)
	return c
}

// Enqueue adds a waiter.
func (l *Ledger) Enqueue(t Ticket) {
	e := &entry{Ticket: t}
	l.entries[t.ID] = e
	l.wait(e)
}

// Delay keeps a waiter from starting before this time. It loses no place to later ones.
func (l *Ledger) Delay(id string, until time.Time) {
	if e := l.entries[id]; e != nil {
		e.notBefore = until
	}
}

// Restore books a share that was granted before a restart, whether or not it fits.
func (l *Ledger) Restore(t Ticket, g Grant, now time.Time) {
	e := &entry{Ticket: t}
	l.entries[t.ID] = e
	l.book(e, g, now)
}

// Remove ends a task's wait or frees its share.
func (l *Ledger) Remove(id string, now time.Time) {
	e := l.entries[id]
	if e == nil {
		return
	}
	l.unbook(e, now)
	l.queue, l.victims = without(l.queue, e), without(l.victims, e)
	delete(l.entries, id)
}

func (l *Ledger) wait(e *entry) {
	at, _ := slices.BinarySearchFunc(l.queue, e, func(a, b *entry) int {
		switch {
		case a.victim && !b.victim:
			return -1
		case b.victim && !a.victim:
			return 1
		}
		return cmp.Or(a.Arrived.Compare(b.Arrived), cmp.Compare(a.ID, b.ID))
	})
	l.queue = slices.Insert(l.queue, at, e)
}

func (l *Ledger) book(e *entry, g Grant, now time.Time) {
	l.serial++
	e.grant, e.serial, e.earmarks, e.lapsed, e.lapses = g, l.serial, nil, nil, 0
	for _, uuid := range g.Cards {
		c := l.card(uuid)
		c.holders, c.booked, c.stalledSince = append(c.holders, e), c.booked+g.Share, now
	}
}

func (l *Ledger) unbook(e *entry, now time.Time) {
	for _, uuid := range e.grant.Cards {
		c := l.card(uuid)
		c.holders, c.booked, c.stalledSince = without(c.holders, e), c.booked-e.grant.Share, now
	}
	e.grant = Grant{}
}

func without(entries []*entry, e *entry) []*entry {
	return slices.DeleteFunc(entries, func(other *entry) bool { return other == e })
}
