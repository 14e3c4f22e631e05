package enforcer

import (
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

// memory is the part of a card that most tests need.
type memory interface {
	Used(uuid string) (size.MiB, error)
	Processes(uuid string) ([]gpu.Process, error)
}

// plainCard cannot watch its own total, and does not measure compute.
type plainCard struct{ memory }

func (c plainCard) List(uuid string, _ bool) (gpu.Listing, error) {
	used, usedErr := c.Used(uuid)
	processes, err := c.Processes(uuid)
	return gpu.Listing{Before: used, After: used, Processes: processes}, errors.Join(usedErr, err)
}

func (plainCard) WatchTotal(string, gpu.Band) <-chan struct{} { return nil }
func (plainCard) Activity(string) (gpu.Activity, error)       { return nil, errors.ErrUnsupported }

// fakeCard has this process on it.
type fakeCard struct{ used size.MiB }

func (c *fakeCard) Used(string) (size.MiB, error) { return c.used, nil }

func (c *fakeCard) Processes(string) ([]gpu.Process, error) {
	return []gpu.Process{{PID: os.Getpid(), Used: c.used, Known: true}}, nil
}

func TestATaskWhoseProcessesCannotBeListedCostsItsNeighboursNothing(t *testing.T) {
	card := &fakeCard{used: 1000}
	w := New(t.Context(), Config{Tolerance: 256}, plainCard{card}, func(r Reading) ledger.Claims {
		must.Eq(t, "", r.Problem)
		return ledger.Claims{}
	})
	watch := func(err error, pids ...int) *Watch {
		return w.Watch(Tenant{
			Grant: ledger.Grant{Cards: []string{"A"}, Share: share}, Pids: func() ([]int, error) { return pids, err },
			Kill: func() {},
		})
	}
	unlisted, neighbour := watch(errors.New("boom")), watch(nil, os.Getpid())
	w.sampler("A").refresh()
	must.Eq(t, 1, len(unlisted.Notices))
	must.Eq(t, Unreadable, (<-unlisted.Notices).Kind)
	must.Eq(t, 0, len(neighbour.Notices))

	card.used = 9000
	w.sampler("A").refresh()
	must.Eq(t, 1, len(neighbour.Notices))
	must.Eq(t, Exceeded, (<-neighbour.Notices).Kind)
}

// listedCard has these processes on it, by pid.
type listedCard map[int]size.MiB

func (c listedCard) Used(string) (used size.MiB, _ error) {
	for _, amount := range c {
		used += amount
	}
	return used, nil
}

func (c listedCard) Processes(string) (all []gpu.Process, _ error) {
	for pid, amount := range c {
		all = append(all, gpu.Process{PID: pid, Used: amount, Known: true})
	}
	return all, nil
}

func TestNoLoanIsRecalledForThatOfATaskThatEndsDuringTheSample(t *testing.T) {
	var (
		w      *Watchdog
		ending *Watch
	)
	w = New(t.Context(), Config{Tolerance: 256}, plainCard{listedCard{1: share + 1000, 2: share + 9000}}, func(r Reading) ledger.Claims {
		delete(w.sampler("A").tenants, ending.Tenant)
		return ledger.Claims{Booked: 3 * share, Room: 5000 - r.Pressure.Excess}
	})
	w.Identify = func(int) Identity { return Identity{Started: "1"} }
	borrower := func(pid int) *Watch {
		return w.Watch(Tenant{
			Grant: ledger.Grant{Cards: []string{"A"}, Share: share, Limit: 4 * share}, Pids: func() ([]int, error) { return []int{pid}, nil },
			Kill: func() {},
		})
	}
	staying := borrower(1)
	ending = borrower(2)
	w.sampler("A").refresh()
	must.Eq(t, 0, len(staying.Notices))
}

// oneProcessCard has 1,000 MiB in use, and lists this for it.
type oneProcessCard struct{ listed []gpu.Process }

func (*oneProcessCard) Used(string) (size.MiB, error) { return 1000, nil }

func (c *oneProcessCard) Processes(string) ([]gpu.Process, error) { return c.listed, nil }

func TestAUseThatCannotBeToldIsNotZero(t *testing.T) {
	honest := []gpu.Process{{PID: 1, Used: 1000, Known: true}}
	for name, c := range map[string]struct {
		listed []gpu.Process
		cgroup error
		known  bool
	}{
		"no figure":            {listed: []gpu.Process{{PID: 1}}},
		"an impossible figure": {listed: []gpu.Process{{PID: 1, Used: 50000, Known: true}}},
		"an unreadable cgroup": {listed: honest, cgroup: errors.New("boom")},
		"no process":           {known: true},
	} {
		t.Run(name, func(t *testing.T) {
			var (
				card    = &oneProcessCard{honest}
				cgroup  error
				charted []size.MiB
			)
			w := New(t.Context(), Config{Tolerance: 256}, plainCard{card}, func(Reading) ledger.Claims { return ledger.Claims{} })
			w.Identify = func(int) Identity { return Identity{Started: "1"} }
			watch := w.Watch(Tenant{
				Grant: ledger.Grant{Cards: []string{"A"}, Share: share}, Kill: func() {},
				Pids: func() ([]int, error) {
					if cgroup != nil {
						return nil, cgroup
					}
					return []int{1}, nil
				},
				ChartEach: func(_ int, _ time.Time, own, _ size.MiB) { charted = append(charted, own) },
			})
			w.sampler("A").refresh()
			must.Eq(t, Usage{Used: 1000, Peak: 1000, Measured: true, Current: true}, watch.Usage(""))

			card.listed, cgroup = c.listed, c.cgroup
			w.sampler("A").refresh()
			must.Eq(t, Usage{Peak: 1000, Measured: true, Current: c.known}, watch.Usage(""))
			must.Eq(t, c.known, slices.Contains(charted, 0))
			must.Eq(t, c.known, watch.Integral("A", time.Now()).Used == 0)
		})
	}
}
