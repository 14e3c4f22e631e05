package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/e2e/internal/lab"
	"github.com/gpushare/gpushare/internal/size"
)

//go:embed python/*.py
var scripts embed.FS

// interpreter is the machine's Python, as python/describe.py tells of it.
type interpreter struct {
	Executable string   `json:"executable"`
	Folders    []string `json:"folders"`
	Installed  []string `json:"installed"`
	err        error
}

func findPython(ctx context.Context, command string) (p interpreter) {
	script, err := scripts.ReadFile("python/describe.py")
	if err != nil {
		return interpreter{err: err}
	}
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, command, "-c", string(script))
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(output, &p)
	}
	if err != nil {
		p.err = skipped(fmt.Sprintf("%q does not run (%v): name a Python with -python %s", command, err, &stderr))
	}
	return p
}

// script submits a script from python/ that needs this module.
func (s *session) script(ctx context.Context, module, script string, args ...string) (lab.Job, error) {
	if s.interpreter.err != nil {
		return lab.Job{}, s.interpreter.err
	}
	if !slices.Contains(s.interpreter.Installed, module) {
		return lab.Job{}, skipped(fmt.Sprintf("%s has no %s", s.interpreter.Executable, module))
	}
	return s.submit(ctx, s.job("", s.interpreter.Executable, append([]string{"-u", filepath.Join(s.dir, "python", script)}, args...)...))
}

// filled is what python/fill.py found.
type filled struct {
	Version string `json:"version"`
	// CUDABuild is false for a framework that was built for CPUs only.
	CUDABuild bool     `json:"cuda_build"`
	Hooked    bool     `json:"hooked"`
	Share     size.MiB `json:"share_mib"`
	// Held is nil for a framework that takes its memory unasked.
	Held    *size.MiB `json:"held_mib"`
	Refusal string    `json:"refusal"`
}

// capOf checks that a framework stays within its share, and gets at least this part of what it may.
func capOf(name string, least float64) func(*session, context.Context) (string, error) {
	return func(s *session, ctx context.Context) (string, error) {
		module, _, _ := strings.Cut(name, "-")
		job, err := s.script(ctx, module, "fill.py", name, s.device())
		if err != nil {
			return "", err
		}
		said, err := job.Said(ctx, "result", 1)
		if err != nil {
			return "", err
		}
		var f filled
		if err := json.Unmarshal([]byte(said[0]), &f); err != nil {
			return "", err
		}
		limited := s.hardLimited(s.cards[0])
		switch {
		case f.Hooked == limited:
			return "", fmt.Errorf("%s %s must have a cap or a hard limit: it has the cap: %t, and the limit: %t", module, f.Version, f.Hooked, limited)
		case s.simulated || !f.CUDABuild:
			return "", skipped(fmt.Sprintf("%s %s ran in the sandbox, but only on the CPU", module, f.Version))
		}
		peak, err := s.peak(ctx)
		if err != nil {
			return "", err
		}
		return f.judge(peak, least, limited)
	}
}

// device is where the scripts compute. No framework can use a simulated card.
func (s *session) device() string {
	if s.simulated {
		return "cpu"
	}
	return "cuda"
}

// peak is that of the first card's one holder, once the watchdog has had time to read it.
func (s *session) peak(ctx context.Context) (size.MiB, error) {
	if err := lab.Sleep(ctx, 1500*time.Millisecond); err != nil {
		return 0, err
	}
	status, err := s.node.Control.Status()
	if err != nil {
		return 0, err
	}
	if holders := status.Cards[0].Holders; len(holders) == 1 && holders[0].Peak != nil {
		return *holders[0].Peak, nil
	}
	return 0, errors.New("the task has ended, or the watchdog has no figure for it")
}

func (f filled) judge(peak size.MiB, least float64, hardLimit bool) (string, error) {
	seen := fmt.Sprintf("version %s peaked at %s of a %s share", f.Version, peak, f.Share)
	budget := f.Share - contextAllowance
	if f.Held != nil {
		seen += fmt.Sprintf(", holding %s when refused with %.60q", *f.Held, f.Refusal)
	}
	switch {
	case f.Held != nil && (f.Refusal == "" || *f.Held > budget && !hardLimit), peak > f.Share+tolerance:
		return "", fmt.Errorf("the cap did not hold: %s", seen)
	case float64(peak) < least*float64(budget):
		return "", fmt.Errorf("the cap is too tight: %s", seen)
	}
	return seen, nil
}

// slowdown freezes the driver for every other window of one training run, so that the card's drift cancels out.
func (s *session) slowdown(ctx context.Context) (string, error) {
	// A longer freeze would outlast the deadline of an NVML call in flight.
	window, pairs := 1500*time.Millisecond, 16
	if s.simulated {
		window, pairs = 200*time.Millisecond, 2
	}
	finish := s.signal()
	job, err := s.script(ctx, "torch", "train.py", s.device(), finish)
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
	if _, err := job.Said(ctx, "steps", 1); err != nil {
		return "", err
	}
	steps, err := job.Stamps(ctx, "step", 1)
	if err != nil {
		return "", err
	}
	if devices[0] != "cuda" {
		return "", skipped(fmt.Sprintf("PyTorch trained for %d steps in the sandbox, but only on the CPU", len(steps)))
	}
	loss, doubt := slowdownOf(steps, edges)
	seen := fmt.Sprintf("training was %.2f%% slower with the watchdog on (standard error %.2f%%, %d steps)", loss, doubt, len(steps))
	if loss < 1 {
		return seen, nil
	}
	return "", fmt.Errorf("%s; the goal is under 1%%", seen)
}

// freezeInTurns returns the times between which the driver ran, stood still, ran, and so on.
func (s *session) freezeInTurns(ctx context.Context, window time.Duration, pairs int) (edges []time.Time, err error) {
	driver, err := lab.Driver(s.node)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, syscall.Kill(driver.PID, syscall.SIGCONT)) }()
	for _, signal := range slices.Repeat([]syscall.Signal{syscall.SIGCONT, syscall.SIGSTOP}, pairs) {
		edges = append(edges, time.Now())
		if err := errors.Join(syscall.Kill(driver.PID, signal), lab.Sleep(ctx, window)); err != nil {
			return nil, err
		}
	}
	return append(edges, time.Now()), nil
}

// slowdownOf compares each window with the next, in percent: the mean and its standard error.
func slowdownOf(steps, edges []time.Time) (mean, standardError float64) {
	rate := func(window int) float64 {
		from, _ := slices.BinarySearchFunc(steps, edges[window], time.Time.Compare)
		to, _ := slices.BinarySearchFunc(steps, edges[window+1], time.Time.Compare)
		return float64(to-from) / edges[window+1].Sub(edges[window]).Seconds()
	}
	pairs := len(edges) / 2
	var sum, squares float64
	for pair := range pairs {
		loss := 100 * (1 - rate(2*pair)/rate(2*pair+1))
		sum, squares = sum+loss, squares+loss*loss
	}
	n := float64(pairs)
	return sum / n, math.Sqrt(max(0, squares-sum*sum/n) / (n - 1) / n)
}
