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
}

// runSeries holds all runs in the node's queue before any starts, so that Nomad's own pace is no part of the time.
func (b *bench) runSeries(ctx context.Context, cardCount int, all []series, hold time.Duration, gpu func(series) string) (o outcome, err error) {
	err = b.onNode(ctx, rig.NodeConfig{Cards: cards(cardCount)}, func(n *rig.Node) error {
		drain := func(drained bool) (err error) {
			for card := range cardCount {
				err = errors.Join(err, n.Control.SetDrained(fmt.Sprint(card), drained))
			}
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
			j.Shell += fmt.Sprintf("; shift $NOMAD_ALLOC_INDEX; exec %s stamp start use $1 sleep %s stamp end", n.Sim.Workload(), hold)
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
	learned, err := b.runSeries(ctx, 1, same, 2*time.Second, func(series) string { return auto })
	if err != nil {
		return nil, err
	}
	plain, err := b.runSeries(ctx, 1, same, 2*time.Second, func(series) string { return "" })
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
	const hold = 4 * time.Second
	var (
		all                   = variedJobs(b.honestTasks)
		learned, fixed, whole outcome
		group                 errgroup.Group
	)
	// Two tasks at a time leave the machine idle, and take far the longest.
	group.Go(func() (err error) {
		whole, err = b.runSeries(ctx, 2, all, hold, func(series) string { return "fraction = 1" })
		return err
	})
	group.Go(func() (err error) {
		if fixed, err = b.runSeries(ctx, 2, all, hold, func(s series) string { return fmt.Sprintf("memory = %q", s.typical*5/2) }); err != nil {
			return err
		}
		learned, err = b.runSeries(ctx, 2, all, hold, func(series) string { return auto })
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	var needed size.MiB
	for _, s := range all {
		for _, peak := range s.peaks {
			needed += peak
		}
	}
	oracle := time.Duration(float64(hold) * float64(needed) / float64(2*usable))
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

func (b *bench) borrowers(ctx context.Context) ([]figure, error) {
	const steps = "use 1GiB sleep %dms try 4GiB sleep 100ms try 8GiB sleep 100ms try 12GiB sleep 100ms try 16GiB sleep 2s"
	ours, err := b.amongTakers(ctx, "stop", "", "memory = \"2GiB\"\nmemory_max = \"16GiB\"", steps)
	if err != nil {
		return nil, err
	}
	unguarded, err := b.amongTakers(ctx, "report", "retries = 0", "memory = \"2GiB\"", steps)
	return []figure{{
		fmt.Sprintf("Guaranteed tasks stopped or failed, of %d among %d borrowers", b.honestTasks, b.honestTasks/honestPerBurster),
		fmt.Sprintf("%d (%d were rerun)", ours.failed, ours.hit), fmt.Sprint("the same use, unpoliced: ", unguarded.failed), "0", ours.failed == 0,
	}}, err
}
