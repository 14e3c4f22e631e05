package main

// This file compares the driver with Nomad's own, taking turns on one node.

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// inTurn times each rival so many times.
func inTurn(rounds int, rivals []string, once func(rival string) (time.Duration, error)) (map[string][]time.Duration, error) {
	times := map[string][]time.Duration{}
	for range rounds {
		for _, rival := range rivals {
			took, err := once(rival)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", rival, err)
			}
			times[rival] = append(times[rival], took)
		}
	}
	return times, nil
}

func (b *bench) launch(ctx context.Context) ([]figure, error) {
	config := rig.NodeConfig{Cards: cards(1), Drivers: []string{"raw_exec", "exec"}, Prepare: func(n *rig.Node, c *rig.NodeConfig) error {
		// This is exec at its fastest: by default it copies the host's /usr for each task.
		paths := fmt.Sprintf("%q = %[1]q\n", n.Sim.Workload())
		if !b.kit.Static {
			paths += "\"/lib\" = \"/lib\"\n\"/lib64\" = \"/lib64\"\n"
		}
		c.Client += "chroot_env {\n" + paths + "}\n"
		return nil
	}}
	var times map[string][]time.Duration
	err := b.onNode(ctx, config, func(n *rig.Node) (err error) {
		times, err = inTurn(b.launches, []string{"gpushare", "raw_exec", "exec"}, func(driver string) (time.Duration, error) {
			return launchOnce(ctx, n, under(driver, sharing(1, "", "stamp start")))
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("Submission to first instruction, median of %d", b.launches), median(times["gpushare"]),
		fmt.Sprintf("raw_exec: %s; exec: %s", median(times["raw_exec"]), median(times["exec"])),
		"raw_exec's", lab.Median(times["gpushare"]) <= lab.Median(times["raw_exec"]),
	}}, nil
}

// launchOnce times a job whose first step is to stamp "start".
func launchOnce(ctx context.Context, n *rig.Node, j rig.Job) (time.Duration, error) {
	// The task before must have finished leaving.
	if err := lab.Sleep(ctx, 200*time.Millisecond); err != nil {
		return 0, err
	}
	submitted := time.Now()
	job, err := lab.Submit(ctx, n, j)
	if err != nil {
		return 0, err
	}
	if _, err := job.Succeeded(ctx); err != nil {
		return 0, err
	}
	started, err := job.Stamps(ctx, "start", 1)
	if err != nil {
		return 0, err
	}
	return started[0].Sub(submitted), nil
}

// logFileMiB is the size of the file that a task prints again and again.
const logFileMiB = 64

func (b *bench) relay(ctx context.Context) ([]figure, error) {
	var times map[string][]time.Duration
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(1), Drivers: []string{"raw_exec"}}, func(n *rig.Node) error {
		file := filepath.Join(n.Sim.Dir(), "training.log")
		if err := os.WriteFile(file, trainingLog(), 0o644); err != nil {
			return err
		}
		script := fmt.Sprintf(`set -e; '%[1]s' stamp start >&2; for i in $(seq %d); do cat '%s'; done; '%[1]s' stamp end >&2`,
			n.Sim.Workload(), b.relayedMiB/logFileMiB, file)
		var err error
		times, err = inTurn(b.relays, []string{"gpushare", "raw_exec"}, func(driver string) (time.Duration, error) {
			job, err := lab.Submit(ctx, n, under(driver, rig.Job{Shell: script, Config: "gpu {}"}))
			if err != nil {
				return 0, err
			}
			s, err := lab.ScheduleOf(ctx, job)
			if err != nil {
				return 0, err
			}
			return s.Span(), nil
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	speed := func(driver string) float64 { return float64(b.relayedMiB) / lab.Median(times[driver]).Seconds() }
	ratio := speed("gpushare") / speed("raw_exec")
	return []figure{{
		fmt.Sprintf("Relaying %d MiB of output, median of %d", b.relayedMiB, b.relays), fmt.Sprintf("%.0f MiB/s (%.2f x)", speed("gpushare"), ratio),
		fmt.Sprintf("raw_exec: %.0f MiB/s", speed("raw_exec")), "0.9 x its speed", ratio >= 0.9,
	}}, nil
}

// trainingLog has words that out-of-memory texts have too, so that the relay's search gets no easy ride.
func trainingLog() []byte {
	var log bytes.Buffer
	for step := 0; log.Len() < logFileMiB<<20; step++ {
		fmt.Fprintf(&log, "INFO step %d: loss=%.6f error=%.4f, CUDA memory allocated %d MiB\n", step, 9/float64(step+1), 1/float64(step%97+2), 4000+step%512)
	}
	return log.Bytes()[:logFileMiB<<20]
}
