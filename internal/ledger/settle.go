package ledger

import (
	"slices"
	"time"
)

// This file holds the wait of a task that has its booking, but not yet the memory: a victim, or an heir.

// patience is how long such a task waits for its own cards before it takes
// any. It covers a stop and the 1.5 s that memory lingers, with time to spare.
const patience = 5 * time.Second

func (l *Ledger) settle(e *entry, now time.Time) {
	e.waitingSince, l.settling = now, append(without(l.settling, e), e)
}

// admitSettled starts those whose memory is free, and sends those that cannot have it to the head of the queue.
func (l *Ledger) admitSettled(now time.Time) (admitted []Admission) {
	for _, e := range slices.Clone(l.settling) {
		var short, closed bool
		for _, uuid := range e.grant.Cards {
			c := l.card(uuid)
			if closed = closed || c.Problem != ""; e.victim {
				short = short || !c.working() || c.room()+c.drift() < 0
			} else { // an heir is a new task, which overlooks neither a drain nor a desktop
				short, closed = short || !c.open() || c.room() < 0, closed || c.Drained
			}
		}
		switch had := e.grant; {
		case !short && !e.yielding:
			admitted = append(admitted, Admission{ID: e.ID, Grant: had})
		case !closed && !e.yielding && now.Sub(e.waitingSince) < patience:
			continue
		case e.victim:
			l.unbook(e, now)
			l.requeue(e, had)
		default:
			l.unbook(e, now)
			e.heir, l.queue = true, append(l.queue, e)
		}
		e.waitingSince, l.settling = time.Time{}, without(l.settling, e)
	}
	return admitted
}
