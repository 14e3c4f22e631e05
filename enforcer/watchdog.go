// Package enforcer watches the cards. It stops a task that outgrows its share,
// and tells whether a neighbour is to blame for an out-of-memory error.
package enforcer

import (
	"context"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

// Config is the agent's `watchdog` block.
type Config struct {
	Tolerance       size.MiB
	Grace           time.Duration
	UnreadableAfter time.Duration
	// ReportOnly tells of every verdict and stops nothing.
	ReportOnly bool
}

// Cards reads the cards. Each call must return within a deadline.
type Cards interface {
	Used(uuid string) (size.MiB, error)
	Processes(uuid string) ([]gpu.Process, error)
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
}

// Foreign is a process that belongs to no task.
type Foreign struct {
	PID  int
	Name string
	Used size.MiB
}

// Watchdog has one sampler for each card.
type Watchdog struct {
	ctx    context.Context
	config Config
	cards  Cards
	// observe gets each reading before any verdict on it, and answers with the card's bookings.
	observe func(Reading) ledger.Claims

	mu       sync.Mutex
	samplers map[string]*sampler
}

// New returns a watchdog that runs until the context ends.
func New(ctx context.Context, config Config, cards Cards, observe func(Reading) ledger.Claims) *Watchdog {
	return &Watchdog{ctx: ctx, config: config, cards: cards, observe: observe, samplers: map[string]*sampler{}}
}

// Add starts sampling a card, of which programs can use this much. Watch the
// tenants that are already on it first, or they will be taken for foreign.
func (w *Watchdog) Add(uuid string, capacity size.MiB) {
	s := w.sampler(uuid)
	s.mu.Lock()
	s.capacity = capacity
	s.mu.Unlock()
	s.start.Do(func() { go s.run() })
}

// Fault reports an XID that means a faulty card.
func (w *Watchdog) Fault(f gpu.Fault) {
	s := w.sampler(f.UUID)
	s.mu.Lock()
	s.health.xid, s.health.xidAt, s.due = f.XID, time.Now(), time.Time{}
	s.mu.Unlock()
}

func (w *Watchdog) sampler(uuid string) *sampler {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := w.samplers[uuid]
	if s == nil {
		s = &sampler{Watchdog: w, uuid: uuid, tenants: map[*Tenant]*tenancy{}}
		w.samplers[uuid] = s
	}
	return s
}
