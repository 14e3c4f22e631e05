// Package enforcer turns samples of the cards into who uses what, and holds the
// one policy: who is stopped, who is to blame, and who is rerun.
package enforcer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/size"
)

// Config is the agent's `watchdog` block.
type Config struct {
	// Interval is how often the total is read on a card where a burst could take booked memory.
	Interval  time.Duration
	Tolerance size.MiB
	Grace     time.Duration
	// UnreadableAfter is how long a card may give errors before the tasks that share it are stopped.
	UnreadableAfter time.Duration
	// BlockedAfter is the same for a card whose calls only block, as they do for
	// minutes while a program pins host memory. Less than UnreadableAfter counts as that.
	BlockedAfter time.Duration
	// ReportOnly tells of every verdict and stops nothing.
	ReportOnly bool
	// ReportGuests does the same for the tasks of other drivers alone.
	ReportGuests bool
}

// Cards reads the cards. Each call must return within a deadline.
type Cards interface {
	Used(uuid string) (size.MiB, error)
	// List, if quick, may skip lists that were empty, where the others account for every change in the total.
	List(uuid string, quick bool) (gpu.Listing, error)
	// WatchTotal returns a channel that is closed when the total has left the band, or
	// cannot be read. It is nil if the card cannot be watched. The zero Band ends a card's watch.
	WatchTotal(uuid string, band gpu.Band) <-chan struct{}
	// Activity covers the time since the last call for that card.
	Activity(uuid string) (gpu.Activity, error)
}

// Reading is one card's state.
type Reading struct {
	UUID string
	// Took is how long the card took to read.
	Took time.Duration
	// Problem says why the card is unhealthy.
	Problem string

	Used, Unowned size.MiB
	Foreign       []Foreign
	Pressure      ledger.Pressure
	// Lasting is the part of Pressure.Excess that the watchdog lets stand, such as loans, by task.
	Lasting map[model.Task]size.MiB
	HostUse
}

// HostUse is zero unless the card's memory is the host's.
type HostUse struct {
	// Host is the memory in use that is neither on the card nor a tenant's booked RAM.
	Host size.MiB
	// Absorbed is the memory in use that Reading.Used leaves out.
	Absorbed size.MiB
	// NoFigure is true while the card gives none for some process.
	NoFigure bool
}

// Foreign is a process that belongs to no task.
type Foreign struct {
	PID  int
	Name string
	Used size.MiB
}

// Watchdog has one sampler for each card.
type Watchdog struct {
	// Identify looks a process up. It may be replaced before the first Add.
	Identify func(pid int) Identity
	// Stranger is called for a new process that is no tenant's, before that counts
	// as foreign. It may Watch a tenant, and must return soon. It may be replaced before the first Add.
	Stranger func()

	ctx    context.Context
	config Config
	cards  Cards
	// observe gets each reading before any verdict on it, and answers with the card's bookings.
	observe func(Reading) ledger.Claims

	mu       sync.Mutex
	samplers map[string]*sampler

	// watched counts the cards on the node.
	watched atomic.Int64
	movers  movers
}

// New returns a watchdog that runs until the context ends.
func New(ctx context.Context, config Config, cards Cards, observe func(Reading) ledger.Claims) *Watchdog {
	return &Watchdog{Identify: Identify, Stranger: func() {}, ctx: ctx, config: config, cards: cards, observe: observe, samplers: map[string]*sampler{}}
}

// Add starts sampling a card, of which programs can use this much. Watch the
// tenants that are already on it first, or they will be taken for foreign.
func (w *Watchdog) Add(uuid string, capacity size.MiB) {
	s := w.sampler(uuid)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.capacity, s.gone = capacity, nil
	if s.setOnNode(true); !s.running {
		s.running = true
		go s.run()
	}
}

// Remove stops the reading of a card that has gone, once it has no tenants. Until then the cause, if any, is why its readings fail.
func (w *Watchdog) Remove(uuid string, cause error) {
	s := w.sampler(uuid)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gone = cause
	s.setOnNode(false)
}

// setOnNode needs s.mu.
func (s *sampler) setOnNode(on bool) {
	if s.onNode == on {
		return
	}
	if s.onNode, s.due = on, (time.Time{}); on {
		s.watched.Add(1)
	} else {
		s.watched.Add(-1)
	}
	if s.running {
		nudge.Send(s.nudged)
	}
}

// HasTenants reports whether anything that was given the card still runs.
func (w *Watchdog) HasTenants(uuid string) bool { return len(w.sampler(uuid).present()) > 0 }

// Fault replaces what is known to be wrong with a card. It holds until a fault
// with no XID and no action is given.
func (w *Watchdog) Fault(f gpu.Fault) {
	s := w.sampler(f.UUID)
	s.mu.Lock()
	s.health.fault, s.due = f, time.Time{}
	s.mu.Unlock()
	nudge.Send(s.nudged)
}

func (w *Watchdog) sampler(uuid string) *sampler {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := w.samplers[uuid]
	if s == nil {
		s = &sampler{Watchdog: w, uuid: uuid, serial: len(w.samplers), nudged: make(chan struct{}, 1), tenants: map[*Tenant]*tenancy{}}
		w.samplers[uuid] = s
	}
	return s
}
