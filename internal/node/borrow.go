package node

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// This file sizes the shares of tasks that borrow: from their job's earlier runs, and anew after a loan has failed them.

const (
	// usualPart of a job's runs fit a learned share. The rest borrow.
	usualPart = 0.85
	// A learned share has a tenth more, at least leastMargin, and is rounded up to a step.
	leastMargin, shareStep size.MiB = 128, 64
	// AnyCard is the Max of a task that may borrow a whole card.
	AnyCard = 1024 * size.GiB
)

// learnedShare is 0 with no peaks.
func learnedShare(peaks []size.MiB) size.MiB {
	if len(peaks) == 0 {
		return 0
	}
	usual := slices.Sorted(slices.Values(peaks))[int(math.Ceil(usualPart*float64(len(peaks))))-1]
	return (usual + max(usual/10, leastMargin)).RoundUp(shareStep)
}

// withShare asks for this much, or for the most that the task can have. A whole card also makes way for a desktop.
func withShare(r ledger.Request, share, card size.MiB) ledger.Request {
	if r.Memory, r.Fraction = min(share, r.Max), 0; r.Memory >= card {
		r.Memory, r.Fraction = 0, 1
	}
	return r
}

func (n *Node) peaksOf(r *record) []size.MiB {
	return n.usage.RecentPeaks(r.Task.Namespace, r.usageJob(), r.Task.Name)
}

// learn sizes an `auto` waiter that has not run yet. It needs n.mu.
func (n *Node) learn(key string, r *record) {
	if !r.Job.Auto || r.Phase != waiting || r.Attempt > 0 {
		return
	}
	request, sizes := r.Job.Request, n.ledger.Sizes(r.Job.Request)
	if len(sizes) < request.Count {
		return
	}
	card := sizes[request.Count-1]
	if share := learnedShare(n.peaksOf(r)); share > 0 {
		n.ledger.Resize(key, withShare(request, share, card))
	} else if request.Max < card/size.MiB(n.poolOf(request).RunsPerCard) {
		n.ledger.Resize(key, withShare(request, request.Max, card))
	}
}

// relearn lets the waiters follow what a run that has ended has shown. With nil it sizes all of them. It needs n.mu.
func (n *Node) relearn(ended *record) {
	for key, t := range n.tasks {
		if v := t.view.Load(); v.Job.Auto && (ended == nil || v.Task.Name == ended.Task.Name && v.usageJob() == ended.usageJob()) {
			n.learn(key, &v.record)
		}
	}
}

func (n *Node) poolOf(r ledger.Request) model.Pool {
	if pool, err := model.FindPool(n.layout.Load().Pools, r.Pool); err == nil {
		return pool
	}
	return model.Pool{RunsPerCard: 1}
}

// borrows reports whether the attempt may use more than is guaranteed.
func (r *record) borrows() bool { return r.Grant.Limit > r.Grant.Share }

// lackedLoan reports whether the attempt may have failed for want of a loan. No loan would cover a refusal past its limit.
func (t *Task) lackedLoan(exit sandbox.Exit) bool {
	last := lastError(exit)
	pastLimit := last.Source == oomtext.Refusal && last.Held+last.Asked > t.Grant.Limit
	return t.borrows() && t.failedOfGPUError(exit) && last.Source != oomtext.FailedWait && !pastLimit
}

// lastError prefers the limiter's account to a text's. It is zero if there was no error.
func lastError(exit sandbox.Exit) oomtext.Sighting {
	var last oomtext.Sighting
	for _, e := range exit.RecentGPUErrors() {
		if e.Source != oomtext.Text || last.Source == oomtext.Text {
			last = e
		}
	}
	return last
}

// neededAt is the task's peak, or what it held with what it was refused at its end.
func (t *Task) neededAt(exit sandbox.Exit) size.MiB {
	peak, last := *cmp.Or(t.Peak, new(size.MiB(0))), lastError(exit)
	return max(peak, cmp.Or(last.Held, peak)+last.Asked)
}

// guaranteeMore is for a borrower that has lost its loan, or could not get one, and must not lose its work that way again.
// Its limit may be far above its need, and might never be free, so it gets a quarter more than it was seen to need.
func (t *Task) guaranteeMore(exit sandbox.Exit) {
	needed, doubled := t.neededAt(exit), size.MiB(0)
	last := lastError(exit)
	// Where that may be far from all, doubling bounds the number of tries.
	if t.Raised || needed <= t.Grant.Share || !last.At.IsZero() && last.Asked == 0 {
		doubled = 2 * max(t.Grant.Share, needed)
	}
	t.node.mu.Lock()
	most := t.node.ledger.MostBesideSleepers(t.key)
	t.node.mu.Unlock()
	share := max(needed+needed/4, doubled).RoundUp(shareStep)
	if most >= needed && most > t.Grant.Share {
		share = min(share, most)
	}
	card := t.node.card(t.Grant.Cards[0])
	t.Job.Request, t.Raised = withShare(t.Job.Request, share, card.Usable), true
	if t.Job.Request.Fraction == 1 {
		t.Job.Request.MinCard = card.Usable
	}
}

// defaultShareOn is what frameworks that fill any offer are offered under `auto`. The learned share would feed on itself.
func (t *Task) defaultShareOn(card model.Card) size.MiB {
	return min(t.Grant.Limit, max(card.Usable/size.MiB(max(1, card.Pool.RunsPerCard)), 1))
}

// sizeRemark says where a share's size came from, if the job did not give it.
func (t *Task) sizeRemark() []string {
	switch {
	case t.Raised:
		return []string{raisedShare}
	case t.Job.Auto:
		return []string{learnedFrom(len(t.node.peaksOf(&t.record)))}
	}
	return nil
}

// learnAll is for a new driver, once it has read the usage store.
func (n *Node) learnAll() { n.changeLedger(func(*ledger.Ledger, time.Time) { n.relearn(nil) }) }
