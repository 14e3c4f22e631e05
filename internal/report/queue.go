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

// queue holds the reports whose charts are out of date.
type queue struct {
	mu   sync.Mutex
	jobs []job
	wake chan struct{} // nil until the drawing goroutine starts
	idle chan struct{} // closed when all is drawn; nil while it is
}

// job is a chart to draw. Its history shares nothing that a Recorder changes.
type job struct {
	files
	history *history
	urgent  bool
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

func (q *queue) add(j job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.wake == nil {
		q.wake = make(chan struct{}, 1)
		go q.run()
	}
	if q.idle == nil {
		q.idle = make(chan struct{})
	}
	if i := slices.IndexFunc(q.jobs, func(old job) bool { return old.files == j.files }); i >= 0 {
		q.jobs[i] = job{j.files, j.history, j.urgent || q.jobs[i].urgent}
	} else {
		q.jobs = append(q.jobs, j)
	}
	nudge.Send(q.wake)
}

func (q *queue) whenIdle() <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.idle
}

// take returns the first urgent job, or else the first.
func (q *queue) take() (j job, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ok = len(q.jobs) > 0; ok {
		i := max(0, slices.IndexFunc(q.jobs, func(j job) bool { return j.urgent }))
		j = q.jobs[i]
		q.jobs = slices.Delete(q.jobs, i, i+1)
	} else if q.idle != nil {
		close(q.idle)
		q.idle = nil
	}
	return j, ok
}

func (q *queue) run() {
	// Linux gives each thread its own priority. This one is never handed back.
	runtime.LockOSThread()
	_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), niceness) // refused only if already lower

	var c canvas
	for range q.wake {
		for j, ok := q.take(); ok; j, ok = q.take() {
			// Nomad may have collected the allocation meanwhile.
			if err := j.draw(&c); err != nil && !errors.Is(err, fs.ErrNotExist) {
				j.warn(err)
			}
		}
	}
}

func (j job) draw(c *canvas) error {
	png, err := drawChart(c, j.history)
	if err != nil {
		return err
	}
	return j.inFolder(false, func(d folder) error { return d.replace(j.name+".png", png) })
}
