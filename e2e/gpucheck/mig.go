package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// mig runs tasks on the first instance that the operator made, through an agent of its own.
func (s *session) mig(ctx context.Context) (_ string, err error) {
	config, label := rig.NodeConfig{Client: lab.RoomyClient, HostPaths: s.nodeConfig().HostPaths}, "0:0"
	if i := slices.IndexFunc(s.inventory.Cards, gpu.Card.IsInstance); s.simulated {
		config.Cards, config.Prepare = []simcard.Spec{simcard.A100}, func(n *rig.Node, _ *rig.NodeConfig) error {
			_, first := n.Sim.Card(0).AddInstance(1, 1)
			_, second := n.Sim.Card(0).AddInstance(3, 1)
			return errors.Join(first, second)
		}
	} else if i >= 0 {
		label = s.inventory.Cards[i].Label()
	} else {
		return "", skipped("no card has a MIG instance, and the check makes none")
	}
	config.Plugin = fmt.Sprintf("pool {\nname = \"instance\"\ncards = [%q]\n}\n", label)
	node, err := s.cluster.StartNode(ctx, config)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, node.Close()) }()
	if err := node.WaitDriver(ctx, "gpushare"); err != nil {
		return "", err
	}

	const share = "pool = \"instance\"\nmemory = \"2GiB\"\n"
	script := `echo nodes /dev/nvidia-caps/* && exec "$0" count alloc plain 3GiB`
	job, err := lab.Submit(ctx, node, s.job(share, "/bin/sh", "-c", script, s.cudahog))
	if err != nil {
		return "", err
	}
	said := map[string]string{}
	for _, label := range []string{"nodes", "cards", "plain"} {
		lines, err := job.Said(ctx, label, 1)
		if err != nil {
			return "", err
		}
		said[label] = lines[0]
	}
	if len(strings.Fields(said["nodes"])) != 2 || said["cards"] != "1" || said["plain"] != "3072: 2" {
		return "", fmt.Errorf("a task with 2 GiB of instance %s saw the nodes %s and %s cards, and its allocation gave %q", label, said["nodes"], said["cards"], said["plain"])
	}

	// It stands still first, so that only the watch on the totals can see it rise.
	hog, err := lab.Submit(ctx, node, s.job(share+"limiter = false", s.cudahog, strings.Fields("use 1GiB sleep 2s use 3GiB forever")...))
	if err != nil {
		return "", err
	}
	if _, err := failsWith(ctx, hog, shareExceeded); err != nil {
		return "", err
	}
	status, err := lab.AwaitStatus(ctx, node, "its status", func(control.Status) bool { return true })
	s.note("status", status)
	return fmt.Sprintf("on instance %s, a task saw %s and one card; the limiter refused it 3 GiB of 2, and one that went round was stopped", label, said["nodes"]), err
}

// nvmlLock shows whether two cards' process lists wait for each other, as the node's ration assumes.
func (s *session) nvmlLock(context.Context) (string, error) {
	if len(s.cards) < 2 {
		return "", skipped("it needs two cards")
	}
	const lists = 10
	timed := func(cards []gpu.Card) (time.Duration, error) {
		var all errgroup.Group
		began := time.Now()
		for _, c := range cards {
			all.Go(func() (err error) {
				for i := 0; i < lists && err == nil; i++ {
					_, err = s.nvml.List(c.UUID, false)
				}
				return err
			})
		}
		err := all.Wait()
		return time.Since(began) / lists, err
	}
	alone, aloneErr := timed(s.cards[:1])
	together, err := timed(s.cards)
	s.note("alone_seconds", alone.Seconds())
	s.note("together_seconds", together.Seconds())
	return fmt.Sprintf("a card's lists take %s alone, and %s while another card's are read", lab.Brief(alone), lab.Brief(together)), errors.Join(aloneErr, err)
}
