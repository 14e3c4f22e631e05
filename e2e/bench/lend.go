package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	auto = `memory = "auto"`
	// usable is a simulated RTX 4090's.
	usable size.MiB = 23936

	borrowerGPU   = "memory = \"2GiB\"\nmemory_max = \"16GiB\""
	borrowerSteps = "use 1GiB sleep %dms try 4GiB sleep 100ms try 8GiB sleep 100ms try 12GiB sleep 100ms try 16GiB sleep 2s"

	// variedHold is how long a run of variedJobs lasts.
	variedHold = 4 * time.Second
)

func isEmpty(s control.Status) bool {
	return s.Cards[0].Booked == 0 && s.Cards[0].Lingering == 0 && len(s.Queue) == 0
}

func hasWaiters(count int) func(control.Status) bool {
	return func(s control.Status) bool { return len(s.Queue) == count }
}

// series is a job whose runs each hold their peak for the same time.
type series struct {
	typical size.MiB
	peaks   []size.MiB
}

// outcome is how a set of series fared.
type outcome struct {
	took           time.Duration
	failed, reruns int
	// granted is the sum of the shares of all attempts.
	granted size.MiB
	// unlearned counts the attempts that had the default share.
	unlearned int
	// learnedShares and learnedPeaks are sums over the other attempts.
	learnedShares, learnedPeaks size.MiB
}

// addAttempt takes the share and the peak that an attempt printed.
func (o *outcome) addAttempt(line string) error {
	var share, peak size.MiB
	if _, err := fmt.Sscanf(line, "%d %dMiB", &share, &peak); err != nil {
		return fmt.Errorf("reading the share in %q: %w", line, err)
	}
	o.granted += share
	if share == usable/4 {
		o.unlearned++
	} else {
		o.learnedShares, o.learnedPeaks = o.learnedShares+share, o.learnedPeaks+peak
	}
	return nil
}

// A program returns the command that takes a run's steps on that node.
type program func(*rig.Node) (string, error)

func staticWorkload(n *rig.Node) (string, error) { return n.Sim.Workload(), nil }

func autoShare(series) string    { return auto }
func fixedShare(s series) string { return fmt.Sprintf("memory = %q", s.typical*5/2) }

// runSeries holds all runs in the node's queue before any starts, so that Nomad's own pace is no part of the time.
func (b *bench) runSeries(ctx context.Context, p program, cardCount int, all []series, hold time.Duration, gpu func(series) string) (o outcome, err error) {
	err = b.onNode(ctx, rig.NodeConfig{Cards: cards(cardCount)}, func(n *rig.Node) error {
		drain := func(drained bool) (err error) {
			for card := range cardCount {
				err = errors.Join(err, n.Control.SetDrained(fmt.Sprint(card), drained))
			}
			return err
		}
		command, err := p(n)
		if err != nil {
			return err
		}
		if err := drain(true); err != nil {
			return err
		}
		var jobs []lab.Job
		runs := 0
		for _, s := range all {
			j := lab.Sharing(gpu(s))
			j.Count, j.Shell = len(s.peaks), "set --"
			for _, peak := range s.peaks {
				j.Shell += fmt.Sprintf(" %dMiB", int64(peak))
			}
			j.Shell += fmt.Sprintf("; shift $NOMAD_ALLOC_INDEX; echo share $GPUSHARE_MEMORY_MIB $1; exec %s stamp start use $1 sleep %s stamp end", command, hold)
			job, err := lab.Submit(ctx, n, j)
			if jobs, runs = append(jobs, job), runs+j.Count; err != nil {
				return err
			}
			if _, err := lab.AwaitStatus(ctx, n, "every run in the queue", hasWaiters(runs)); err != nil {
				return err
			}
		}
		began := time.Now()
		if err := drain(false); err != nil {
			return err
		}
		for _, job := range jobs {
			allocs, err := job.Ended(ctx)
			if err != nil {
				return err
			}
			for _, a := range allocs {
				o.reruns += len(lab.Labelled(job.Output(a), "start")) - 1
				for _, line := range lab.Labelled(job.Output(a), "share") {
					if err := o.addAttempt(line); err != nil {
						return err
					}
				}
				if end, err := lab.Stamp(job.Output(a), "end"); lab.Failed(a) {
					o.failed++
				} else if err == nil {
					o.took = max(o.took, end.Sub(began))
				}
			}
		}
		return nil
	})
	return o, err
}

func (b *bench) learn(ctx context.Context) ([]figure, error) {
	same := []series{{1200, slices.Repeat([]size.MiB{1200}, 48)}}
	learned, err := b.runSeries(ctx, staticWorkload, 1, same, 2*time.Second, autoShare)
	if err != nil {
		return nil, err
	}
	plain, err := b.runSeries(ctx, staticWorkload, 1, same, 2*time.Second, func(series) string { return "" })
	ratio := float64(plain.took) / float64(learned.took)
	return []figure{{
		"48 runs of 1,200 MiB for 2 s, `auto` with no history", fmt.Sprintf("%s (%.2f x as fast)", lab.Brief(learned.took), ratio),
		fmt.Sprint("default share: ", lab.Brief(plain.took)), "2 x as fast", ratio >= 2 && learned.failed == 0,
	}}, err
}

// variedJobs have typical peaks from 1 to 4 GiB that vary by 20%, and one run in 20 needs twice as much.
func variedJobs(runs int) (all []series) {
	random := rand.New(rand.NewPCG(1, 1))
	for job := range 10 {
		s := series{typical: size.GiB + size.MiB(job*7%10)*3*size.GiB/9}
		for range runs / 10 {
			s.peaks = append(s.peaks, size.MiB(float64(s.typical)*(0.8+0.4*random.Float64())))
		}
		for run := random.IntN(20); run < len(s.peaks); run += 20 {
			s.peaks[run] = 2 * s.typical
		}
		all = append(all, s)
	}
	return all
}

func (b *bench) auto(ctx context.Context) ([]figure, error) {
	var (
		all                   = variedJobs(b.honestTasks)
		learned, fixed, whole outcome
		group                 errgroup.Group
	)
	// Two tasks at a time leave the machine idle, and take far the longest.
	group.Go(func() (err error) {
		whole, err = b.runSeries(ctx, staticWorkload, 2, all, variedHold, func(series) string { return "fraction = 1" })
		return err
	})
	group.Go(func() (err error) {
		if fixed, err = b.runSeries(ctx, staticWorkload, 2, all, variedHold, fixedShare); err != nil {
			return err
		}
		learned, err = b.runSeries(ctx, staticWorkload, 2, all, variedHold, autoShare)
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	oracle := packed(sumOfPeaks(all))
	faster := func(than outcome) float64 { return float64(than.took) / float64(learned.took) }
	return []figure{{
		fmt.Sprintf("%d runs of 10 jobs on 2 cards, `auto` against fixed shares", b.honestTasks),
		fmt.Sprintf("%s (%.2f x as fast; %d failed, %d reruns)", lab.Brief(learned.took), faster(fixed), learned.failed, learned.reruns),
		fmt.Sprint("fixed shares: ", lab.Brief(fixed.took)),
		"1.5 x as fast", faster(fixed) >= 1.5 && learned.failed == 0,
	}, {
		"The same runs, `auto` against whole cards",
		fmt.Sprintf("%.2f x as fast, in %.2f x an oracle's time", faster(whole), float64(learned.took)/float64(oracle)),
		fmt.Sprintf("whole cards: %s; an oracle: %s", lab.Brief(whole.took), lab.Brief(oracle)),
		"4 x as fast", faster(whole) >= 4 && learned.failed == 0,
	}}, nil
}

func sumOfPeaks(all []series) (sum size.MiB) {
	for _, s := range all {
		for _, peak := range s.peaks {
			sum += peak
		}
	}
	return sum
}

// packed is the time that two cards need for runs of so much memory in all, with no gap and no time between runs.
func packed(memory size.MiB) time.Duration {
	return time.Duration(float64(variedHold) * float64(memory) / float64(2*usable))
}

// mixed is the load of auto, through the limiter.
func (b *bench) mixed(ctx context.Context) ([]figure, error) {
	all := variedJobs(b.honestTasks)
	fixed, err := b.runSeries(ctx, buildHog, 2, all, variedHold, fixedShare)
	if err != nil {
		return nil, err
	}
	learned, err := b.runSeries(ctx, buildHog, 2, all, variedHold, autoShare)
	if err != nil {
		return nil, err
	}
	faster, peaks := float64(fixed.took)/float64(learned.took), sumOfPeaks(all)
	oracles := func(o outcome) string {
		return fmt.Sprintf("%.2f x = %.2f for shares over peaks x %.2f for idle room", float64(o.took)/float64(packed(peaks)),
			float64(o.granted)/float64(peaks), float64(o.took)/float64(packed(o.granted)))
	}
	return []figure{{
		fmt.Sprintf("%d runs of 10 jobs through the limiter, `auto` against fixed shares", b.honestTasks),
		fmt.Sprintf("%s (%.2f x as fast; %d failed, %d reruns)", lab.Brief(learned.took), faster, learned.failed, learned.reruns),
		fmt.Sprintf("fixed shares: %s (%d failed)", lab.Brief(fixed.took), fixed.failed), "2 x as fast", faster >= 2 && learned.failed == 0,
	}, {
		name: fmt.Sprintf("The same runs, against an oracle's %s", lab.Brief(packed(peaks))), value: oracles(learned), baseline: "fixed shares: " + oracles(fixed),
	}, {
		name:  "The same runs: attempts on the default share, with no history yet",
		value: fmt.Sprintf("%d; the others' shares were %.2f x their peaks", learned.unlearned, float64(learned.learnedShares)/float64(learned.learnedPeaks)),
	}}, nil
}

func (b *bench) borrowers(ctx context.Context) ([]figure, error) {
	ours, err := b.amongTakers(ctx, "stop", "", borrowerGPU, borrowerSteps)
	if err != nil {
		return nil, err
	}
	unguarded, err := b.amongTakers(ctx, "report", "retries = 0", "memory = \"2GiB\"", borrowerSteps)
	return []figure{{
		fmt.Sprintf("Guaranteed tasks stopped or failed, of %d among %d borrowers", b.honestTasks, b.honestTasks/honestPerBurster),
		fmt.Sprintf("%d (%d were rerun)", ours.failed, ours.hit), fmt.Sprint("the same use, unpoliced: ", unguarded.failed), "0", ours.failed == 0,
	}}, err
}
