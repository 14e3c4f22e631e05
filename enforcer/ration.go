package enforcer

import (
	"maps"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// The process lists of all cards take one lock in NVIDIA's driver, so the cards that keep moving divide one card's
// ration among them. Each has spare lists of its own, so a burst on a card that was quiet waits for no other card.

const (
	// listGap is the mean time between lists on a card or a node that is never still. Lists every 25 ms have stalled programs.
	listGap = 50 * time.Millisecond
	// spareLists may come sooner than that, so that a burst does not wait because of the move before it.
	spareLists = 4
	// stillLists is how many still cards are listed in listEvery. On a node with more, each is listed less often.
	stillLists = 8
	// longestUnlisted bounds how long a move waits, so that a tenant's history has no gap.
	longestUnlisted = unreadGap - listEvery/2
)

// budget spaces out lists.
type budget struct {
	// opensAt is when the next list may be read.
	opensAt time.Time
}

// pay puts the next list a gap later, but never more than a gap from now.
func (b *budget) pay(now time.Time, gap time.Duration) {
	b.opensAt = latest(b.opensAt, now.Add(-spareLists*gap)).Add(gap)
	if b.opensAt.After(now.Add(gap)) {
		b.opensAt = now.Add(gap)
	}
}

// movers are the cards whose moves have lately called for lists.
type movers struct {
	mu sync.Mutex
	at map[*sampler]time.Time
}

// join returns how many they are with this card.
func (m *movers) join(s *sampler, now time.Time) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.at == nil {
		m.at = map[*sampler]time.Time{}
	}
	m.at[s] = now
	maps.DeleteFunc(m.at, func(_ *sampler, at time.Time) bool { return now.Sub(at) > unreadGap })
	return len(m.at)
}

// ration is a card's part in the rationing. The sampler's lock guards it.
type ration struct {
	// own is the card's budget for all its lists. moves is its part of the node's, for the lists that moves call for.
	// alarms is a second such part, which only a move that may be a burst draws on, so that harmless ones cannot use it up.
	own, moves, alarms budget
	// followed is the last sample that the fields below start from.
	followed int64
	// moved is true if the total has left its band since then.
	moved bool
	// seen is the latest total. risen sums its rises, so that an earlier fall hides none.
	seen, risen size.MiB
	// stillAt is when that sample was last known to hold.
	stillAt time.Time
}

// followSample starts afresh after each sample. The caller holds s.sampling.
func (s *sampler) followSample() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if begun := s.begun.Load(); begun != s.followed {
		// The total may have moved while the lists were read, and fresh memory may be a tenant's.
		s.followed, s.moved, s.seen, s.risen, s.stillAt = begun, !s.due.After(s.last.at), s.total, s.last.fresh, s.last.at
	}
}

// mayList counts a list as read if it returns true.
func (s *sampler) mayList(now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Before(s.listAt()) {
		return false
	} else if len(s.last.lingering) > 0 {
		return true
	}
	if s.own.pay(now, listGap); s.moved && !s.due.IsZero() {
		gap := listGap * time.Duration(s.movers.join(s, now))
		if s.moves.pay(now, gap); s.urgency() != harmlessMove {
			s.alarms.pay(now, gap)
		}
	}
	return true
}

// listAt is when the lists are next read, if the total stays as it is. The caller holds s.mu.
func (s *sampler) listAt() time.Time {
	at := s.due
	if period := listEvery * time.Duration(s.watched.Load()) / stillLists; s.moved {
		at = time.Time{}
	} else if period > listEvery && at.Equal(s.last.at.Add(listEvery)) && s.calm() {
		// Each card has its own time in the period, so that no burst's list queues behind all of theirs.
		phase := listEvery / stillLists * time.Duration(s.serial) % period
		at = at.Add(-phase).Truncate(period).Add(phase + period)
	}
	if len(s.last.lingering) > 0 {
		return at
	}
	if at = latest(at, s.own.opensAt); !s.moved {
		return at
	}
	turn := [...]time.Time{harmlessMove: s.moves.opensAt, possibleBurst: s.alarms.opensAt, sureNews: {}}[s.urgency()]
	if deadline := s.stillAt.Add(longestUnlisted); turn.After(deadline) {
		turn = deadline
	}
	return latest(at, turn)
}

// urgency is what the next list may show.
type urgency int

const (
	harmlessMove urgency = iota
	// possibleBurst: the move is large enough to put one of the tenants over.
	possibleBurst
	// sureNews: a tenant is over already, or the card has grown by more than all its tenants may take.
	sureNews
)

// urgency needs s.mu.
func (s *sampler) urgency() (u urgency) {
	if s.due.IsZero() {
		return sureNews
	}
	grown, suspect, allRoom := s.seen-s.total, s.risen, size.MiB(0)
	if len(s.tenants) > 1 {
		suspect = max(suspect, -grown) // one's fall can hide another's burst in the same reading
	}
	for _, on := range s.tenants {
		if on.stopping() || !on.Guest && !on.overSince.IsZero() {
			return sureNews
		}
		// A borrower has no tolerance in booked memory.
		room := on.Grant.Share - on.used
		if on.Grant.Limit == on.Grant.Share {
			room += s.config.Tolerance
		}
		if allRoom += max(0, room); !on.held() && suspect > max(room, jitter-1) {
			u = possibleBurst
		}
	}
	if u == possibleBurst && grown > allRoom {
		return sureNews
	}
	return u
}

// calm is true while only a move of the total could bring news. The caller holds s.mu.
func (s *sampler) calm() bool {
	for _, on := range s.tenants {
		if on.used > on.Grant.Share || on.unknown || on.stopping() {
			return false
		}
	}
	return !s.last.settling() && len(s.last.presumed) == 0
}

// standsAt is when a still card's last sample next stands in for a list, and zero if a list comes in time. The caller holds s.mu.
func (s *sampler) standsAt() time.Time {
	if s.moved || s.due.IsZero() || !s.due.After(s.last.at) || s.listAt().Sub(s.last.at) <= listEvery+listGap {
		return time.Time{}
	}
	// All cards tick together, so that the process wakes once.
	return s.stillAt.Truncate(listEvery).Add(listEvery)
}

// letStand keeps the tenants' histories and charts whole between rare lists. The total has just been read.
func (s *sampler) letStand(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at := s.standsAt(); at.IsZero() || now.Before(at) {
		return
	}
	still := s.last
	still.at, s.stillAt = now, now
	for _, on := range s.tenants {
		s.measure(on, still, 0)
	}
}
