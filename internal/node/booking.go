package node

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// stopSpread covers the time between the stops of one job's tasks, which Nomad sends one by one.
	stopSpread = 2 * time.Second
	// defaultKeep covers the time from Nomad's stop of a task to its start of the next.
	defaultKeep = 3 * time.Second
	// slowVictim is how long an offender stays away from a task that may yet fail of its burst.
	// Nomad can restart the offender sooner than the victim exits.
	slowVictim = 30 * time.Second
)

// changeLedger also wakes the tasks that can then start.
func (n *Node) changeLedger(change func(l *ledger.Ledger, now time.Time)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(n.ledger, time.Now())
	n.admit()
}

// admit never blocks: a task has at most one grant and one order to yield outstanding. The caller holds n.mu.
func (n *Node) admit() {
	for _, a := range n.ledger.Admit(time.Now()) {
		n.tasks[a.ID].granted <- a
		nudge.Send(n.queueChanged)
	}
	for _, y := range n.ledger.TakeYields() {
		n.tasks[y.ID].yields <- y
	}
}

// release ends a task's wait or frees its share. If Nomad stopped a holder, the
// job's waiters may be next, and must not start in the moment between.
func (n *Node) release(t *Task) {
	harmed := slices.DeleteFunc(n.allTasks(), func(other *Task) bool {
		watch := other.view.Load().watch
		return t.Exit.Code == 0 || other == t || watch == nil || !watch.LostMemoryTo(t.who())
	})
	n.changeLedger(func(l *ledger.Ledger, now time.Time) {
		for _, other := range harmed {
			l.ProtectAlso(other.key, ledger.Exclusion{Name: nameOf(t.who()), Until: now.Add(slowVictim)})
		}
		if t.stopped.Err() != nil && l.Holds(t.key) {
			for key, other := range n.tasks {
				if sameJob(&t.record, &other.view.Load().record) {
					l.Delay(key, now, stopSpread)
				}
			}
		}
		if keep := t.keepsShare(); keep > 0 {
			l.Keep(t.key, now.Add(keep), now)
		} else {
			l.Remove(t.key, now)
		}
		n.relearn(&t.record)
		nudge.Send(n.queueChanged)
	})
}

// keepsShare says for how long the share of a task that has ended is kept for its restart or replacement.
func (t *Task) keepsShare() time.Duration {
	switch {
	case t.Order != nil:
		return 0
	case t.Stopping:
		return *cmp.Or(t.Job.Keep, new(defaultKeep))
	case t.Job.Keep != nil && (t.Exit.Code != 0 || t.Exit.Message != ""):
		return *t.Job.Keep
	}
	return 0
}

// recentOffenders makes up, after a restart, for the exclusions that release gave this task.
func (r *record) recentOffenders() (all []ledger.Exclusion) {
	for _, note := range r.Notes {
		for _, offender := range note.Offenders {
			all = append(all, ledger.Exclusion{Name: nameOf(offender), Until: cmp.Or(note.Until, time.Now()).Add(slowVictim)})
		}
	}
	return all
}

// sameJob counts a parameterized job's children as one job.
func sameJob(a, b *record) bool {
	return a.Task.Namespace == b.Task.Namespace && a.usageJob() == b.usageJob()
}

// errCardsMissing means that a task must wait to learn whether the node can meet its request.
var errCardsMissing = errors.New("some cards have not answered")

// fit refuses a request that this node can never meet. With clamp it cuts the
// request down instead, and says how.
func (n *Node) fit(j Job) (ledger.Request, string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r, layout := j.Request, n.layout.Load()
	if _, err := model.FindPool(layout.Pools, r.Pool); err != nil && r.Count > 0 && r.Cards == nil {
		return r, "", err
	}
	fitted, clamped, err := n.fitKnownCards(j)
	if err != nil && layout.MayGrow(r.Pool) {
		return r, "", errCardsMissing
	}
	if layout.Provisional && r.Count > 0 {
		err = errCardsMissing // the cards that it fits may never come
	}
	return fitted, clamped, err
}

// fitKnownCards needs n.mu.
func (n *Node) fitKnownCards(j Job) (r ledger.Request, clamped string, err error) {
	r = j.Request
	if r.Cards != nil && len(r.Cards) < r.Count && len(n.ledger.Sizes(r)) >= len(r.Cards) {
		if r.Spares, err = n.sparesFor(j); err != nil {
			return r, "", err
		}
	}
	sizes := n.ledger.Sizes(r)
	switch {
	case r.Count == 0:
		return r, "", nil
	case len(n.layout.Load().Cards) == 0:
		return r, "", errNoCards(n.layout.Load().Notes)
	case r.Cards != nil && len(sizes) < r.Count:
		return r, "", errDeviceGone
	case len(sizes) == 0:
		return r, "", errEmptyPool(r.Pool, n.layout.Load().Pools)
	}
	r.Count = min(r.Count, len(sizes))
	if card := sizes[r.Count-1]; j.BooksMax {
		if r.Max > r.Memory+size.MiB(r.Fraction*float64(card)) && r.Memory <= card {
			r = withShare(r, r.Max, card)
		}
		r.Max, j.Request.Memory = 0, r.Memory
	}
	r.Memory = min(r.Memory, sizes[r.Count-1])
	if err := checkOwnersLimit(n.poolOf(r), r, sizes[len(sizes)-1]); err != nil {
		return r, "", err
	}
	switch {
	case r.Count == j.Request.Count && r.Memory == j.Request.Memory:
		return r, "", nil
	case !j.Clamp:
		return r, "", errTooMuch(j.Request, r)
	}
	clamped = clampedTo(j.Request, r)
	if r.Memory < j.Request.Memory && r.Memory == sizes[0] {
		// As the whole of a largest card, it also makes way for a desktop.
		r.Memory, r.Fraction, r.MinCard = 0, 1, sizes[0]
	}
	return r, clamped, nil
}
