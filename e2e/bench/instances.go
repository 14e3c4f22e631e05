package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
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
	if err != nil {
		return nil, err
	}
	one, err := b.listsWhileRestless(ctx, 1)
	if err != nil {
		return nil, err
	}
	eight, err := b.listsWhileRestless(ctx, steadyCards)
	const title = "Watching 56 instances on 8 cards"
	cpu := func(when string, ours, theirs steadyCost) figure {
		return figure{title + when, fmt.Sprintf("%.2f%% of a core", ours.cpuPercent), fmt.Sprintf("the 8 cards whole: %.2f%%", theirs.cpuPercent), "2%", ours.cpuPercent <= 2}
	}
	return []figure{
		cpu(", with no task", divided[0], whole[0]), cpu(", and running 56 tasks", divided[1], whole[1]),
		{title + ": process lists", fmt.Sprintf("%.1f a second", divided[1].lists), fmt.Sprintf("the 8 cards whole: %.1f", whole[1].lists), "20", divided[1].lists <= 20},
		{"Process lists on 8 restless cards", fmt.Sprintf("%.1f a second", eight), fmt.Sprintf("one such card: %.1f", one), "25", eight <= 25},
	}, err
}

// listsWhileRestless gives each card a task that is near its share, and one whose every move could therefore be the first's burst.
func (b *bench) listsWhileRestless(ctx context.Context, count int) (perSecond float64, _ error) {
	const swing = "use 2GiB sleep 50ms use 1GiB sleep 50ms "
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(count)}, func(n *rig.Node) error {
		start, swings := b.signal(n.Sim), int((settle+b.steadyFor)/(100*time.Millisecond))+10
		if err := occupy(ctx, n, "gpushare", count, "use 5900MiB"); err != nil {
			return err
		}
		job, err := lab.Submit(ctx, n, sharing(count, "", "use 1GiB stamp ready await %s %s forever", start, strings.Repeat(swing, swings)))
		if err == nil {
			_, err = job.Said(ctx, "ready", count)
		}
		lists := func() (sum int) {
			for i := range count {
				sum += n.Sim.Card(i).Calls().ProcessLists
			}
			return sum
		}
		if err = errors.Join(err, lab.Raise(start), lab.Sleep(ctx, settle)); err != nil {
			return err
		}
		before, began := lists(), time.Now()
		err = lab.Sleep(ctx, b.steadyFor)
		perSecond = float64(lists()-before) / time.Since(began).Seconds()
		return err
	})
	return perSecond, err
}

// watchA100s measures a node empty, and then with its tasks. It counts the lists of all the node's cards.
func (b *bench) watchA100s(ctx context.Context, instances int) (costs [2]steadyCost, _ error) {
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
	measure := func(n *rig.Node) (_ steadyCost, err error) {
		var ends [2]usage
		for i, wait := range []time.Duration{settle, b.steadyFor} {
			if err = errors.Join(err, lab.Sleep(ctx, wait)); err != nil {
				return steadyCost{}, err
			}
			ends[i], err = driverUsage(n)
			ends[i].lists = 0
			for _, card := range watched {
				ends[i].lists += card.Calls().ProcessLists
			}
		}
		seconds := ends[1].at.Sub(ends[0].at).Seconds()
		return steadyCost{cpuPercent: 100 * (ends[1].cpuSeconds - ends[0].cpuSeconds) / seconds, lists: float64(ends[1].lists-ends[0].lists) / seconds}, err
	}
	err := b.onNode(ctx, config, func(n *rig.Node) (err error) {
		if costs[0], err = measure(n); err != nil {
			return err
		}
		// Only one such share fits an instance.
		if err := occupyThroughCUDA(ctx, n, `memory = "8GiB"`, steadyCards*instancesPerCard, "use 4GiB"); err != nil {
			return err
		}
		costs[1], err = measure(n)
		return err
	})
	return costs, err
}
