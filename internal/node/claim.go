package node

import (
	"cmp"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nudge"
)

// This file is the one way from a tenant's record to the ledger, and from the ledger's orders back.

const (
	// stopSpread covers the time between the stops of one job's tasks, which Nomad sends one by one.
	stopSpread = 2 * time.Second
	// defaultKeep covers the time from Nomad's stop of a task to its start of the next.
	defaultKeep = 3 * time.Second
	// slowVictim is how long an offender stays away from a task that may yet fail of its burst.
	// Nomad can restart the offender sooner than the victim exits.
	slowVictim = 30 * time.Second
)

var claimStates = map[phase]ledger.State{pulling: ledger.Pulling, waiting: ledger.Waiting, rerunning: ledger.Rerunning, running: ledger.Running, asleep: ledger.Asleep}

// changeLedger also wakes the tasks that then have an order.
func (n *Node) changeLedger(change func(l *ledger.Ledger, now time.Time)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(n.ledger, time.Now())
	n.admit()
}

// admit needs n.mu.
func (n *Node) admit() {
	if !n.admitting {
		return
	}
	for _, id := range n.ledger.Admit(time.Now()) {
		nudge.Send(n.tenant(id).ordered)
		nudge.Send(n.queueChanged)
	}
}

// order is the ledger's for the task as it was last saved. The guard starts no task, and so has none yield.
func (t *Task) order() (o ledger.Order) {
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	if t.node.isGuard {
		return o
	}
	return t.node.ledger.Order(t.key)
}

// claim tells the ledger of a tenant as it was last saved, and reports whether that is news. It needs n.mu.
func (n *Node) claim(t *tenant) (changed bool) {
	v, now := t.saved.Load(), time.Now()
	if !v.wantsCard() {
		return false
	}
	for _, grant := range v.grants() {
		c := n.claimOf(t, v)
		if c.Grant = grant; t.driver != "" {
			c.ID, c.Role, c.Owner, c.Guest = guestClaim(t.key, grant), t.key, ledger.Owner{}, true
		}
		if v.Phase != ended {
			changed = n.ledger.Set(c, now) || changed
		} else if changed = true; n.ledger.End(c.ID, v.keepsShare(), now) {
			n.noteEnd(v, now)
		}
	}
	if changed && len(v.Job.Devices) > 0 {
		n.claimReservations(n.reserved)
	}
	return changed
}

func (n *Node) claimOf(t *tenant, v *state) ledger.Claim {
	j := &v.Job
	c := ledger.Claim{
		ID: t.key, Task: v.who(), Role: v.role(), Owner: ledger.Owner{Pool: j.Request.Pool, Namespace: v.Task.Namespace, Name: v.owner()},
		Arrived: v.Arrived, Request: j.Request, Priority: j.Priority, Preemptible: j.Preemptible, Sleeps: j.Sleep != nil, Lifespan: t.lifespan,
		State: claimStates[v.Phase], Attempt: v.Attempt, Since: v.Since,
		Auto: j.Auto, Wants: v.Wants, Needs: v.Needs, Refused: v.Refused, StarvedUntil: v.starvedUntil,
		Wakes: v.Phase == waiting && (v.Slept || v.wanted), Service: v.service, Yielding: v.Yield != nil, MadeWayFor: v.MadeWayFor, Exclusions: v.allExclusions(),
	}
	c.Owner.Spare = j.Request.Spare
	if v.MayPark {
		c.Request.Pinned = v.Grant.Cards
	}
	if v.Parked {
		// Its limiter has the old share.
		c.Auto, c.Wants, c.Needs, c.Refused, c.Grant.Fraction = false, 0, 0, false, 0
	}
	if j.Sleep != nil {
		c.Lifespan = ledger.Stays
	} else if v.Task.ParentID != "" || j.TimeLimit > 0 {
		c.Lifespan = ledger.Ends
	} else if t.lifespan == ledger.Unasked && n.noJobTypes {
		c.Lifespan = ledger.Unknown
	}
	learns := j.Auto && v.Attempt == 0
	switch {
	case v.Phase == pulling:
		c.Since = cmp.Or(v.pulledAt, v.Since)
	case v.Phase != running && (v.unreaped || n.isGuard || learns && !n.historyRead):
		c.State = ledger.Asleep // it cannot queue yet
	case learns:
		c.Wants, c.Needs = learnedShare(n.peaksOf(&v.record))
	}
	return c
}

// noteEnd follows the end of a holder. If Nomad stopped it, the job's waiters may be next, and must not start in the
// moment between. Those that learn their size follow what its run has shown. It needs n.mu.
func (n *Node) noteEnd(holder *state, now time.Time) {
	nudge.Send(n.queueChanged)
	for key, other := range n.tasks {
		// A parameterized job's children count as one job.
		if v := other.saved.Load(); v.Phase != ended && v.Task.Namespace == holder.Task.Namespace && v.usageJob() == holder.usageJob() {
			if holder.Stopping {
				n.ledger.Delay(key, now, stopSpread)
			}
			if v.Job.Auto {
				n.claim(&other.tenant)
			}
		}
	}
}

// keepsShare says for how long the share of a tenant that has ended is kept for its restart or replacement.
func (r *record) keepsShare() time.Duration {
	switch {
	case r.Order != nil:
		return 0
	case r.Stopping:
		return *cmp.Or(r.Job.Keep, new(defaultKeep))
	case r.Job.Keep != nil && (r.Exit.Code != 0 || r.Exit.Message != ""):
		return *r.Job.Keep
	}
	return 0
}

// allExclusions are those of its earlier attempts, and the offenders that have lately taken this one's memory.
func (r *record) allExclusions() (all []ledger.Exclusion) {
	for _, note := range r.Notes {
		until := note.Until.Add(slowVictim)
		if note.Until.IsZero() {
			until = note.From.Add(excludeFor)
		}
		for _, offender := range note.Offenders {
			all = append(all, ledger.Exclusion{Name: offender.Lineage(), Until: until})
		}
	}
	return append(all, r.Exclusions...)
}
