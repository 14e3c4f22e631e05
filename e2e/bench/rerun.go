package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

func (b *bench) rerun(ctx context.Context) ([]figure, error) {
	var (
		restart time.Duration
		times   = map[bool][]time.Duration{}
	)
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(1)}, func(n *rig.Node) error {
		group, ctx := errgroup.WithContext(ctx)
		group.Go(func() (err error) { restart, err = nomadRestart(ctx, n); return err })
		group.Go(func() error {
			for i := range 2 * b.reruns {
				freeFirst := i%2 == 0
				took, err := b.rerunOnce(ctx, n, freeFirst)
				if err != nil {
					return err
				}
				times[freeFirst] = append(times[freeFirst], took)
			}
			return nil
		})
		return group.Wait()
	})
	if err != nil {
		return nil, err
	}
	line := func(name string, times []time.Duration) figure {
		return figure{
			fmt.Sprintf("%s, median of %d", name, b.reruns), fmt.Sprintf("%s (worst %s)", median(times), worst(times)),
			fmt.Sprint("Nomad's restart: ", lab.Brief(restart)), "200 ms", lab.Median(times) <= 200*time.Millisecond,
		}
	}
	return []figure{line("Victim's failure to its rerun", times[true]), line("Memory freed to a waiting victim's rerun", times[false])}, nil
}

// rerunOnce times a rerun from the later of the victim's failure and the freeing of the memory.
func (b *bench) rerunOnce(ctx context.Context, n *rig.Node, freeFirst bool) (time.Duration, error) {
	if err := awaitSettled(ctx, n, 0); err != nil {
		return 0, err
	}
	ready, burst, refused, freed := b.signal(n.Sim), b.signal(n.Sim), b.signal(n.Sim), b.signal(n.Sim)
	failAfter := refused
	if freeFirst {
		failAfter = freed
	}
	// The hog is no task, so that it is not killed and can tell when it lets go.
	var output strings.Builder
	hog := n.Sim.Card(0).Command(strings.Fields(fmt.Sprintf("await %s use 20GiB touch %s await %s sleep %dms stamp freed free touch %s forever",
		ready, burst, refused, 400+rand.N(100), freed))...)
	hog.Stdout, hog.Stderr = &output, &output
	victim, err := lab.Submit(ctx, n, sharing(1, "retries = 1",
		"stamp start use 1GiB touch %s await %s try 5GiB touch %s await %s stamp failed exit 1", ready, burst, refused, failAfter))
	if err != nil {
		return 0, err
	}
	if err := hog.Start(); err != nil {
		return 0, err
	}
	_, err = victim.Ended(ctx)
	_, _ = hog.Process.Kill(), hog.Wait()
	if err != nil {
		return 0, err
	}
	failed, rerun, err := failureAndNextStart(ctx, victim)
	freedAt, freedErr := lab.Stamp(output.String(), "freed")
	return min(rerun.Sub(failed), rerun.Sub(freedAt)), errors.Join(err, freedErr)
}

func nomadRestart(ctx context.Context, n *rig.Node) (time.Duration, error) {
	job, err := lab.Submit(ctx, n, rig.Job{Steps: "stamp start stamp failed exit 1", Restart: "# Nomad's defaults"})
	if err != nil {
		return 0, err
	}
	failed, restarted, err := failureAndNextStart(ctx, job)
	return restarted.Sub(failed), errors.Join(err, job.Stop(ctx, true))
}

func failureAndNextStart(ctx context.Context, job lab.Job) (failed, next time.Time, err error) {
	starts, err := job.Stamps(ctx, "start", 2)
	if err != nil {
		return failed, next, err
	}
	failures, err := job.Stamps(ctx, "failed", 1)
	if err != nil {
		return failed, next, err
	}
	return failures[0], starts[1], nil
}
