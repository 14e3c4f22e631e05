package report

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/nudge"
)

// niceness stops short of 19: the garbage collector's pauses wait for every
// running thread, so a starved one would hold up the watchdog.
const niceness = 10

var charts queue

// queue holds the names of reports whose charts are out of date. A chart is
// drawn from the JSON file, so drawing shares no lock or memory with a Recorder.
type queue struct {
	mu              sync.Mutex
	urgent, routine []files
	wake            chan struct{} // nil until the drawing goroutine starts
	idle            chan struct{} // closed when all is drawn; nil while it is
}

// Flush waits until every queued chart is drawn, or ctx ends.
func Flush(ctx context.Context) {
	if idle := charts.whenIdle(); idle != nil {
		select {
		case <-idle:
		case <-ctx.Done():
		}
	}
}

func (q *queue) add(f files, urgent bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.wake == nil {
		q.wake = make(chan struct{}, 1)
		go q.run()
	}
	if q.idle == nil {
		q.idle = make(chan struct{})
	}
	switch {
	case slices.Contains(q.urgent, f):
	case urgent:
		q.routine = slices.DeleteFunc(q.routine, func(other files) bool { return other == f })
		q.urgent = append(q.urgent, f)
	case !slices.Contains(q.routine, f):
		q.routine = append(q.routine, f)
	}
	nudge.Send(q.wake)
}

func (q *queue) whenIdle() <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.idle
}

func (q *queue) take() (f files, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case len(q.urgent) > 0:
		f, q.urgent, ok = q.urgent[0], q.urgent[1:], true
	case len(q.routine) > 0:
		f, q.routine, ok = q.routine[0], q.routine[1:], true
	case q.idle != nil:
		close(q.idle)
		q.idle = nil
	}
	return f, ok
}

func (q *queue) run() {
	// Linux gives each thread its own priority. This one is never handed back.
	runtime.LockOSThread()
	_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), niceness) // refused only if already lower

	var c canvas
	for range q.wake {
		for f, ok := q.take(); ok; f, ok = q.take() {
			// Nomad may have collected the allocation meanwhile.
			if err := redraw(&c, f); err != nil && !errors.Is(err, fs.ErrNotExist) {
				f.warn(err)
			}
		}
	}
}

func redraw(c *canvas, f files) error {
	h, err := f.load()
	if err != nil {
		return err
	}
	png, err := drawChart(c, &h)
	if err != nil {
		return err
	}
	return f.storeChart(png)
}
