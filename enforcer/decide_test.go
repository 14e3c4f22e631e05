package enforcer

import (
	"errors"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

func TestDecide(t *testing.T) {
	const now = 10000
	over := func(who *Tenant, by size.MiB, forMS int) standing {
		return standing{Tenant: who, used: share + by, overSince: at(now - forMS)}
	}
	judged := over(ann, 9000, 50)
	judged.judged = true
	roomy, booked := ledger.Claims{Booked: 2 * share, Room: 5000}, ledger.Claims{Booked: 4 * share, Room: -700}

	for name, c := range map[string]struct {
		tenants []standing
		claims  ledger.Claims
		want    map[string]NoticeKind
		confirm bool
	}{
		"excess within the tolerance is left alone":      {tenants: []standing{over(ann, 256, 9000)}, claims: booked},
		"a spike into free memory is forgiven":           {tenants: []standing{over(ann, 1000, 2999)}, claims: roomy},
		"a lasting excess is stopped after the grace":    {tenants: []standing{over(ann, 257, 3000)}, claims: roomy, want: map[string]NoticeKind{"ann": Exceeded}},
		"one sample alone stops no one":                  {tenants: []standing{over(ann, 1000, 0)}, claims: booked, confirm: true},
		"eating booked memory is stopped once confirmed": {tenants: []standing{over(ann, 1000, 10)}, claims: booked, want: map[string]NoticeKind{"ann": Exceeded}},
		"a task alone on its card has its grace":         {tenants: []standing{over(ann, 1000, 10)}, claims: ledger.Claims{Booked: share, Room: -700}},
		"a spike is not punished for another's burst": {
			tenants: []standing{over(bob, 500, 10), over(ann, 9000, 10)}, claims: booked, want: map[string]NoticeKind{"ann": Exceeded},
		},
		"nor for a burst that is already being stopped": {tenants: []standing{over(bob, 500, 10), judged}, claims: booked},
		"tolerated excess gives way to a victim, and only as much as it takes": {
			tenants: []standing{over(ann, 104, 0), over(bob, 105, 0)}, claims: ledger.Claims{Booked: 3 * share, Room: 5944, Wanted: 56},
			want: map[string]NoticeKind{"bob": Crowding},
		},
	} {
		t.Run(name, func(t *testing.T) {
			verdicts, confirm := decide(testConfig, c.tenants, c.claims, at(now))
			must.Eq(t, c.confirm, confirm)
			must.MapLen(t, len(c.want), verdicts)
			for who, kind := range verdicts {
				must.MapContainsKey(t, c.want, who.Task.Alloc)
				must.Eq(t, c.want[who.Task.Alloc], kind)
			}
		})
	}
}

func TestHealth(t *testing.T) {
	for _, c := range []struct {
		health
		ms   int
		want string
	}{
		{health{err: errors.New("boom"), failingSince: epoch}, 11999, ""},
		{health{err: errors.New("boom"), failingSince: epoch}, 12000, "no reading for 12s (boom)"},
		{health{err: gpu.ErrLost, failingSince: epoch}, 0, "the card is lost"},
		{health{xid: 79, xidAt: epoch}, 11999, "the card reported XID 79"},
		{health{xid: 79, xidAt: epoch}, 12000, ""},
	} {
		_, got := c.problem(testConfig, at(c.ms))
		must.Eq(t, c.want, got)
	}
}
