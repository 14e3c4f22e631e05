package gpu

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Activity is how busy each process was, in percent of the time, by pid. One that did
// any work has at least 1, and one that did none is absent.
type Activity map[int]int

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

// activitySince goes by each process's busiest engine, since one that only encodes video is at work too.
func activitySince(since uint64, samples []nvml.ProcessUtilizationSample) (activity Activity, newest uint64) {
	activity, newest = Activity{}, since
	for _, s := range samples {
		percent := max(s.SmUtil, s.MemUtil, s.EncUtil, s.DecUtil)
		// Some drivers fill the rest of the list with rubbish.
		if percent > 100 || s.Pid == 0 || s.Pid > math.MaxInt32 || s.TimeStamp <= since {
			continue
		}
		activity[int(s.Pid)] = max(activity[int(s.Pid)], int(percent), 1)
		newest = max(newest, s.TimeStamp)
	}
	return activity, newest
}
