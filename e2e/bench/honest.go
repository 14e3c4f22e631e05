package main

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	honestPerBurster = 10
	// A burster takes whatever is free, to the nearest 2 GiB.
	bursterSteps = "use 1GiB sleep %dms try 8GiB try 10GiB try 12GiB try 14GiB try 16GiB try 18GiB try 20GiB try 22GiB sleep 2s"
	honestSteps  = "use 1GiB sleep %dms use " + quarter + " sleep 300ms"
)

// harm is what bursters did to honest tasks.
type harm struct{ failed, hit int }

func (b *bench) honest(ctx context.Context) ([]figure, error) {
	ours, err := b.amongTakers(ctx, "stop", "", "", bursterSteps)
	if err != nil {
		return nil, err
	}
	unguarded, err := b.amongTakers(ctx, "report", "retries = 0", "retries = 0", bursterSteps)
	if err != nil {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("Honest tasks that fail, of %d with %d bursters", b.honestTasks, b.honestTasks/honestPerBurster),
		fmt.Sprintf("%d (%d ran out of memory)", ours.failed, ours.hit), fmt.Sprint("report only, no reruns: ", unguarded.failed),
		"0", ours.failed == 0,
	}}, nil
}

// amongTakers runs honest tasks among others that take more than their share.
func (b *bench) amongTakers(ctx context.Context, action, gpu, takersGPU, takersSteps string) (h harm, err error) {
	config := rig.NodeConfig{Cards: cards(2), Plugin: fmt.Sprintf("watchdog {\naction = %q\n}", action)}
	err = b.onNode(ctx, config, func(n *rig.Node) error {
		// Both runs get the same tasks in the same order.
		random := rand.New(rand.NewPCG(1, 1))
		var honest []lab.Job
		for i := range b.honestTasks {
			if i%honestPerBurster == honestPerBurster/2 {
				if _, err := lab.Submit(ctx, n, sharing(1, takersGPU, takersSteps, 100+random.IntN(400))); err != nil {
					return err
				}
			}
			job, err := lab.Submit(ctx, n, sharing(1, gpu, honestSteps, 100+random.IntN(600)))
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
			if lab.Failed(allocs[0]) {
				h.failed++
			}
			if len(lab.Labelled(job.Output(allocs[0]), "torch.OutOfMemoryError:")) > 0 {
				h.hit++
			}
		}
		return nil
	})
	return h, err
}
