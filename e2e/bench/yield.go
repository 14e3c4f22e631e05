package main

import (
	"context"
	"fmt"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

func (b *bench) yield(ctx context.Context) ([]figure, error) {
	var ours, plain []time.Duration
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(1)}, func(n *rig.Node) error {
		for range b.reruns {
			preempted, err := b.handOverOnce(ctx, n, "preemptible = true\npriority = 10")
			if err != nil {
				return err
			}
			ended, err := b.handOverOnce(ctx, n, "")
			if err != nil {
				return err
			}
			ours, plain = append(ours, preempted), append(plain, ended)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("A yielder's memory free to the urgent task's start, median of %d", b.reruns), fmt.Sprintf("%s (worst %s)", median(ours), worst(ours)),
		"after a task's own end: " + median(plain), "100 ms", lab.Median(ours) <= 100*time.Millisecond,
	}}, nil
}

// handOverOnce times a start from the freeing of the last holder's memory. One that is not preemptible ends when told.
func (b *bench) handOverOnce(ctx context.Context, n *rig.Node, gpu string) (time.Duration, error) {
	if _, err := lab.AwaitStatus(ctx, n, "an empty card", isEmpty); err != nil {
		return 0, err
	}
	end := b.signal(n.Sim)
	holder, err := lab.Submit(ctx, n, sharing(1, "fraction = 0.75\nkeep = \"0s\"\n"+gpu, "use 17GiB stamp ready await %s", end))
	if err != nil {
		return 0, err
	}
	if _, err := holder.Said(ctx, "ready", 1); err != nil {
		return 0, err
	}
	process, err := lab.Awaiting(n, end)
	if err != nil {
		return 0, err
	}
	var urgent lab.Job
	died, err := lab.TimeDeath(ctx, process.PID, func() (err error) {
		if urgent, err = lab.Submit(ctx, n, sharing(1, "fraction = 0.75", "stamp start use 17GiB")); err != nil || gpu != "" {
			return err
		}
		if _, err := lab.AwaitStatus(ctx, n, "a waiter", hasWaiters(1)); err != nil {
			return err
		}
		return lab.Raise(end)
	})
	if err != nil {
		return 0, err
	}
	starts, err := urgent.Stamps(ctx, "start", 1)
	if err != nil {
		return 0, err
	}
	return starts[0].Sub(died) - simcard.RTX4090.Linger, holder.Stop(ctx, false)
}
