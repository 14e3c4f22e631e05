package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// earmarkPeriod is how long a waiter keeps a card from others while holders that
// may be services stay on it. It doubles at each lapse, so tasks that are not known
// to end are outwaited in the end, while a service costs the tasks behind one period.
const earmarkPeriod = time.Minute

// earmark keeps later waiters off the cards that e will run on, if there are enough that would fit it.
func (l *Ledger) earmark(e *entry, lacks []lack) {
	lacks = slices.DeleteFunc(lacks, func(k lack) bool {
		// A reservation may be for a task that never comes, and keeps no task with a size out. A task that loses its loan again and again, or finds no gap for it, may never finish.
		return k.bar != none && (k.bar != Sleepers || k.earmarkedBy != nil) || k.short == Reservation || k.needs > k.share && (e.Attempt >= borrowingTries || e.lapses > 0) ||
			max(k.needs, k.share+k.sleepersRoom(e)-k.drift()) > k.empty() || !l.worthWaitingFor(e, k)
	})
	if len(lacks) < e.Request.Count || e.behindWaiters == l.pass {
		e.earmarks = e.earmarks[:0]
		return
	}
	slices.SortStableFunc(lacks, e.byNearness)
	e.earmarks = e.earmarks[:0]
	for _, k := range lacks[:e.Request.Count] {
		e.earmarks = append(e.earmarks, k.card)
	}
	e.mark()
}

func (e *entry) mark() {
	for _, c := range e.earmarks {
		c.earmarkedBy = e
	}
}

// byNearness puts the cards first on which e will start soonest. Earmarks stay put: one that chased the emptiest card would never see it drain.
func (e *entry) byNearness(a, b lack) int {
	return cmp.Or(one(slices.Contains(e.earmarks, b.card))-one(slices.Contains(e.earmarks, a.card)),
		b.obstacle().softness()-a.obstacle().softness(), cmp.Compare(b.left, a.left))
}

// worthWaitingFor gives up on a card whose holders are services, or look like them. The time
// is the card's and not the waiter's, or a row of waiters would each stall it in turn.
func (l *Ledger) worthWaitingFor(e *entry, k lack) bool {
	if k.withSleepers(e) > k.room(func(h *hold) bool { return l.stays(h, e) && h.Lifespan == Stays }) {
		return false
	}
	if serial, lapsed := e.lapsed[k.card]; lapsed && l.servicesKeepOut(e, k, serial) {
		return false
	}
	// Twenty doublings are two years, and far from overflow.
	if l.now.Sub(k.stalledSince) < earmarkPeriod<<min(e.lapses, 20) || k.admits() || !l.servicesKeepOut(e, k, l.serial) {
		return true
	}
	if e.lapsed == nil {
		e.lapsed = map[*card]int{}
	}
	e.lapsed[k.card] = l.serial
	e.lapses++
	return false
}

// servicesKeepOut reports whether the holders up to this serial that may never end leave too little for e.
// A batch job's task is one of those while another of its allocation waits, as it may be a sidecar.
func (l *Ledger) servicesKeepOut(e *entry, k lack, serial int) bool {
	room := k.room(func(h *hold) bool {
		return h.kind == Foreign || (h.isShare() || h.kind == Excess) && h.serial <= serial && (h.Lifespan != Ends || l.unfinished[h.Task.Alloc])
	})
	return room < k.empty() && room < k.withSleepers(e)
}

// withSleepers is the room that e needs, with what it must leave for a wake.
func (k *lack) withSleepers(e *entry) size.MiB { return max(k.needs, k.share+k.sleepersRoom(e)) }
