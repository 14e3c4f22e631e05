package image

import (
	"context"
	"sync"

	"github.com/gpushare/gpushare/internal/size"
)

// meter counts a pull's bytes for any number of watchers, and never waits for one.
type meter struct {
	mu          sync.Mutex
	started     bool
	done, total int64
	changed     chan struct{} // closed and replaced at each change
}

func newMeter() *meter { return &meter{changed: make(chan struct{})} }

func (m *meter) start(total int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.started, m.done, m.total = true, 0, total
	m.wake()
}

func (m *meter) add(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	before := roundUp(m.done)
	if m.done += n; roundUp(m.done) != before {
		m.wake()
	}
}

func (m *meter) wake() {
	close(m.changed)
	m.changed = make(chan struct{})
}

// watch calls report, which may be nil, with rising figures until the pull or ctx ends.
func (m *meter) watch(ctx context.Context, finished <-chan struct{}, report func(done, total size.MiB)) {
	shown := size.MiB(-1)
	for ended := false; ; {
		m.mu.Lock()
		started, done, total, changed := m.started, roundUp(m.done), roundUp(m.total), m.changed
		m.mu.Unlock()
		if started && report != nil {
			if shown < 0 {
				shown = 0
				report(0, total)
			}
			if done > shown {
				shown = done
				report(done, total)
			}
		}
		if ended {
			return
		}
		select {
		case <-changed:
		case <-finished:
			ended = true
		case <-ctx.Done():
			return
		}
	}
}

func roundUp(bytes int64) size.MiB { return size.MiB((bytes + 1<<20 - 1) >> 20) }

// tally is a writer that counts on a meter.
type tally struct {
	meter *meter
	bytes int64
}

func (t *tally) Write(p []byte) (int, error) {
	t.bytes += int64(len(p))
	t.meter.add(int64(len(p)))
	return len(p), nil
}
