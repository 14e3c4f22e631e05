package ledger

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// This file orders the queue, and keeps the owners' accounts that the order goes by.

// advance is charged at once for a booking, so that owners also take turns among starts in the same instant.
const advance = time.Minute

// Owner is whose use a task counts as. Each pool has accounts of its own.
type Owner struct {
	Pool      string `json:"pool"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Spare tasks have an account of their own, so that they never keep their owner's other tasks waiting.
	Spare bool `json:"spare,omitempty"`
}

// Use is an owner's recent use at one time, in MiB-seconds.
type Use struct {
	Owner
	Amount float64   `json:"mib_seconds"`
	At     time.Time `json:"at"`
}

type account struct {
	Use
	booked  size.MiB
	entries int
	// The rest hold for this pass. atLimit is true once one of its waiters has met max_per_owner: its later ones stay behind that one.
	pass    int
	atLimit bool
	// earmarked is what its waiters that have earmarked cards will book.
	// Its later ones must leave them that much of the limit, or they could keep them over it for ever.
	earmarked size.MiB
}

func (l *Ledger) account(o Owner) *account {
	if l.accounts[o] == nil {
		l.accounts[o] = &account{Use: Use{Owner: o}}
	}
	return l.accounts[o]
}

// openAccounts gives a new entry its accounts. A whole namespace's account has no Name.
func (l *Ledger) openAccounts(e *entry, o Owner) {
	e.account = l.account(o)
	if l.ByNamespace && o.Name != "" {
		e.account, e.member = l.account(Owner{Pool: o.Pool, Namespace: o.Namespace, Spare: o.Spare}), e.account
	}
	for _, a := range e.accounts() {
		a.entries++
	}
}

func (e *entry) accounts() []*account {
	if e.member == nil {
		return []*account{e.account}
	}
	return []*account{e.account, e.member}
}

// settle brings the account up to now. Use halves in each half-life, while bookings add to it.
func (a *account) settle(now time.Time, halfLife time.Duration) {
	if !a.At.IsZero() && now.After(a.At) {
		left := math.Exp2(-float64(now.Sub(a.At)) / float64(halfLife))
		a.Amount = a.Amount*left + float64(a.booked)*halfLife.Seconds()/math.Ln2*(1-left)
	}
	a.At = now
}

// Uses lists the accounts, for the next driver. It forgets those that have faded away.
func (l *Ledger) Uses(now time.Time) (uses []Use) {
	l.Trace("Uses", now)
	for owner, a := range l.accounts {
		if a.settle(now, l.HalfLife); a.entries == 0 && a.Amount < float64(size.GiB) {
			delete(l.accounts, owner)
		} else {
			uses = append(uses, a.Use)
		}
	}
	return uses
}

// RestoreUses takes over an earlier driver's accounts. Restored bookings are charged from then on.
func (l *Ledger) RestoreUses(uses []Use) {
	l.Trace("RestoreUses", uses)
	for _, u := range uses {
		l.account(u.Owner).Use = u
	}
}

// Rule is what puts one waiter before another, in order of precedence.
type Rule int

// The rules.
const (
	// ByArrival is the last resort.
	ByArrival Rule = iota
	// BySpare: a spare task goes after all others.
	BySpare
	// ByClaim: a victim, then a task for which memory was freed or kept, then a service that wakes.
	ByClaim
	ByPriority
	// ByLongWait: its owner has had no turn for a whole half-life.
	ByLongWait
	// ByDevice: Nomad has promised it the room.
	ByDevice
	ByUse
)

// place is a waiter's standing in one pass. Less goes first.
type place struct {
	spare, claim, promisedIn, priority, notOverdue, notDevice int
	use, memberUse                                            float64
}

func (l *Ledger) placeOf(e *entry, now, overdue time.Time) place {
	switch {
	case e.own != nil:
		return place{claim: -4} // it takes nothing that is the queue's to give
	case e.State == Rerunning:
		return place{claim: -3}
	case e.first || e.promised:
		return place{claim: -2, promisedIn: e.promisedIn * one(!e.first)} // or a later one could take the room that was made for an earlier one
	case e.Wakes || e.amongWakes:
		return place{claim: -1}
	case e.Arrived.Before(overdue) && e.ownersTurn.Before(overdue):
		// Or a row of new owners, or of devices, could keep it waiting for ever.
		return place{priority: -e.Priority}
	}
	return place{priority: -e.Priority, notOverdue: 1, notDevice: one(e.Request.Cards == nil), use: l.charged(e.account, now), memberUse: l.charged(e.member, now)}
}

// charged is the use that counts against an account's turn.
func (l *Ledger) charged(a *account, now time.Time) float64 {
	if a == nil {
		return 0
	}
	if now.After(a.At) {
		a.settle(now, l.HalfLife)
	}
	return a.Amount + float64(a.booked)*advance.Seconds()
}

// compare also says which rule decided.
func compare(p, q place) (int, Rule) {
	switch {
	case p.spare != q.spare:
		return p.spare - q.spare, BySpare
	case p.claim != q.claim || p.promisedIn != q.promisedIn:
		return cmp.Or(p.claim-q.claim, p.promisedIn-q.promisedIn), ByClaim
	case p.priority != q.priority:
		return p.priority - q.priority, ByPriority
	case p.notOverdue != q.notOverdue:
		return p.notOverdue - q.notOverdue, ByLongWait
	case p.notDevice != q.notDevice:
		return p.notDevice - q.notDevice, ByDevice
	case p.use != q.use || p.memberUse != q.memberUse:
		return cmp.Or(cmp.Compare(p.use, q.use), cmp.Compare(p.memberUse, q.memberUse)), ByUse
	}
	return 0, ByArrival
}

func byArrival(a, b *entry) int { return cmp.Or(a.Arrived.Compare(b.Arrived), cmp.Compare(a.ID, b.ID)) }

// inOrder lists the waiters that have not been considered in this pass, or with 0 all. It sorts only their places, which are few.
func (l *Ledger) inOrder(pass int) (line []*entry) {
	groups, overdue := map[place]*[]*entry{}, l.now.Add(-l.HalfLife)
	for _, e := range l.queue {
		if e.considered != pass || pass == 0 {
			e.place = l.placeOf(e, l.now, overdue)
			e.place.spare = one(e.Request.Spare)
			group := groups[e.place]
			if group == nil {
				group = new([]*entry)
				groups[e.place] = group
			}
			*group = append(*group, e)
		}
	}
	line = make([]*entry, 0, len(l.queue))
	for _, p := range slices.SortedFunc(maps.Keys(groups), func(p, q place) int { order, _ := compare(p, q); return order }) {
		line = append(line, *groups[p]...)
	}
	return line
}

// noteTurn tells the waiters of e's owner and priority that one of them has started. One that it overtook has had no turn.
func (l *Ledger) noteTurn(e *entry) {
	for _, w := range l.queue {
		if w.account == e.account && w.Priority == e.Priority && !w.Arrived.Before(e.Arrived) {
			w.ownersTurn = l.now
		}
	}
}
