package enforcer

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// keepHistory reaches back past the oldest error that counts, with a minute
	// for the attempt's processes to end. That is 7,600 periods if every sample differs.
	keepHistory = oomtext.CountsFor + lookBack + time.Minute
	// unreadGap is a gap between two samples that a working watchdog never leaves.
	unreadGap = 3 * listEvery
)

// period is a run of samples that say the same about one tenant.
type period struct {
	from, until time.Time
	// own is its use, and left what others' use left of the card.
	own, left, unowned size.MiB
	// alive: it had a process on the card. over: above share + tolerance.
	alive, over bool
	// sampled is false for a period that another watchdog handed over.
	sampled bool
	// shortage is nil unless less than its share was left.
	shortage *shortage
}

// shortage is who had the memory that a tenant lacked.
type shortage struct {
	culprit Culprit
	// offenders are the other tasks above their share and tolerance.
	offenders []model.Task
}

func (s *shortage) equal(other *shortage) bool {
	return s.sameParties(other) && (s == nil || s.culprit == other.culprit)
}

// sameParties overlooks the amounts, which can change at every sample.
func (s *shortage) sameParties(other *shortage) bool {
	return s == other || s != nil && other != nil &&
		s.culprit.Task == other.culprit.Task && s.culprit.PID == other.culprit.PID && slices.Equal(s.offenders, other.offenders)
}

// periodOf is what one sample says about a tenant, on a card of which programs can use this much.
func (t breakdown) periodOf(on *tenancy, capacity, tolerance size.MiB) period {
	tenant := on.Tenant
	neighbours, drift := t.neighbours(tenant), min(t.steady, ledger.Drift)
	// What is forgiven a desktop must not hide a neighbour's excess.
	if slices.ContainsFunc(neighbours, func(other *Tenant) bool { return t.of(other) > other.Grant.Share }) {
		drift = 0
	}
	others := t.used - t.of(tenant) - t.presumed[tenant]
	p := period{
		sampled: true, from: t.at, until: t.at, own: t.inUse[tenant], left: capacity - others + drift, unowned: t.unowned,
		alive: t.inUse[tenant] > 0, over: t.inUse[tenant] > tenant.Grant.Limit+tolerance,
	}
	if p.left >= tenant.Grant.Share {
		return p
	}
	p.shortage = &shortage{culprit: t.culprit(tenant, on.foreignBefore)}
	for _, other := range neighbours {
		if t.of(other) > other.Grant.Limit+tolerance {
			p.shortage.offenders = append(p.shortage.offenders, other.Task)
		}
	}
	if guest, found := t.overbooker(neighbours, capacity-tenant.Grant.Share); found && p.shortage.offenders == nil {
		p.shortage.culprit = guest
	}
	return p
}

// neighbours lists the other tenants that have memory on the card, always in the same order.
func (t breakdown) neighbours(tenant *Tenant) (all []*Tenant) {
	for _, owners := range []map[*Tenant]size.MiB{t.inUse, t.lingering} {
		for other := range owners {
			if other != tenant && other != nil && !slices.Contains(all, other) {
				all = append(all, other)
			}
		}
	}
	slices.SortFunc(all, func(a, b *Tenant) int {
		return cmp.Or(cmp.Compare(a.Task.Alloc, b.Task.Alloc), cmp.Compare(a.Task.Name, b.Task.Name))
	})
	return all
}

// history is a tenant's last minutes on a card. A steady card needs one period.
type history []period

func (h history) with(p period) history {
	if len(h) > 0 {
		last := &h[len(h)-1]
		if last.sampled && p.from.Sub(last.until) < unreadGap && p.alive == last.alive && p.over == last.over &&
			gpu.Near(p.own, last.own) && gpu.Near(p.unowned, last.unowned) && p.shortage.equal(last.shortage) {
			last.until, last.own, last.left = p.until, min(last.own, p.own), min(last.left, p.left)
			return h
		}
	}
	for len(h) > 0 && p.from.Sub(h[0].until) > keepHistory {
		h = h[1:]
	}
	return append(h, p)
}

func (h history) last() period {
	if len(h) == 0 {
		return period{}
	}
	return h[len(h)-1]
}

// grewAfter reports whether the tenant's use was seen to rise after that time. A rise across a gap in the readings may have come before it.
func (h history) grewAfter(at time.Time) bool {
	for i := 1; i < len(h); i++ {
		before, p := h[i-1], h[i]
		if p.from.After(at) && before.sampled && p.from.Sub(before.until) <= listEvery+listGap && p.own >= before.own+jitter {
			return true
		}
	}
	return false
}

// covers reports whether the card was being read at that time.
func (h history) covers(at time.Time) bool {
	return slices.ContainsFunc(h, func(p period) bool { return !at.Before(p.from) && at.Sub(p.until) < unreadGap })
}
