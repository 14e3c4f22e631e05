package gpu

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// Band is the totals that are no news, from Low to High, and how often to look.
type Band struct {
	Low, High size.MiB
	Every     time.Duration
}

// WatchTotal returns a channel that is closed when Used is worth calling: the total has
// left the band, or a reading has failed or is late. It is nil if the card cannot be
// watched just now. A card has one watch, which the next call replaces, and the zero Band ends.
func (l *Library) WatchTotal(uuid string, band Band) <-chan struct{} {
	l.mu.Lock()
	d := l.devices[uuid]
	l.mu.Unlock()
	if d == nil {
		return nil
	}
	return d.totals.watch(d, band, l.stuckAfter)
}

// totals keeps one loop running for all of a session's watches.
type totals struct {
	mu      sync.Mutex
	watches map[*device]*totalWatch
	// running is true while run is, and loop is the last that it started.
	running bool
	loop    *loop
}

type totalWatch struct {
	device *device
	// gauge is what the loop is to be given.
	gauge gauge
	news  chan struct{}
}

func (t *totals) watch(d *device, band Band, patience time.Duration) <-chan struct{} {
	g, ok := gaugeOf(d, band)
	t.mu.Lock()
	defer t.mu.Unlock()
	ok = ok && band.Every > 0 && !d.stuckInLoop && !d.closed.Load()
	if old := t.watches[d]; old != nil && ok && old.gauge == g {
		return old.news
	} else if old != nil {
		t.end(old)
		t.stopLoop()
	}
	if !ok {
		return nil
	}
	if t.watches == nil {
		t.watches = map[*device]*totalWatch{}
	}
	w := &totalWatch{d, g, make(chan struct{})}
	t.watches[d] = w
	if t.stopLoop(); !t.running {
		t.running = true
		go t.run(d.session, patience)
	}
	return w.news
}

// interrupt ends the present loop, so that run sees a session that has been closed.
func (t *totals) interrupt() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopLoop()
}

// run starts a new loop whenever the watches have changed, until there are none.
func (t *totals) run(s *session, patience time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.watches) > 0 {
		// A parent's instances stand together, so that the loop reads it once for all.
		watches := slices.SortedFunc(maps.Values(t.watches), func(a, b *totalWatch) int { return a.device.card.Index - b.device.card.Index })
		var gauges []gauge
		for _, w := range watches {
			gauges = append(gauges, w.gauge)
		}
		l, err := startLoop(s, gauges, patience)
		t.loop = l

		t.mu.Unlock()
		ended := err == nil && l.wait()
		if err != nil {
			time.Sleep(stuckAfter) // or the callers would spin
		}
		t.mu.Lock()

		if err == nil && !ended {
			t.abandon(l, watches)
		}
		for i, w := range watches {
			// After any trouble each caller reads its own card, under the deadline.
			if !ended || l.moved(i) {
				t.end(w)
			}
		}
	}
	t.running = false
}

// abandon leaves a stuck loop to end when it can. Until then its card gets into
// no other, so a hung card costs one thread. The caller holds t.mu.
func (t *totals) abandon(l *loop, watches []*totalWatch) {
	index := l.stop()
	if index < 0 {
		return
	}
	d := watches[index].device
	if d.stuckInLoop = true; t.watches[d] != nil {
		t.end(t.watches[d])
	}
	go func() {
		<-l.ended
		t.mu.Lock()
		defer t.mu.Unlock()
		d.stuckInLoop = false
	}()
}

// end does nothing to a watch that has been replaced. The caller holds t.mu.
func (t *totals) end(w *totalWatch) {
	if t.watches[w.device] == w {
		delete(t.watches, w.device)
		close(w.news)
	}
}

// stopLoop needs t.mu.
func (t *totals) stopLoop() {
	if t.loop != nil {
		t.loop.stop()
	}
}
