package ledger

import (
	"slices"
	"time"
)

// Kept is the share of a task that has ended, held for its heir: the same job's same task.
type Kept struct {
	// Ticket has the time of the task's end as its arrival.
	Ticket Ticket    `json:"ticket"`
	Grant  Grant     `json:"grant"`
	Until  time.Time `json:"until"`
	// Asleep is true if only a sleeping service's right to wake is kept.
	Asleep bool `json:"asleep"`
}

func keptID(id string) string { return "kept " + id }

// Keep ends a task as Remove does, but keeps what it had for a while.
func (l *Ledger) Keep(id string, until, now time.Time) {
	e := l.entries[id]
	if e == nil || e.grant.Cards == nil && e.home.Cards == nil {
		l.Remove(id, now)
		return
	}
	k := e.kept()
	k.Ticket.ID, k.Ticket.Alloc, k.Ticket.Arrived, k.Until = keptID(id), "", now, until
	l.Remove(id, now)
	l.RestoreKept(k, now)
}

// RestoreKept keeps a share, whether or not it fits.
func (l *Ledger) RestoreKept(k Kept, now time.Time) {
	l.Remove(k.Ticket.ID, now)
	if k.Asleep {
		l.RestoreAsleep(k.Ticket, k.Grant)
	} else {
		l.Restore(k.Ticket, k.Grant, now)
	}
	e := l.entries[k.Ticket.ID]
	e.keptUntil, l.kept = k.Until, append(l.kept, e)
}

// AllKept lists the shares that are being kept.
func (l *Ledger) AllKept() (all []Kept) {
	for _, e := range l.kept {
		if k := e.kept(); k.Grant.Cards != nil {
			all = append(all, k)
		}
	}
	return all
}

func (e *entry) kept() Kept {
	if e.grant.Cards == nil {
		return Kept{e.Ticket, e.home, e.keptUntil, true}
	}
	return Kept{e.Ticket, e.grant, e.keptUntil, false}
}

// Expect keeps a share past its time for an heir that is not ready to queue, until that is enqueued or removed.
func (l *Ledger) Expect(t Ticket) {
	if i := slices.IndexFunc(l.kept, func(k *entry) bool { return k.Role == t.Role && k.expected == "" }); i >= 0 {
		l.kept[i].expected = t.ID
	}
}

// handOver gives each kept share to its heir. A task that was waiting already
// gets it only when its time is up, since a restart or a replacement may be on the way.
func (l *Ledger) handOver(now time.Time) {
	for _, k := range slices.Clone(l.kept) {
		over := k.expected == "" && !now.Before(k.keptUntil)
		i := slices.IndexFunc(l.queue, func(e *entry) bool {
			if k.expected != "" || e.Role != k.Role {
				return e.ID == k.expected
			}
			hasItsOwn := slices.ContainsFunc(l.kept, func(other *entry) bool { return other.expected == e.ID })
			return !e.heir && !hasItsOwn && (over || !e.Arrived.Before(k.Arrived))
		})
		if i < 0 && !over {
			continue
		}
		cards := k.grant.Cards
		if l.Remove(k.ID, now); i >= 0 {
			l.inherit(l.queue[i], cards, now)
		}
	}
}

// inherit books the kept cards for the heir at once, or another task could take
// them while the old one's memory lingers. If they do not suit, it only goes first.
func (l *Ledger) inherit(e *entry, kept []string, now time.Time) {
	d, cards := l.demand(e), []*card{}
	for _, uuid := range kept {
		c := l.card(uuid)
		if c.open() && c.serves(&e.Request) && c.fitsBeside(d, c.booked) && c.wakeLack(e, d) == 0 && !l.excluded(c, e, now) {
			cards = append(cards, c)
		}
	}
	if len(cards) < e.Request.Count || l.overLimit(e, d) || now.Before(e.notBefore) {
		e.heir = e.Sleeps || l.fitsOnPaper(e)
		return
	}
	e.account.settle(now, l.HalfLife)
	l.book(e, l.place(e, d, cards), now)
	l.queue = without(l.queue, e)
	l.settle(e, now)
	l.noteTurn(e, now)
}

// dropKeptForWakes frees the kept shares whose tasks would have made way for a service that is waking.
func (l *Ledger) dropKeptForWakes(now time.Time) {
	for _, k := range l.kept {
		if slices.ContainsFunc(l.queue, func(e *entry) bool {
			inItsWay := slices.ContainsFunc(e.home.Cards, func(uuid string) bool { return slices.Contains(k.grant.Cards, uuid) })
			return inItsWay && !k.fixed(e.Priority) && !l.fitsOnPaper(e)
		}) {
			l.unbook(k, now)
		}
	}
}

// fitsOnPaper keeps an heir that asks for more than is free from passing the queue.
func (l *Ledger) fitsOnPaper(e *entry) bool {
	d, cards := l.demand(e), 0
	for _, c := range l.cards {
		cards += one(c.serves(&e.Request) && c.fitsBeside(d, c.booked))
	}
	return cards >= e.Request.Count
}
