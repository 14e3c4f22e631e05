package ledger

import (
	"cmp"
	"slices"
	"time"
)

const (
	// amongWakesAfter is how long a task waits before it takes its turn among services that keep waking.
	amongWakesAfter = 10 * time.Second
	// handedOnWithin is how soon Nomad reserves the devices of a task that has ended for a job that was blocked.
	handedOnWithin = 2 * time.Second
)

// Admit grants every share that can be granted now, in the queue's order, and decides who yields.
// It returns the claims that have a new order. Call it after any change, and now and then as time passes.
func (l *Ledger) Admit(now time.Time) (ordered []string) {
	l.Trace("Admit", now)
	if l.pass, l.now = l.pass+1, now; l.pass == 1 {
		l.keepPromises()
	}
	for _, c := range l.cards {
		if c.earmarkedBy == nil {
			c.stalledSince = now
		}
		c.earmarkedBy = nil
	}
	l.survey()
	l.handOver()
	l.relieve()
	l.markBehindWaiters()
	for line := l.inOrder(l.pass); len(line) > 0; {
		e := line[0]
		if e.considered, line = l.pass, line[1:]; l.consider(e) {
			line = l.inOrder(l.pass)
		}
	}
	ordered, l.ordered = l.ordered, nil
	return ordered
}

// keepPromises puts the waiters first again for which tasks yielded before a restart.
func (l *Ledger) keepPromises() {
	for _, yielder := range l.entries {
		for i := 0; yielder.MadeWayFor.Alloc != "" && i < len(l.queue); i++ {
			// Not as promised, which would lapse while the cards have yet to be read.
			l.queue[i].first = l.queue[i].first || l.queue[i].Task == yielder.MadeWayFor
		}
	}
}

// consider books a waiter's share, or else does what it can to get it one. It reports whether the queue has changed.
func (l *Ledger) consider(e *entry) bool {
	if e.Refused && e.chosen() && l.cannotFit(e) {
		return true
	}
	// Most of a long queue finds each card earmarked.
	mayHave := func(c *card) bool { return (c.earmarkedBy == nil || c.earmarkedBy.Wakes) && e.mayUse(c) }
	if !slices.ContainsFunc(l.cards, mayHave) && l.pools[e.Request.Pool].MaxPerOwner == 0 {
		e.earmarks, e.promised, e.amongWakes = nil, false, false
		return false
	}
	d, wasLimited := l.demand(e), e.limited
	if e.limited = e.own == nil && l.overLimit(e, d); e.limited {
		e.earmarks = nil
		return false
	}
	if wasLimited && e.Request.Cards != nil && !e.Request.Spare {
		// Nomad does not count its devices, and may be giving the room to a task that cannot wait.
		e.notBefore = l.now.Add(handedOnWithin)
	}
	lacks, fitting := l.lacks[:0], 0
	for _, c := range l.cards {
		if mayHave(c) && min(d.of(c.Usable-shrinkLimit), cmp.Or(d.floor, c.Usable))-Drift <= c.Usable-c.forGood {
			lacks = append(lacks, l.lack(e, d, c))
			fitting += one(lacks[len(lacks)-1].admits())
		}
	}
	l.lacks, e.amongWakes = lacks, l.joinsWakes(e, lacks)
	switch delayed := l.now.Before(e.notBefore); {
	case fitting >= e.Request.Count && !delayed:
		l.start(e, d, slices.DeleteFunc(lacks, func(k lack) bool { return !k.admits() }))
		return true
	case e.own != nil:
		e.earmarks = nil
		return false
	case !delayed && l.makeWay(e, lacks):
		// A kept share gives way at once.
		if slices.ContainsFunc(lacks, func(k lack) bool { return k.short == KeptShare && l.lack(e, d, k.card).short == none }) {
			return l.consider(e)
		}
		e.mark()
	default:
		l.earmark(e, lacks)
	}
	l.earmarkLimit(e, d)
	return false
}

// joinsWakes reports whether only services keep the waiter out, and have for long. Wakes go first, and there may always be one.
func (l *Ledger) joinsWakes(e *entry, lacks []lack) bool {
	cards := 0
	for i := 0; i < len(lacks) && l.now.Sub(e.Since) >= amongWakesAfter; i++ {
		k, w := &lacks[i], lacks[i].earmarkedBy
		inTurn := k.bar == none && (e.amongWakes || k.short == none) || k.bar == Behind && (!k.pushesOut(w, e, w.Grant.Share+k.share) || k.staysBeside(w))
		cards += one(inTurn && k.needs <= k.share && k.share <= k.roomBeside(neverSleeps))
	}
	return cards >= e.Request.Count
}

// staysBeside reports whether a waiter fits now, and its going would not help this wake.
func (k *lack) staysBeside(wake *entry) bool {
	room := k.roomBeside(anyTenant)
	if room < wake.Grant.Share {
		room = k.roomBeside(neverSleeps)
	}
	return k.short == none && wake.Grant.Share+k.share <= room
}

func (l *Ledger) start(e *entry, d demand, fitting []lack) {
	g := e.booking
	if e.own != e {
		g = l.place(e, d, fitting)
	}
	if e.own != nil {
		l.letGo(e.own)
	}
	l.book(e, g, l.now)
	l.give(e, Order{Verb: Start, Grant: g, Cut: e.chosen() && !g.Whole && g.Share < min(e.Wants, g.Limit)})
	l.noteTurn(e)
	l.survey()
}

func (l *Ledger) place(e *entry, d demand, fitting []lack) Grant {
	spread := 1 - 2*one(l.pools[e.Request.Pool].Placement == "pack")
	standsIn := func(k lack) int { return one(slices.Contains(e.Request.StandIns, k.UUID)) }
	slices.SortStableFunc(fitting, func(a, b lack) int {
		return cmp.Or(standsIn(a)-standsIn(b), one(a.intrudes)-one(b.intrudes), spread*cmp.Compare(b.left+b.needs, a.left+a.needs))
	})
	fitting = fitting[:e.Request.Count]

	g := Grant{Share: fitting[0].share, Limit: e.Request.Max, Fraction: d.fraction, Whole: true}
	for _, k := range fitting {
		g.Cards, g.Share, g.Limit = append(g.Cards, k.UUID), min(g.Share, k.share), min(g.Limit, k.Usable)
	}
	for _, k := range fitting {
		g.Whole = g.Whole && (k.Exclusive || g.Share >= k.empty())
	}
	if g.Limit = max(g.Limit, g.Share); g.Whole {
		g.Limit = g.Share // what a desktop has is not to be borrowed
	}
	return g
}
