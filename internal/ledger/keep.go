package ledger

import (
	"cmp"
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
	if k := l.keptFor(&t); k != nil {
		k.expected = t.ID
	}
}

// keptFor chooses among the shares of a job's replicas: the one that expects the task, or
// else the oldest on the cards that Nomad chose for it. Failing those it takes the oldest,
// unless a replica still runs on those cards: the two may be swapping places.
func (l *Ledger) keptFor(t *Ticket) (best *entry) {
	for _, k := range l.kept {
		if k.expected == t.ID {
			return k
		}
		if k.Role == t.Role && k.expected == "" && (best == nil || !best.isOn(t.Request.Cards) && k.isOn(t.Request.Cards)) {
			best = k
		}
	}
	if best != nil && !best.isOn(t.Request.Cards) && l.hasReplicaOnCardsOf(t) {
		return nil
	}
	return best
}

func (l *Ledger) hasReplicaOnCardsOf(t *Ticket) bool {
	return slices.ContainsFunc(l.cards, func(c *card) bool {
		return slices.Contains(t.Request.Cards, c.UUID) && slices.ContainsFunc(c.holders, func(h *entry) bool { return h.Role == t.Role })
	})
}

func (e *entry) isOn(cards []string) bool {
	return !slices.ContainsFunc(cards, func(uuid string) bool { return !slices.Contains(e.kept().Grant.Cards, uuid) })
}

// handOver gives each kept share to its heir. A task that was waiting already
// gets it only when its time is up, since a restart or a replacement may be on the way.
func (l *Ledger) handOver(now time.Time) (admitted []Admission) {
	for _, k := range slices.Clone(l.kept) {
		over := k.expected == "" && !now.Before(k.keptUntil)
		i := slices.IndexFunc(l.queue, func(e *entry) bool {
			if k.expected != "" || e.Role != k.Role {
				return e.ID == k.expected
			}
			// A replica that wakes has a home of its own.
			return !e.heir && e.home.Cards == nil && (over || !e.Arrived.Before(k.Arrived)) && l.keptFor(&e.Ticket) == k
		})
		if i < 0 {
			if k.waitingSince = (time.Time{}); over {
				l.Remove(k.ID, now)
			}
		} else if e := l.queue[i]; l.inherit(e, k, now) {
			admitted = append(admitted, Admission{ID: e.ID, Grant: e.grant})
		}
	}
	return admitted
}

// inherit reports whether it has booked the kept share for the heir. The share stays kept while the old
// task's memory lingers, and then changes hands in one step, so that no other task can come between.
func (l *Ledger) inherit(e, k *entry, now time.Time) bool {
	cards, had, d := l.keptCardsFor(e, k, now), k.grant, l.demand(e)
	unsettled := slices.ContainsFunc(cards, func(c *card) bool { return !c.working() || c.room()+c.drift() < 0 })
	if k.waitingSince = cmp.Or(k.waitingSince, now); cards != nil && (unsettled || now.Before(e.notBefore)) && now.Sub(k.waitingSince) < patience {
		k.expected, e.awaitsKept = e.ID, l.pass
		return false
	}
	l.Remove(k.ID, now)
	if d == (demand{fraction: had.Fraction}) && slices.ContainsFunc(cards, func(c *card) bool { return !c.fits(d) }) {
		d.memory = had.Share // it may have shrunk for a desktop, whose room others have taken since
	}
	cards = slices.DeleteFunc(cards, func(c *card) bool {
		// What it asks for beyond the old task may be meant for a victim, or for a task that others yield to.
		return c.exceeds(d, had) || !c.working() || !c.fits(d) || c.wakeLack(e, d) > 0
	})
	// A task that was waiting already must not pass a victim.
	if len(cards) < e.Request.Count || e.Arrived.Before(k.Arrived) || l.overLimit(e, d) {
		e.heir = e.Sleeps || l.fitsOnPaper(e)
		return false
	}
	e.account.settle(now, l.HalfLife)
	l.book(e, l.place(e, d, cards), now)
	l.queue = without(l.queue, e)
	l.noteTurn(e, now)
	return true
}

// keptCardsFor gives none if the heir could never start on them, since it might lose a free card by waiting.
func (l *Ledger) keptCardsFor(e, k *entry, now time.Time) (cards []*card) {
	d := l.demand(e)
	for _, uuid := range k.grant.Cards {
		c := l.card(uuid)
		roomy := !c.exceeds(d, k.grant) || c.fitsBeside(d, c.booked-k.grant.Share)
		if roomy && c.serves(&e.Request) && (c.Problem == "" || c.Unconfirmed) && !c.Drained && !l.excluded(c, e, now) {
			cards = append(cards, c)
		}
	}
	if len(cards) < e.Request.Count || !k.isOn(e.Request.Cards) {
		return nil
	}
	return cards
}

// exceeds reports whether the demand is for more than an earlier grant, before that shrank for a desktop.
func (c *card) exceeds(d demand, had Grant) bool {
	return max(d.least, d.of(c.Usable)) > max(had.Share, demand{fraction: had.Fraction}.of(c.Usable))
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
