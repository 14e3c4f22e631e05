package main

// These checks run cudahog behind the fronts, on the simulated card too.

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	// underCaps is the line of a gpu block for a check of the caps or the watchdog, which the limiter would forestall.
	underCaps = "limiter = false\n"

	// smallShare fits any card, and fixedShare asks for it.
	smallShare = 4 * size.GiB
	fixedShare = "memory = \"4GiB\"\n"
)

// lookups are cudahog's ways to find a function: by symbol, as libcudart does, and as that does with a stream for each thread.
var lookups = []string{"symbol", "proc", "ptsz"}

// startHog submits cudahog. Write a size as %dMiB.
func (s *session) startHog(ctx context.Context, gpuLines, steps string, args ...any) (lab.Job, error) {
	return s.submit(ctx, s.job(gpuLines, s.cudahog, strings.Fields(fmt.Sprintf(steps, args...))...))
}

// runHog returns cudahog's output, once it has succeeded at its first attempt.
func (s *session) runHog(ctx context.Context, gpuLines, steps string, args ...any) (string, error) {
	job, err := s.startHog(ctx, gpuLines, steps+" stamp done", args...)
	if err != nil {
		return "", err
	}
	return outputWhenDone(ctx, job)
}

// outputWhenDone waits for a job that ends by stamping "done", and fails one that was rerun.
func outputWhenDone(ctx context.Context, job lab.Job) (string, error) {
	allocs, err := job.Succeeded(ctx)
	if err != nil {
		return "", err
	}
	if reruns := allocs[0].Messages("Retrying"); len(reruns) > 0 {
		return "", fmt.Errorf("the task was rerun: %s", reruns[0])
	}
	_, err = job.Said(ctx, "done", 1)
	return job.Output(allocs[0]), err
}

// scan reads the first line of the output that has this format.
func scan(output, format string, into ...any) error {
	for line := range strings.Lines(output) {
		if _, err := fmt.Sscanf(line, format, into...); err == nil {
			return nil
		}
	}
	return fmt.Errorf("no line is like %q in %q", format, output)
}

// limiterTry also learns the context allowance, for the checks that follow.
func (s *session) limiterTry(ctx context.Context) (string, error) {
	job, err := s.startHog(ctx, fixedShare, "info stamp done")
	if err != nil {
		return "", err
	}
	output, err := outputWhenDone(ctx, job)
	var free, total size.MiB
	if err == nil {
		err = scan(output, "cuda free %d total %d", &free, &total)
	}
	if err != nil {
		return "", err
	}
	// Under a hard limit alone, the total is the whole share.
	if total >= smallShare {
		allocs, err := job.Allocs(ctx)
		if err != nil {
			return "", err
		}
		return "", fmt.Errorf("a task of %s got no limiter, as CUDA's total is %s. %s", smallShare, total, strings.Join(allocs[0].Messages("No limiter"), " "))
	}
	s.contextAllowance = smallShare - total
	s.note("allowance_mib", s.contextAllowance)
	return fmt.Sprintf("the node's try passed: in a share of %s, CUDA's total is %s", smallShare, total), nil
}

func (s *session) limiterTotals(ctx context.Context) (string, error) {
	if _, err := s.foreign(ctx, s.share()); err != nil {
		return "", err
	}
	output, err := s.runHog(ctx, fixedShare, "info fill 95 nvml kernel sleep %dms", freshReading.Milliseconds())
	if err != nil {
		return "", err
	}
	s.note("output", output)
	var free, total, filled, nvmlFree, nvmlTotal, nvmlUsed size.MiB
	if err := errors.Join(scan(output, "cuda free %d total %d", &free, &total), scan(output, "plain %d:", &filled),
		scan(output, "nvml free %d total %d used %d", &nvmlFree, &nvmlTotal, &nvmlUsed)); err != nil {
		return "", err
	}
	seen := fmt.Sprintf("beside a neighbour of %s, a task of %s saw %s free of %s through CUDA; with %s allocated, NVML showed %s used of %s",
		s.share(), smallShare, free, total, filled, nvmlUsed, nvmlTotal)
	if free != total || total != smallShare-s.contextAllowance || nvmlTotal != smallShare || nvmlUsed < filled || nvmlUsed+nvmlFree > smallShare {
		return "", fmt.Errorf("the figures are not the share's: %s", seen)
	}
	return seen, nil
}

func (s *session) limiterSMI(ctx context.Context) (string, error) {
	if s.simulated {
		return "", skipped("nvidia-smi does not run on the simulated card")
	}
	smi, err := exec.LookPath("nvidia-smi")
	if err != nil {
		return "", skipped("nvidia-smi is not on PATH")
	}
	if _, err := s.foreign(ctx, s.share()); err != nil {
		return "", err
	}
	// The task finds nvidia-smi on its own PATH, where gpushare puts it if the host's folder is not mounted.
	const script = `nvidia-smi && echo "memory $(nvidia-smi --query-gpu=memory.total,memory.used --format=csv,noheader,nounits)" && echo done now`
	job, err := s.submit(ctx, s.job(fixedShare, "/bin/sh", "-c", script))
	if err != nil {
		return "", err
	}
	output, err := outputWhenDone(ctx, job)
	if err != nil {
		return "", err
	}
	s.note("output", output)
	var total, used size.MiB
	if err := scan(output, "memory %d, %d", &total, &used); err != nil {
		return "", err
	}
	seen := fmt.Sprintf("in an idle task of %s beside a neighbour of %s, %s showed %s used of %s", smallShare, s.share(), smi, used, total)
	if total != smallShare || used > s.contextAllowance {
		return "", fmt.Errorf("the figures are not the share's: %s", seen)
	}
	return seen, nil
}

// limiterKernel also requires that a launch does not pass through the front.
func (s *session) limiterKernel(ctx context.Context) (string, error) {
	output, err := s.runHog(ctx, fixedShare, "where cuMemAlloc_v2 where cuLaunchKernel kernel"+
		" via proc where cuMemAlloc where cuLaunchKernel kernel via ptsz where cuMemAlloc where cuLaunchKernel kernel")
	if err != nil {
		return "", err
	}
	s.note("output", output)
	var files []string
	for line := range strings.Lines(output) {
		if strings.HasPrefix(line, "/") {
			files = append(files, strings.TrimSpace(line))
		}
	}
	if len(files) != 2*len(lookups) {
		return "", fmt.Errorf("cudahog printed %q", output)
	}
	for i, how := range lookups {
		if allocation, launch := files[2*i], files[2*i+1]; allocation != files[0] || launch == allocation {
			return "", fmt.Errorf("via %s, an allocation is in %s and a launch in %s; only the first should be in the front", how, allocation, launch)
		}
	}
	return "a kernel ran by each of three lookups, and each launch was the real library's own function", nil
}

func (s *session) limiterWait(ctx context.Context) (string, error) {
	const burst = 2 * time.Second
	ask := s.signal()
	job, err := s.startHog(ctx, fixedShare, "info stamp ready await %s stamp asked need plain %dMiB stamp granted kernel stamp done", ask, smallShare/2)
	if err == nil {
		_, err = job.Said(ctx, "ready", 1)
	}
	if err != nil {
		return "", err
	}
	// This leaves as much as the task will ask for, less the task's context.
	if _, err := s.foreign(ctx, s.room-smallShare/2); err != nil {
		return "", err
	}
	if err := lab.Raise(ask); err != nil {
		return "", err
	}
	if _, err := job.Said(ctx, "asked", 1); err != nil {
		return "", err
	}
	if err := lab.Sleep(ctx, burst); err != nil {
		return "", err
	}
	ended := time.Now()
	s.endProcesses()
	output, err := outputWhenDone(ctx, job)
	if err != nil {
		return "", err
	}
	granted, err := lab.Stamp(output, "granted")
	if err != nil {
		return "", err
	}
	if granted.Before(ended) {
		return "", errors.New("the allocation succeeded during the burst, so the card was not full")
	}
	s.note("granted_after_seconds", granted.Sub(ended).Seconds())
	return fmt.Sprintf("an allocation waited through a foreign burst of %s, and succeeded %s after that program was killed; the task ran once",
		burst, lab.Brief(granted.Sub(ended))), nil
}

// limiterRefusal books the rest of the card, so that the watchdog would give a burst no grace.
func (s *session) limiterRefusal(ctx context.Context) (string, error) {
	if _, err := s.startReady(ctx, 1, "fraction = 0.75", "use 1MiB stamp ready forever"); err != nil {
		return "", err
	}
	done := s.signal()
	job, err := s.startHog(ctx, "fraction = 0.25", "alloc plain %dMiB race 16 32MiB await %s stamp done", 2*s.share(), done)
	if err != nil {
		return "", err
	}
	if _, err := job.Said(ctx, "raced", 1); err != nil {
		return "", err
	}
	peak, err := s.peakOf(ctx, job)
	if err := errors.Join(err, lab.Raise(done)); err != nil {
		return "", err
	}
	output, err := outputWhenDone(ctx, job)
	var asked, raced size.MiB
	var code int
	if err == nil {
		err = errors.Join(scan(output, "plain %d: %d", &asked, &code), scan(output, "raced %d", &raced))
	}
	if err != nil {
		return "", err
	}
	seen := fmt.Sprintf("a task of %s got error %d for %s; its 16 threads then raced to %s, and it peaked at %s", s.share(), code, asked, raced, peak)
	if code != outOfMemory || peak > s.share()+tolerance || raced < s.share()-s.contextAllowance-slack {
		return "", fmt.Errorf("the limit was not the share: %s", seen)
	}
	return seen + "; it was not killed", nil
}

// limiterOverhead fills what is free, and only then loads a kernel and grows the stack, which no front can refuse.
func (s *session) limiterOverhead(ctx context.Context) (string, error) {
	const lateStack = 64
	done := s.signal()
	job, err := s.startHog(ctx, fixedShare, "busy 0 fill 100 busy 100 sleep 1ms busy 0 stack %dMiB await %s stamp done", lateStack, done)
	if err != nil {
		return "", err
	}
	if _, err := job.Said(ctx, "stack", 1); err != nil {
		return "", err
	}
	peak, err := s.peakOf(ctx, job)
	if err := errors.Join(err, lab.Raise(done)); err != nil {
		return "", err
	}
	output, err := outputWhenDone(ctx, job)
	var filled size.MiB
	if err == nil {
		err = scan(output, "plain %d:", &filled)
	}
	if err != nil {
		return "", err
	}
	s.note("overhead_mib", peak-filled)
	s.note("output", output)
	seen := fmt.Sprintf("with all that was free allocated, then a kernel and %d MiB of stack, NVML showed %s beyond the allocations; the allowance is %s",
		lateStack, peak-filled, s.contextAllowance)
	if peak <= filled || peak-filled > s.contextAllowance {
		return "", errors.New(seen)
	}
	return seen, nil
}

func (s *session) limiterCost(ctx context.Context) (string, error) {
	var means []time.Duration
	for _, gpuLines := range []string{fixedShare, fixedShare + underCaps} {
		output, err := s.runHog(ctx, gpuLines, "time 100000 20000")
		if err != nil {
			return "", err
		}
		nanoseconds, err := strconv.Atoi(strings.Fields(output)[0])
		if err != nil {
			return "", err
		}
		means = append(means, time.Duration(nanoseconds))
	}
	s.note("nanoseconds_with_then_without", means)
	return s.within(means[0]-means[1], 5*time.Microsecond,
		fmt.Sprintf("beside 100,000 live ones, a small allocation and its free took %s through the front, and %s without it", means[0], means[1]))
}
