package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// compute tells a task that works from its neighbour that only holds memory, and sees the first fall idle.
func (s *session) compute(ctx context.Context) (string, error) {
	// A card that is kept at work still waits between kernels.
	const leastBusy = 50
	if _, err := s.nvml.Activity(s.cards[0].UUID); errors.Is(err, errors.ErrUnsupported) {
		return "", skipped("the card or its driver does not report each process's utilisation")
	}
	rest := s.signal()
	worker, err := s.startReady(ctx, 1, "", "busy 100 stamp ready await %s busy 0 forever", rest)
	if err != nil {
		return "", err
	}
	idler, err := s.startReady(ctx, 1, "", "use 1MiB stamp ready forever")
	if err != nil {
		return "", err
	}
	var busy int
	if _, err = lab.AwaitStatus(ctx, s.node, fmt.Sprintf("one task at least %d%% busy, and the other 0%%", leastBusy), func(status control.Status) bool {
		busy = busyOf(status, worker)
		return busy >= leastBusy && busyOf(status, idler) == 0
	}); err != nil {
		return "", err
	}
	s.note("busy_percent", busy)

	var calls []time.Duration
	for range 21 {
		began := time.Now()
		if _, err := s.nvml.Activity(s.cards[0].UUID); err != nil {
			return "", err
		}
		calls = append(calls, time.Since(began))
	}
	s.note("call_seconds", lab.Median(calls).Seconds())

	rested := time.Now()
	if err := lab.Raise(rest); err != nil {
		return "", err
	}
	if _, err := lab.AwaitStatus(ctx, s.node, "0% for the task that stopped working", func(status control.Status) bool { return busyOf(status, worker) == 0 }); err != nil {
		return "", err
	}
	lag := time.Since(rested)
	s.note("idle_after_seconds", lag.Seconds())
	return s.within(lag, 5*time.Second, fmt.Sprintf("a working task was %d%% busy beside an idle one at 0%%, and 0%% %s after it stopped; a reading takes %s",
		busy, lab.Brief(lag), lab.Brief(lab.Median(calls))))
}

// busyOf is -1 if the job's task was not measured on the first card.
func busyOf(status control.Status, job lab.Job) int {
	holders := status.Cards[0].Holders
	if i := slices.IndexFunc(holders, func(h control.Holder) bool { return h.Job == job.ID }); i >= 0 && holders[i].Busy != nil {
		return *holders[i].Busy
	}
	return -1
}
