package gpu

// #include "loop.h"
import "C"

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

type gauge = C.struct_gauge

// gaugeOf fails for a card whose last call failed, as it then has no handle.
func gaugeOf(d *device, band Band) (g gauge, ok bool) {
	handle := d.handle.Load()
	if handle == nil {
		return g, false
	}
	g = gauge{read: C.uintptr_t(d.direct.memoryV1), device: C.uintptr_t(addressOf(*handle)), low: C.int64_t(band.Low), high: C.int64_t(band.High), every: C.int64_t(band.Every)}
	if d.card.Unified {
		// The host's figure includes the reserve.
		g.read, g.low, g.high = C.uintptr_t(hostMemoryCall()), g.low+C.int64_t(d.card.Reserve), g.high+C.int64_t(d.card.Reserve)
	} else if d.memoryV2 {
		g.read, g.v2 = C.uintptr_t(d.direct.memoryV2), 1
	}
	if d.parent != nil {
		// The parent has a handle from the first time that it is asked for its recovery action.
		if parent := d.parent.handle.Load(); parent != nil {
			g.parent = C.uintptr_t(addressOf(*parent))
		}
	}
	return g, g.read != 0
}

// A loop is one long call into C, which reads some totals until one has moved.
// Waking Go for each reading would cost more than the readings do.
type loop struct {
	gauges  []gauge
	control *C.struct_control
	alarm   *os.File
	// ended is closed when the call has returned.
	ended chan struct{}
}

// startLoop needs at least one gauge. The loop counts as stuck when it is late by patience.
func startLoop(s *session, gauges []gauge, patience time.Duration) (*loop, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	l := &loop{
		gauges: gauges, control: &C.struct_control{reading: -1, alarm: C.int32_t(fd), patience: C.int64_t(patience)},
		alarm: os.NewFile(uintptr(fd), "alarm"), ended: make(chan struct{}),
	}
	if !s.enter() {
		_ = l.alarm.Close()
		return nil, ErrReleased
	}
	go func() {
		C.loop_run(l.control, &gauges[0], C.int(len(gauges)))
		s.leave()
		close(l.ended)
		_ = l.alarm.Close()
	}()
	return l, nil
}

// wait returns true when the loop has ended, and false as soon as it is stuck.
func (l *loop) wait() bool {
	awaitCount(l.alarm)
	select {
	case <-l.ended:
		return true
	default:
		return false
	}
}

// moved may be asked once the loop has ended.
func (l *loop) moved(index int) bool { return l.gauges[index].moved != 0 }

// stop does not wait. It returns the index of the gauge that is being read, or -1.
func (l *loop) stop() int { return int(C.loop_stop(l.control)) }
