package node

import (
	"context"
	"sync"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/caps"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// This file is the driver's side of an attempt's limiter: its terms, the card's readings, and loans.

const (
	// settleEvery is how soon a loan is granted once memory that was about to be free is.
	settleEvery = 5 * time.Millisecond
	// attendAgainAfter is for a supervisor that has hung up on a driver which was too slow.
	attendAgainAfter = 200 * time.Millisecond
)

// whyNoLimiter is nil if the attempt gets the limiter. asked is true if the job or the node's config says so.
func (t *Task) whyNoLimiter() (asked bool, cause error) {
	switch {
	case !t.Job.Limiter:
		return true, errJobHasNoLimiter
	case !t.node.config.limiterIsOn():
		return true, errNodeHasNoLimiter
	case len(t.Grant.Cards) > limiter.MaxCards:
		return false, errTooManyCards
	case t.Job.Image != "" && sandbox.UsesMusl(t.image.Rootfs):
		return false, errMusl
	}
	return false, t.awaitTrial()
}

// chooseLimit decides what holds the attempt to its share, beside the watchdog.
func (t *Task) chooseLimit(cards []model.Card, share *caps.Share) {
	asked, cause := t.whyNoLimiter()
	if t.HardLimit = t.setHardLimit(cards); t.HardLimit {
		t.watches[0].SetLimited()
	}
	t.Limiter, t.LacksLimiter = cause == nil, cause != nil && !asked
	share.Limiter, share.HardLimit = t.Limiter, t.HardLimit
	t.chooseParking()
	t.save()
	if t.LacksLimiter || cause != nil && t.Job.FrameworkCaps && !t.HardLimit {
		t.eventOnce(noLimiter(cause, *share))
	}
	if cause != nil && t.Job.Compute != nil {
		t.eventOnce(computeNotHeld)
	}
}

// terms are nil without the limiter.
func (t *Task) terms(share caps.Share) *limiter.Terms {
	if !t.Limiter {
		return nil
	}
	g := t.Grant
	terms := &limiter.Terms{
		Cards: g.Cards, Share: g.Share, Limit: g.Limit, Total: share.Budget(), Wait: t.Job.AllocationWait, TakesTurns: t.Job.Compute != nil,
		// Managed memory has nowhere to spill to if the card's memory is the host's.
		Whole: g.Whole && !anyUnified(t.node.cards(g.Cards)),
		// A borrower's first context must fit in its share too.
		Allowance: g.Share - caps.Share{Size: g.Share, Allowance: share.Allowance}.Budget(),
	}
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	for _, uuid := range g.Cards {
		terms.Offers = append(terms.Offers, g.Share+max(0, t.node.ledger.Claims(uuid).Lendable))
	}
	return terms
}

// freeOn is the least that is free on any of the cards.
func (n *Node) freeOn(cards []model.Card) size.MiB {
	n.mu.Lock()
	defer n.mu.Unlock()
	least := jobspec.AnyCard
	for _, c := range cards {
		least = min(least, c.Total-c.Reserve-n.readings[c.UUID].Used+n.readings[c.UUID].Pressure.Lingering)
	}
	return least
}

// limiterNews drops what a frozen supervisor has no room for. Another reading and another turn come within a second.
type limiterNews chan limiter.News

func (n limiterNews) inform(r limiter.Reading) { n.send(limiter.News{Reading: &r}) }
func (n limiterNews) tell(turn limiter.Turn)   { n.send(limiter.News{Turn: &turn}) }

func (n limiterNews) send(news limiter.News) {
	select {
	case n <- news:
	default:
	}
}

// attendLimiter serves the running attempt's limiter. Once stop has returned, the attempt has no loan.
func (t *Task) attendLimiter() (stop func()) {
	if !t.Limiter || t.watches == nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(t.node.ctx)
	cards, watch := t.Grant.Cards, t.watches[0]
	watch.TakeTurns(enforcer.Turns{Compute: t.Job.Compute, Leaving: t.isLeaving, Tell: t.forLimiter.tell})
	driver := limiter.Driver{
		News: t.forLimiter, AtWork: watch.SetAtWork,
		Counted: func(c limiter.Count) { watch.SetCounted(c.Card, c.Used) },
		Lend: func(asked limiter.Loan) size.MiB {
			loan := t.node.lend(ctx, t.key, cards[asked.Card], asked)
			if loan < asked.Least {
				nudge.Send(t.refused)
			}
			return loan
		},
	}
	var attending sync.WaitGroup
	attending.Go(func() {
		for ctx.Err() == nil {
			t.supervisor.AttendLimiter(ctx, driver)
			select {
			case <-ctx.Done():
			case <-time.After(attendAgainAfter):
			}
		}
	})
	return func() {
		cancel()
		attending.Wait()
		for _, uuid := range cards {
			t.node.lend(ctx, t.key, uuid, limiter.Loan{})
		}
	}
}

// isLeaving is true once the attempt has been asked to stop or to yield. It may be called from any goroutine.
func (t *Task) isLeaving() bool {
	v := t.view.Load()
	return v.Stopping || v.Yield != nil
}

// lend returns the size of the loan. The guard grants none, as it does not know who waits.
func (n *Node) lend(ctx context.Context, key, uuid string, asked limiter.Loan) (loan size.MiB) {
	if asked.Least == 0 {
		n.changeLedger(func(l *ledger.Ledger, now time.Time) { l.SetLoan(key, uuid, asked.Most, now) })
		return asked.Most
	}
	for began, soon := time.Now(), !n.isGuard; soon && ctx.Err() == nil && time.Since(began) < model.LongestLinger; {
		n.mu.Lock()
		loan, soon = n.ledger.Lend(key, uuid, asked.Least, asked.Most, time.Now())
		n.mu.Unlock()
		if soon {
			time.Sleep(settleEvery)
		}
	}
	return loan
}

// tasksLackingLimiter counts the running tasks that would have the limiter, but cannot. It needs n.mu.
func (n *Node) tasksLackingLimiter() (tasks int) {
	for _, t := range n.tasks {
		if v := t.view.Load(); v != nil && v.Phase == running && v.LacksLimiter {
			tasks++
		}
	}
	return tasks
}
