package enforcer

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/limiter"
)

// This file feeds the rule of compute.go, and passes its turns to the limiters.

// Turns is how a tenant with a limiter takes part in sharing its cards' time.
type Turns struct {
	// Compute is its part of the time while a neighbour is busy: 0 for "idle", and nil for no bound.
	Compute *float64
	// Leaving is true while it has been asked to end. It is not held then, so that it can save its work.
	Leaving func() bool
	// Tell must not block.
	Tell func(limiter.Turn)
}

// turns is the sharing of one card's time. The sampler's lock guards it.
type turns struct {
	takers map[*tenancy]*taker
	// foreignBusy is true if processes that are no tenant's were busy at the last reading.
	foreignBusy bool
	// countedUntil is the end of the takers' figures.
	countedUntil time.Time
}

type taker struct {
	Turns
	worker
	told limiter.Turn
	// lapsing is true if the turn must be told again.
	lapsing bool
}

// join needs s.mu.
func (s *sampler) join(on *tenancy) {
	if s.turns.takers == nil {
		s.turns.takers = map[*tenancy]*taker{}
	}
	on.compute.readAt = time.Now()
	s.countTime(on.compute.readAt)
	s.turns.takers[on] = &taker{}
	s.shareTime(on.compute.readAt)
}

// TakeTurns is for when the tenant's limiter is there. Until then the tenant is a neighbour like any other.
func (w *Watch) TakeTurns(turns Turns) { w.changeTaker(func(t *taker) { t.Turns = turns }) }

// SetAtWork takes the limiter's word, which comes a second sooner than the card's.
func (w *Watch) SetAtWork(atWork bool) {
	w.changeTaker(func(t *taker) {
		if t.atWorkUntil = (time.Time{}); atWork {
			t.atWorkUntil = time.Now().Add(limiter.TurnLasts)
		}
	})
}

func (w *Watch) changeTaker(change func(*taker)) {
	for on := range w.locked("") {
		if t, now := on.sampler.turns.takers[on], time.Now(); t != nil {
			on.sampler.countTime(now)
			change(t)
			on.sampler.shareTime(now)
		}
	}
}

// countTime needs s.mu.
func (s *sampler) countTime(now time.Time) {
	for _, t := range s.turns.takers {
		t.count(s.turns.countedUntil, now)
	}
	s.turns.countedUntil = now
}

// reviewTurns takes a reading of activity, and renews the turns before they lapse. It needs s.mu.
func (s *sampler) reviewTurns(now time.Time, activity gpu.Activity, sums map[*Tenant]gpu.Busy) {
	s.countTime(now)
	foreign := 0
	for _, p := range s.last.foreign {
		foreign += activity[p.PID].Kernels
	}
	s.turns.foreignBusy = foreign >= leastForeignBusy
	for on, t := range s.turns.takers {
		var busy *gpu.Busy
		if on.compute.percent != nil {
			busy = new(sums[on.Tenant])
		}
		t.read(busy)
		t.lapsing = t.told.Paced || t.told.Watched
	}
	s.shareTime(now)
}

// shareTime tells each limiter whose turn has changed. It needs s.mu.
func (s *sampler) shareTime(now time.Time) {
	s.countTime(now)
	var workers []*worker
	for on, t := range s.turns.takers {
		if s.tenants[on.Tenant] == nil {
			delete(s.turns.takers, on)
			continue
		}
		if t.part = t.Compute; t.part != nil && t.Leaving() {
			t.part = nil
		}
		workers = append(workers, &t.worker)
	}
	divide(workers, s.turns.foreignBusy, now)
	for on, t := range s.turns.takers {
		turn := t.turn
		turn.Card = slices.Index(on.cards, on)
		if (turn != t.told || t.lapsing) && t.Tell != nil {
			t.told, t.lapsing = turn, false
			t.Tell(turn)
		}
	}
}
