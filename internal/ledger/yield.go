package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// This file says to whom a hold gives way. Only a task that asked for it ever yields.

const (
	// IdleAfter keeps the gap between two requests of one client from counting as idleness.
	IdleAfter = time.Second
	// borrowingTries is how many attempts a task that must borrow gets before it stops holding others up. It may lose its loan each time.
	borrowingTries = 3
	// headroom is what idle services leave free for a foreign program, for growsFor after it has grown.
	headroom, growsFor = 2 * size.GiB, 3 * time.Second
	// trendOver is the notice that they get of steady growth, as a server can take seconds to exit.
	trendOver = 2 * time.Second
)

// Cause is why a task yields.
type Cause int

// The causes. A waiter asks holders in this order. Their numbers are in tasks' records.
const (
	Idle     Cause = 0
	Loan     Cause = 1
	Priority Cause = 2
	// Turn: a busy service has had its turn, and another is wanted.
	Turn Cause = 3
	// Wake: a preemptible task has the room of a service of its own priority.
	Wake Cause = 4
	// Outsider: a foreign program is running out of memory.
	Outsider Cause = 5
	// Stalemate: two borrowers each wait for the other's loan.
	Stalemate Cause = 6
	// Asked: the operator has asked a service to sleep. The ledger never gives this one.
	Asked Cause = 7
)

// offer is a holder that may be asked to yield.
type offer struct {
	*entry
	cause Cause
	// loan is what it has beyond its share.
	loan size.MiB
	// givesShare is false for a borrower whose share is guaranteed: its going helps only against its loan.
	givesShare bool
}

func preempts(waiter, holder *entry) bool {
	return holder.Preemptible && holder.rank() < waiter.rank()
}

// pushesOut reports whether a task would yield to a service that wakes. One of the same priority does
// only if the service's share, and the task's unless it holds that, would not fit with all other services asleep.
func (c *card) pushesOut(service, task *entry, shares size.MiB) bool {
	return preempts(service, task) ||
		task.Preemptible && !task.Sleeps && task.rank() == service.rank() && shares > c.roomBeside(neverSleeps)
}

func (l *Ledger) isIdle(h *entry) bool {
	since := h.Service.IdleSince
	if h.State == Kept {
		since = h.Since
	}
	return h.Sleeps && !since.IsZero() && l.now.Sub(since) >= IdleAfter
}

// loanOf is what a borrower can be asked to yield for.
func (l *Ledger) loanOf(h *entry, c *card) size.MiB {
	return c.yieldsFor(h, l.now) * size.MiB(one(h.booking.Limit > h.booking.Share))
}

// givesWay says whether a holder yields to the waiter. A kept share does as its task would have.
func (l *Ledger) givesWay(h, e *entry, k *lack) (o offer, does bool) {
	o, s := offer{entry: h, loan: l.loanOf(h, k.card), givesShare: true}, &h.Service
	// A task that has just given up its loan for a batch task would only take turns with it.
	recalls := o.loan > 0 && (!e.Refused || h.Task != e.MadeWayFor || h.Lifespan == Stays)
	switch {
	case k.needs > k.share && (!preempts(e, h) || e.Attempt >= borrowingTries):
		// No share is given up so that the waiter can borrow. A loan goes only to a higher priority, to a batch task from a service, or else to the older task, so none take turns for ever.
		o.cause, o.givesShare = Loan, false
		return o, recalls && cmp.Or(h.rank()-e.rank(), one(e.Lifespan == Stays)-one(h.Lifespan == Stays), byArrival(e, h)) < 0
	// A service that could push the waiter out again would take turns with it for ever.
	case l.isIdle(h) && (e.Sleeps || !k.pushesOut(h, e, h.booking.Share+k.share)):
		o.cause = Idle
	case recalls:
		o.cause, o.givesShare = Loan, preempts(e, h) || e.Sleeps && k.pushesOut(e, h, k.share)
	case preempts(e, h):
		o.cause = Priority
	case e.Request.Spare && !h.Request.Spare:
		return o, false
	case h.Sleeps && (e.Sleeps || e.amongWakes) && (e.Wakes || !s.Unasked) && !s.TurnEnds.IsZero() && !l.now.Before(s.TurnEnds):
		o.cause = Turn
	case e.Sleeps && k.pushesOut(e, h, k.share):
		o.cause = Wake
	default:
		return o, false
	}
	return o, true
}

// sooner orders offers: kept shares; idle services, longest idle first; the largest loans; the lowest priority, youngest first; busy services.
func sooner(a, b offer) int {
	if order := cmp.Or(one(a.State == Running)-one(b.State == Running), cmp.Compare(a.cause, b.cause)); order != 0 {
		return order
	}
	switch a.cause {
	case Idle, Outsider:
		return a.Service.IdleSince.Compare(b.Service.IdleSince)
	case Loan:
		return cmp.Compare(b.loan, a.loan)
	case Turn:
		return a.Service.TurnEnds.Compare(b.Service.TurnEnds)
	}
	return cmp.Or(cmp.Compare(a.rank(), b.rank()), b.Since.Compare(a.Since))
}

// isAmong reports whether the hold goes with one of the offers. On paper, a borrower's guaranteed share stays.
func (h *hold) isAmong(offers []offer, onPaper bool) bool {
	return slices.ContainsFunc(offers, func(o offer) bool { return o.entry == h.entry && (o.givesShare || !onPaper) })
}

// fitsWithout reports whether the waiter could start once these holders have gone, and all that is leaving already.
func (k *lack) fitsWithout(e *entry, offers []offer) bool {
	stays := func(h *hold, onPaper bool) bool {
		return e.counts(h) && h.kind != Yielders && h.kind != Settling && (!onPaper || h.kind != Excess) && !h.isAmong(offers, onPaper)
	}
	return k.needs <= k.room(func(h *hold) bool { return stays(h, false) }) && k.needs <= k.room(func(h *hold) bool { return stays(h, true) })
}

func (l *Ledger) offersTo(e *entry, k *lack) (offers []offer) {
	for i := range k.holds {
		// One that has yet to take its grant is asked once it has.
		if h := &k.holds[i]; h.isShare() && (h.Sleeps || h.Preemptible || h.booking.Limit > h.booking.Share) && h.order.Verb == 0 {
			if o, does := l.givesWay(h.entry, e, k); does {
				offers = append(offers, o)
			}
		}
	}
	return offers
}

// whoYields picks no more holders than it takes, and none unless that lets the waiter start.
func (l *Ledger) whoYields(e *entry, k *lack) []offer {
	// A new driver may take a dead task's memory for a foreign program's. Nobody yields for that.
	if k.spill(k.Steady) > 0 && l.now.Sub(k.watchedSince) < model.LongestLinger {
		return nil
	}
	offers := l.offersTo(e, k)
	if offers == nil || !k.fitsWithout(e, offers) {
		return nil
	}
	slices.SortStableFunc(offers, sooner)
	offers = fewest(offers, func(rest []offer) bool { return k.fitsWithout(e, rest) })
	// A task that is preempted only for the waiter's loan would come back, and recall it.
	forShare := *k
	forShare.needs = min(k.needs, k.share)
	for i, o := range offers {
		if o.cause == Priority && forShare.fitsWithout(e, slices.Concat(offers[:i], offers[i+1:])) {
			return nil
		}
	}
	return offers
}

// fewest drops each offer, from the last to be asked to the first, if the rest are enough.
func fewest(offers []offer, enough func([]offer) bool) []offer {
	for i := len(offers) - 1; i >= 0; i-- {
		if rest := slices.Concat(offers[:i], offers[i+1:]); enough(rest) {
			offers = rest
		}
	}
	return offers
}

// plan is a card that a waiter can have, and who must yield for that.
type plan struct {
	lack
	offers []offer
}

// cost is lower for a plan that is under way, then for gentler causes, then for fewer tasks.
func (p plan) cost() (cost int) {
	for _, o := range p.offers {
		cost = max(cost, one(o.State == Running)*int(o.cause+1)<<16)
	}
	return cost + len(p.offers)
}

// makeWay has tasks yield if that lets the waiter start, and chooses their cards as its earmarks.
func (l *Ledger) makeWay(e *entry, lacks []lack) bool {
	var plans []plan
	for i := range lacks {
		switch k := &lacks[i]; {
		case k.watchedSince.IsZero() && k.Problem == "" && !k.Drained:
			return false // it is about to be read, and may have room, or tasks that yield already
		case k.bar != none || k.short == Foreign:
		case k.short.softness() >= Yielders.softness():
			plans = append(plans, plan{lack: *k})
		default:
			if offers := l.whoYields(e, k); offers != nil {
				plans = append(plans, plan{*k, offers})
			}
		}
	}
	if len(plans) < e.Request.Count {
		e.promised = false
		return false
	}
	slices.SortStableFunc(plans, func(a, b plan) int { return cmp.Or(cmp.Compare(a.cost(), b.cost()), e.byNearness(a.lack, b.lack)) })
	plans = plans[:e.Request.Count]
	if !e.promised {
		e.promisedIn = l.pass
	}
	// A waiter that must borrow the room of a service which is falling asleep does not go before the next wake.
	if e.promised = e.promised || slices.ContainsFunc(plans, func(p plan) bool { return p.offers != nil || p.short == Yielders && p.needs <= p.share }); !e.promised {
		return false
	}
	e.earmarks = e.earmarks[:0]
	for _, p := range plans {
		e.earmarks = append(e.earmarks, p.card)
		for _, o := range p.offers {
			l.ask(o, e.Task)
		}
	}
	return true
}

// Promised reports whether a waiter is one that holders are making way for.
func (l *Ledger) Promised(id string) bool {
	e := l.entries[id]
	return e != nil && e.waits() && e.promised
}

// ask has a holder yield. It may be on several of the waiter's cards.
func (l *Ledger) ask(o offer, waiter model.Task) {
	switch {
	case o.State == Kept && o.Sleeps:
		l.unbook(o.entry, l.now)
		o.State = KeptAsleep
	case o.State != Running:
		l.letGo(o.entry)
	case !o.yielding():
		l.give(o.entry, Order{Verb: Yield, Cause: o.cause, For: waiter})
	}
	l.survey()
}

// relieve has holders yield for those that cannot queue: a task of another driver, a foreign program, and a borrower that runs.
func (l *Ledger) relieve() {
	for _, c := range l.cards {
		l.clearSpares(c)
		var loans, idle, starved []offer
		var leaving size.MiB
		for _, h := range c.holders {
			loan := l.loanOf(h, c)
			switch {
			case h.State != Running:
			case h.yielding():
				leaving += h.booking.Share + loan
			case l.isIdle(h):
				idle = append(idle, offer{entry: h, cause: Outsider})
			case l.now.Before(h.StarvedUntil):
				starved = append(starved, offer{entry: h, cause: Stalemate, loan: loan})
			}
			if loan > 0 && h.State == Running && !h.yielding() {
				loans = append(loans, offer{entry: h, cause: Loan, loan: loan})
			}
		}
		slices.SortStableFunc(loans, sooner)
		for _, o := range loans {
			if slices.ContainsFunc(c.holders, func(h *entry) bool { return h.State == Reserved && h.Attempt == 0 }) && c.roomForReservations() < 0 {
				l.ask(o, model.Task{})
			}
		}
		if slices.SortStableFunc(idle, sooner); l.now.Sub(c.grewAt) < growsFor {
			short := max(headroom+c.trend()-(c.Usable+c.reserved-c.used)-c.Lingering, -c.roomBeside(anyTenant)+leaving) - leaving
			for i := 0; i < len(idle) && short > 0; i++ {
				short -= idle[i].booking.Share
				l.ask(idle[i], model.Task{})
			}
		}
		slices.SortStableFunc(starved, sooner)
		if i := slices.IndexFunc(starved, func(o offer) bool { return o.loan > 0 }); i >= 0 && len(starved) > 1 && leaving == 0 {
			l.ask(starved[i], starved[(i+1)%len(starved)].Task)
		}
	}
}

// roomForReservations is what they will leave. A kept share is left out, as it is most likely kept for that very task.
// So is the reservation of a task that has run, which keeps new loans away but may never be used again.
func (c *card) roomForReservations() size.MiB {
	return c.room(func(h *hold) bool {
		return h.kind != Yielders && h.kind != Settling && h.kind != KeptShare && (h.kind != Reservation || h.Attempt == 0)
	})
}

// MakingWay reports whether a reservation lacks the memory of borrowers or spare tasks that yield, or of tasks that have ended.
// It does not wait for memory whose share is kept, which might lapse meanwhile.
func (l *Ledger) MakingWay(id string) bool {
	l.Trace("MakingWay", id) // it remembers that there was something to wait for
	e := l.entries[id]
	if e == nil {
		return false
	}
	c := l.card(e.Grant.Cards[0])
	kept := c.Usable - c.room(func(h *hold) bool { return h.kind == KeptShare })
	// Spare tasks stay if the room of any other that yields is enough, so that room is waited for too.
	hasSpare := slices.ContainsFunc(c.holders, func(h *entry) bool { return h.Request.Spare && h.State != Reserved })
	e.promised = e.promised || c.working() && c.Lingering > kept || slices.ContainsFunc(c.holds, func(h hold) bool { return h.kind == Yielders && (h.outside || hasSpare) })
	inUse := func(h *hold) bool { return h.kind != KeptShare && (h.kind != Reservation || h.Attempt == 0) }
	return e.promised && c.room(inUse) < min(0, c.roomForReservations()-Drift)
}
