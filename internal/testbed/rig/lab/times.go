package lab

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Median is the middle value, or the higher of the two in the middle.
func Median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }

// Brief rounds a time to three figures.
func Brief(d time.Duration) time.Duration {
	unit := time.Nanosecond
	for d.Abs() >= 1000*unit {
		unit *= 10
	}
	return d.Round(unit)
}

// Sleep waits for the time, or until the context ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// TimeDeath calls provoke, and returns the moment at which the process ends.
func TimeDeath(ctx context.Context, pid int, provoke func() error) (time.Time, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return time.Time{}, err
	}
	defer func() { _ = unix.Close(process) }()
	if err := provoke(); err != nil {
		return time.Time{}, err
	}
	for ctx.Err() == nil {
		const heedContextMillis = 200
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, heedContextMillis)
		if ready > 0 {
			return time.Now(), nil
		} else if err != nil && !errors.Is(err, unix.EINTR) {
			return time.Time{}, err
		}
	}
	return time.Time{}, errors.Join(errors.New("the process was never stopped"), ctx.Err())
}

// Schedule is when tasks started and ended, each list in order of time.
type Schedule struct{ Starts, Ends []time.Time }

// ScheduleOf waits for jobs that stamp "start" and "end", all of which must succeed.
func ScheduleOf(ctx context.Context, jobs ...Job) (s Schedule, err error) {
	for _, j := range jobs {
		if _, err := j.Succeeded(ctx); err != nil {
			return s, err
		}
		for label, all := range map[string]*[]time.Time{"start": &s.Starts, "end": &s.Ends} {
			stamps, err := j.Stamps(ctx, label, j.count)
			if err != nil {
				return s, err
			}
			*all = append(*all, stamps...)
			slices.SortFunc(*all, time.Time.Compare)
		}
	}
	if len(s.Starts) != len(s.Ends) {
		return s, errors.New("a task ran out of memory and was rerun")
	}
	return s, nil
}

// Span is from the first start to the last end.
func (s Schedule) Span() time.Duration { return s.Ends[len(s.Ends)-1].Sub(s.Starts[0]) }

// MostAtOnce is the most tasks that ran together.
func (s Schedule) MostAtOnce() (most int) {
	for i, start := range s.Starts {
		ended, _ := slices.BinarySearchFunc(s.Ends, start, time.Time.Compare)
		most = max(most, i+1-ended)
	}
	return most
}

// Handovers are the times for which each of so many places stood empty between two tasks.
func (s Schedule) Handovers(places int) (gaps []time.Duration) {
	for i, start := range s.Starts[places:] {
		gaps = append(gaps, start.Sub(s.Ends[i]))
	}
	return gaps
}
