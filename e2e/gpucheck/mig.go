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
	"github.com/gpushare/gpushare/internal/size"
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

	lag, err := s.riseOnInstance(ctx, node, share+"limiter = false")
	if err != nil {
		return "", err
	}
	s.note("worst_rise_seen_seconds", lag.Seconds())
	return s.within(lag, 400*time.Millisecond, fmt.Sprintf("on instance %s, a task saw %s and one card, and the limiter refused it 3 GiB of 2; "+
		"one without the limiter had each rise seen within %s, and was stopped", label, said["nodes"], lab.Brief(lag)))
}

// riseOnInstance returns the longest that the watchdog took to see a task grow, and then has it burst.
// That is up to a second if the parent's total, through which still instances are watched, is not their sum.
func (s *session) riseOnInstance(ctx context.Context, node *rig.Node, gpuLines string) (worst time.Duration, _ error) {
	const step = 160
	steps, signals := "use 1GiB stamp ready", []string{s.signal(), s.signal(), s.signal(), s.signal(), s.signal()}
	for i, signal := range signals {
		steps += fmt.Sprintf(" await %s use %dMiB", signal, 1024+(i+1)*step)
	}
	burst := s.signal()
	hog, err := lab.Submit(ctx, node, s.job(gpuLines, s.cudahog, strings.Fields(steps+" await "+burst+" use 3GiB forever")...))
	if err != nil {
		return 0, err
	}
	if _, err := hog.Said(ctx, "ready", 1); err != nil {
		return 0, err
	}
	var used size.MiB
	awaitUse := func(least size.MiB) error {
		_, err := lab.AwaitStatus(ctx, node, fmt.Sprintf("a use of %s", least), func(status control.Status) bool {
			for _, c := range status.Cards {
				if i := slices.IndexFunc(c.Holders, func(h control.Holder) bool { return h.Job == hog.ID && h.Used != nil }); i >= 0 {
					used = *c.Holders[i].Used
				}
			}
			return used >= least
		})
		return err
	}
	if err := errors.Join(lab.Sleep(ctx, time.Second), awaitUse(1)); err != nil {
		return 0, err
	}
	for _, signal := range signals {
		began := time.Now()
		if err := errors.Join(lab.Raise(signal), awaitUse(used+step/2)); err != nil {
			return 0, err
		}
		worst = max(worst, time.Since(began))
		if err := lab.Sleep(ctx, 150*time.Millisecond); err != nil { // so that the instance is still again
			return 0, err
		}
	}
	if err := lab.Raise(burst); err != nil {
		return 0, err
	}
	_, err = failsWith(ctx, hog, shareExceeded)
	return worst, err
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
