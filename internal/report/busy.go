package report

import (
	"math"
	"time"
)

// busyness is how much of some time a task spent computing.
type busyness struct {
	// Busy is the mean over BusyMeasured, and nil if there was no reading.
	Busy *int `json:"busy_percent"`
	// These are in seconds. With them a restarted driver carries the mean on.
	BusyFor      float64 `json:"busy_seconds"`
	BusyMeasured float64 `json:"busy_measured_seconds"`
}

func (b *busyness) add(covered time.Duration, percent int) {
	if covered <= 0 {
		return
	}
	b.BusyFor += covered.Seconds() * float64(percent) / 100
	b.BusyMeasured += covered.Seconds()
	b.Busy = new(int(math.Round(100 * b.BusyFor / b.BusyMeasured)))
}

// Busy notes how busy the task kept its card for a stretch of time. It is saved with the next Sample.
func (r *Recorder) Busy(covered time.Duration, percent int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.busyness.add(covered, percent)
	if a := r.history.running(); a != nil {
		a.busyness.add(covered, percent)
	}
}
