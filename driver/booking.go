package driver

import (
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// stopSpread covers the time between the stops of one job's tasks, which Nomad sends one by one.
const stopSpread = 2 * time.Second

// book changes the ledger, and wakes the tasks that can then start.
func (n *node) book(change func(l *ledger.Ledger, now time.Time)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(n.ledger, time.Now())
	n.admit()
}

// admit never blocks: a task has at most one grant outstanding. The caller holds n.mu.
func (n *node) admit() {
	for _, a := range n.ledger.Admit(time.Now()) {
		n.tasks[a.ID].granted <- a.Grant
	}
}

// release ends a task's wait or frees its share. If Nomad stopped it, the
// job's waiters may be next, and must not start in the moment between.
func (n *node) release(t *task) {
	n.book(func(l *ledger.Ledger, now time.Time) {
		if t.stopped.Err() != nil {
			for key, other := range n.tasks {
				if sameJob(&t.Task, &other.view.Load().Task) {
					l.Delay(key, now.Add(stopSpread))
				}
			}
		}
		l.Remove(t.key, now)
	})
}

// sameJob counts a parameterized job's children as one job.
func sameJob(a, b *nomadplugin.Task) bool {
	parentA, _, _ := strings.Cut(a.Job, "/dispatch-")
	parentB, _, _ := strings.Cut(b.Job, "/dispatch-")
	return a.Namespace == b.Namespace && parentA == parentB
}

// fit refuses a request that this node can never meet. With clamp it cuts the
// request down instead, and says how.
func (n *node) fit(j job) (r ledger.Request, clamped string, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r = j.Request
	sizes := n.ledger.Sizes(r)
	switch {
	case r.Count == 0:
		return r, "", nil
	case len(n.layout.Cards) == 0:
		return r, "", errNoCards(n.allNotes())
	case r.Cards != nil && len(sizes) < r.Count:
		return r, "", errDeviceGone
	case r.Cards == nil && !slices.ContainsFunc(n.layout.Pools, func(p fingerprint.Pool) bool { return p.Name == r.Pool }):
		return r, "", errNoSuchPool(r.Pool, n.layout.Pools)
	case len(sizes) == 0:
		return r, "", errEmptyPool(r.Pool, n.layout.Pools)
	}
	r.Count = min(r.Count, len(sizes))
	r.Memory = min(r.Memory, sizes[r.Count-1])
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
