package ledger

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// A service that sleeps has a home: the cards on which it can always wake. On
// each card, the shares that no wake can move, plus the largest sleeper's, never pass what it has.

// Service is what decides whether an awake service may be asked to sleep.
type Service struct {
	// IdleSince is zero while it is busy.
	IdleSince time.Time
	// TurnEnds is when a busy one must make way for another's wake. It is zero while it starts.
	TurnEnds time.Time
}

// SetService records the latest of an awake service.
func (l *Ledger) SetService(id string, s Service) {
	if e := l.entries[id]; e != nil {
		e.service = s
	}
}

// Sleep frees a service's share or ends its wait. It keeps its home.
func (l *Ledger) Sleep(id string, now time.Time) {
	e := l.entries[id]
	l.unbook(e, now)
	l.queue, l.victims = without(l.queue, e), without(l.victims, e)
	e.victim, e.heir, e.promised = false, false, false
}

// Wake queues a sleeping service for the share that it had.
func (l *Ledger) Wake(id string, now time.Time) {
	e := l.entries[id]
	e.Arrived = now
	l.requeue(e, e.home)
}

// RestoreAsleep gives a service the home that it had before a restart.
func (l *Ledger) RestoreAsleep(t Ticket, home Grant) { l.moveHome(l.add(t), home) }

// Sleepers lists the services that have their home on a card, and no booking.
func (l *Ledger) Sleepers(uuid string) (asleep []Holding) {
	for _, e := range l.card(uuid).sleepers {
		if e.grant.Cards == nil && e.keptUntil.IsZero() {
			asleep = append(asleep, Holding{e.ID, e.home.Share})
		}
	}
	return asleep
}

func (l *Ledger) moveHome(e *entry, home Grant) {
	for _, uuid := range e.home.Cards {
		l.card(uuid).sleepers = without(l.card(uuid).sleepers, e)
	}
	e.home = home
	for _, uuid := range home.Cards {
		l.card(uuid).sleepers = append(l.card(uuid).sleepers, e)
	}
}

// wakes gives the largest share and the lowest priority among a card's sleepers.
func (c *card) wakes() (largest size.MiB, lowest int) {
	lowest = math.MaxInt
	for _, s := range c.sleepers {
		largest, lowest = max(largest, s.home.Share), min(lowest, s.Priority)
	}
	return largest, lowest
}

// fixed reports whether the task would stay when a service of this priority wakes.
func (e *entry) fixed(priority int) bool {
	return !e.Sleeps && (!e.Preemptible || e.Priority >= priority)
}

// spare is what a task must leave of the card, even when it is alone there.
func (c *card) spare(e *entry) size.MiB {
	if largest, lowest := c.wakes(); e.fixed(lowest) {
		return largest
	}
	return 0
}

// MostBesideSleepers is the largest share that a holder could have on its cards, and still let their sleepers wake.
func (l *Ledger) MostBesideSleepers(id string) size.MiB {
	most, e := size.MiB(math.MaxInt64), l.entries[id]
	for _, uuid := range e.grant.Cards {
		if c := l.card(uuid); c.spare(e) > 0 {
			most = min(most, c.Usable-c.spill(c.Steady)-c.spare(e))
		}
	}
	return most
}

// wakeLack is how much of the fixed shares must go for every sleeper to be able to wake, with e on the card too.
func (c *card) wakeLack(e *entry, d demand) size.MiB {
	if len(c.sleepers) == 0 && !e.Sleeps {
		return 0
	}
	largest, lowest := c.wakes()
	var fixed size.MiB
	switch {
	case e.Sleeps && !slices.Contains(c.sleepers, e):
		largest, lowest = max(largest, c.share(d)), min(lowest, e.Priority)
	case e.fixed(lowest):
		fixed = c.share(d)
	default:
		return 0
	}
	for _, h := range c.holders {
		if h.fixed(lowest) {
			fixed += h.grant.Share
		}
	}
	if c.Exclusive {
		return fixed
	}
	return min(fixed, max(0, fixed+largest-c.Usable+c.spill(c.Steady)))
}

// startAsleep finds a home for a new service for which there is no room now.
func (l *Ledger) startAsleep(e *entry, d demand, homes []*card, now time.Time) bool {
	for _, c := range l.cards {
		if l.available(c, e, now) && c.fitsWhenEmpty(d) && c.wakeLack(e, d) == 0 {
			homes = append(homes, c)
		}
	}
	if len(homes) < e.Request.Count {
		return false
	}
	slices.SortStableFunc(homes, func(a, b *card) int { return cmp.Compare(len(a.sleepers), len(b.sleepers)) })
	l.moveHome(e, l.place(e, d, homes[:e.Request.Count]))
	return true
}
