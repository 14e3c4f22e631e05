package main

// This file measures what the limiter costs, against the same task with `limiter = false`.

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// These are lines of a gpu block.
const (
	limiterOn  = "limiter = true\n"
	limiterOff = "limiter = false\n"
)

// buildHog returns a command that takes the workload's steps, but allocates through libcuda and so through the limiter.
func buildHog(n *rig.Node) (string, error) {
	program, err := cudahog.Build(n.Sim.Dir())
	return fmt.Sprintf("%s context %dMiB", program, simcard.RTX4090.Context), err
}

// withHog gives use a node of one card, and the command of buildHog.
func (b *bench) withHog(ctx context.Context, use func(n *rig.Node, hog string) error) error {
	return b.onNode(ctx, rig.NodeConfig{Cards: freeingAtOnce(1)}, func(n *rig.Node) error {
		hog, err := buildHog(n)
		if err != nil {
			return err
		}
		return use(n, hog)
	})
}

// script is one run of a shell script, with these lines in the gpu block.
func script(gpu, format string, args ...any) rig.Job {
	j := lab.Sharing(gpu)
	j.Shell = fmt.Sprintf(format, args...)
	return j
}

// runToEnd returns the allocation and its output. A task that asked for the limiter and got caps is an error.
func runToEnd(ctx context.Context, n *rig.Node, j rig.Job) (a rig.Alloc, output string, err error) {
	job, err := lab.Submit(ctx, n, j)
	if err != nil {
		return a, "", err
	}
	allocs, err := job.Succeeded(ctx)
	if err != nil {
		return a, "", err
	}
	return allocs[0], job.Output(allocs[0]), checkLimiter(j.Config, allocs)
}

// checkLimiter fails if a task with these lines in its gpu block asked for the limiter and got caps.
func checkLimiter(gpu string, allocs []rig.Alloc) error {
	for _, a := range allocs {
		if why := a.Messages("No limiter"); len(why) > 0 && !strings.Contains(gpu, limiterOff) {
			return fmt.Errorf("the task ran under caps: %s", why[0])
		}
	}
	return nil
}

// occupyThroughCUDA starts tasks that allocate through libcuda, and run until the node closes.
func occupyThroughCUDA(ctx context.Context, n *rig.Node, gpu string, count int, steps string) error {
	hog, err := buildHog(n)
	if err != nil {
		return err
	}
	j := script(gpu, "exec %s %s stamp ready forever", hog, steps)
	j.Count = count
	job, err := lab.Submit(ctx, n, j)
	if err != nil {
		return err
	}
	if _, err := job.Said(ctx, "ready", count); err != nil {
		return err
	}
	allocs, err := job.Allocs(ctx)
	return errors.Join(err, checkLimiter(gpu, allocs))
}

const liveAllocations = 100_000

func (b *bench) allocation(ctx context.Context) (figures []figure, err error) {
	err = b.withHog(ctx, func(n *rig.Node, hog string) error {
		for _, processes := range []int{1, 16} {
			times, err := inTurn(b.relays, []string{limiterOn, limiterOff}, func(gpu string) (time.Duration, error) {
				return b.timeAllocations(ctx, n, hog, gpu, processes)
			})
			if err != nil {
				return err
			}
			more := lab.Median(times[limiterOn]) - lab.Median(times[limiterOff])
			figures = append(figures, figure{
				fmt.Sprintf("An allocation and its free, %d at a time, median of %d", processes, b.relays),
				fmt.Sprintf("%s (%s more)", median(times[limiterOn]), lab.Brief(more)), "no limiter: " + median(times[limiterOff]),
				"under 5 µs more", more < 5*time.Microsecond,
			})
		}
		return nil
	})
	return figures, err
}

// timeAllocations leaves out the time for which a process only waits for a core.
func (b *bench) timeAllocations(ctx context.Context, n *rig.Node, hog, gpu string, processes int) (time.Duration, error) {
	each := fmt.Sprintf("fork time %d %d end ", liveAllocations, b.allocations)
	j := script(gpu+`memory = "16GiB"`, "exec %s %s wait", hog, strings.Repeat(each, processes))
	j.RAM = 2048
	_, output, err := runToEnd(ctx, n, j)
	if err != nil {
		return 0, err
	}
	var sum time.Duration
	for _, mean := range strings.Fields(output) {
		nanoseconds, err := strconv.Atoi(mean)
		if err != nil {
			return 0, fmt.Errorf("the task printed %q", output)
		}
		sum += time.Duration(nanoseconds)
	}
	return sum * time.Duration(min(processes, runtime.NumCPU())) / time.Duration(processes*processes), nil
}

func (b *bench) loan(ctx context.Context) ([]figure, error) {
	// Each step is larger than what a loan is rounded up to, so each needs a loan of its own.
	steps := "use 2GiB" + strings.Repeat(" sleep 20ms stamp asked need plain 128MiB stamp granted say done", b.bursts)
	const borrower, owner = "memory = \"2GiB\"\nmemory_max = \"20GiB\"", `memory = "20GiB"`
	times := map[string][]time.Duration{}
	err := b.withHog(ctx, func(n *rig.Node, hog string) error {
		for _, gpu := range []string{borrower, owner} {
			_, output, err := runToEnd(ctx, n, script(gpu, "exec %s %s", hog, steps))
			if err != nil {
				return err
			}
			for step := range strings.SplitSeq(strings.TrimSuffix(output, "done\n"), "done\n") {
				took, err := loanTime(step)
				if err != nil {
					return err
				}
				times[gpu] = append(times[gpu], took)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("An allocation that needs a loan, median of %d", len(times[borrower])), fmt.Sprintf("%s (worst %s)", median(times[borrower]), worst(times[borrower])),
		fmt.Sprintf("within a share: %s (worst %s)", median(times[owner]), worst(times[owner])), "under 1 ms", lab.Median(times[borrower]) < time.Millisecond,
	}}, nil
}

func loanTime(output string) (time.Duration, error) {
	asked, err := lab.Stamp(output, "asked")
	if err != nil {
		return 0, err
	}
	granted, err := lab.Stamp(output, "granted")
	return granted.Sub(asked), err
}

// kernel compares contents, as the real library has another path in a task with the limiter.
func (b *bench) kernel(ctx context.Context) ([]figure, error) {
	lookups := []string{"symbol", "proc", "ptsz"}
	own := map[string]int{} // how many lookups of a launch end in the real library
	err := b.withHog(ctx, func(n *rig.Node, hog string) error {
		library, err := os.ReadFile(filepath.Join(n.Sim.LibraryDir(), "libcuda.so.1"))
		if err != nil {
			return err
		}
		sum := fmt.Sprintf("%x", sha256.Sum256(library))
		for _, gpu := range []string{limiterOn, limiterOff} {
			_, output, err := runToEnd(ctx, n, script(gpu, `set -e; held_by() { sha256sum < "$(%s via $1 where $2 | tail -1)"; }
				for how in %s; do echo launch $(held_by $how cuLaunchKernel); done; echo allocation $(held_by proc cuMemAlloc)`, hog, strings.Join(lookups, " ")))
			if err != nil {
				return err
			}
			if direct := strings.Contains(output, "allocation "+sum); direct != (gpu == limiterOff) {
				return fmt.Errorf("with %q, an allocation is in the wrong library: %s", gpu, output)
			}
			own[gpu] = strings.Count(output, "launch "+sum)
		}
		return nil
	})
	of := func(gpu string) string { return fmt.Sprintf("%d of %d", own[gpu], len(lookups)) }
	return []figure{{
		"Lookups of a kernel launch that give the real function", of(limiterOn), "no limiter: " + of(limiterOff), "all", own[limiterOn] == len(lookups),
	}}, err
}

func (b *bench) start(ctx context.Context) ([]figure, error) {
	var times map[string][]time.Duration
	err := b.withHog(ctx, func(n *rig.Node, hog string) (err error) {
		times, err = inTurn(b.bursts, []string{limiterOn, limiterOff}, func(gpu string) (time.Duration, error) {
			return startOnce(ctx, n, script(gpu, "exec %s use 1GiB stamp start", hog))
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	more := lab.Median(times[limiterOn]) - lab.Median(times[limiterOff])
	return []figure{{
		fmt.Sprintf("A task's setup to its first allocation, median of %d", b.bursts), fmt.Sprintf("%s (%s more)", median(times[limiterOn]), lab.Brief(more)),
		"no limiter: " + median(times[limiterOff]), "under 5 ms more", more < 5*time.Millisecond,
	}}, nil
}

// startOnce times from Nomad's event "Task Setup". The scheduler before it varies by more than the goal.
func startOnce(ctx context.Context, n *rig.Node, j rig.Job) (time.Duration, error) {
	// The task before must have finished leaving.
	if err := lab.Sleep(ctx, 200*time.Millisecond); err != nil {
		return 0, err
	}
	a, output, err := runToEnd(ctx, n, j)
	if err != nil {
		return 0, err
	}
	for _, e := range a.Events() {
		if e.Type == api.TaskSetup {
			started, err := lab.Stamp(output, "start")
			return started.Sub(time.Unix(0, e.Time)), err
		}
	}
	return 0, fmt.Errorf("no event %q in %s", api.TaskSetup, a)
}
