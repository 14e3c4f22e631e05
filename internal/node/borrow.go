package node

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// This file says what a borrower is seen to need: in its job's earlier runs, and when a loan has failed it. The ledger cuts that to what it can grant.

const (
	// usualPart of a job's runs fit a learned share. The rest borrow.
	usualPart = 0.85
	// A learned share has a tenth more, at least leastMargin, and is rounded up to a step.
	leastMargin, shareStep size.MiB = 128, 64
	// diesWithin is how soon a program ends of an out-of-memory error. With code 1 or a signal it may be Python, or a launcher that waits for its ranks.
	diesWithin, diesSlowlyWithin = 3 * time.Second, time.Minute
	// A borrower starves once it has been refused starvedTimes, over starvedAfter, with no gain.
	starvedTimes, starvedAfter = 3, 5 * time.Second
)

// learnedShare also gives the usual peak. Both are 0 with no peaks.
func learnedShare(peaks []size.MiB) (share, usual size.MiB) {
	if len(peaks) == 0 {
		return 0, 0
	}
	usual = slices.Sorted(slices.Values(peaks))[int(math.Ceil(usualPart*float64(len(peaks))))-1]
	return (usual + max(usual/10, leastMargin)).RoundUp(shareStep), usual
}

func (n *Node) peaksOf(r *record) []size.MiB {
	return n.usage.RecentPeaks(r.Task.Namespace, r.usageJob(), r.Task.Name)
}

// borrows reports whether the attempt may use more than is guaranteed.
func (r *record) borrows() bool { return r.Grant.Limit > r.Grant.Share }

// refusals are those that an attempt has had since its peak last rose.
type refusals struct {
	first, last time.Time
	count       int
	peak        size.MiB
}

// noteRefusal tells the ledger of a borrower that does little but ask for memory again and again.
func (t *Task) noteRefusal(r *refusals) {
	now, gap := time.Now(), time.Since(r.last)
	if !t.borrows() || gap < time.Second/2 {
		return
	}
	use := t.watches[0].Usage("")
	if gap > oomtext.CountsFor || use.Peak > r.peak+shareStep || use.Busy != nil && *use.Busy >= 50 {
		*r = refusals{first: now, peak: use.Peak}
	}
	if r.count, r.last = r.count+1, now; r.count >= starvedTimes && now.Sub(r.first) >= starvedAfter {
		t.show(func(s *signs) { s.starvedUntil = now.Add(2*gap + time.Second) })
	}
}

// outlivedItsErrors is true of an attempt that went on after its last error for too long to have failed of it.
func outlivedItsErrors(exit sandbox.Exit) bool {
	errors := exit.RecentGPUErrors()
	after := exit.At.Sub(errors[len(errors)-1].At)
	return after >= diesSlowlyWithin || after >= diesWithin && exit.Code > 1 && exit.Code <= 128
}

// lackedLoan reports whether the attempt may have failed for want of a loan. No loan would cover a request past its limit.
func (t *Task) lackedLoan(exit sandbox.Exit, f enforcer.Finding) bool {
	last := lastError(exit)
	pastLimit := cmp.Or(last.Held, f.Held)+last.Asked > t.Grant.Limit || t.Refused && t.Needs >= t.Grant.Limit
	return t.borrows() && t.failedOfGPUError(exit) && !f.Recovered && last.Source != oomtext.FailedWait && !pastLimit
}

// lastError prefers the limiter's account to a text's, and a text with a size to one without. It is zero if there was no error.
func lastError(exit sandbox.Exit) (last oomtext.Sighting) {
	for _, e := range exit.RecentGPUErrors() {
		if e.Source != oomtext.Text || last.Source == oomtext.Text && (e.Asked > 0 || e.At.Sub(last.At) >= time.Second) {
			last = e
		}
	}
	return last
}

// neededAt is the task's peak, or what it held with what it was refused at its end.
func (t *Task) neededAt(exit sandbox.Exit, f enforcer.Finding) size.MiB {
	peak, last := *cmp.Or(t.Peak, new(size.MiB(0))), lastError(exit)
	return max(peak, cmp.Or(last.Held, f.Held, peak)+last.Asked)
}

// guaranteeMore is for a borrower that has lost its loan, or was refused one, and must not lose its work that way again.
// Its limit may be far above its need, and might never be free, so it wants a quarter more than it was seen to need.
func (t *Task) guaranteeMore(exit sandbox.Exit, f enforcer.Finding, refused bool) {
	needed, last := t.neededAt(exit, f), lastError(exit)
	if !refused {
		needed, last = t.neededAt(sandbox.Exit{}, enforcer.Finding{}), oomtext.Sighting{} // it got over its errors
	}
	wants := needed + needed/4
	// Where that may be far from all, doubling bounds the number of tries.
	if t.Raised || needed <= t.Grant.Share || !last.At.IsZero() && last.Asked == 0 {
		wants = 2 * max(t.Grant.Share, needed)
	}
	// So does this, for a share that the ledger cuts. A known size starts with small steps, as a neighbour may just have been quicker.
	if had := max(t.Grant.Share, t.Needs); refused && needed <= had && last.Asked > 0 {
		needed = had + min(had/8, had-needed+leastMargin)
	} else if refused && needed <= had {
		needed = had + had/8
	}
	if request := &t.Job.Request; !t.Raised && !t.Job.Auto {
		request.Memory, request.Fraction = t.Grant.Share, 0
	}
	t.Wants, t.Needs = max(t.Wants, wants.RoundUp(shareStep)), min(max(t.Needs, needed), t.Grant.Limit)
	// One that grows into booked memory again cannot do with less.
	t.Raised, t.Refused = true, t.Refused || refused || t.Raised && t.Order != nil
}

// defaultShareOn is what frameworks that fill any offer are offered under `auto`. The learned share would feed on itself.
func (t *Task) defaultShareOn(card model.Card) size.MiB {
	return min(t.Grant.Limit, max(card.Usable/size.MiB(max(1, card.Pool.RunsPerCard)), 1))
}

// sizeRemarks say where a share's size came from, if the job did not give it.
func (t *Task) sizeRemarks(o ledger.Order) (remarks []string) {
	switch {
	case t.Raised && o.Grant.Share > t.Grant.Share:
		remarks = []string{raisedShare}
	case t.Job.Auto && !t.Raised:
		remarks = []string{learnedFrom(len(t.node.peaksOf(&t.record)))}
	}
	if o.Cut {
		remarks = append(remarks, cutShare)
	}
	return remarks
}
