package enforcer

import (
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// Integral is a tenant's use of a card over time. It is zero before the first sample.
type Integral struct {
	// Since is the time of that sample.
	Since      time.Time
	MiBSeconds float64
	// Used is the latest figure.
	Used size.MiB
	// Measured is the time for which its compute was measured, and Worked the busy part of that.
	Measured, Worked time.Duration
}

// integrator takes each sample to hold until the next.
type integrator struct {
	sum Integral
	// at is when the figure last changed, and before what it was until then.
	at     time.Time
	before size.MiB
}

func (i *integrator) add(at time.Time, used size.MiB) {
	first := i.sum.Since.IsZero()
	if !first && used == i.sum.Used {
		return
	}
	if i.sum = i.until(at); first {
		i.sum.Since = at.Round(0)
	}
	i.before, i.sum.Used, i.at = i.sum.Used, used, at
}

// until can look back a little: a task's end is known only after the samples that follow it.
func (i *integrator) until(at time.Time) Integral {
	sum, used := i.sum, i.sum.Used
	if at.Before(i.at) {
		used = i.before
	}
	sum.MiBSeconds = max(0, sum.MiBSeconds+float64(used)*at.Sub(i.at).Seconds())
	return sum
}

// Integral counts up to a moment, which should be near the latest sample. It may be called after End.
func (w *Watch) Integral(uuid string, until time.Time) (sum Integral) {
	for on := range w.locked(uuid) {
		if sum = on.integrator.until(until); !sum.Since.IsZero() {
			sum.Measured, sum.Worked = on.compute.measured, on.compute.worked
		}
	}
	return sum
}
