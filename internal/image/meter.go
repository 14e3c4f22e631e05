package image

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// progressEvery is far more often than a task's status is read.
const progressEvery = 100 * time.Millisecond

// meter is a writer that counts a pull's bytes for any number of watchers, and never waits for one.
type meter struct {
	done atomic.Int64
	// total is nil until there is something to fetch.
	total atomic.Pointer[size.MiB]
}

func (m *meter) start(total int64) {
	m.done.Store(0)
	m.total.Store(new(roundUp(total)))
}

func (m *meter) Write(p []byte) (int, error) {
	m.done.Add(int64(len(p)))
	return len(p), nil
}

// watch calls report, which may be nil, with rising figures until the pull or ctx ends.
func (m *meter) watch(ctx context.Context, finished <-chan struct{}, report func(done, total size.MiB)) {
	shown := size.MiB(-1)
	for ended := false; !ended; {
		select {
		case <-time.After(progressEvery):
		case <-finished:
			ended = true
		case <-ctx.Done():
			return
		}
		total := m.total.Load()
		if total == nil || report == nil {
			continue
		}
		if shown < 0 {
			shown = 0
			report(0, *total)
		}
		if done := roundUp(m.done.Load()); done > shown {
			shown = done
			report(done, *total)
		}
	}
}

func roundUp(bytes int64) size.MiB { return size.MiB((bytes + 1<<20 - 1) >> 20) }
