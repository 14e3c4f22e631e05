package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// quarter is the default share of a simulated RTX 4090: (24,564 - 372 for the driver - 256 reserved) / 4.
const quarter = "5984MiB"

// bench is one Nomad server, on which each row starts the nodes that it needs.
type bench struct {
	sizes
	cluster *rig.Cluster
	kit     *simcard.Kit
	signals atomic.Int64

	background errgroup.Group
	// wholeFew and wholeMany may be read once background has ended.
	wholeFew, wholeMany lab.Schedule
}

func newBench(ctx context.Context, s sizes) (*bench, error) {
	dir, err := os.MkdirTemp("", "gpushare-bench-")
	if err != nil {
		return nil, err
	}
	b := &bench{sizes: s}
	if b.kit, err = simcard.Build(dir); err == nil {
		b.cluster, err = rig.Start(ctx, rig.Config{KitDir: dir})
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return b, nil
}

func (b *bench) close() error {
	_ = b.background.Wait() // the row that wanted it has reported any error
	return errors.Join(b.cluster.Close(), os.RemoveAll(b.cluster.KitDir))
}

// onNode gives use a node of its own, with every driver healthy.
func (b *bench) onNode(ctx context.Context, config rig.NodeConfig, use func(*rig.Node) error) (err error) {
	config.Client += lab.RoomyClient
	n, err := b.cluster.StartNode(ctx, config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.Close()) }()
	for _, driver := range append(config.Drivers, "gpushare") {
		if err := n.WaitDriver(ctx, driver); err != nil {
			return err
		}
	}
	return use(n)
}

// signal returns a path that no step has touched.
func (b *bench) signal(sim *simcard.Node) string { return sim.Signal(fmt.Sprint(b.signals.Add(1))) }

func cards(count int) []simcard.Spec { return slices.Repeat([]simcard.Spec{simcard.RTX4090}, count) }

// freeingAtOnce are cards on which no memory lingers after a process's end.
func freeingAtOnce(count int) []simcard.Spec {
	specs := cards(count)
	for i := range specs {
		specs[i].Linger = 0
	}
	return specs
}

// sharing is so many runs of the workload, with these lines in the gpu block.
func sharing(count int, gpu, steps string, args ...any) rig.Job {
	j := lab.Sharing(gpu)
	j.Count, j.Steps = count, fmt.Sprintf(steps, args...)
	return j
}

// under moves a job to another driver. Nomad's own have no gpu block.
func under(driver string, j rig.Job) rig.Job {
	if j.Driver = driver; driver != "gpushare" {
		j.Config = ""
	}
	return j
}

// occupy starts tasks that run until the node closes.
func occupy(ctx context.Context, n *rig.Node, driver string, count int, steps string) error {
	job, err := lab.Submit(ctx, n, under(driver, sharing(count, "", "%s stamp ready forever", steps)))
	if err == nil {
		_, err = job.Said(ctx, "ready", count)
	}
	return err
}

// awaitSettled waits until the first card has so many holders, and nothing that the dead left.
func awaitSettled(ctx context.Context, n *rig.Node, holders int) error {
	_, err := lab.AwaitStatus(ctx, n, "a settled card", func(s control.Status) bool {
		c := s.Cards[0]
		return len(c.Holders) == holders && len(c.Kept)+len(c.Foreign) == 0 && c.Lingering == 0 && c.Unowned <= simcard.RTX4090.Unowned
	})
	return err
}
