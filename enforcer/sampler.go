package enforcer

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/size"
)

// sampler reads one card and acts on what it sees.
type sampler struct {
	*Watchdog
	uuid string
	// serial counts the watchdog's cards from 0.
	serial int
	// nudged has a value when the card's pace may have changed.
	nudged chan struct{}

	// sampling is held across a whole sample, including calls that may hang.
	sampling sync.Mutex
	// begun counts the samples.
	begun    atomic.Int64
	listedAt time.Time
	// fullyListedAt is the last sample that could skip no list.
	fullyListedAt time.Time
	// identified is the last snapshot whose processes were looked up.
	identified  snapshot
	attribution attribution
	hostUse     levels

	mu sync.Mutex
	// onNode is true from Add until Remove, and running while run is. gone is Remove's cause.
	onNode, running bool
	gone            error
	capacity        size.MiB
	tenants         map[*Tenant]*tenancy
	health          health
	last            breakdown
	pidOwners       pidOwners
	// total is the card's own figure at the last sample. The processes' sum, and so last.used, can be higher.
	// With unified memory, last.used leaves out the host's part.
	total size.MiB
	// due is when the lists must next be read, even if the total has not moved.
	due time.Time
	ration
	turns turns
	// booked is the sum of the card's shares at the last reading.
	booked size.MiB
}

// refresh returns once a sample has begun after the call. It does not queue up behind a failing card.
func (s *sampler) refresh() {
	defer nudge.Send(s.nudged)
	before := s.begun.Load()
	if s.failing() {
		return
	}
	s.sampling.Lock()
	defer s.sampling.Unlock()
	s.identified = snapshot{}
	if s.begun.Load() == before && !s.failing() && s.sample() {
		s.sample()
	}
}

func (s *sampler) failing() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.health.err != nil
}

func (s *sampler) problem() (trouble, string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.health.problem(s.config, time.Now())
}

func (s *sampler) add(on *tenancy) {
	defer nudge.Send(s.nudged)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tenants[on.Tenant], on.foreignBefore = on, s.last.foreign
	s.join(on)
	if on.Guest {
		// It may have memory already, and its booking may be what a neighbour has taken.
		s.due = time.Time{}
	}
	// The card as it was before the attempt: none of that memory can be its own.
	if len(on.history) == 0 {
		s.record(on, s.last)
	}
}

func (s *sampler) present() []*tenancy {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.tenants))
}

// sample reads the lists and acts on them. It returns true if a stop waits only for a confirming sample.
func (s *sampler) sample() (confirm bool) {
	s.begun.Add(1)
	s.listedAt = time.Now()
	snap, err := s.read()
	if err != nil {
		s.failed(s.listedAt, err)
		return false
	}
	total := snap.used[1]
	host := s.takeOutHost(&snap)
	t := s.attribution.attribute(snap)
	t.host = host

	s.mu.Lock()
	grown := t.used - s.last.used
	s.health.err, s.last, s.total, s.due = nil, t, total, t.at.Add(listEvery)
	s.pidOwners.note(snap.processes)
	for _, on := range s.tenants {
		if _, lacksFigure := t.unknown[on.Tenant]; !lacksFigure {
			on.counted = 0
		}
		on.unknown = t.unknown[on.Tenant] && on.counted == 0 || snap.unlisted[on.Tenant] != nil
		s.measure(on, t, grown)
		if err := snap.unlisted[on.Tenant]; err != nil {
			on.health.failed(t.at, err)
		} else {
			on.health = health{}
		}
	}
	if low, high := snap.bounds(); low < high {
		s.due = t.at
	}
	reading, tenants := s.reading(t), maps.Clone(s.tenants)
	s.mu.Unlock()
	return s.enforce(reading, tenants, t.at)
}

// measure updates a tenant's figures, from a sample in which the card's total has grown by so much. The caller holds s.mu.
func (s *sampler) measure(on *tenancy, t breakdown, grown size.MiB) {
	used, listed := t.inUse[on.Tenant]
	// The total is a second reading of the tenant's use, if it has risen by just as much.
	totalAgrees := t.exact && gpu.Near(grown, used-on.used)
	if on.lingering = t.lingering[on.Tenant]; used > on.used {
		on.grewAt = t.at
	}
	on.used, on.shown = used, max(used, on.counted)
	on.peak, on.measured = max(on.peak, on.shown), on.measured || listed || on.counted > 0
	if on.unknown {
		on.integrator.add(t.at, on.integrator.sum.Used) // the last figure is the best guess
	} else {
		on.integrator.add(t.at, on.shown)
	}
	switch limit := on.Grant.Limit; {
	case used <= limit+s.config.Tolerance:
		if on.overSince = (time.Time{}); on.shown*10 >= limit*9 {
			on.tell(Notice{Kind: Near, Card: s.uuid, Used: on.shown})
		}
	case !on.state().reported:
		on.confirmed = totalAgrees || !on.overSince.IsZero()
		if on.overSince = cmp.Or(on.overSince, t.at); !on.Guest {
			s.listAgain(t.at, on.overSince.Add(s.config.Grace))
		}
	}
	s.record(on, t)
	if on.ChartEach != nil && on.measured && !on.unknown {
		on.ChartEach(slices.Index(on.cards, on), t.at, on.shown, max(0, t.used-max(t.of(on.Tenant), on.shown)))
	}
}

func (s *sampler) record(on *tenancy, t breakdown) {
	if t.at.IsZero() || s.capacity == 0 {
		return
	}
	before := on.history.last()
	on.history = on.history.with(t.periodOf(on, s.capacity, s.config.Tolerance))
	after := on.history.last()
	if before.shortage != nil && after.shortage == nil {
		on.calmAt = t.at
	}
	if before.over != after.over && after.shortage != nil || !before.shortage.sameParties(after.shortage) {
		nudge.Send(on.noted)
	}
}

// reading describes the card. The caller holds s.mu.
func (s *sampler) reading(t breakdown) Reading {
	p := ledger.Pressure{Unreadable: s.health.err != nil, Steady: t.steady, Fresh: t.fresh + t.doubted(), HostRoom: t.host.room}
	var lasting map[model.Task]size.MiB
	for tenant, on := range s.tenants {
		excess := max(0, t.of(tenant)-on.Grant.Share)
		if p.Excess += excess; excess > 0 && (on.Guest || t.of(tenant) <= on.Grant.Limit+s.config.Tolerance && !on.stopping()) {
			if lasting == nil {
				lasting = map[model.Task]size.MiB{}
			}
			lasting[on.Task] = excess
		}
	}
	for tenant, amount := range t.lingering {
		if s.tenants[tenant] == nil {
			p.Lingering += amount
		}
	}
	_, problem := s.health.problem(s.config, time.Now())
	return Reading{UUID: s.uuid, Took: time.Since(s.listedAt), Problem: problem, Used: t.used, Unowned: t.unowned, Foreign: t.foreign, HostUse: t.host.HostUse, Pressure: p, Lasting: lasting}
}

func (s *sampler) failed(began time.Time, err error) {
	s.mu.Lock()
	s.health.failed(began, cmp.Or(s.gone, err))
	s.due = time.Time{}
	reading, tenants := s.reading(s.last), maps.Clone(s.tenants)
	reading.Took = time.Since(began)
	s.mu.Unlock()
	s.enforce(reading, tenants, time.Now())
}

// enforce carries out the policy, and is the only place that stops a tenant. It kills at
// every sample until the tenant is gone, since an order can come while the attempt is being launched.
// The tenants are those of the reading: one that has ended since still explains its part of it.
func (s *sampler) enforce(reading Reading, tenants map[*Tenant]*tenancy, now time.Time) (confirm bool) {
	card := cardState{uuid: s.uuid, claims: s.observe(reading)}
	// Memory that is about to go is no reason to stop anyone before the grace is up.
	card.claims.Room += reading.Pressure.Lingering + reading.Pressure.Fresh

	s.mu.Lock()
	// The host's reserve is a booking like any other, so a task that is alone has a neighbour to harm.
	card.claims.Booked, card.hasHost = card.claims.Booked+s.last.host.reserve, s.last.host.reserve > 0
	card.health, s.booked = s.health, card.claims.Booked
	for tenant, on := range tenants {
		state := on.state()
		state.stopping = state.stopping || s.tenants[tenant] == nil
		card.tenants = append(card.tenants, state)
		if on.Inform != nil && s.health.err == nil {
			s.inform(on, card.claims)
		}
	}
	orders, confirm := s.config.stops(card, now)
	for _, o := range orders {
		if o.Kind == Exceeded {
			o.After += time.Since(now) // the sample's own time
		}
		tenants[o.tenant].tell(o.Notice)
	}
	s.mu.Unlock()

	for _, on := range s.present() {
		if on.stopping() {
			on.Kill()
		}
	}
	return confirm
}
