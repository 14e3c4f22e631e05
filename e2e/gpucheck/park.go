package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// parkingDriver is the first whose checkpoint calls work in a container that sees only some cards.
const parkingDriver = 580

// resumption is what python/parked.py found.
type resumption struct {
	Version      string `json:"version"`
	DigestBefore string `json:"digest_before"`
	DigestAfter  string `json:"digest_after"`
	Steps        int    `json:"steps"`
	StepsOnCard  int    `json:"steps_on_card"`
	// Stopped is the time of its last step before it was parked, and Resumed of its first after.
	Stopped int64 `json:"stopped_ns"`
	Resumed int64 `json:"resumed_ns"`
}

func (r resumption) judge() error {
	switch {
	case r.DigestBefore != r.DigestAfter:
		return fmt.Errorf("the tensor changed: its SHA-256 was %.12s, and is %.12s", r.DigestBefore, r.DigestAfter)
	case r.Steps != r.StepsOnCard:
		return fmt.Errorf("PyTorch took %d steps, and the card counted %d", r.Steps, r.StepsOnCard)
	}
	return nil
}

func canPark(driverVersion string) error {
	major, _, _ := strings.Cut(driverVersion, ".")
	if number, err := strconv.Atoi(major); err == nil && number < parkingDriver {
		return skipped(fmt.Sprintf("parking needs NVIDIA's driver %d or later, and this machine has %s", parkingDriver, driverVersion))
	}
	return nil
}

// park has a task of higher priority take the whole card from PyTorch for a moment.
func (s *session) park(ctx context.Context) (string, error) {
	if err := canPark(s.inventory.DriverVersion); err != nil {
		return "", err
	}
	if s.cards[0].IsInstance() {
		return "", skipped("a task on a MIG instance cannot park")
	}
	if err := s.canTrain(); err != nil {
		return "", err
	}
	signal := s.signal()
	job, err := s.startParkable(ctx, signal)
	if err != nil {
		return "", err
	}
	held, err := s.peakOf(ctx, job)
	if err != nil {
		return "", err
	}
	s.note("held_mib", held)
	// It takes no memory, so none lingers to delay the restore.
	rival, err := s.start(ctx, 1, "fraction = 1", "stamp began touch %s stamp ended", signal)
	if err != nil {
		return "", err
	}
	r, err := awaitResumption(ctx, job)
	if err != nil {
		return "", err
	}
	s.note("result", r)
	began, errBegan := rival.Stamps(ctx, "began", 1)
	ended, errEnded := rival.Stamps(ctx, "ended", 1)
	if err := errors.Join(r.judge(), errBegan, errEnded); err != nil {
		return "", err
	}
	out, in := s.noteCopy("park", held, began[0].Sub(time.Unix(0, r.Stopped))), s.noteCopy("restore", held, time.Unix(0, r.Resumed).Sub(ended[0]))
	return fmt.Sprintf("PyTorch %s went on with the same tensor; its %s left the card in %s, and came back in %s", r.Version, held, out, in), nil
}

// startParkable returns once PyTorch has its tensor.
func (s *session) startParkable(ctx context.Context, signal string) (lab.Job, error) {
	share := min(s.room, 4096)
	tensor := share / 2
	var args []string
	if s.simulated {
		tensor = 64
		args = []string{s.scriptPath("on_simulated_libcuda.py"), fmt.Sprintf("%d", tensor)}
	}
	args = append(args, s.scriptPath("parked.py"), s.device(), signal, fmt.Sprintf("%d", tensor))
	// With the long timeout, a slow copy is measured and not given up.
	const parkable = "preemptible = true\npriority = 10\npark = true\nyield_timeout = \"45s\"\nretries = 0\n"
	j := s.job(parkable+fmt.Sprintf("memory = \"%dMiB\"", share), s.interpreter.Executable, args...)
	j.RAM += int(share)
	job, err := s.submit(ctx, j)
	if err == nil {
		_, err = job.Said(ctx, "ready", 1)
	}
	return job, err
}

// awaitResumption fails unless the job's first attempt ran to its end.
func awaitResumption(ctx context.Context, job lab.Job) (r resumption, err error) {
	a, err := job.Wait(ctx, rig.Ended)
	if err != nil {
		return r, err
	}
	if excuses := append(a.Messages("Not parked"), a.Messages("Not restored")...); len(excuses) > 0 {
		return r, errors.New(excuses[0])
	}
	if lab.Failed(a) {
		return r, fmt.Errorf("job %s failed: %s", job.ID, a)
	}
	said, err := job.Said(ctx, "result", 1)
	if err != nil {
		return r, err
	}
	if starts := len(lab.Labelled(job.Output(a), "ready")); starts != 1 {
		return r, fmt.Errorf("PyTorch was started %d times, and so was not parked", starts)
	}
	return r, json.Unmarshal([]byte(said[0]), &r)
}

// noteCopy records a copy's time and speed, and gives them in words.
func (s *session) noteCopy(name string, amount size.MiB, took time.Duration) string {
	speed := float64(amount.Bytes()) / 1e9 / took.Seconds()
	s.note(name+"_seconds", took.Seconds())
	s.note(name+"_gb_per_second", speed)
	return fmt.Sprintf("%s (%.1f GB/s)", took.Round(time.Millisecond), speed)
}
