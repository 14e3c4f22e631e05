package enforcer

import (
	"cmp"
	"context"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/size"
)

// This file says when a card is read. The total takes microseconds. The process
// lists take milliseconds, under a lock that programs also need.

// DefaultInterval is Config.Interval where that is zero.
const DefaultInterval = 25 * time.Millisecond

const (
	// unhurried is how often the total is read where no burst could take booked memory.
	unhurried = 50 * time.Millisecond
	// whileLingering is for when the next task may be waiting for a dead one's memory.
	whileLingering = 10 * time.Millisecond
	// whileIdle is for a card with no tenant.
	whileIdle = 250 * time.Millisecond

	// listEvery is how often the lists are read while the total stands still, on a node with up to stillLists cards.
	listEvery = time.Second
	// identifyEvery is how often processes are looked up while the lists stay the same, and all is well on the card.
	identifyEvery = 5 * time.Second
	// listWhileOver keeps `grace` accurate. A guest has none, and may be over for days.
	listWhileOver = 200 * time.Millisecond

	jitter = gpu.Jitter
)

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// run reads the card until the watchdog ends, or the card has been removed and has no tenants.
func (s *sampler) run() {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	go s.runActivity(ctx)
	for s.ctx.Err() == nil {
		s.poll()
		if s.retire() {
			return
		}
		s.pause()
	}
	s.cards.WatchTotal(s.uuid, gpu.Band{})
}

func (s *sampler) retire() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running = s.onNode || len(s.tenants) > 0; !s.running {
		s.cards.WatchTotal(s.uuid, gpu.Band{})
	}
	return !s.running
}

// poll reads the lists if they are due, and otherwise looks whether the total has made them so.
func (s *sampler) poll() {
	s.sampling.Lock()
	defer s.sampling.Unlock()
	s.followSample()
	defer s.followSample()
	began := time.Now()
	if !s.mayList(began) {
		used, err := s.cards.Used(s.uuid)
		if err != nil {
			s.failed(began, err)
			return
		}
		if s.noteTotal(used); !s.mayList(began) {
			s.letStand(began)
			return
		}
	}
	if s.sample() {
		s.sample()
	}
}

func (s *sampler) noteTotal(used size.MiB) {
	s.mu.Lock()
	defer s.mu.Unlock()
	band := s.band()
	s.moved = s.moved || used < band.Low || used > band.High
	s.seen, s.risen = used, s.risen+max(0, used-s.seen)
}

// pause returns when another poll may find something.
func (s *sampler) pause() {
	s.mu.Lock()
	now, band, until := time.Now(), s.band(), s.listAt()
	overdue := s.moved || !s.due.After(now) && !s.due.Equal(s.last.at.Add(listEvery))
	urgent := overdue && s.urgency() == sureNews
	if s.moved {
		band.Low, band.High = s.seen-jitter+1, s.seen+jitter-1 // another rise can make the list urgent
	}
	if stands := s.standsAt(); !stands.IsZero() && stands.Before(until) {
		until = stands
	}
	s.mu.Unlock()

	// All cards tick together, so that the process wakes once.
	tick := now.Truncate(band.Every).Add(band.Every)
	var moved <-chan struct{}
	if urgent || overdue && !until.After(tick) {
		// The lists will be read whatever the total does.
		until = latest(until, tick)
	} else if moved = s.cards.WatchTotal(s.uuid, band); moved == nil && tick.Before(until) {
		until = tick
	}
	timer := time.NewTimer(time.Until(until))
	defer timer.Stop()
	select {
	case <-moved:
	case <-timer.C:
	case <-s.nudged:
	case <-s.ctx.Done():
	}
}

// listAgain brings the next list forward for a tenant that is over, so that one is read as its grace ends. The caller holds s.mu.
func (s *sampler) listAgain(now, graceEnds time.Time) {
	wait := min(s.due.Sub(now), listWhileOver)
	if graceEnds.After(now) {
		wait = min(wait, graceEnds.Sub(now))
	}
	s.due = now.Add(wait)
}

// band is the totals that call for no list. The caller holds s.mu.
func (s *sampler) band() gpu.Band {
	band := gpu.Band{Low: s.total - jitter + 1, High: s.total + jitter - 1, Every: s.period()}
	if s.last.settling() {
		band.Low = s.total // a waiter may need the very last MiB
	}
	return band
}

// period is how often the total is read. The caller holds s.mu.
func (s *sampler) period() time.Duration {
	interval := cmp.Or(s.config.Interval, DefaultInterval)
	switch readable := s.health.err == nil; {
	case readable && len(s.last.lingering) > 0:
		return min(interval, whileLingering)
	case readable && s.contested():
		return interval
	case len(s.tenants) == 0 && !s.last.settling():
		return max(interval, whileIdle)
	}
	return max(interval, unhurried)
}

// contested reports whether some tenant could take memory that is booked for another. The caller holds s.mu.
func (s *sampler) contested() bool {
	for _, on := range s.tenants {
		if !on.held() && (len(s.tenants) > 1 || s.booked > on.Grant.Share) {
			return true
		}
	}
	return false
}

// held is true of a tenant that a hard limit keeps within its share.
func (on *tenancy) held() bool { return on.limited.Load() && on.Grant.Limit == on.Grant.Share }
