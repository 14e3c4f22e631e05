package main

import (
	"context"
	"fmt"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	fewTasks  = 25
	loadCards = 2
	places    = loadCards * 4
	taskTime  = 3 * time.Second
	// flat is how much a handover may grow with the queue and still count as the same.
	flat = 1.25
)

// filling tasks hold their whole share until they end.
func filling(count int) rig.Job {
	return sharing(count, "", "stamp start use %s sleep %s stamp end", quarter, taskTime)
}

func (b *bench) load(ctx context.Context) ([]figure, error) {
	// Handovers are short, and a second busy agent would show in them.
	if err := b.background.Wait(); err != nil {
		return nil, fmt.Errorf("whole cards only: %w", err)
	}
	lingering, err := b.schedule(ctx, rig.NodeConfig{Cards: cards(loadCards)}, filling(fewTasks))
	if err != nil {
		return nil, err
	}
	few, err := b.schedule(ctx, rig.NodeConfig{Cards: freeingAtOnce(loadCards)}, filling(fewTasks))
	if err != nil {
		return nil, err
	}
	many, err := b.schedule(ctx, rig.NodeConfig{Cards: freeingAtOnce(loadCards)}, filling(b.manyTasks))
	if err != nil {
		return nil, err
	}
	fewGaps, manyGaps := few.Handovers(places), many.Handovers(places)
	return []figure{
		span("no linger", few, b.wholeFew, 0, 1.05),
		span("500 ms linger", lingering, b.wholeFew, simcard.RTX4090.Linger, 1.05),
		span("no linger", many, b.wholeMany, 0, 0),
		{
			fmt.Sprintf("Cost for each task at %d: end to next start", b.manyTasks), median(manyGaps),
			fmt.Sprintf("at %d: %s; whole cards: %s", fewTasks, median(fewGaps), median(b.wholeMany.Handovers(loadCards))),
			fmt.Sprintf("%g x that at %d", flat, fewTasks), float64(lab.Median(manyGaps)) <= flat*float64(lab.Median(fewGaps)),
		},
	}, nil
}

// span compares a schedule with rounds that follow each other after the pause.
func span(remark string, ours, whole lab.Schedule, pause time.Duration, goal float64) figure {
	rounds := time.Duration((len(ours.Starts) + places - 1) / places)
	ideal := rounds*taskTime + (rounds-1)*pause
	ratio := float64(ours.Span()) / float64(ideal)
	f := figure{
		name:     fmt.Sprintf("%d tasks on 2 cards x 4, %s", len(ours.Starts), remark),
		value:    fmt.Sprintf("%s (%.3f x ideal)", lab.Brief(ours.Span()), ratio),
		baseline: fmt.Sprintf("ideal: %s; whole cards: %s", ideal, lab.Brief(whole.Span())),
	}
	if goal > 0 {
		f.goal, f.met = fmt.Sprintf("%g x ideal", goal), ratio <= goal
	}
	return f
}

// startWholeCards has Nomad's scheduler hand out each card as one device. It is minutes of waiting.
func (b *bench) startWholeCards(ctx context.Context) {
	config := rig.NodeConfig{Cards: freeingAtOnce(loadCards), DevicePlugin: true, Plugin: "unit = \"share\"\nruns_per_card = 1"}
	for result, count := range map[*lab.Schedule]int{&b.wholeFew: fewTasks, &b.wholeMany: b.manyTasks} {
		job := filling(count)
		job.Resources = `device "gpushare/share" {}`
		b.background.Go(func() (err error) {
			ctx, cancel := context.WithTimeout(ctx, rowLimit)
			defer cancel()
			*result, err = b.schedule(ctx, config, job)
			return err
		})
	}
}

func (b *bench) schedule(ctx context.Context, config rig.NodeConfig, j rig.Job) (s lab.Schedule, err error) {
	err = b.onNode(ctx, config, func(n *rig.Node) error {
		job, err := lab.Submit(ctx, n, j)
		if err == nil {
			s, err = lab.ScheduleOf(ctx, job)
		}
		return err
	})
	return s, err
}
