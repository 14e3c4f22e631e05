package report

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// routineGap paces charts that bring only new readings. It is for the
	// whole node, so their cost does not grow with the number of tasks.
	routineGap = 5 * time.Second
	// niceness stops short of 19: the garbage collector's pauses wait for every
	// running thread, so a starved one would hold up the watchdog.
	niceness = 10
)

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
	if idle := charts.hurry(); idle != nil {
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
	q.nudge()
}

func (q *queue) hurry() (idle <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.urgent, q.routine = append(q.urgent, q.routine...), nil
	q.nudge()
	return q.idle
}

func (q *queue) nudge() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

func (q *queue) take(routineToo bool) (f files, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case len(q.urgent) > 0:
		f, q.urgent, ok = q.urgent[0], q.urgent[1:], true
	case len(q.routine) > 0 && routineToo:
		f, q.routine, ok = q.routine[0], q.routine[1:], true
	case len(q.routine) == 0 && q.idle != nil:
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
	var rest <-chan time.Time // nil once a routine chart may be drawn
	for {
		if f, ok := q.take(rest == nil); ok {
			// Nomad may have collected the allocation meanwhile.
			if err := redraw(&c, f); err != nil && !errors.Is(err, fs.ErrNotExist) {
				f.warn(err)
			}
			if rest == nil {
				rest = time.After(routineGap)
			}
			continue
		}
		select {
		case <-q.wake:
		case <-rest:
			rest = nil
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
