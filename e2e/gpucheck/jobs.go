package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// job runs a program with these lines in its gpu block, and what it needs of this program's environment.
func (s *session) job(gpuLines, command string, args ...string) rig.Job {
	j := s.bareJob(gpuLines, command, args...)
	j.Task += "env {\n"
	for _, name := range []string{"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME", "CUDA_PATH"} {
		if value := os.Getenv(name); value != "" {
			j.Task += name + " = " + rig.Quote(value) + "\n"
		}
	}
	j.Task += "}\n"
	return j
}

// bareJob has no variables, so it finds NVIDIA's libraries only if gpushare provides them.
func (s *session) bareJob(gpuLines, command string, args ...string) rig.Job {
	j := lab.Sharing(gpuLines)
	j.Config += fmt.Sprintf("command = %s\nargs = %s\n", rig.Quote(command), rig.List(args...))
	// Tasks outlive their agent, and would hold the card for ever if this program were killed.
	j.Config += fmt.Sprintf("time_limit = %q\n", s.limit)
	// The pages of CUDA's libraries count toward the task that reads them first.
	j.RAM = 8192
	if s.unified() {
		// RAM that is promised comes out of the card, and four shares must fit.
		j.RAM, j.Resources = 256, "memory_max = 8192"
	}
	return j
}

func (s *session) submit(ctx context.Context, j rig.Job) (lab.Job, error) {
	job, err := lab.Submit(ctx, s.node, j)
	if err == nil {
		s.jobs = append(s.jobs, job)
	}
	return job, err
}

// start submits so many runs of the workload.
func (s *session) start(ctx context.Context, count int, gpuLines, steps string, args ...any) (lab.Job, error) {
	j := s.job(gpuLines, s.workload, s.steps(steps, args...)...)
	j.Count = count
	return s.submit(ctx, j)
}

// startReady is start, and waits until one run has stamped "ready".
func (s *session) startReady(ctx context.Context, count int, gpuLines, steps string, args ...any) (lab.Job, error) {
	job, err := s.start(ctx, count, gpuLines, steps, args...)
	if err == nil {
		_, err = job.Said(ctx, "ready", 1)
	}
	return job, err
}

// awaitLoad waits for so many holders of the first card, and so many waiters.
func (s *session) awaitLoad(ctx context.Context, holders, waiters int) (control.Status, error) {
	return lab.AwaitStatus(ctx, s.node, fmt.Sprintf("%d holders and %d waiters", holders, waiters), func(status control.Status) bool {
		return len(status.Cards[0].Holders) == holders && len(status.Queue) == waiters
	})
}

// failsWith requires a job of one allocation to fail with a message that starts with these words.
func failsWith(ctx context.Context, job lab.Job, words string) (rig.Alloc, error) {
	allocs, err := job.Ended(ctx)
	if err != nil {
		return rig.Alloc{}, err
	}
	if _, message := allocs[0].Exit(); !strings.HasPrefix(message, words) {
		return allocs[0], fmt.Errorf("job %s ended with %q, not %q", job.ID, message, words)
	}
	return allocs[0], nil
}
