package enforcer

import (
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// The process lists of all cards take one lock in NVIDIA's driver, so they are rationed
// twice: for each card, and for the node. A list that may stop a tenant never waits for the node.

const (
	// listGap is the mean time between lists on a card or a node that is never still. Lists every 25 ms have stalled programs.
	listGap = 50 * time.Millisecond
	// spareLists may come sooner than that, so that a burst does not wait because of the move before it.
	spareLists = 4
	// stillLists is how many still cards are listed in listEvery. On a node with more, each is listed less often.
	stillLists = 8
	// longestUnlisted bounds how long a move waits for the node, so that a tenant's history has no gap.
	longestUnlisted = unreadGap - listEvery/2
)

// budget spaces out lists. It is the time until which those so far have paid.
type budget struct{ paidUntil time.Time }

func (b *budget) opensAt() time.Time { return b.paidUntil.Add(-spareLists * listGap) }

func (b *budget) pay(now time.Time) { b.paidUntil = latest(b.paidUntil, now).Add(listGap) }

// nodeRation hands out turns to the cards, in the order in which they ask.
type nodeRation struct {
	mu sync.Mutex
	budget
}

func (n *nodeRation) takeTurn(now time.Time) time.Time {
	n.mu.Lock()
	defer n.mu.Unlock()
	turn := latest(now, n.opensAt())
	if turn.Sub(now) < longestUnlisted { // or a node with many restless cards would run into debt for ever
		n.pay(now)
	}
	return turn
}

// ration is a card's part in the rationing. The sampler's lock guards it.
type ration struct {
	budget
	// onNode is true from Add until Remove.
	onNode bool
	// listTurn is when the node lets the card have its next list, and zero if it has not asked.
	listTurn time.Time
	// followed is the last sample that the fields below start from.
	followed int64
	// moved is true if the total has left its band since then.
	moved bool
	// seen is the latest total. risen sums its rises, so that a fall hides none.
	seen, risen size.MiB
	// stillAt is when that sample was last known to hold.
	stillAt time.Time
}

// followSample starts afresh after each sample. The caller holds s.sampling.
func (s *sampler) followSample() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if begun := s.begun.Load(); begun != s.followed {
		// Fresh memory may have come while the lists were read, and be a tenant's.
		s.followed, s.moved, s.seen, s.risen, s.stillAt = begun, false, s.total, s.last.fresh, s.last.at
	}
}

// mayList counts a list as read if it returns true.
func (s *sampler) mayList(now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !now.Before(s.listAt()) && !s.urgent() && s.listTurn.IsZero() {
		s.listTurn = s.lists.takeTurn(now)
	}
	if now.Before(s.listAt()) {
		return false
	}
	s.listTurn = time.Time{}
	if len(s.last.lingering) == 0 {
		s.pay(now)
	}
	return true
}

// listAt is when the lists are next read, if the total stays as it is. The caller holds s.mu.
func (s *sampler) listAt() time.Time {
	at := s.due
	if s.moved {
		at = time.Time{}
	} else if at.Equal(s.last.at.Add(listEvery)) && s.calm() {
		at = s.last.at.Add(max(listEvery, listEvery*time.Duration(s.watched.Load())/stillLists))
	}
	if len(s.last.lingering) > 0 {
		return at
	}
	if at = latest(at, s.opensAt()); s.urgent() {
		return at
	}
	if deadline := s.stillAt.Add(longestUnlisted); s.listTurn.After(deadline) {
		return latest(at, deadline)
	}
	return latest(at, s.listTurn)
}

// urgent reports whether the next list may stop a tenant, or free a waiter's memory. The caller holds s.mu.
func (s *sampler) urgent() bool {
	for _, on := range s.tenants {
		// The whole rise may be any one tenant's. A borrower has no tolerance in booked memory.
		room := on.Grant.Share - on.used
		if on.Grant.Limit == on.Grant.Share {
			room += s.config.Tolerance
		}
		if !on.held() && s.risen > max(room, jitter-1) || on.stopping() || !on.overSince.IsZero() {
			return true
		}
	}
	return s.due.IsZero() || len(s.last.lingering) > 0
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
