package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/procfs"

	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	steadyCards = 8
	// settle lets processes finish starting before they are weighed.
	settle = 3 * time.Second
)

// usage is the driver's, up to one moment.
type usage struct {
	at         time.Time
	cpuSeconds float64
	memory     procfs.ProcSMapsRollup
	files      int
	lists      int // of the first card's processes
}

func driverUsage(n *rig.Node) (usage, error) {
	driver, err := lab.Driver(n)
	if err != nil {
		return usage{}, err
	}
	stat, statErr := driver.Stat()
	memory, memoryErr := driver.ProcSMapsRollup()
	files, filesErr := driver.FileDescriptorsLen()
	return usage{time.Now(), stat.CPUTime(), memory, files, n.Sim.Card(0).Calls().ProcessLists}, errors.Join(statErr, memoryErr, filesErr)
}

func (b *bench) steady(ctx context.Context) ([]figure, error) {
	limited, err := b.whileSteady(ctx, limiterOn)
	if err != nil {
		return nil, err
	}
	capped, err := b.whileSteady(ctx, limiterOff)
	const title = "Driver on 8 cards and 32 steady tasks"
	return []figure{
		{title + " with the limiter: CPU", fmt.Sprintf("%.2f%% of a core", limited.cpuPercent), "", "1%", limited.cpuPercent <= 1},
		{title + " without the limiter: CPU", fmt.Sprintf("%.2f%% of a core", capped.cpuPercent), "", "2%", capped.cpuPercent <= 2},
		{
			title + ": memory", fmt.Sprintf("%s (%s its own)", mebibytes(limited.memory.Rss), mebibytes(limited.memory.Anonymous)),
			"", "50 MiB", limited.memory.Rss <= 50<<20,
		},
		{"Process lists on a steady card", fmt.Sprintf("%.2f a second", limited.lists), "", "0.75 to 1.25", limited.lists >= 0.75 && limited.lists <= 1.25},
	}, err
}

// steadyCost is the driver's, while nothing changes.
type steadyCost struct {
	cpuPercent float64
	lists      float64 // a second, of the first card's processes
	memory     procfs.ProcSMapsRollup
}

func (b *bench) whileSteady(ctx context.Context, gpu string) (steadyCost, error) {
	var ends [2]usage
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(steadyCards)}, func(n *rig.Node) error {
		err := occupyThroughCUDA(ctx, n, gpu, 4*steadyCards, "use 4GiB")
		for i, wait := range []time.Duration{settle, b.steadyFor} {
			if err = errors.Join(err, lab.Sleep(ctx, wait)); err != nil {
				return err
			}
			ends[i], err = driverUsage(n)
		}
		return err
	})
	before, after := ends[0], ends[1]
	seconds := after.at.Sub(before.at).Seconds()
	return steadyCost{100 * (after.cpuSeconds - before.cpuSeconds) / seconds, float64(after.lists-before.lists) / seconds, after.memory}, err
}

func (b *bench) growth(ctx context.Context) ([]figure, error) {
	const (
		batches = 20
		// noise is how far the garbage collector moves the figure by itself.
		noise = 1.1
	)
	var memory, files []uint64
	err := b.onNode(ctx, rig.NodeConfig{Cards: freeingAtOnce(steadyCards)}, func(n *rig.Node) error {
		for range batches {
			job, err := lab.Submit(ctx, n, sharing(b.churn/batches, "", "use 4GiB sleep 100ms"))
			if err != nil {
				return err
			}
			if _, err := job.Succeeded(ctx); err != nil {
				return err
			}
			if err := n.Purge(ctx); err != nil {
				return err
			}
			u, err := driverUsage(n)
			if err != nil {
				return err
			}
			memory, files = append(memory, u.memory.Rss), append(files, uint64(u.files))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	// The first quarter warms the driver up.
	early := func(all []uint64) uint64 { return lab.Median(all[batches/4 : batches/2]) }
	late := func(all []uint64) uint64 { return lab.Median(all[3*batches/4:]) }
	return []figure{{
		fmt.Sprintf("Driver after %d tasks", b.churn), fmt.Sprintf("%s, %d open files", mebibytes(late(memory)), late(files)),
		fmt.Sprintf("early on: %s, %d open files", mebibytes(early(memory)), early(files)),
		"no growth", float64(late(memory)) <= noise*float64(early(memory)) && late(files) <= early(files),
	}}, nil
}

func (b *bench) supervisor(ctx context.Context) ([]figure, error) {
	const tasks = 4
	var ours, theirs procfs.ProcSMapsRollup
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(1), Drivers: []string{"raw_exec"}}, func(n *rig.Node) error {
		err := errors.Join(occupy(ctx, n, "gpushare", tasks, ""), occupy(ctx, n, "raw_exec", tasks, ""), lab.Sleep(ctx, settle))
		if err != nil {
			return err
		}
		if ours, err = weigh(n, sandbox.SupervisorName, "gpushare-reaper"); err == nil {
			theirs, err = weigh(n, "executor")
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	each := func(m procfs.ProcSMapsRollup) string {
		return fmt.Sprintf("%s (%s resident)", mebibytes(m.Anonymous/tasks), mebibytes(m.Rss/tasks))
	}
	return []figure{{"A supervisor's own memory", each(ours), "raw_exec's executor: " + each(theirs), "half or less", 2*ours.Anonymous <= theirs.Anonymous}}, nil
}

// weigh adds up the memory of the processes with any of these words on their command line.
func weigh(n *rig.Node, words ...string) (sum procfs.ProcSMapsRollup, err error) {
	for _, word := range words {
		found, err := lab.WithArgument(n, word)
		if len(found) == 0 {
			return sum, errors.Join(fmt.Errorf("found no %s to weigh", word), err)
		}
		for _, p := range found {
			memory, err := p.ProcSMapsRollup()
			if err != nil {
				return sum, err
			}
			sum.Anonymous, sum.Rss = sum.Anonymous+memory.Anonymous, sum.Rss+memory.Rss
		}
	}
	return sum, nil
}
