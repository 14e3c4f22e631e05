package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const instancesPerCard = 7

// instances measures the driver with a task on each of 56 MIG instances, and with the same tasks on the 8 whole cards.
func (b *bench) instances(ctx context.Context) ([]figure, error) {
	divided, err := b.watchA100s(ctx, instancesPerCard)
	if err != nil {
		return nil, err
	}
	whole, err := b.watchA100s(ctx, 0)
	const title, baseline = "Watching 56 instances on 8 cards", "the same 56 tasks on 8 whole cards: "
	return []figure{
		{title, fmt.Sprintf("%.2f%% of a core", divided.cpuPercent), fmt.Sprintf("%s%.2f%%", baseline, whole.cpuPercent), "2%", divided.cpuPercent <= 2},
		{title + ": process lists", fmt.Sprintf("%.1f a second", divided.lists), fmt.Sprintf("%s%.1f", baseline, whole.lists), "20", divided.lists <= 20},
	}, err
}

// watchA100s counts the lists of all the node's cards.
func (b *bench) watchA100s(ctx context.Context, instances int) (cost steadyCost, _ error) {
	var watched []*simcard.Card
	config := rig.NodeConfig{Cards: slices.Repeat([]simcard.Spec{simcard.A100}, steadyCards), Prepare: func(n *rig.Node, _ *rig.NodeConfig) error {
		for i := range steadyCards {
			for range instances {
				if _, err := n.Sim.Card(i).AddInstance(1, 1); err != nil {
					return err
				}
			}
			watched = append(append(watched, n.Sim.Card(i)), n.Sim.Card(i).Instances()...)
		}
		return nil
	}}
	err := b.onNode(ctx, config, func(n *rig.Node) error {
		var ends [2]usage
		// Only one such share fits an instance.
		err := occupyThroughCUDA(ctx, n, `memory = "8GiB"`, steadyCards*instancesPerCard, "use 4GiB")
		for i, wait := range []time.Duration{settle, b.steadyFor} {
			if err = errors.Join(err, lab.Sleep(ctx, wait)); err != nil {
				return err
			}
			ends[i], err = driverUsage(n)
			ends[i].lists = 0
			for _, card := range watched {
				ends[i].lists += card.Calls().ProcessLists
			}
		}
		seconds := ends[1].at.Sub(ends[0].at).Seconds()
		cost = steadyCost{cpuPercent: 100 * (ends[1].cpuSeconds - ends[0].cpuSeconds) / seconds, lists: float64(ends[1].lists-ends[0].lists) / seconds}
		return err
	})
	return cost, err
}
