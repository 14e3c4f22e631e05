package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	sweepTasks, sweepNodes = 60, 3
	// The sweep has tasks left to start for as long as it is watched.
	sweepRampUp, sweepWatched = 15 * time.Second, 45 * time.Second
	ordinaryEvery             = 3 * time.Second
)

// swept is what was seen of one sweep.
type swept struct {
	// booked is the mean part of the cards' usable memory.
	booked float64
	// starts are the times from a yield to the start of the ordinary job that it was for.
	starts []time.Duration
}

func (s swept) startsText() string {
	if len(s.starts) == 0 {
		return "no task yielded"
	}
	return fmt.Sprintf("%s (worst of %d: %s)", median(s.starts), len(s.starts), worst(s.starts))
}

func (b *bench) sweep(ctx context.Context) ([]figure, error) {
	ours, err := b.sweepOnce(ctx, nil, rig.Job{Resources: `device "gpushare/gib-spare" { count = 2 }`})
	if err != nil {
		return nil, err
	}
	plain, err := b.sweepOnce(ctx, nil, lab.Sharing("memory = \"2GiB\"\npreemptible = true\npriority = 10"))
	if err != nil {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("A sweep of %d spare tasks on %d nodes, under ordinary jobs: memory booked", sweepTasks, sweepNodes),
		fmt.Sprintf("%.1f%%", 100*ours.booked), fmt.Sprintf("preemptible `gpu` blocks: %.1f%%", 100*plain.booked), "90%", ours.booked >= 0.9,
	}, {
		"The same: a yield to the ordinary job's start, median", ours.startsText(), "preemptible `gpu` blocks: " + plain.startsText(),
		"1 s at worst", len(ours.starts) > 0 && slices.Max(ours.starts) <= time.Second,
	}}, nil
}

// sweepOnce starts the nodes that are missing, and then runs each task of the sweep as a job of its own.
func (b *bench) sweepOnce(ctx context.Context, nodes []*rig.Node, task rig.Job) (s swept, err error) {
	if len(nodes) < sweepNodes {
		config := rig.NodeConfig{Cards: cards(1), DevicePlugin: true, Prepare: func(n *rig.Node, c *rig.NodeConfig) error {
			c.Client += fmt.Sprintf("meta {\nsimcard = %q\n}", n.Sim.Dir())
			return nil
		}}
		err = b.onNode(ctx, config, func(n *rig.Node) (err error) {
			if err = n.WaitDevices(ctx, 1); err == nil {
				s, err = b.sweepOnce(ctx, append(nodes, n), task)
			}
			return err
		})
		return s, err
	}
	for i := range sweepTasks {
		// They last from 20 to 79 s, in a mixed order.
		run, err := submitAcross(ctx, nodes, task, fmt.Sprintf("use 1500MiB sleep %ds", 20+i*37%sweepTasks))
		if err != nil {
			return s, err
		}
		defer func() { _ = run.Stop(ctx, true) }() // or the nodes' end stops it
	}
	if err := lab.Sleep(ctx, sweepRampUp); err != nil {
		return s, err
	}
	var both errgroup.Group
	end := time.Now().Add(sweepWatched)
	both.Go(func() (err error) {
		s.booked, err = meanBooked(ctx, nodes, end)
		return err
	})
	both.Go(func() (err error) {
		s.starts, err = ordinaryJobs(ctx, nodes, end)
		return err
	})
	err = both.Wait()
	return s, err
}

// submitAcross lets Nomad choose among the nodes.
func submitAcross(ctx context.Context, nodes []*rig.Node, j rig.Job, steps string) (*rig.Run, error) {
	j.Config += fmt.Sprintf("command = \"${meta.simcard}/workload\"\nargs = %s", rig.List(strings.Fields(steps)...))
	job, err := nodes[0].Parse(j)
	if err != nil {
		return nil, err
	}
	for _, n := range nodes {
		job.Datacenters = append(job.Datacenters, n.Name)
	}
	return nodes[0].Cluster.Follow(job), nodes[0].Cluster.Server.Run(ctx, job)
}

func meanBooked(ctx context.Context, nodes []*rig.Node, end time.Time) (float64, error) {
	var booked, usable float64
	for time.Now().Before(end) {
		for _, n := range nodes {
			s, err := n.Control.Status()
			if err != nil {
				return 0, err
			}
			booked, usable = booked+float64(s.Cards[0].Booked), usable+float64(s.Cards[0].Usable)
		}
		if err := lab.Sleep(ctx, 100*time.Millisecond); err != nil {
			return 0, err
		}
	}
	return booked / usable, nil
}

// ordinaryJobs submits jobs of 4 to 8 GiB and 10 s, and times the starts of those for which a task yielded.
func ordinaryJobs(ctx context.Context, nodes []*rig.Node, end time.Time) (starts []time.Duration, err error) {
	for i := 0; time.Now().Before(end); i++ {
		submitted, gib := time.Now(), 4+i%5
		run, err := submitAcross(ctx, nodes, rig.Job{Resources: fmt.Sprintf(`device "gpushare/gib" { count = %d }`, gib)}, fmt.Sprintf("stamp start use %dGiB sleep 10s", gib-1))
		if err != nil {
			return nil, err
		}
		alloc, err := run.Wait(ctx, rig.Started)
		if err != nil {
			return nil, err
		}
		var started time.Time
		if err := rig.Poll(ctx, func() (err error) {
			output, _ := alloc.Logs(ctx, "stdout") // it is read again
			started, err = lab.Stamp(output, "start")
			return err
		}); err != nil {
			return nil, err
		}
		status, err := nodes[slices.IndexFunc(nodes, func(n *rig.Node) bool { return n.NodeID == alloc.NodeID })].Control.Status()
		if err != nil {
			return nil, err
		}
		var longest time.Duration
		for _, v := range status.Verdicts {
			if v.Kind == control.Yield && v.Time.After(submitted) {
				longest = max(longest, started.Sub(v.Time))
			}
		}
		if longest > 0 {
			starts = append(starts, longest)
		}
		if err := lab.Sleep(ctx, time.Until(submitted.Add(ordinaryEvery))); err != nil {
			return nil, err
		}
	}
	return starts, nil
}
