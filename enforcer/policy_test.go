package enforcer

import (
	"errors"
	"slices"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func TestWhoIsStoppedForExcess(t *testing.T) {
	const now = 10000
	over := func(who *Tenant, by size.MiB, forMS int) tenantState {
		return tenantState{Tenant: who, used: share + by, overSince: at(now - forMS), confirmed: forMS > 0}
	}
	stopping := over(ann, 9000, 50)
	stopping.stopping = true
	guest := &Tenant{Task: ann.Task, Grant: ann.Grant, Guest: true}
	roomy, booked := ledger.Claims{Booked: 2 * share, Room: 5000}, ledger.Claims{Booked: 4 * share, Room: -700}

	for name, c := range map[string]struct {
		tenants []tenantState
		claims  ledger.Claims
		want    []*Tenant
		confirm bool
	}{
		"excess within the tolerance is left alone":      {tenants: []tenantState{over(ann, 256, 9000)}, claims: booked},
		"a spike into free memory is forgiven":           {tenants: []tenantState{over(ann, 1000, 2999)}, claims: roomy},
		"a lasting excess is stopped after the grace":    {tenants: []tenantState{over(ann, 257, 3000)}, claims: roomy, want: []*Tenant{ann}},
		"one sample alone stops no one":                  {tenants: []tenantState{over(ann, 1000, 0)}, claims: booked, confirm: true},
		"eating booked memory is stopped once confirmed": {tenants: []tenantState{over(ann, 1000, 10)}, claims: booked, want: []*Tenant{ann}},
		"a task alone on its card has its grace":         {tenants: []tenantState{over(ann, 1000, 10)}, claims: ledger.Claims{Booked: share, Room: -700}},
		"a guest may keep memory that nobody has booked": {tenants: []tenantState{over(guest, 4000, 9000)}, claims: roomy},
		"but not memory that is booked":                  {tenants: []tenantState{over(guest, 4000, 10)}, claims: booked, want: []*Tenant{guest}},
		"a guest alone on its card is never stopped":     {tenants: []tenantState{over(guest, 4000, 9000)}, claims: ledger.Claims{Booked: share, Room: -700}},
		"nor one within the tolerance":                   {tenants: []tenantState{over(guest, 256, 9000)}, claims: booked},
		"a spike is not punished for another's burst": {
			tenants: []tenantState{over(bob, 500, 10), over(ann, 9000, 10)}, claims: booked, want: []*Tenant{ann},
		},
		"nor for a burst that is already being stopped": {tenants: []tenantState{over(bob, 500, 10), stopping}, claims: booked},
		"tolerated excess is left alone however short the card is": {
			tenants: []tenantState{over(ann, 150, 9000), over(bob, 256, 9000)}, claims: ledger.Claims{Booked: 4 * share, Room: -5000},
		},
	} {
		t.Run(name, func(t *testing.T) {
			orders, confirm := testConfig.stops(cardState{tenants: c.tenants, claims: c.claims}, at(now))
			must.Eq(t, c.confirm, confirm)
			must.SliceEqOp(t, c.want, stopped(orders))
		})
	}
}

func TestGuestThatIsOnlyReportedShieldsNoOne(t *testing.T) {
	config, guest := testConfig, &Tenant{Task: ann.Task, Grant: ann.Grant, Guest: true}
	config.ReportGuests = true
	for _, reported := range []bool{false, true} {
		orders, _ := config.stops(cardState{claims: ledger.Claims{Booked: 4 * share, Room: -700}, tenants: []tenantState{
			{Tenant: guest, used: share + 9000, overSince: at(0), confirmed: true, reported: reported},
			{Tenant: bob, used: share + 500, overSince: at(0), confirmed: true},
		}}, at(10))
		must.SliceContainsOp(t, stopped(orders), bob)
		must.Eq(t, !reported, slices.Contains(stopped(orders), guest))
		for _, o := range orders {
			must.Eq(t, o.tenant == bob, o.Stopped)
		}
	}
}

func stopped(orders []order) (tenants []*Tenant) {
	for _, o := range orders {
		tenants = append(tenants, o.tenant)
	}
	return tenants
}

func TestWhoIsStoppedForACardsTrouble(t *testing.T) {
	unreadable, lost := health{err: errors.New("boom"), failingSince: epoch}, health{err: gpu.ErrLost}
	for name, c := range map[string]struct {
		card cardState
		want []*Tenant
	}{
		"all that share an unreadable card":            {cardState{health: unreadable, tenants: []tenantState{{Tenant: ann}, {Tenant: bob}}}, []*Tenant{ann, bob}},
		"but not one alone":                            {cardState{health: unreadable, tenants: []tenantState{{Tenant: ann}, {Tenant: bob, stopping: true}}}, nil},
		"nor one under a hard limit":                   {cardState{health: unreadable, tenants: []tenantState{{Tenant: ann, limited: true}, {Tenant: bob}}}, []*Tenant{bob}},
		"nor a guest, though it counts as a neighbour": {cardState{health: unreadable, tenants: []tenantState{{Tenant: &Tenant{Guest: true}}, {Tenant: bob}}}, []*Tenant{bob}},
		"everyone on a lost card":                      {cardState{health: lost, tenants: []tenantState{{Tenant: ann, limited: true}}}, []*Tenant{ann}},
	} {
		orders, _ := testConfig.stops(c.card, at(12000))
		must.SliceEqOp(t, c.want, stopped(orders), must.Sprint(name))
	}
}

func TestWhoIsRerun(t *testing.T) {
	victim, exceeded, faulty := Finding{Victim: true}, &Notice{Kind: Exceeded}, &Notice{Kind: Faulty}
	for name, c := range map[string]struct {
		Ending
		want Outcome
	}{
		"a victim":                      {Ending{Finding: victim, RetriesLeft: 1}, RerunAfterBurst},
		"a pinned victim":               {Ending{Finding: victim, RetriesLeft: 1, Pinned: true}, RerunAfterBurst},
		"a victim with no retries":      {Ending{Finding: victim}, Ends},
		"a victim that Nomad stops":     {Ending{Finding: victim, RetriesLeft: 1, Cancelled: true}, Ends},
		"an offender":                   {Ending{Stop: exceeded, Finding: victim, RetriesLeft: 1}, EndsStopped},
		"a task on a faulty card":       {Ending{Stop: faulty, RetriesLeft: 1}, RerunAfterCardTrouble},
		"the same, if it had succeeded": {Ending{Stop: faulty, RetriesLeft: 1, Succeeded: true}, Ends},
		"the same, if it is pinned":     {Ending{Stop: faulty, RetriesLeft: 1, Pinned: true}, EndsStopped},
		"the same, with no retries":     {Ending{Stop: faulty}, EndsStopped},
	} {
		must.Eq(t, c.want, c.Outcome(), must.Sprint(name))
	}
}

func TestHealth(t *testing.T) {
	const day = 86400000
	for _, c := range []struct {
		health
		ms      int
		trouble trouble
		want    string
	}{
		{health{err: errors.New("boom"), failingSince: epoch, erringSince: epoch}, 11999, harmless, ""},
		{health{err: errors.New("boom"), failingSince: epoch, erringSince: epoch}, 12000, blind, "no reading for 12s (boom)"},
		{health{err: gpu.ErrLost, failingSince: epoch}, 0, broken, "the card is lost"},
		{health{err: gpu.ErrLibrary, failingSince: epoch}, day, harmless, "the NVML library cannot be used (running tasks go on, unwatched)"},
		{health{fault: gpu.Fault{XID: 119}}, day, broken, "the card reported XID 119 and needs a reset"},
		{health{fault: gpu.Fault{Action: gpu.Reboot}}, 0, broken, "the card needs the node to be rebooted"},
		{health{fault: gpu.Fault{XID: 48, Action: gpu.DrainAndReset}}, 0, harmless, "the card reported XID 48 and needs a reset"},
	} {
		trouble, got := c.problem(testConfig, at(c.ms))
		must.Eq(t, c.trouble, trouble)
		must.Eq(t, c.want, got)
	}
}

func TestTimeThatNVMLWasReleasedDoesNotCountAsUnreadable(t *testing.T) {
	var h health
	h.failed(at(0), gpu.ErrReleased)
	h.failed(at(60000), errors.New("starting"))
	_, problem := h.problem(testConfig, at(61000))
	must.Eq(t, "", problem)
}

func TestBorrowerThatTookMoreThanItWasLentLosesItsLoanFirst(t *testing.T) {
	borrower := func(name string, grewAtMS int) tenantState {
		who := tenant(name)
		who.Grant.Limit = 4 * share
		return tenantState{Tenant: who, used: share + 3000, grewAt: at(grewAtMS)}
	}
	unasked, lent := borrower("unasked", 1), borrower("lent", 2)
	card := cardState{tenants: []tenantState{unasked, lent}, claims: ledger.Claims{Booked: 4 * share, Room: -700}}
	orders, _ := testConfig.stops(card, at(3))
	must.SliceEqOp(t, []*Tenant{lent.Tenant}, stopped(orders))
	card.claims.Loans = map[model.Task]size.MiB{lent.Task: 3000}
	orders, _ = testConfig.stops(card, at(3))
	must.SliceEqOp(t, []*Tenant{unasked.Tenant}, stopped(orders))
}
