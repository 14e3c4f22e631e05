package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

//go:embed python/*.py
var scripts embed.FS

// interpreter is the machine's Python, as python/describe.py tells of it.
type interpreter struct {
	Executable   string   `json:"executable"`
	Folders      []string `json:"folders"`
	Installed    []string `json:"installed"`
	TorchHasCUDA bool     `json:"torch_has_cuda"`
	err          error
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

func (p interpreter) require(module string) error {
	if p.err == nil && !slices.Contains(p.Installed, module) {
		return skipped(fmt.Sprintf("%s has no %s", p.Executable, module))
	}
	return p.err
}

func (s *session) scriptPath(script string) string { return filepath.Join(s.dir, "python", script) }

// script submits a script from python/ that needs this module.
func (s *session) script(ctx context.Context, gpuLines, module, script string, args ...string) (lab.Job, error) {
	if err := s.interpreter.require(module); err != nil {
		return lab.Job{}, err
	}
	return s.submit(ctx, s.job(gpuLines, s.interpreter.Executable, append([]string{"-u", s.scriptPath(script)}, args...)...))
}

// filled is what python/fill.py found.
type filled struct {
	Version string `json:"version"`
	// CUDABuild is false for a framework that was built for CPUs only.
	CUDABuild bool     `json:"cuda_build"`
	Hooked    bool     `json:"hooked"`
	Share     size.MiB `json:"share_mib"`
	// Budget is the framework's cap, or the share under a hard limit.
	Budget size.MiB `json:"budget_mib"`
	// Held is nil for a framework that takes its memory unasked.
	Held    *size.MiB `json:"held_mib"`
	Refusal string    `json:"refusal"`
}

// capOf checks that a framework stays within its share, and gets at least this part of what it may.
func capOf(name string, least float64) func(*session, context.Context) (string, error) {
	return func(s *session, ctx context.Context) (string, error) {
		module, _, _ := strings.Cut(name, "-")
		job, err := s.script(ctx, underCaps, module, "fill.py", name, s.device())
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
		s.note("result", f)
		limited := s.hardLimited(s.cards[0])
		switch {
		case f.Hooked == limited:
			return "", fmt.Errorf("%s %s must have a cap or a hard limit: it has the cap: %t, and the limit: %t", module, f.Version, f.Hooked, limited)
		case s.simulated || !f.CUDABuild:
			return "", skipped(fmt.Sprintf("%s %s ran in the sandbox, but only on the CPU", module, f.Version))
		}
		peak, err := s.peakOf(ctx, job)
		if err != nil {
			return "", err
		}
		s.note("peak_mib", peak)
		return f.judge(peak, least)
	}
}

// device is where the scripts compute. No framework can use a simulated card.
func (s *session) device() string {
	if s.simulated {
		return "cpu"
	}
	return "cuda"
}

// freshReading is longer than the watchdog ever waits between two process lists.
const freshReading = 1500 * time.Millisecond

// peakOf is the job's peak on the first card, once the watchdog has had time to read it.
func (s *session) peakOf(ctx context.Context, job lab.Job) (size.MiB, error) {
	if err := lab.Sleep(ctx, freshReading); err != nil {
		return 0, err
	}
	status, err := s.node.Control.Status()
	if err != nil {
		return 0, err
	}
	for _, holder := range status.Cards[0].Holders {
		if holder.Job == job.ID && holder.Peak != nil {
			return *holder.Peak, nil
		}
	}
	return 0, errors.New("the task has ended, or the watchdog has no figure for it")
}

func (f filled) judge(peak size.MiB, least float64) (string, error) {
	seen := fmt.Sprintf("version %s peaked at %s of a %s share", f.Version, peak, f.Share)
	if f.Held != nil {
		seen += fmt.Sprintf(", holding %s when refused with %.60q", *f.Held, f.Refusal)
	}
	switch {
	case f.Held != nil && (f.Refusal == "" || *f.Held > f.Budget), peak > f.Share+tolerance:
		return "", fmt.Errorf("the cap did not hold: %s", seen)
	case float64(peak) < least*float64(min(f.Budget, f.Share-margin)):
		return "", fmt.Errorf("the cap is too tight: %s", seen)
	}
	return seen, nil
}
