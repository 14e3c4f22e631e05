package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// noticed is what the honest tasks of a crowd went through.
type noticed struct{ disturbed, rerun, failed int }

func (n noticed) String() string {
	return fmt.Sprintf("%d (%d rerun, %d failed)", n.disturbed, n.rerun, n.failed)
}

func (b *bench) crowd(ctx context.Context) ([]figure, error) {
	limited, err := b.inCrowd(ctx, limiterOn)
	if err != nil {
		return nil, err
	}
	capped, err := b.inCrowd(ctx, limiterOff)
	return []figure{{
		fmt.Sprintf("Honest tasks that see an error or are rerun, of %d among %d borrowers and %[2]d bursters", b.honestTasks, b.honestTasks/honestPerBurster),
		limited.String(), fmt.Sprint("caps: ", capped), "0", limited.disturbed == 0,
	}}, err
}

// inCrowd runs honest tasks among borrowers and bursters. Every second one of those is the static workload, which goes round the limiter.
func (b *bench) inCrowd(ctx context.Context, limiter string) (seen noticed, err error) {
	err = b.onNode(ctx, rig.NodeConfig{Cards: cards(2), Plugin: "watchdog {\n" + limiter + "}"}, func(n *rig.Node) error {
		hog, err := buildHog(n)
		if err != nil {
			return err
		}
		// Both runs get the same tasks in the same order.
		random := rand.New(rand.NewPCG(1, 1))
		var honest []lab.Job
		for i := range b.honestTasks {
			taker := []string{hog, n.Sim.Workload()}[i/honestPerBurster%2]
			switch i % honestPerBurster {
			case 2:
				_, err = lab.Submit(ctx, n, script(borrowerGPU, "exec %s "+borrowerSteps, taker, 100+random.IntN(400)))
			case 7:
				_, err = lab.Submit(ctx, n, script("", "exec %s "+bursterSteps, taker, 100+random.IntN(400)))
			}
			if err != nil {
				return err
			}
			// A quarter's budget is 5,216 MiB, and the context comes on top.
			job, err := lab.Submit(ctx, n, script("", "exec %s stamp start use 1GiB sleep %dms use 5689MiB sleep 300ms", hog, 100+random.IntN(600)))
			if err != nil {
				return err
			}
			honest = append(honest, job)
		}
		for _, job := range honest {
			allocs, err := job.Ended(ctx)
			if err != nil {
				return err
			}
			seen.add(job.Output(allocs[0]), lab.Failed(allocs[0]))
		}
		return nil
	})
	return seen, err
}

// add counts a task. One that was left in peace has printed only its one stamp.
func (n *noticed) add(output string, failed bool) {
	if failed || strings.Count(output, "\n") != 1 {
		n.disturbed++
	}
	if len(lab.Labelled(output, "start")) > 1 {
		n.rerun++
	}
	if failed {
		n.failed++
	}
}
