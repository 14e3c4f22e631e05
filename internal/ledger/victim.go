package ledger

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// patience is how long a victim or an heir waits for its own cards before it takes
	// any. It covers a stop and the 1.5 s that memory lingers, with time to spare.
	patience = 5 * time.Second

	// ExcludeFor is the longest that an offender is kept off its victim's card.
	ExcludeFor = 10 * time.Minute
)

// Exclusion keeps an offender that Nomad restarts away from its victim's rerun.
type Exclusion struct {
	// Name is that of the offender's Ticket.
	Name  string    `json:"lineage"`
	Until time.Time `json:"until"`
}

// Protect keeps these offenders off the holder's cards.
func (l *Ledger) Protect(id string, exclusions []Exclusion) {
	e := l.entries[id]
	e.exclusions = exclusions
	l.victims = append(without(l.victims, e), e)
}

// ProtectAlso adds one exclusion to those of a task that has a booking.
func (l *Ledger) ProtectAlso(id string, x Exclusion) {
	if l.Holds(id) {
		l.Protect(id, append(slices.Clone(l.entries[id].exclusions), x))
	}
}

// Rerun is for a holder that a neighbour or its card made fail. It keeps its
// booking, and Admit grants it again once the memory is really there.
func (l *Ledger) Rerun(id string, exclusions []Exclusion, now time.Time) {
	l.Protect(id, exclusions)
	l.entries[id].victim, l.entries[id].waitingSince = true, now
}

// EnqueueVictim puts a victim that was waiting before a restart at the head of the queue.
func (l *Ledger) EnqueueVictim(t Ticket, had Grant, exclusions []Exclusion) {
	e := l.add(t)
	e.victim = true
	l.Protect(t.ID, exclusions)
	l.requeue(e, had)
}

// requeue asks for no less than the task had, even if the default share or the card has shrunk since.
func (l *Ledger) requeue(e *entry, had Grant) {
	e.waitingSince, e.Request.Fraction, e.had = time.Time{}, had.Fraction, had.Share
	l.queue = append(l.queue, e)
}

func (l *Ledger) resumeVictims(now time.Time) []Admission {
	var admitted []Admission
	for _, e := range l.victims {
		if e.waitingSince.IsZero() {
			continue
		}
		var short, closed bool
		for _, uuid := range e.grant.Cards {
			c := l.card(uuid)
			short, closed = short || !c.working() || c.room()+c.drift() < 0, closed || c.Problem != ""
		}
		switch had := e.grant; {
		case !short && !e.yielding:
			e.waitingSince = time.Time{}
			admitted = append(admitted, Admission{ID: e.ID, Grant: had})
		case closed || e.yielding || now.Sub(e.waitingSince) >= patience:
			l.unbook(e, now)
			l.requeue(e, had)
		}
	}
	return admitted
}

func (l *Ledger) excluded(c *card, e *entry, now time.Time) bool {
	for _, v := range l.victims {
		for _, x := range v.exclusions {
			if x.Name == e.Name && v != e && now.Before(x.Until) && slices.Contains(v.grant.Cards, c.UUID) {
				return true
			}
		}
	}
	return false
}

// Claims is what the bookings on a card mean for a task that is over its share.
type Claims struct {
	Booked size.MiB
	// Room is negative when memory that is booked is not really there. A loan counts only once it is used.
	Room size.MiB
	// Open is what a new task could get now.
	Open size.MiB
	// Lendable is what could be lent, once ended processes' memory is free.
	Lendable size.MiB
	// Loans are those that have been granted, by task.
	Loans map[model.Task]size.MiB
}

// Claims describes one card.
func (l *Ledger) Claims(uuid string) Claims {
	c := l.card(uuid)
	claims := Claims{Booked: c.booked, Room: c.roomBeside(0), Open: max(0, c.room()), Lendable: max(0, c.lendable())}
	for _, h := range c.holders {
		if loan := h.loans[c].size; loan > 0 {
			if claims.Loans == nil {
				claims.Loans = map[model.Task]size.MiB{}
			}
			claims.Loans[h.Task] = loan
		}
	}
	return claims
}
