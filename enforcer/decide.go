package enforcer

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

// standing is a tenant's use of one card.
type standing struct {
	*Tenant
	used size.MiB
	// overSince is the first of the run of samples that showed it above share + tolerance.
	overSince time.Time
	// judged tenants have had their verdict, so their excess is as good as gone.
	judged bool
}

func (s standing) excess() size.MiB { return max(0, s.used-s.Grant.Share) }

// decide picks who to stop after the sample taken at now. It asks for a
// confirming read when one sample is all that speaks against a tenant.
func decide(c Config, tenants []standing, claims ledger.Claims, now time.Time) (verdicts map[*Tenant]NoticeKind, confirm bool) {
	// The worst go first, and no more of them than it takes.
	slices.SortFunc(tenants, func(a, b standing) int {
		return cmp.Or(cmp.Compare(b.excess(), a.excess()), cmp.Compare(a.Task.Alloc, b.Task.Alloc))
	})
	var going size.MiB
	for _, t := range tenants {
		if t.judged {
			going += t.excess()
		}
	}
	verdicts = map[*Tenant]NoticeKind{}
	for _, t := range tenants {
		eatsBookings := claims.Room+going < 0 && claims.Booked > t.Grant.Share
		switch {
		case t.judged || t.excess() == 0:
			continue
		case t.excess() <= c.Tolerance && claims.Wanted > going:
			verdicts[t.Tenant] = Crowding
		case t.excess() <= c.Tolerance || !eatsBookings && now.Sub(t.overSince) < c.Grace:
			continue
		case t.overSince.Equal(now):
			confirm = true
		default:
			verdicts[t.Tenant] = Exceeded
		}
		going += t.excess()
	}
	return verdicts, confirm
}
