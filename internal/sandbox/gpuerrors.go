package sandbox

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/oomtext"
)

// latestError hands an attempt's latest out-of-memory text from its relays to its status. The relays never wait for it.
type latestError struct {
	seen    atomic.Pointer[oomtext.Sighting]
	changed chan struct{}
}

func newLatestError() *latestError { return &latestError{changed: make(chan struct{}, 1)} }

func (l *latestError) set(seen oomtext.Sighting) {
	l.seen.Store(&seen)
	nudge.Send(l.changed)
}

// report passes on the latest text at most once a second, until the context ends.
func (l *latestError) report(ctx context.Context, publish func(oomtext.Sighting)) {
	var rested <-chan time.Time
	for changed := l.changed; ; {
		select {
		case <-changed:
			publish(*l.seen.Load())
			changed, rested = nil, time.After(time.Second)
		case <-rested:
			changed = l.changed
		case <-ctx.Done():
			return
		}
	}
}

// withSighting adds a text seen now. It keeps at most two a second, the first
// and the last, so a task that prints them without end costs a bounded list.
func withSighting(seen []oomtext.Sighting, now time.Time) []oomtext.Sighting {
	if n := len(seen); n >= 2 && now.Sub(seen[n-2].At) < time.Second {
		seen = seen[:n-1]
	}
	for len(seen) > 0 && now.Sub(seen[0].At) >= oomtext.CountsFor {
		seen = seen[1:]
	}
	return append(seen, oomtext.Sighting{At: now})
}

// printsWithin is how soon after a refusal's handling its text reaches the relay.
const printsWithin = time.Second

func (e *Exit) noteGPUErrors(seen []oomtext.Sighting, refused limiter.Report) {
	for i, text := range seen {
		seen[i].Handled = text.At.Before(refused.HandledAt.Add(printsWithin))
	}
	for _, r := range refused.Refusals {
		source := oomtext.Refusal
		if r.Shortage {
			source = oomtext.FailedWait
		}
		seen = append(seen, oomtext.Sighting{At: r.At, Asked: r.Asked, Held: r.Held, Source: source})
	}
	if len(seen) > 0 {
		slices.SortFunc(seen, func(a, b oomtext.Sighting) int { return a.At.Compare(b.At) })
		e.GPUErrors, e.GPUErrorAt = seen, seen[len(seen)-1].At
	}
}

// RecentGPUErrors lists the out-of-memory errors that the attempt may have failed of, oldest first.
func (e Exit) RecentGPUErrors() []oomtext.Sighting {
	seen := slices.Clone(e.GPUErrors)
	if seen == nil {
		// A supervisor of an earlier release knows only the time of the last one.
		seen = []oomtext.Sighting{{At: e.GPUErrorAt}}
	}
	return slices.DeleteFunc(seen, func(s oomtext.Sighting) bool { return e.At.Sub(s.At) >= oomtext.CountsFor })
}
