package enforcer

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
)

// health is what has gone wrong with a card lately.
type health struct {
	// err is from the last read, and failingSince when reads began to fail.
	err          error
	failingSince time.Time
	// erringSince is the first of those reads that gave an error. It is zero while all have only blocked.
	erringSince time.Time
	fault       gpu.Fault
}

// excused errors say nothing against the card or its tasks, so nobody is stopped for them.
func excused(err error) bool {
	return errors.Is(err, gpu.ErrLibrary) || errors.Is(err, gpu.ErrReleased)
}

// failed notes a read that began at this time.
func (h *health) failed(began time.Time, err error) {
	if h.err == nil || excused(h.err) {
		h.failingSince, h.erringSince = began, time.Time{}
	}
	if h.erringSince.IsZero() && !errors.Is(err, gpu.ErrTimeout) {
		h.erringSince = began
	}
	h.err = err
}

// trouble is what a card's health means for its tasks.
type trouble int

const (
	// harmless leaves them running.
	harmless trouble = iota
	// blind stops those that could harm a neighbour unseen.
	blind
	// broken stops them all.
	broken
)

// problem says why the card is unhealthy, or "".
func (h health) problem(c Config, now time.Time) (trouble, string) {
	switch {
	case h.fault.StopsWork():
		return broken, h.fault.String()
	case errors.Is(h.err, gpu.ErrDestroyed):
		return broken, gpu.ErrDestroyed.Error()
	case errors.Is(h.err, gpu.ErrLost):
		return broken, "the card is lost"
	case excused(h.err):
		return harmless, h.err.Error() + " (running tasks go on, unwatched)"
	case h.err == nil || now.Sub(h.failingSince) < c.UnreadableAfter:
		return harmless, h.fault.String()
	}
	since, limit := h.failingSince, max(c.BlockedAfter, c.UnreadableAfter)
	if !h.erringSince.IsZero() && h.erringSince.Add(c.UnreadableAfter).Before(since.Add(limit)) {
		since, limit = h.erringSince, c.UnreadableAfter
	}
	if now.Sub(since) >= limit {
		return blind, fmt.Sprintf("no reading for %s (%v)", limit, h.err)
	}
	return harmless, fmt.Sprintf("no reading for %s (%v), so tasks that share it run unwatched, for %s at most", c.UnreadableAfter, h.err, limit)
}
