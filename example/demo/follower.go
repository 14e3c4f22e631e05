package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const lookEvery = 50 * time.Millisecond

// follower submits jobs, and prints their events as Nomad learns of them.
type follower struct {
	*stage
	jobs    []string // in order of submission
	mayFail []string
	runs    map[string]*rig.Run

	// As of the last look.
	status control.Status
	allocs map[string]rig.Alloc
	heard  map[string]int64 // the time of each job's last printed event
}

func newFollower(s *stage) *follower {
	return &follower{stage: s, runs: map[string]*rig.Run{}, allocs: map[string]rig.Alloc{}, heard: map[string]int64{}}
}

// submit runs the workload with these lines in its gpu block.
func (f *follower) submit(ctx context.Context, name, gpu string, steps ...string) error {
	return f.follow(ctx, rig.Job{
		Name:   name,
		Config: fmt.Sprintf("command = %s\nargs = %s\ngpu {\n%s\n}", rig.Quote(f.workload), rig.List(steps...), gpu),
	})
}

func (f *follower) follow(ctx context.Context, j rig.Job) error {
	j.Exact, j.RAM = true, 512 // the RAM is for a real CUDA context
	run, err := f.node.Submit(ctx, j)
	if err == nil {
		f.jobs, f.runs[j.Name] = append(f.jobs, j.Name), run
	}
	return err
}

// until prints events until done is true.
func (f *follower) until(ctx context.Context, what string, done func() bool) error {
	for {
		err := f.look(ctx)
		if err == nil && done() {
			return nil
		}
		if err != nil || !sleep(ctx, lookEvery) {
			return fmt.Errorf("waiting for %s: %w", what, cmp.Or(err, ctx.Err()))
		}
	}
}

func (f *follower) look(ctx context.Context) (err error) {
	if f.status, err = f.node.Control.Status(); err != nil {
		return err
	}
	for _, job := range f.jobs {
		allocs, err := f.runs[job].Allocs(ctx)
		if err != nil {
			return err
		}
		if len(allocs) > 0 {
			f.allocs[job] = allocs[0]
		}
	}
	f.printNews()
	for job, a := range f.allocs {
		if a.ClientStatus == api.AllocClientStatusFailed && !slices.Contains(f.mayFail, job) {
			stderr, _ := a.Logs(ctx, "stderr") // a task that never started has none
			return fmt.Errorf("job %s failed unexpectedly; its stderr is %q", job, stderr)
		}
	}
	return nil
}

func (f *follower) printNews() {
	type news struct {
		job string
		*api.TaskEvent
	}
	var all []news
	for job, a := range f.allocs {
		for _, e := range a.Events() {
			if e.Time > f.heard[job] && worthTelling(e) {
				all = append(all, news{job, e})
			}
		}
	}
	slices.SortFunc(all, func(a, b news) int { return cmp.Compare(a.Time, b.Time) })
	for _, n := range all {
		f.heard[n.job] = n.Time
		switch {
		case n.Type != api.TaskTerminated:
			event(n.job, plain, n.DisplayMessage)
		case n.ExitCode == 0 && n.Message == "":
			event(n.job, green, "Succeeded.")
		default:
			event(n.job, red, fmt.Sprintf("Failed with exit code %d. %s", n.ExitCode, n.Message))
		}
	}
}

// worthTelling leaves out Nomad's own routine, and the peaks, which would drown the rest.
func worthTelling(e *api.TaskEvent) bool {
	return slices.Contains([]string{api.TaskDriverMessage, api.TaskDriverFailure, api.TaskTerminated}, e.Type) &&
		!strings.HasPrefix(e.DisplayMessage, "GPU peak")
}

// output is what the job has printed so far.
func (f *follower) output(ctx context.Context, job string) string {
	stdout, _ := f.allocs[job].Logs(ctx, "stdout") // a task that has not started has none
	return stdout
}

func (f *follower) heardFrom(jobs ...string) bool {
	return !slices.ContainsFunc(jobs, func(job string) bool { return f.heard[job] == 0 })
}

func (f *follower) ended(jobs ...string) bool {
	return !slices.ContainsFunc(jobs, func(job string) bool {
		a, placed := f.allocs[job]
		return !placed || !rig.Ended(a)
	})
}
