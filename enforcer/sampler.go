package enforcer

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// interval is how often the card's total is read, which takes microseconds.
	interval = 50 * time.Millisecond
	// idleTicks is how many intervals pass between reads of a card with no tenant.
	idleTicks = 5
	// listEvery is how often process lists are read while the total stands
	// still. They take milliseconds, under a lock that programs also need.
	listEvery = time.Second
	// listWhileOver keeps `grace` accurate.
	listWhileOver = 200 * time.Millisecond
	// jitter is how far a desktop moves the total without anything happening.
	jitter size.MiB = 32
)

// sampler reads one card and acts on what it sees.
type sampler struct {
	*Watchdog
	uuid  string
	start sync.Once

	// sampling is held across a whole sample, including calls that may hang.
	sampling sync.Mutex
	listedAt time.Time
	books    books

	mu       sync.Mutex
	capacity size.MiB
	tenants  map[*Tenant]*tenancy
	health   health
	last     tally
	// due is when the lists must next be read, even if the total has not moved.
	due time.Time
}

func (s *sampler) run() {
	for tick := 0; s.ctx.Err() == nil; tick++ {
		s.mu.Lock()
		idle := len(s.tenants) == 0 && !s.last.settling()
		s.mu.Unlock()
		if !idle || tick%idleTicks == 0 {
			s.poll()
		}
		// All cards tick together, so that the process wakes once.
		time.Sleep(time.Until(time.Now().Truncate(interval).Add(interval)))
	}
}

func (s *sampler) poll() {
	s.sampling.Lock()
	defer s.sampling.Unlock()
	began := time.Now()
	used, err := s.cards.Used(s.uuid)
	if err != nil {
		s.failed(began, err)
		return
	}
	s.mu.Lock()
	moved := max(used-s.last.used, s.last.used-used)
	stale := moved >= jitter || moved > 0 && s.last.settling() || !began.Before(s.due)
	s.mu.Unlock()
	if stale && s.sample() {
		s.sample()
	}
}

// refresh returns once a sample has begun after the call. It does not queue up behind a failing card.
func (s *sampler) refresh() {
	asked := time.Now()
	if s.failing() {
		return
	}
	s.sampling.Lock()
	defer s.sampling.Unlock()
	if s.listedAt.Before(asked) && !s.failing() && s.sample() {
		s.sample()
	}
}

func (s *sampler) failing() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.health.err != nil
}

func (s *sampler) problem() (NoticeKind, string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.health.problem(s.config, time.Now())
}

func (s *sampler) moveIn(on *tenancy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tenants[on.Tenant] = on
	// This is the baseline: none of it can be the attempt's own.
	s.record(on, s.last)
}

func (s *sampler) present() []*tenancy {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.tenants))
}

// sample reads the lists and acts on them. It returns true if a verdict waits only for a confirming read.
func (s *sampler) sample() (confirm bool) {
	s.listedAt = time.Now()
	snap, err := s.read()
	if err != nil {
		s.failed(s.listedAt, err)
		return false
	}
	t := s.books.settle(snap)

	s.mu.Lock()
	s.health.err, s.last, s.due = nil, t, t.at.Add(listEvery)
	for _, on := range s.tenants {
		s.measure(on, t)
	}
	reading, standings := s.reading(t), s.standings()
	s.mu.Unlock()

	claims := s.observe(reading)
	// Memory that is about to go is no reason to hurry anyone.
	claims.Room += reading.Pressure.Lingering + reading.Pressure.Fresh
	verdicts, confirm := decide(s.config, standings, claims, t.at)

	s.mu.Lock()
	for tenant, kind := range verdicts {
		if on := s.tenants[tenant]; on != nil {
			n := Notice{Kind: kind, Stopped: !s.config.ReportOnly, Card: s.uuid, Used: on.used}
			if kind == Exceeded {
				n.After = time.Since(on.overSince)
			}
			on.tell(n)
		}
	}
	for _, on := range s.tenants {
		if _, judged := on.verdict(); on.used <= on.Grant.Share+s.config.Tolerance {
			on.overSince = time.Time{}
		} else if !judged {
			s.due = t.at.Add(listWhileOver)
		}
	}
	if low, high := snap.bounds(); low < high {
		s.due = t.at
	}
	s.mu.Unlock()
	s.enforce()
	return confirm
}

// measure updates a tenant's figures. The caller holds s.mu.
func (s *sampler) measure(on *tenancy, t tally) {
	used, listed := t.live[on.Tenant]
	on.used, on.peak, on.measured = used, max(on.peak, used), on.measured || listed
	switch share := on.Grant.Share; {
	case used > share+s.config.Tolerance && on.overSince.IsZero():
		on.overSince = t.at
	case used*10 >= share*9 && used <= share+s.config.Tolerance:
		on.tell(Notice{Kind: Near, Card: s.uuid, Used: used})
	}
	s.record(on, t)
	if on.measured && on == on.cards[0] {
		on.Chart(t.at, used, t.used-t.of(on.Tenant))
	}
}

func (s *sampler) record(on *tenancy, t tally) {
	if t.at.IsZero() || s.capacity == 0 {
		return
	}
	on.history = on.history.with(on.Grant.Share, spell{
		from: t.at, until: t.at,
		left: s.capacity - (t.used - t.of(on.Tenant)), unowned: t.unowned,
		alive: t.live[on.Tenant] > 0, over: t.live[on.Tenant] > on.Grant.Share+s.config.Tolerance,
		culprit: t.culprit(on.Tenant),
	})
}

func (s *sampler) standings() []standing {
	var all []standing
	for tenant, on := range s.tenants {
		_, judged := on.verdict()
		all = append(all, standing{Tenant: tenant, used: on.used, overSince: on.overSince, judged: judged})
	}
	return all
}

// reading describes the card. The caller holds s.mu.
func (s *sampler) reading(t tally) Reading {
	p := ledger.Pressure{Unreadable: s.health.err != nil, Steady: t.steady, Fresh: t.fresh}
	for tenant, on := range s.tenants {
		p.Excess += max(0, t.of(tenant)-on.Grant.Share)
	}
	for tenant, amount := range t.lingering {
		if s.tenants[tenant] == nil {
			p.Lingering += amount
		}
	}
	_, problem := s.health.problem(s.config, time.Now())
	return Reading{UUID: s.uuid, Took: time.Since(s.listedAt), Problem: problem, Used: t.used, Unowned: t.unowned, Foreign: t.foreign, Pressure: p}
}

func (s *sampler) failed(began time.Time, err error) {
	s.mu.Lock()
	if s.health.err == nil {
		s.health.failingSince = began
	}
	s.health.err, s.due = err, time.Time{}
	reading := s.reading(s.last)
	reading.Took = time.Since(began)
	s.mu.Unlock()
	s.observe(reading)
	s.enforce()
}

// enforce is the one killer. It strikes at every sample until the tenant is
// gone, since a verdict can come while the attempt is still being launched.
func (s *sampler) enforce() {
	kind, problem := s.problem()
	for _, on := range s.present() {
		// Alone on its card, a task can harm no one while the watchdog is blind.
		if problem != "" && (kind == Faulty || !on.Grant.Whole) {
			on.tell(Notice{Kind: kind, Stopped: !s.config.ReportOnly, Card: s.uuid, Cause: problem})
		}
		if stopped, _ := on.verdict(); stopped {
			on.Kill()
		}
	}
}
