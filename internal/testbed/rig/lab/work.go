package lab

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// Work is the steps or requests of cudahog, each with the time that it took and its end.
type Work []struct {
	Took  time.Duration
	Ended time.Time
}

// Work waits until the job has printed at least so many with this label.
func (j Job) Work(ctx context.Context, label string, least int) (Work, error) {
	said, err := j.Said(ctx, label, least)
	if err != nil {
		return nil, err
	}
	work := make(Work, len(said))
	for i, line := range said {
		var ended int64
		if _, err := fmt.Sscanf(line, "%d at %d", &work[i].Took, &ended); err != nil {
			return nil, fmt.Errorf("reading %s %q: %w", label, line, err)
		}
		work[i].Ended = time.Unix(0, ended)
	}
	return work, nil
}

// Watch lets the jobs run for a time, and returns the work of each that ended in that time. labels has one for each job.
func Watch(ctx context.Context, length time.Duration, jobs []Job, labels ...string) ([]Work, error) {
	from := time.Now()
	if err := Sleep(ctx, length+time.Second); err != nil { // the logs come a little late
		return nil, err
	}
	all := make([]Work, len(jobs))
	for i, job := range jobs {
		work, err := job.Work(ctx, labels[i], 0)
		if err != nil {
			return nil, err
		}
		for _, w := range work {
			if since := w.Ended.Sub(from); since >= 0 && since < length {
				all[i] = append(all[i], w)
			}
		}
	}
	return all, nil
}

// Percentile is of the times taken. It is 0 for no work.
func (w Work) Percentile(percent int) time.Duration {
	var times []time.Duration
	for _, one := range w {
		times = append(times, one.Took)
	}
	if slices.Sort(times); len(times) == 0 {
		return 0
	}
	return times[(len(times)-1)*percent/100]
}

// PartOf is the part of a time that the work needs on a card of its own, where each step takes so long.
func (w Work) PartOf(length, step time.Duration) float64 {
	return float64(len(w)) * step.Seconds() / length.Seconds()
}
