package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// The baseline's rule: two samples in a row above a quarter of the card and 256 MiB.
const (
	pollEvery          = 3 * time.Second
	pollLimit size.MiB = 24564/4 + 256
	// polledCards take turns at the baseline's bursts, each of which is seconds of waiting.
	polledCards = 16
	// neighbours book the rest of the hog's card.
	neighbours = 3
	// watchdogPeriod is a whole number of each period at which the watchdog reads a card with a task on it.
	watchdogPeriod = 100 * time.Millisecond
)

func (b *bench) burst(ctx context.Context) ([]figure, error) {
	var ours, polled []time.Duration
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { polled, err = b.polledBursts(ctx); return err })
	group.Go(func() (err error) { ours, err = b.watchedBursts(ctx); return err })
	if err := group.Wait(); err != nil {
		return nil, err
	}
	faster := float64(lab.Median(polled)) / float64(lab.Median(ours))
	return []figure{
		{
			fmt.Sprintf("A burst round the limiter to its kill, median of %d", b.bursts), fmt.Sprintf("%s (%.0f x faster)", median(ours), faster),
			"3 s poll: " + median(polled), "30 ms", lab.Median(ours) <= 30*time.Millisecond,
		},
		{
			fmt.Sprintf("A burst round the limiter to its kill, worst of %d", b.bursts), worst(ours),
			"3 s poll: " + worst(polled), "60 ms", slices.Max(ours) <= 60*time.Millisecond,
		},
	}, nil
}

// burstSteps burst at a random point of the watcher's period.
func burstSteps(ready, burst string, period time.Duration) string {
	return fmt.Sprintf("use 1GiB touch %s await %s sleep %dms stamp burst use 12GiB forever", ready, burst, (period + rand.N(period)).Milliseconds())
}

func (b *bench) watchedBursts(ctx context.Context) (times []time.Duration, err error) {
	err = b.onNode(ctx, rig.NodeConfig{Cards: cards(1)}, func(n *rig.Node) error {
		if err := occupyThroughCUDA(ctx, n, limiterOn, neighbours, "use 2GiB"); err != nil {
			return err
		}
		for range b.bursts {
			took, err := b.watchedBurst(ctx, n, false)
			if err != nil {
				return err
			}
			times = append(times, took)
		}
		return nil
	})
	return times, err
}

// guard has each burst come just after the agent has stopped.
func (b *bench) guard(ctx context.Context) ([]figure, error) {
	var (
		times  []time.Duration
		memory procfs.ProcSMapsRollup
	)
	err := b.onNode(ctx, rig.NodeConfig{Cards: cards(1)}, func(n *rig.Node) (err error) {
		if err := errors.Join(occupyThroughCUDA(ctx, n, limiterOn, neighbours, "use 2GiB"), lab.Sleep(ctx, settle)); err != nil {
			return err
		}
		if memory, err = weigh(n, sandbox.GuardName); err != nil {
			return err
		}
		for range b.reruns {
			took, err := b.watchedBurst(ctx, n, true)
			if err != nil {
				return err
			}
			times = append(times, took)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return []figure{
		{
			fmt.Sprintf("Burst to kill with the agent stopped, median of %d", len(times)), fmt.Sprintf("%s (worst %s)", median(times), worst(times)),
			"", "1 s at worst", slices.Max(times) <= time.Second,
		},
		{"The guard's own memory", fmt.Sprintf("%s (%s resident)", mebibytes(memory.Anonymous), mebibytes(memory.Rss)), "", "", true},
	}, nil
}

// watchedBurst times a task that has the limiter. Its program is the static workload, which goes round the limiter.
func (b *bench) watchedBurst(ctx context.Context, n *rig.Node, agentStopped bool) (time.Duration, error) {
	ready, burst := b.signal(n.Sim), b.signal(n.Sim)
	job, err := lab.Submit(ctx, n, sharing(1, limiterOn, "%s", burstSteps(ready, burst, watchdogPeriod)))
	if err != nil {
		return 0, err
	}
	if err := lab.AwaitSignal(ctx, ready); err != nil {
		return 0, err
	}
	hog, err := lab.Awaiting(n, burst)
	if err != nil {
		return 0, err
	}
	if agentStopped {
		_, err := job.Wait(ctx, rig.Started)
		if err = errors.Join(err, n.Stop(unix.SIGTERM)); err != nil {
			return 0, err
		}
	}
	died, err := lab.TimeDeath(ctx, hog.PID, func() error { return lab.Raise(burst) })
	if agentStopped {
		err = errors.Join(err, n.Start(ctx))
	}
	if err != nil {
		return 0, err
	}
	allocs, err := job.Ended(ctx)
	if err != nil {
		return 0, err
	}
	if _, message := allocs[0].Exit(); !strings.HasPrefix(message, "GPU share exceeded") {
		return 0, fmt.Errorf("it was not the watchdog that ended the burst: %s", allocs[0])
	}
	began, err := job.Stamps(ctx, "burst", 1)
	if err != nil {
		return 0, err
	}
	return died.Sub(began[0]), checkLimiter(limiterOn, allocs)
}

// polledBursts has cards of its own, which no driver watches.
func (b *bench) polledBursts(ctx context.Context) (_ []time.Duration, err error) {
	sim, err := b.kit.NewNode(filepath.Join(b.cluster.Dir, "polled"), cards(polledCards)...)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, sim.Close()) }()
	nvml := gpu.Open(sim.Library(), control.DefaultKinds)
	if _, err := nvml.Discover(); err != nil {
		return nil, err
	}
	times := make([]time.Duration, b.bursts)
	group, ctx := errgroup.WithContext(ctx)
	for index := range min(polledCards, b.bursts) {
		card := sim.Card(index)
		polling, stop := context.WithCancel(ctx)
		group.Go(func() error { return poll(polling, nvml, card.UUID, pollEvery*time.Duration(index)/polledCards) })
		group.Go(func() (err error) {
			defer stop()
			for i := index; i < len(times) && err == nil; i += polledCards {
				times[i], err = b.polledBurst(ctx, sim, card)
			}
			return err
		})
	}
	return times, group.Wait()
}

func (b *bench) polledBurst(ctx context.Context, sim *simcard.Node, card *simcard.Card) (time.Duration, error) {
	var output strings.Builder
	burst := b.signal(sim)
	hog := card.Command(strings.Fields(burstSteps(b.signal(sim), burst, pollEvery))...)
	hog.Stdout, hog.Stderr = &output, &output
	if err := hog.Start(); err != nil {
		return 0, err
	}
	died, err := lab.TimeDeath(ctx, hog.Process.Pid, func() error { return lab.Raise(burst) })
	_, _ = hog.Process.Kill(), hog.Wait()
	if err != nil {
		return 0, err
	}
	if hog.ProcessState.Exited() {
		return 0, fmt.Errorf("it was not the poller that ended the burst: %s", &output)
	}
	began, err := lab.Stamp(output.String(), "burst")
	return died.Sub(began), err
}

// poll is the baseline's watchdog. Cards start at different times, or their lists would queue on NVML's lock.
func poll(ctx context.Context, nvml *gpu.Library, uuid string, delay time.Duration) error {
	var struck []int
	for next := time.Now().Add(delay); lab.Sleep(ctx, time.Until(next)) == nil; next = next.Add(pollEvery) {
		listing, err := nvml.List(uuid, false)
		if err != nil {
			return err
		}
		var over []int
		for _, p := range listing.Processes {
			switch {
			case p.Used <= pollLimit:
			case !slices.Contains(struck, p.PID):
				over = append(over, p.PID)
			default:
				if err := unix.Kill(p.PID, unix.SIGKILL); err != nil {
					return err
				}
			}
		}
		struck = over
	}
	return nil
}
