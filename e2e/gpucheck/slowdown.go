package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// slowdown freezes the driver for every other window of one training run, so that the card's drift cancels out.
func (s *session) slowdown(ctx context.Context) (string, error) {
	// A longer freeze would outlast the deadline of an NVML call in flight.
	window, pairs := 1500*time.Millisecond, 16
	if s.simulated {
		window, pairs = 200*time.Millisecond, 3
	}
	if err := s.interpreter.require("torch"); err != nil {
		return "", err
	}
	// The watchdog works hardest on a card that is shared and fully booked.
	if _, err := s.startReady(ctx, 1, "fraction = 0.75", "use 1MiB stamp ready forever"); err != nil {
		return "", err
	}
	finish := s.signal()
	job, err := s.script(ctx, "", "torch", "train.py", s.device(), finish)
	if err != nil {
		return "", err
	}
	devices, err := job.Said(ctx, "device", 1)
	if err != nil {
		return "", err
	}
	edges, err := s.freezeInTurns(ctx, window, pairs)
	if err := errors.Join(err, lab.Raise(finish)); err != nil {
		return "", err
	}
	steps, err := stepsOf(ctx, job)
	if err != nil {
		return "", err
	}
	return s.judgeTurns(devices[0], steps, edges, "the watchdog")
}

// stepsOf waits for the end of python/train.py, and returns when each step ended.
func stepsOf(ctx context.Context, job lab.Job) ([]time.Time, error) {
	if _, err := job.Said(ctx, "steps", 1); err != nil {
		return nil, err
	}
	return job.Stamps(ctx, "step", 1)
}

// judgeTurns judges training that ran with the burden and without it, in turns between the edges.
func (s *session) judgeTurns(device string, steps, edges []time.Time, burden string) (string, error) {
	rates := ratesOf(steps, edges)
	s.note("steps_a_second_on_then_off", rates)
	if device != "cuda" {
		return "", skipped(fmt.Sprintf("PyTorch trained for %d steps in the sandbox, but only on the CPU", len(steps)))
	}
	if slices.Contains(rates, 0) {
		return "", fmt.Errorf("training stood still for a whole %s", lab.Brief(edges[1].Sub(edges[0])))
	}
	loss, noise := slowdownOf(rates)
	s.note("slowdown_percent", loss)
	s.note("noise_percent", noise)
	return judgeSlowdown(loss, noise, burden)
}

// judgeSlowdown gives no verdict that the noise could have turned.
func judgeSlowdown(loss, noise float64, burden string) (string, error) {
	const goal = 1
	seen := fmt.Sprintf("training was %.2f%% ± %.2f%% slower with %s on", loss, noise, burden)
	switch {
	case loss+noise < goal:
		return seen, nil
	case loss-noise >= goal:
		return "", fmt.Errorf("%s; the goal is under %d%%", seen, goal)
	}
	return "", skipped(fmt.Sprintf("%s, which is too noisy to tell from the goal of %d%%", seen, goal))
}

// freezeInTurns returns the times between which the driver ran, stood still, ran, and so on.
func (s *session) freezeInTurns(ctx context.Context, window time.Duration, pairs int) (edges []time.Time, err error) {
	driver, err := lab.Driver(s.node)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, syscall.Kill(driver.PID, syscall.SIGCONT)) }()
	signals := []syscall.Signal{syscall.SIGCONT, syscall.SIGSTOP}
	return inTurns(ctx, window, pairs, func(turn int) error { return syscall.Kill(driver.PID, signals[turn]) })
}

// inTurns begins turn 0, turn 1, turn 0 and so on, a window apart, and returns the windows' edges.
func inTurns(ctx context.Context, window time.Duration, pairs int, begin func(turn int) error) (edges []time.Time, _ error) {
	for i := range 2 * pairs {
		edges = append(edges, time.Now())
		if err := errors.Join(begin(i%2), lab.Sleep(ctx, window)); err != nil {
			return nil, err
		}
	}
	return append(edges, time.Now()), nil
}

// ratesOf gives the steps a second between each two edges.
func ratesOf(steps, edges []time.Time) (rates []float64) {
	for i, end := range edges[1:] {
		from, _ := slices.BinarySearchFunc(steps, edges[i], time.Time.Compare)
		to, _ := slices.BinarySearchFunc(steps, end, time.Time.Compare)
		rates = append(rates, float64(to-from)/end.Sub(edges[i]).Seconds())
	}
	return rates
}

// slowdownOf compares each window with the next, in percent. The noise is half of the mean's 95% confidence interval.
func slowdownOf(rates []float64) (mean, noise float64) {
	const studentsT = 2.131 // for 16 pairs
	var sum, squares float64
	for pair := range slices.Chunk(rates, 2) {
		loss := 100 * (1 - pair[0]/pair[1])
		sum, squares = sum+loss, squares+loss*loss
	}
	n := float64(len(rates) / 2)
	return sum / n, studentsT * math.Sqrt(max(0, squares-sum*sum/n)/(n-1)/n)
}
