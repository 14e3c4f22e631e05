package main

// These checks hold a task's launches back with gpu.compute.

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// A kernel of so many rounds takes 0.25 ms on the simulated card, and about 1 ms on a real one.
const (
	rounds         = 250_000
	kernelsInStep  = 40
	stepsToMeasure = 20
)

// watchFor is short on a simulated card, whose figures would judge the machine's load.
func (s *session) watchFor() time.Duration {
	if s.simulated {
		return time.Second / 2
	}
	return 10 * time.Second
}

// startAlone starts a task on the idle card, and returns how long its steps take there.
func (s *session) startAlone(ctx context.Context, gpuLines, label, steps string) (lab.Job, lab.Work, error) {
	job, err := s.startKernels(ctx, gpuLines, steps)
	if err != nil {
		return job, nil, err
	}
	work, err := job.Work(ctx, label, stepsToMeasure)
	return job, work, err
}

func (s *session) startKernels(ctx context.Context, gpuLines, steps string) (lab.Job, error) {
	job, err := s.startHog(ctx, "memory = \"2GiB\"\n"+gpuLines, "via proc kernels plain %d stamp ready %s %s", rounds, steps, s.signal())
	if err == nil {
		_, err = job.Said(ctx, "ready", 1)
	}
	return job, err
}

// beside starts a busy neighbour, lets the card's figures catch up, and returns the work of the first job and of the neighbour.
func (s *session) beside(ctx context.Context, first lab.Job, label, gpuLines string) (_, _ lab.Work, _ error) {
	neighbour, err := s.startKernels(ctx, gpuLines, fmt.Sprint("work ", kernelsInStep))
	if err == nil {
		err = lab.Sleep(ctx, s.watchFor()/3)
	}
	if err != nil {
		return nil, nil, err
	}
	work, err := lab.Watch(ctx, s.watchFor(), []lab.Job{first, neighbour}, label, "step")
	if err != nil {
		return nil, nil, err
	}
	return work[0], work[1], nil
}

func (s *session) computeQuarter(ctx context.Context) (string, error) {
	job, alone, err := s.startAlone(ctx, `compute = "25%"`, "step", fmt.Sprint("work ", kernelsInStep))
	if err != nil {
		return "", err
	}
	bound, free, err := s.beside(ctx, job, "step", "")
	if err != nil {
		return "", err
	}
	step := alone.Percentile(50)
	part, rest := bound.PartOf(s.watchFor(), step), free.PartOf(s.watchFor(), step)
	s.note("step_seconds", step.Seconds())
	s.note("parts", []float64{part, rest})
	seen := fmt.Sprintf("a task with 25%% had %.0f%% of the card's time, and its neighbour %.0f%%", 100*part, 100*rest)
	if !s.simulated && (math.Abs(part-0.25) > 0.05 || math.Abs(rest-0.75) > 0.05) {
		return "", fmt.Errorf("%s; the goal is 25%% and 75%%, within 5 points", seen)
	}
	return seen, nil
}

func (s *session) computeIdle(ctx context.Context) (string, error) {
	service, alone, err := s.startAlone(ctx, "", "request", fmt.Sprintf("requests %d 100ms", kernelsInStep))
	if err != nil {
		return "", err
	}
	requests, steps, err := s.beside(ctx, service, "request", `compute = "idle"`)
	if err != nil {
		return "", err
	}
	// A step has the kernels of a request, and plain time slicing would double a request.
	request, slow := alone.Percentile(50), requests.Percentile(99)
	filled := steps.PartOf(s.watchFor(), request) / (1 - requests.PartOf(s.watchFor(), request))
	s.note("request_seconds", []float64{request.Seconds(), slow.Seconds()})
	s.note("gaps_filled", filled)
	seen := fmt.Sprintf("a request of %s took %s at the 99th percentile beside an idle task, which filled %.0f%% of the gaps", lab.Brief(request), lab.Brief(slow), 100*filled)
	if !s.simulated && filled < 0.8 {
		return "", fmt.Errorf("%s; the goal is 80%%", seen)
	}
	return s.within(slow, request+request/4, seen)
}
