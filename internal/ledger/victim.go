package ledger

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	// patience is how long a victim waits for its own cards before it takes
	// any. It covers a stop and the 1.5 s that memory lingers, with time to spare.
	patience = 5 * time.Second

	// BarFor is the longest that an offender is kept off its victim's card.
	BarFor = 10 * time.Minute
)

// Bar keeps an offender that Nomad restarts away from its victim's rerun.
type Bar struct {
	Lineage string    `json:"lineage"`
	Until   time.Time `json:"until"`
}

// Protect keeps the bar's lineage off the holder's cards.
func (l *Ledger) Protect(id string, bar Bar) {
	e := l.entries[id]
	e.bar = bar
	l.victims = append(without(l.victims, e), e)
}

// Rerun pauses a holder that a neighbour ran out of memory. It keeps its
// booking, and Admit grants it again once the memory is really there.
func (l *Ledger) Rerun(id string, bar Bar, now time.Time) {
	l.Protect(id, bar)
	l.entries[id].victim, l.entries[id].pausedAt = true, now
}

// EnqueueVictim puts a victim that was waiting before a restart at the head of the queue.
func (l *Ledger) EnqueueVictim(t Ticket, bar Bar) {
	e := &entry{Ticket: t, victim: true}
	l.entries[t.ID] = e
	l.Protect(t.ID, bar)
	l.wait(e)
}

func (l *Ledger) resumeVictims(now time.Time) []Admission {
	var admitted []Admission
	for _, e := range l.victims {
		if e.pausedAt.IsZero() {
			continue
		}
		short := slices.ContainsFunc(e.grant.Cards, func(uuid string) bool {
			c := l.card(uuid)
			return !c.working() || c.room() < 0
		})
		switch {
		case !short:
			e.pausedAt = time.Time{}
			admitted = append(admitted, Admission{e.ID, e.grant})
		case now.Sub(e.pausedAt) >= patience:
			// A default share that has since been lowered would be too small for it.
			e.pausedAt, e.Request.Fraction = time.Time{}, e.grant.Fraction
			l.unbook(e, now)
			l.wait(e)
		}
	}
	return admitted
}

func (l *Ledger) barred(c *card, e *entry, now time.Time) bool {
	for _, v := range l.victims {
		if v.bar.Lineage == e.Lineage && v != e && now.Before(v.bar.Until) && slices.Contains(v.grant.Cards, c.UUID) {
			return true
		}
	}
	return false
}

// Claims is what the bookings on a card mean for a task that is over its share.
type Claims struct {
	Booked size.MiB
	// Room is negative when memory that is booked is not really there.
	Room size.MiB
	// Wanted is how much excess must go for a victim to rerun, when nothing else holds it up.
	Wanted size.MiB
}

// Claims describes one card.
func (l *Ledger) Claims(uuid string) Claims {
	c := l.card(uuid)
	claims := Claims{Booked: c.booked, Room: c.room()}
	if e := c.earmarkedBy; e != nil && e.victim && l.entries[e.ID] == e {
		d := l.demand(&e.Request)
		otherObstacle := slices.ContainsFunc(e.earmarks, func(marked *card) bool {
			withoutExcess := *marked
			withoutExcess.Excess = 0
			return marked.Lingering > 0 || !withoutExcess.fits(d)
		})
		if !otherObstacle {
			claims.Wanted = max(0, c.share(d)-c.room())
		}
	}
	return claims
}
