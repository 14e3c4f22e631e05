package enforcer

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
)

// compute is how busy a tenant keeps one card.
type compute struct {
	// percent is from the last reading, and nil if there was none or it failed.
	percent *int
	busyAt  time.Time
	// readAt is the time of that reading, or when the tenant came.
	readAt time.Time
	// measured is the time that readings have covered, and worked the busy part of it.
	measured, worked time.Duration
}

// with adds a reading, which stands for the time since the one before.
func (c compute) with(at time.Time, percent *int) compute {
	covered := max(0, at.Sub(c.readAt))
	if c.percent, c.readAt = percent, at; percent == nil {
		return c
	}
	c.measured, c.worked = c.measured+covered, c.worked+covered/100*time.Duration(*percent)
	if *percent > 0 {
		c.busyAt = at
	}
	return c
}

// pidOwners remembers whose each process on a card is. A process that has ended
// stays for one more reading of activity, which may still tell of its work.
type pidOwners struct{ listed, lately map[int]*Tenant }

func (o *pidOwners) note(processes []process) {
	if o.listed = map[int]*Tenant{}; o.lately == nil {
		o.lately = map[int]*Tenant{}
	}
	for _, p := range processes {
		if p.tenant != nil {
			o.listed[p.PID], o.lately[p.PID] = p.tenant, p.tenant
		} else if p.started != "" {
			delete(o.lately, p.PID) // the pid has gone to a stranger
		}
	}
}

// shareOut sums a reading by tenant.
func (o *pidOwners) shareOut(activity gpu.Activity) map[*Tenant]gpu.Busy {
	sums := map[*Tenant]gpu.Busy{}
	for pid, busy := range activity {
		if tenant := o.lately[pid]; tenant != nil {
			sums[tenant] = gpu.Busy{Any: min(100, sums[tenant].Any+busy.Any), Kernels: min(100, sums[tenant].Kernels+busy.Kernels)}
		}
	}
	o.lately = maps.Clone(o.listed)
	return sums
}

// runActivity has a goroutine of its own, so that no stop ever waits for it.
func (s *sampler) runActivity(ctx context.Context) {
	for ctx.Err() == nil {
		s.readActivity()
		select {
		case <-ctx.Done():
		// All cards tick together, so that the process wakes once.
		case <-time.After(time.Until(time.Now().Truncate(listEvery).Add(listEvery))):
		}
	}
}

// readActivity tells nobody of an error: a card is no less fit for lacking this figure.
func (s *sampler) readActivity() {
	activity, err := gpu.Activity(nil), errors.ErrUnsupported
	if len(s.present()) > 0 {
		activity, err = s.cards.Activity(s.uuid)
	}
	now := time.Now()

	s.mu.Lock()
	defer s.mu.Unlock()
	sums := s.pidOwners.shareOut(activity)
	for tenant, on := range s.tenants {
		var percent *int
		// Unless its processes are known, a busy tenant would pass for idle.
		if err == nil && !s.last.at.IsZero() && s.health.err == nil && on.health.err == nil {
			percent = new(sums[tenant].Any)
		}
		before := on.compute.measured
		if on.compute = on.compute.with(now, percent); percent != nil && on.ChartBusy != nil && on == on.cards[0] {
			on.ChartBusy(on.compute.measured-before, *percent)
		}
	}
	s.reviewTurns(now, activity, sums)
}
