package gpu

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Activity is how busy each process was, by pid. One that did no work is absent.
type Activity map[int]Busy

// Busy is in percent of the time.
type Busy struct {
	// Any goes by the busiest engine, since a process that only encodes video is at work too. It is at least 1.
	Any int
	// Kernels is the part that takes the card's time slices.
	Kernels int
}

// Activity covers the time since it was last asked of this card, so a card should have one
// reader. The error is errors.ErrUnsupported if the card or its driver does not measure it.
func (l *Library) Activity(uuid string) (Activity, error) {
	return askThrough(l, uuid, func(d *device) gate { return d.activityCalls }, (*device).activity)
}

func (d *device) activity(handle nvml.Device) (Activity, error) {
	const doing = "reading each process's utilisation"
	if !d.has.activity || d.parent != nil { // NVML measures nothing under MIG
		return nil, fmt.Errorf("%s: %w", doing, errors.ErrUnsupported)
	}
	// After the clock is set back, no sample would be new, and all would seem idle.
	if d.newestSample > uint64(time.Now().UnixMicro()) {
		d.newestSample = 0
	}
	samples, ret := handle.GetProcessUtilization(d.newestSample)
	switch {
	case unsupported(ret):
		return nil, fmt.Errorf("%s: %w", doing, errors.ErrUnsupported)
	case ret == nvml.ERROR_NOT_FOUND:
		return Activity{}, nil // nothing ran
	case ret != nvml.SUCCESS:
		return nil, failure(doing, ret)
	}
	var activity Activity
	activity, d.newestSample = activitySince(d.newestSample, samples)
	return activity, nil
}

func activitySince(since uint64, samples []nvml.ProcessUtilizationSample) (activity Activity, newest uint64) {
	activity, newest = Activity{}, since
	for _, s := range samples {
		percent := max(s.SmUtil, s.MemUtil, s.EncUtil, s.DecUtil)
		// Some drivers fill the rest of the list with rubbish.
		if percent > 100 || s.Pid == 0 || s.Pid > math.MaxInt32 || s.TimeStamp <= since {
			continue
		}
		known := activity[int(s.Pid)]
		activity[int(s.Pid)] = Busy{Any: max(known.Any, int(percent), 1), Kernels: max(known.Kernels, int(s.SmUtil))}
		newest = max(newest, s.TimeStamp)
	}
	return activity, newest
}
