package main

// What PyTorch holds outside its allocator decides whether an honest, capped task stays within its share.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// A stage is one report of python/train_to_cap.py, and NVML's figure at that moment.
type stage struct {
	Version   string   `json:"version"`
	Alloc     string   `json:"alloc_id,omitempty"`
	CUDATotal size.MiB `json:"cuda_total_mib"`
	Share     size.MiB `json:"share_mib,omitempty"`
	// Cap is 0 under the limiter or a hard limit.
	Cap      size.MiB `json:"cap_mib,omitempty"`
	Reserved size.MiB `json:"reserved_mib"`
	Refusal  string   `json:"refusal,omitempty"`

	Used      size.MiB `json:"used_mib"`
	Overhead  size.MiB `json:"overhead_mib"`
	Allowance size.MiB `json:"allowance_mib,omitempty"`
}

func (st *stage) measured(used size.MiB) {
	st.Used, st.Overhead = used, used-st.Reserved
	if st.Cap > 0 {
		st.Allowance = st.Share - st.Cap
	}
}

// trainer is the script's arguments for Python. On a simulated card, it needs the workload's too.
func (s *session) trainer(script, signal string, workload ...string) ([]string, error) {
	args := []string{s.scriptPath(script), s.device(), signal}
	if !s.simulated {
		return args, nil
	}
	list, err := json.Marshal(workload)
	return append([]string{s.scriptPath("on_simulated_card.py"), string(list)}, args...), err
}

func (s *session) canTrain() error {
	if err := s.interpreter.require("torch"); err != nil || s.simulated || s.interpreter.TorchHasCUDA {
		return err
	}
	return skipped(s.interpreter.Executable + " has a PyTorch that runs only on the CPU")
}

// torchOverhead needs no sandbox, so that even a machine where Nomad cannot run gives the figure.
func (s *session) torchOverhead(ctx context.Context) (string, error) {
	if err := s.canTrain(); err != nil {
		return "", err
	}
	signal := s.signal()
	args, err := s.trainer("train_to_cap.py", signal, s.onCard().Args...)
	if err != nil {
		return "", err
	}
	cmd := exec.Command(s.interpreter.Executable, args...)
	cmd.Env = s.onCard().Env
	p, err := s.spawn(cmd)
	if err != nil {
		return "", err
	}
	stages := map[string]*stage{}
	for _, name := range []string{"started", "trained"} {
		line, err := p.said(ctx, name)
		if err != nil {
			return "", err
		}
		st := new(stage)
		// The card's total serves even where NVML's pids are not ours.
		used, err := s.nvml.Used(s.cards[0].UUID)
		if err := errors.Join(err, json.Unmarshal([]byte(line), st)); err != nil {
			return "", err
		}
		st.measured(used - s.idle[0])
		stages[name] = st
		s.note(name, st)
		if st.Overhead <= 0 {
			return "", fmt.Errorf("PyTorch has reserved %s, but NVML's total grew by only %s", st.Reserved, st.Used)
		}
		if name == "trained" {
			// The only moment at which NVML has seen a process compute.
			_, _ = s.probe(ctx) // nvml-raw judges the probe
		}
		if err := lab.Raise(signal + "." + name); err != nil {
			return "", err
		}
	}
	trained := stages["trained"]
	return fmt.Sprintf("PyTorch %s holds %s outside its allocator after one kernel, and %s after training; CUDA's total is %s below NVML's",
		trained.Version, stages["started"].Overhead, trained.Overhead, s.cards[0].Total-trained.CUDATotal), nil
}

// training books the whole card with honest tasks that use all that their caps allow.
func (s *session) training(ctx context.Context) (string, error) {
	if err := s.canTrain(); err != nil {
		return "", err
	}
	signal := s.signal()
	args, err := s.trainer("train_to_cap.py", signal, s.workload)
	if err != nil {
		return "", err
	}
	j := s.job(underCaps+"fraction = 0.25\nretries = 0", s.interpreter.Executable, args...)
	j.Count = runsPerCard
	job, err := s.submit(ctx, j)
	if err != nil {
		return "", err
	}
	// Each stage is recorded before the next begins, so the overhead is known even if filling up gets the tasks stopped.
	var seen string
	for _, name := range []string{"started", "trained", "full"} {
		stages, err := s.awaitStage(ctx, job, name, runsPerCard)
		if err != nil {
			return "", fmt.Errorf("%sbefore all were %s, %w", seen, name, err)
		}
		s.note(name, stages)
		worst := slices.MaxFunc(stages, func(a, b stage) int { return int(a.Overhead - b.Overhead) })
		seen = fmt.Sprintf("up to %s outside the allocator, with an allowance of %s; ", worst.Overhead, worst.Allowance)
		if name == "full" {
			if err := judgeFull(stages); err != nil {
				return "", fmt.Errorf("%s%w", seen, err)
			}
		}
		if err := lab.Raise(signal + "." + name); err != nil {
			return "", err
		}
	}
	if _, err := job.Succeeded(ctx); err != nil {
		return "", fmt.Errorf("%s%w", seen, err)
	}
	return seen + "four tasks trained at their caps on a fully booked card, and none was stopped", nil
}

// awaitStage waits until every task stands still at the stage, and the watchdog has read them all there.
func (s *session) awaitStage(ctx context.Context, job lab.Job, name string, tasks int) (stages []stage, failure error) {
	var reached time.Time
	err := rig.Poll(ctx, func() error {
		allocs, err := job.Allocs(ctx)
		if err != nil {
			return err
		}
		stages = nil
		for _, a := range allocs {
			if rig.Ended(a) {
				code, message := a.Exit()
				failure = fmt.Errorf("an honest task ended with code %d: %s", code, message)
				return nil
			}
			for _, line := range lab.Labelled(job.Output(a), name) {
				stages = append(stages, stage{})
				if failure = json.Unmarshal([]byte(line), &stages[len(stages)-1]); failure != nil {
					return nil
				}
			}
		}
		if len(stages) < tasks {
			return fmt.Errorf("only %d of %d tasks got there", len(stages), tasks)
		}
		if reached.IsZero() {
			reached = time.Now()
		}
		if time.Since(reached) < freshReading {
			return errors.New("the watchdog's figures may be old")
		}
		return s.measure(stages)
	})
	return stages, errors.Join(failure, err)
}

func (s *session) measure(stages []stage) error {
	status, err := s.node.Control.Status()
	if err != nil {
		return err
	}
	holders := status.Cards[0].Holders
	for i, st := range stages {
		h := slices.IndexFunc(holders, func(h control.Holder) bool { return h.Alloc == st.Alloc })
		if h < 0 || holders[h].Used == nil || *holders[h].Used <= st.Reserved {
			return fmt.Errorf("the watchdog does not see the %s that allocation %.8s has reserved", st.Reserved, st.Alloc)
		}
		stages[i].measured(*holders[h].Used)
	}
	return nil
}

// judgeFull also fails a task that could be stopped but has not been yet.
func judgeFull(stages []stage) error {
	for _, st := range stages {
		switch {
		case st.Refusal == "" || st.Cap > 0 && st.Reserved > st.Cap:
			return fmt.Errorf("the cap of %s did not hold: PyTorch reserved %s", st.Cap, st.Reserved)
		case st.Used > st.Share+tolerance:
			return fmt.Errorf("an honest task uses %s of a %s share, so the watchdog may stop it", st.Used, st.Share)
		case st.Reserved < st.Cap-slack:
			return fmt.Errorf("an honest task was refused at %s, short of its cap of %s", st.Reserved, st.Cap)
		}
	}
	return nil
}
