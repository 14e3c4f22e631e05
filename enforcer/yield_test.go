package enforcer

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

func TestWhoYields(t *testing.T) {
	now := time.Now()
	ago := func(seconds int) time.Time { return now.Add(-time.Duration(seconds) * time.Second) }
	service := func(id string, s ledger.Service) ledger.Holder {
		return ledger.Holder{Ticket: &ledger.Ticket{ID: id, Priority: 50, Sleeps: true}, Service: s, Share: 1000}
	}
	borrower := func(id string, loan size.MiB) ledger.Holder {
		return ledger.Holder{Ticket: &ledger.Ticket{ID: id, Priority: 10}, Share: 1000, Excess: loan, Borrows: true}
	}
	preemptible := func(id string, priority, age int, share size.MiB) ledger.Holder {
		return ledger.Holder{Ticket: &ledger.Ticket{ID: id, Priority: priority, Preemptible: true}, Since: ago(age), Share: share}
	}
	all := []ledger.Holder{
		preemptible("old", 20, 99, 1000), preemptible("young", 20, 1, 1000), preemptible("lowest", 10, 99, 1000), preemptible("equal", 50, 1, 1000),
		borrower("small loan", 300), borrower("loan", 1000), borrower("within the tolerance", 256),
		service("idle", ledger.Service{IdleSince: ago(5)}), service("idlest", ledger.Service{IdleSince: ago(50)}),
		service("between requests", ledger.Service{IdleSince: now, TurnEnds: ago(-1)}), service("busy", ledger.Service{TurnEnds: ago(1)}),
	}
	task, wake := ledger.Ticket{Priority: 50}, ledger.Ticket{Priority: 50, Sleeps: true}
	booked := func(amount size.MiB) ledger.Lack { return ledger.Lack{Booked: amount, Used: amount} }
	for name, c := range map[string]struct {
		waiter  ledger.Ticket
		lack    ledger.Lack
		holders []ledger.Holder
		want    []string
	}{
		"the longest idle first":                  {task, booked(1000), all, []string{"idlest"}},
		"then the largest loan":                   {task, ledger.Lack{Used: 4000}, all, []string{"idlest", "idle", "loan"}},
		"a borrower's share is never taken":       {task, booked(4000), all, []string{"idlest", "idle", "lowest", "young"}},
		"nobody unless that is enough":            {task, booked(5001), all, nil},
		"a busy service only for a wake":          {wake, booked(5001), all, []string{"idlest", "idle", "lowest", "young", "old", "busy"}},
		"none that a larger one makes needless":   {task, booked(3000), []ledger.Holder{all[2], preemptible("large", 20, 1, 3000)}, []string{"large"}},
		"no service that would push it out":       {ledger.Ticket{Priority: 49, Preemptible: true}, booked(1000), all[7:], nil},
		"but one that could not":                  {ledger.Ticket{Priority: 1}, booked(1000), all[7:], []string{"idlest"}},
		"an idle service frees no room for wakes": {task, ledger.Lack{Fixed: 1}, all[7:], nil},
	} {
		var got []string
		for _, y := range (Config{Tolerance: 256}).WhoYields(&c.waiter, c.lack, c.holders, now) {
			got = append(got, y.ID)
		}
		must.Eq(t, c.want, got, must.Sprint(name))
	}
}
