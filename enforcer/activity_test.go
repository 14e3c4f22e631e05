package enforcer

import (
	"errors"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

// workingCards have the same processes each, and answer for activity as the test says.
type workingCards struct {
	processes []gpu.Process
	activity  func(uuid string) (gpu.Activity, error)
}

func (c *workingCards) Used(string) (used size.MiB, _ error) {
	for _, p := range c.processes {
		used += p.Used
	}
	return used, nil
}

func (c *workingCards) Processes(string) ([]gpu.Process, error)    { return c.processes, nil }
func (c *workingCards) Activity(uuid string) (gpu.Activity, error) { return c.activity(uuid) }

func (*workingCards) WatchTotal(string, gpu.Band) <-chan struct{} { return nil }

func (c *workingCards) List(uuid string, quick bool) (gpu.Listing, error) {
	return plainCard{c}.List(uuid, quick)
}

func processesOf(pids ...int) (all []gpu.Process) {
	for _, pid := range pids {
		all = append(all, gpu.Process{PID: pid, Used: 500, Known: true})
	}
	return all
}

func inKernels(percents map[int]int) gpu.Activity {
	activity := gpu.Activity{}
	for pid, percent := range percents {
		activity[pid] = gpu.Busy{Any: percent, Kernels: percent}
	}
	return activity
}

// healthyWatchdog fails the test if a card is ever said to have a problem.
func healthyWatchdog(t *testing.T, cards Cards) *Watchdog {
	w := New(t.Context(), Config{Tolerance: 256}, cards, func(r Reading) ledger.Claims {
		must.Eq(t, "", r.Problem)
		return ledger.Claims{}
	})
	w.Identify = func(int) Identity { return Identity{Started: "1"} }
	return w
}

func tenantOn(cards []string, pids ...int) Tenant {
	return Tenant{
		Grant: ledger.Grant{Cards: cards, Share: share}, Pids: func() ([]int, error) { return pids, nil },
		Kill: func() {},
	}
}

func readOnce(w *Watchdog, uuids ...string) {
	for _, uuid := range uuids {
		w.sampler(uuid).refresh()
		w.sampler(uuid).readActivity()
	}
}

func TestATenantIsAsBusyAsItsProcessesTogether(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const stranger = 9
		activity, onA := inKernels(map[int]int{1: 30, 2: 15, 4: 70, 5: 60, stranger: 50}), []string{"A"}
		cards := &workingCards{processesOf(1, 2, 3, 4, 5, stranger), func(string) (gpu.Activity, error) { return activity, nil }}
		w := healthyWatchdog(t, cards)
		busy, idle, full := w.Watch(tenantOn(onA, 1, 2)), w.Watch(tenantOn(onA, 3)), w.Watch(tenantOn(onA, 4, 5))
		must.Nil(t, busy.Usage("A").Busy)

		readOnce(w, "A")
		must.Eq(t, new(45), busy.Usage("A").Busy)
		must.Eq(t, new(100), full.Usage("A").Busy)
		must.Eq(t, new(0), idle.Usage("A").Busy)
		must.True(t, idle.Usage("A").BusyAt.IsZero())

		time.Sleep(time.Second)
		cards.processes, activity = processesOf(1, 3), inKernels(map[int]int{2: 20})
		readOnce(w, "A")
		must.Eq(t, new(20), busy.Usage("A").Busy, must.Sprint("the last work of a process that has ended"))
		lastWork := time.Now()

		time.Sleep(time.Second)
		readOnce(w, "A")
		must.Eq(t, new(0), busy.Usage("A").Busy, must.Sprint("its pid is no longer the tenant's"))
		must.Eq(t, lastWork, busy.Usage("A").BusyAt)
	})
}

func TestComputeThatIsNotMeasuredIsNeverZero(t *testing.T) {
	failures := map[string]error{}
	cards := &workingCards{processesOf(1), func(uuid string) (gpu.Activity, error) {
		return map[string]gpu.Activity{"B": {1: {Any: 40}}}[uuid], failures[uuid]
	}}
	w := healthyWatchdog(t, cards)
	both := w.Watch(tenantOn([]string{"A", "B"}, 1))
	unlisted := tenantOn([]string{"A"})
	unlisted.Pids = func() ([]int, error) { return nil, errors.New("boom") }
	unknown := w.Watch(unlisted)
	readOnce(w, "A", "B")
	must.Eq(t, new(40), both.Usage("").Busy)
	must.Nil(t, unknown.Usage("").Busy)

	for _, failures["B"] = range []error{errors.ErrUnsupported, gpu.ErrTimeout, gpu.ErrLost} {
		readOnce(w, "A", "B")
		must.Eq(t, new(0), both.Usage("A").Busy)
		must.Nil(t, both.Usage("B").Busy)
		must.Nil(t, both.Usage("").Busy)
		must.Eq(t, 0, len(both.Notices))
	}
}

func TestABurstIsStoppedWhileAReadingOfActivityHangs(t *testing.T) {
	hanging := make(chan struct{})
	cards := &workingCards{[]gpu.Process{{PID: 1, Used: 2 * share, Known: true}}, func(string) (gpu.Activity, error) {
		close(hanging)
		<-t.Context().Done()
		return nil, gpu.ErrTimeout
	}}
	w := healthyWatchdog(t, cards)
	offender := w.Watch(tenantOn([]string{"A"}, 1))
	go w.sampler("A").runActivity(t.Context())
	<-hanging
	w.sampler("A").poll()
	must.Eq(t, 1, len(offender.Notices))
	must.True(t, (<-offender.Notices).Stopped)
}
