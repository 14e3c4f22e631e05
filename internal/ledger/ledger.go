// Package ledger knows who holds how much of which card, and who waits. It
// does no I/O and reads no clock, and is not safe for concurrent use.
package ledger

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Request is what a task asks for. With neither Memory nor Fraction, it asks
// for the pool's default share as that stands when the task is admitted.
type Request struct {
	Pool     string   `json:"pool"`
	Count    int      `json:"count"`
	Memory   size.MiB `json:"memory_mib"`
	Fraction float64  `json:"fraction"`
	// Max is how much it may use by borrowing, up to a whole card. It is 0 for a task that does not borrow.
	Max size.MiB `json:"max_mib,omitempty"`
	// Cards are the ones that Nomad's scheduler picked. They replace Pool.
	Cards []string `json:"cards"`
	// Spares are used where Cards are fewer than Count.
	Spares []string `json:"spares,omitempty"`
	// MinCard rules out cards with less usable memory than this.
	MinCard size.MiB `json:"min_card_mib,omitempty"`
}

// Grant is a booking, the same on each of some cards.
type Grant struct {
	Cards []string `json:"cards"`
	// Share is guaranteed: it is booked, and nobody else may have it.
	Share size.MiB `json:"share_mib"`
	// Limit is the most that the task may use. It is never below Share.
	Limit size.MiB `json:"limit_mib"`
	// Fraction is 0 for a size in bytes.
	Fraction float64 `json:"fraction"`
	// Whole is true when no other task can be on these cards.
	Whole bool `json:"whole"`
}

// Ticket is one task's claim.
type Ticket struct {
	ID string
	// Name stays the same when Nomad restarts the task, which gets a new ID.
	Name string
	// Alloc is the task's allocation.
	Alloc string
	Task  model.Task
	// Role is the same for a task and for its replacement in a later allocation.
	Role    string
	Owner   Owner
	Arrived time.Time
	Request Request

	Priority int
	// Preemptible tasks yield to a higher priority. Sleeps is true for a service that gives its share up when idle.
	Preemptible, Sleeps bool
	// Ends is true for a task that is known to be no service.
	Ends bool
}

type entry struct {
	Ticket
	account *account
	grant   Grant
	since   time.Time
	// loans has what it may use beyond its share, by card.
	loans map[*card]loan
	// serial tells holders that came before an earmark lapsed from later ones.
	serial int

	place place
	// ownersTurn is when its owner last started a task of its priority.
	ownersTurn time.Time
	// heir is true for a waiter for which a share was kept, and promised for one to which others yield.
	heir, promised bool
	yielding       bool
	// awaitsKept is the last pass in which an heir waited for its kept share's memory.
	awaitsKept int
	// keptUntil is set if its task has ended. expected is the heir that is on its way.
	keptUntil time.Time
	expected  string
	home      Grant
	service   Service

	// victim entries go to the head of the queue.
	victim bool
	// had is a victim's last share. Its rerun gets no less.
	had size.MiB
	// waitingSince is when a victim that still has its booking, or a kept share's heir, began to wait.
	waitingSince time.Time
	exclusions   []Exclusion

	// notBefore keeps a waiter from starting, but not from its place.
	notBefore time.Time
	earmarks  []*card
	// lapsed holds the newest serial at the time each card's earmark lapsed.
	lapsed map[*card]int
	lapses int
	// behindWaiters: its room is held by allocations that wait too. It earmarks
	// nothing, since that would keep their waiters from ever freeing the room.
	behindWaiters bool
	// limited is true while max_per_owner holds it back.
	limited bool
}

// Ledger is one node's bookings and queue.
type Ledger struct {
	// HalfLife and WhoYields may be set before the first call.
	HalfLife  time.Duration
	WhoYields Policy

	reserved size.MiB
	pools    map[string]model.Pool
	cards    []*card
	entries  map[string]*entry
	queue    []*entry
	victims  []*entry
	kept     []*entry
	accounts map[Owner]*account
	yields   []Yield
	// pass counts the calls of Admit.
	serial, pass int
	// holding counts each allocation's holders.
	holding map[string]int
}

// New returns an empty ledger. Reserved is what each card keeps back for
// memory outside the shares; Card.Usable already leaves it out.
func New(reserved size.MiB) *Ledger {
	return &Ledger{
		HalfLife: time.Hour, WhoYields: func(*Ticket, Lack, []Holder, time.Time) []Yield { return nil },
		reserved: reserved, entries: map[string]*entry{}, holding: map[string]int{}, accounts: map[Owner]*account{},
	}
}

// Configure replaces the cards and pools. Holders keep their shares, also on
// cards that are no longer listed.
func (l *Ledger) Configure(cards []model.Card, pools []model.Pool) {
	l.pools = map[string]model.Pool{}
	for _, p := range pools {
		l.pools[p.Name] = p
	}
	for _, c := range l.cards {
		c.Card = unlisted(c.UUID)
	}
	for _, c := range cards {
		l.card(c.UUID).Card = c
	}
}

// unlisted stands for a card that has bookings or readings, but is not among the node's.
func unlisted(uuid string) model.Card {
	return model.Card{Card: gpu.Card{UUID: uuid}, Problem: "it is not listed"}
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
	c := &card{Card: unlisted(uuid), reserved: l.reserved}
	l.cards = append(l.cards, c)
	return c
}

// Enqueue adds a waiter.
func (l *Ledger) Enqueue(t Ticket) { l.queue = append(l.queue, l.add(t)) }

func (l *Ledger) add(t Ticket) *entry {
	e := &entry{Ticket: t, account: l.account(t.Owner)}
	l.entries[t.ID] = e
	e.account.entries++
	return e
}

// Resize changes what a waiter asks for, unless it has run before.
func (l *Ledger) Resize(id string, r Request) {
	if e := l.entries[id]; e != nil && e.grant.Cards == nil && e.had == 0 {
		e.Request = r
	}
}

// SetEnds notes that a task has turned out to be no service.
func (l *Ledger) SetEnds(id string) {
	if e := l.entries[id]; e != nil {
		e.Ends = true
	}
}

// Delay keeps a waiter from starting for a while. It loses no place to later
// ones. A delay is never made longer, so a row of them cannot stall the queue.
func (l *Ledger) Delay(id string, now time.Time, by time.Duration) {
	if e := l.entries[id]; e != nil && !now.Before(e.notBefore) {
		e.notBefore = now.Add(by)
	}
}

// Empty reports whether no task holds or waits.
func (l *Ledger) Empty() bool { return len(l.entries) == 0 }

// Holds reports whether the task has a booking.
func (l *Ledger) Holds(id string) bool {
	return l.entries[id] != nil && l.entries[id].grant.Cards != nil
}

// Restore books a share that was granted before a restart, whether or not it fits.
func (l *Ledger) Restore(t Ticket, g Grant, now time.Time) {
	l.Remove(keptID(t.ID), now)
	l.book(l.add(t), g, now)
}

// Remove ends a task's wait or frees its share.
func (l *Ledger) Remove(id string, now time.Time) {
	for _, k := range l.kept {
		if k.expected == id {
			k.expected = ""
		}
	}
	e := l.entries[id]
	if e == nil {
		return
	}
	l.unbook(e, now)
	l.moveHome(e, Grant{})
	l.queue, l.victims, l.kept = without(l.queue, e), without(l.victims, e), without(l.kept, e)
	e.account.entries--
	delete(l.entries, id)
}

func (l *Ledger) book(e *entry, g Grant, now time.Time) {
	l.serial++
	e.grant, e.serial, e.earmarks, e.lapsed, e.lapses = g, l.serial, nil, nil, 0
	e.since, e.heir, e.promised, e.service = now, false, false, Service{}
	e.account.booked += g.Share * size.MiB(len(g.Cards))
	if e.Sleeps {
		l.moveHome(e, g)
	}
	l.holding[e.Alloc]++
	for _, uuid := range g.Cards {
		c := l.card(uuid)
		c.holders, c.booked, c.stalledSince = append(c.holders, e), c.booked+g.Share, now
	}
}

func (l *Ledger) unbook(e *entry, now time.Time) {
	if e.grant.Cards == nil {
		return
	}
	if l.holding[e.Alloc]--; l.holding[e.Alloc] == 0 {
		delete(l.holding, e.Alloc)
	}
	for _, uuid := range e.grant.Cards {
		c := l.card(uuid)
		c.holders, c.booked, c.stalledSince = without(c.holders, e), c.booked-e.grant.Share, now
		c.countLoans()
	}
	e.account.settle(now, l.HalfLife)
	e.account.booked -= e.grant.Share * size.MiB(len(e.grant.Cards))
	e.grant, e.yielding, e.loans = Grant{}, false, nil
}

func without(entries []*entry, e *entry) []*entry {
	return slices.DeleteFunc(entries, func(other *entry) bool { return other == e })
}
