package node

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/guest"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

func TestGuestGetsOnlyTheReservationsMadeForIt(t *testing.T) {
	placed := time.Now()
	task := guest.Task{Task: model.Task{Alloc: "a", Name: "work"}, Prepared: placed, Launched: placed.Add(time.Second),
		Env: map[string]string{"own": "", "restarted": "", "stale": "", "later": "", "taken": "", "sibling's": ""}}
	entry := func(token string, after time.Duration) reservation.Entry {
		return reservation.Entry{Token: token, Card: "A", Instances: []string{"A-0"}, Made: placed.Add(after)}
	}
	own, restarted, taken, siblings := entry("own", 1), entry("restarted", 1), entry("taken", 1), entry("sibling's", 1)
	seen := func(who model.Task, e reservation.Entry) *Guest {
		return new(Node).newGuest(guestRecord{Task: guest.Task{Task: who}, Reservations: []reservation.Entry{e}, Ended: true})
	}
	must.Eq(t, []reservation.Entry{own, restarted}, reservationsOf(task,
		[]reservation.Entry{own, restarted, entry("unnamed", 1), entry("stale", -1), entry("later", 2*time.Second), taken, siblings},
		[]*Guest{seen(task.Task, restarted), seen(model.Task{Alloc: "b", Name: "work"}, taken), seen(model.Task{Alloc: "a", Name: "side"}, siblings)}))
}

// oneGuest is a machine with one start of a task at a time, which is told by its launcher.
type oneGuest struct {
	Guests
	// unstuck holds up every look until it is closed.
	unstuck chan struct{}
	mu      sync.Mutex
	task    guest.Task
}

func (m *oneGuest) Find() []guest.Task {
	<-m.unstuck
	m.mu.Lock()
	defer m.mu.Unlock()
	return []guest.Task{m.task}
}

func (m *oneGuest) Pids(t guest.Task) ([]int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if t.Launcher != m.task.Launcher {
		return nil, nil
	}
	return []int{1}, nil
}

// nodeWithGuest has an open reservation for the machine's task, on a card that cannot be read.
func nodeWithGuest(t *testing.T) (*Node, *oneGuest) {
	config := Config{StateDir: t.TempDir()}
	must.NoError(t, reservation.In(config.StateDir).Add(reservation.Entry{Token: "token", Card: "A", Instances: []string{"A-0"}, Share: size.GiB}))
	m := &oneGuest{
		unstuck: make(chan struct{}),
		task:    guest.Task{Task: model.Task{Alloc: "a", Name: "work"}, AllocDir: t.TempDir(), Env: map[string]string{"token": ""}},
	}
	n := newNode(t.Context(), config, Host{
		Cards: unreadableCards{}, Guests: m, WriteFile: func(string, any) error { return nil },
		OpenReport: func(report.Subject) Report { return noReport{} },
	}, hclog.NewNullLogger())
	n.isGuard = true // it needs no Nomad, and starts no guard
	go n.keepGuests()
	return n, m
}

type unreadableCards struct{ Cards }

func (unreadableCards) List(string, bool) (gpu.Listing, error) {
	return gpu.Listing{}, errors.ErrUnsupported
}

func TestGuestsNextStartIsBookedAsSoonAsTheLastHasEnded(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n, m := nodeWithGuest(t)
		close(m.unstuck)
		n.meetStranger()
		first := n.allGuests()[0]
		m.mu.Lock()
		m.task.Launcher.PID++
		m.mu.Unlock()
		<-first.done
		synctest.Wait()
		must.Eq(t, 2, n.allGuests()[0].saved.Load().Attempt)
	})
}

func TestStuckLookForGuestsIsNotedAndHoldsUpNoSample(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n, m := nodeWithGuest(t)
		began := time.Now()
		for range 3 {
			n.meetStranger()
		}
		must.Eq(t, lookWithin, time.Since(began))
		must.SliceEmpty(t, n.snapshot().Notes)

		time.Sleep(lookStuckAfter)
		must.StrContains(t, strings.Join(n.snapshot().Notes, ""), "not being booked")
		close(m.unstuck)
		synctest.Wait()
		must.SliceEmpty(t, n.snapshot().Notes)
		must.Len(t, 1, n.allGuests())
	})
}
