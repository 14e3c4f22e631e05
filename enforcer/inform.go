package enforcer

import (
	"maps"
	"slices"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/size"
)

// informAtLeast is how soon a reading that shows no change is passed on too. A limiter may not have been able to use the last one.
const informAtLeast = listEvery / 2

// inform passes the last sample on to a tenant's limiter. The caller holds s.sampling and s.mu.
func (s *sampler) inform(on *tenancy, claims ledger.Claims) {
	r := limiter.Reading{
		Card: slices.Index(on.cards, on), At: s.last.at, Processes: map[int]size.MiB{}, Lingering: on.lingering, CalmAt: on.calmAt,
		Settled: on.lingering == 0 && s.last.fresh < jitter,
		Offer:   min(on.Grant.Limit, max(on.Grant.Share+claims.Loans[on.Task], s.last.of(on.Tenant))+claims.Lendable),
	}
	for pid, p := range s.attribution.counted {
		if p.tenant == on.Tenant && p.Used > 0 {
			r.Processes[pid] = p.Used
		}
	}
	last := on.informed
	if r.At.Sub(last.At) >= informAtLeast || r.Lingering != last.Lingering || r.Settled != last.Settled || r.Offer != last.Offer || r.CalmAt != last.CalmAt || !maps.Equal(r.Processes, last.Processes) {
		on.informed = r
		on.Inform(r)
	}
}
