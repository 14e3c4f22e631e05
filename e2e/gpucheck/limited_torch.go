package main

// These checks run real PyTorch behind the fronts.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// torchModes are those of python/train_limited.py.
var torchModes = [runsPerCard]string{"default", "expandable-segments", "graphs", "async-graphs"}

// limiterTorch books the whole card with one task for each mode, and judges each whatever becomes of the others.
func (s *session) limiterTorch(ctx context.Context) (string, error) {
	if err := s.canTrain(); err != nil {
		return "", err
	}
	var jobs []lab.Job
	signal := s.signal()
	for _, mode := range torchModes {
		args, err := s.trainer("train_limited.py", signal+mode, s.workload)
		if err != nil {
			return "", err
		}
		job, err := s.submit(ctx, s.job("fraction = 0.25\nretries = 0", s.interpreter.Executable, append(args, mode)...))
		if err != nil {
			return "", err
		}
		jobs = append(jobs, job)
	}
	var seen []string
	var faults []error
	for i, mode := range torchModes {
		stages, err := s.awaitStage(ctx, jobs[i], "full", 1)
		if err == nil {
			s.note(mode, stages[0])
			seen = append(seen, fmt.Sprintf("%s %s", mode, stages[0].Overhead))
			err = errors.Join(judgeLimited(stages[0]), lab.Raise(signal+mode+".full"))
		}
		if err == nil {
			_, err = jobs[i].Succeeded(ctx)
		}
		if err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", mode, err))
		}
	}
	return fmt.Sprintf("four tasks filled their shares, were refused and trained on. With an allowance of %s, the overhead was: %s",
		s.contextAllowance, strings.Join(seen, ", ")), errors.Join(faults...)
}

func judgeLimited(st stage) error {
	switch {
	case st.Refusal == "" || st.Used > st.Share+tolerance:
		return fmt.Errorf("the limiter did not hold: the task uses %s of a %s share", st.Used, st.Share)
	case st.Reserved < min(st.CUDATotal, st.Share-st.Overhead)-margin:
		return fmt.Errorf("PyTorch was refused at %s, with an overhead of %s in a %s share", st.Reserved, st.Overhead, st.Share)
	}
	return nil
}

// limiterStep lets a task with the fronts and one without train in turns, so that the card's drift cancels out.
func (s *session) limiterStep(ctx context.Context) (string, error) {
	window, pairs := 500*time.Millisecond, 16
	if s.simulated {
		window, pairs = 200*time.Millisecond, 3
	}
	var jobs [2]lab.Job
	var pids [2]int
	finish := [2]string{s.signal(), s.signal()}
	for i, gpuLines := range []string{"", underCaps} {
		var err error
		if jobs[i], err = s.script(ctx, gpuLines, "torch", "train.py", s.device(), finish[i]); err != nil {
			return "", err
		}
	}
	var devices []string
	for i, job := range jobs {
		var err error
		if devices, err = job.Said(ctx, "device", 1); err != nil {
			return "", err
		}
		process, err := lab.Awaiting(s.node, finish[i])
		if err != nil {
			return "", err
		}
		pids[i] = process.PID
	}
	edges, err := inTurns(ctx, window, pairs, func(turn int) error {
		return errors.Join(syscall.Kill(pids[1-turn], syscall.SIGSTOP), syscall.Kill(pids[turn], syscall.SIGCONT))
	})
	for i, pid := range pids {
		err = errors.Join(err, syscall.Kill(pid, syscall.SIGCONT), lab.Raise(finish[i]))
	}
	if err != nil {
		return "", err
	}
	var steps []time.Time
	for _, job := range jobs {
		own, err := stepsOf(ctx, job)
		if err != nil {
			return "", err
		}
		steps = append(steps, own...)
	}
	slices.SortFunc(steps, time.Time.Compare)
	return s.judgeTurns(devices[0], steps, edges, "the fronts")
}
