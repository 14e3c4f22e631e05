package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	// wakeGoal is what a wake may take beyond the work that it cannot avoid.
	wakeGoal = 100 * time.Millisecond
	// alonePort is the first port of the servers outside Nomad, and herdPort that of the herd's services.
	// The benchmark has a network of its own, and both lie below the ports of the rig's agents, and those that Nomad and the kernel hand out.
	alonePort, herdPort = 8000, 9000
)

// startAlone runs the server with no Nomad and no sandbox, and returns at its first answer.
func startAlone(ctx context.Context, n *rig.Node, port int, args ...string) (stop func(), err error) {
	server := exec.CommandContext(ctx, serverPath(n), append([]string{serveArgument}, args...)...)
	server.Env = []string{fmt.Sprint("GPUSHARE_PORT=", port)}
	if err := server.Start(); err != nil {
		return func() {}, err
	}
	stop = func() { _, _ = server.Process.Signal(syscall.SIGTERM), server.Wait() }
	began := time.Now()
	for err == nil && fetch(ctx, fmt.Sprint("http://127.0.0.1:", port), io.Discard) != nil {
		// Asking less often as time passes keeps a crowd of servers from being slowed by their clients.
		err = lab.Sleep(ctx, max(time.Millisecond, time.Since(began)/20))
	}
	return stop, err
}

// awaitRest waits until all the services sleep, and the last attempt has finished leaving.
func awaitRest(ctx context.Context, n *rig.Node, services int) error {
	return errors.Join(awaitAsleep(ctx, n, services), lab.Sleep(ctx, 200*time.Millisecond))
}

func (b *bench) wake(ctx context.Context) ([]figure, error) {
	const alone, empty = "alone", "no files"
	crowded := fmt.Sprint(b.manyFiles, " files")
	var times map[string][]time.Duration
	err := b.onServingNode(ctx, rig.NodeConfig{Cards: cards(1)}, func(n *rig.Node) (err error) {
		services := map[string]service{}
		for _, name := range []string{empty, crowded} {
			if services[name], err = startService(ctx, n, serviceJob(n, "", "1s")); err != nil {
				return err
			}
		}
		if err := fetch(ctx, fmt.Sprint(services[crowded].url, "/write/", b.manyFiles), io.Discard); err != nil {
			return err
		}
		times, err = inTurn(b.reruns, []string{alone, empty, crowded}, func(rival string) (time.Duration, error) {
			if err := awaitRest(ctx, n, len(services)); err != nil {
				return 0, err
			}
			if rival != alone {
				return timeFetch(ctx, services[rival].url)
			}
			began := time.Now()
			stop, err := startAlone(ctx, n, alonePort)
			defer stop()
			return time.Since(began), err
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	var figures []figure
	for _, name := range []string{empty, crowded} {
		beyond := lab.Median(times[name]) - lab.Median(times[alone])
		figures = append(figures, figure{
			fmt.Sprintf("A wake beyond the server's own start, with %s, median of %d", name, b.reruns),
			fmt.Sprintf("%s (%s in all, worst %s)", lab.Brief(beyond), median(times[name]), worst(times[name])),
			"the server alone: " + median(times[alone]), "100 ms", beyond <= wakeGoal,
		})
	}
	return figures, nil
}

// atOnce makes so many calls together, and returns the time until the last has ended.
func atOnce(calls int, call func(i int)) time.Duration {
	var all sync.WaitGroup
	began := time.Now()
	for i := range calls {
		all.Go(func() { call(i) })
	}
	all.Wait()
	return time.Since(began)
}

func (b *bench) herd(ctx context.Context) (figures []figure, err error) {
	// While a server loads, its port looks free to the others.
	const load = "-load=1s"
	err = b.onServingNode(ctx, rig.NodeConfig{Cards: cards(8)}, func(n *rig.Node) error {
		services, errs := make([]service, b.manyServices), make([]error, b.manyServices)
		atOnce(len(services), func(i int) {
			j := serviceJob(n, `memory = "900MiB"`, "5s", load)
			// A node of the rig has only 100 dynamic ports.
			j.Group = strings.Replace(j.Group, `"http" {}`, fmt.Sprintf("\"http\" {\nstatic = %d\n}", herdPort+i), 1)
			services[i], errs[i] = startService(ctx, n, j)
		})
		if err := errors.Join(errs...); err != nil {
			return err
		}
		if err := awaitRest(ctx, n, len(services)); err != nil {
			return err
		}

		stops := make([]func(), len(services))
		alone := atOnce(len(services), func(i int) { stops[i], errs[i] = startAlone(ctx, n, alonePort+i, load) })
		for _, stop := range stops {
			stop()
		}
		if err := errors.Join(errs...); err != nil {
			return err
		}

		var right, wrong atomic.Int64
		http.DefaultClient.CloseIdleConnections()
		woken := atOnce(len(services), func(i int) {
			var job strings.Builder
			if fetch(ctx, services[i].url+"/job", &job) != nil {
				return
			}
			if job.String() == services[i].run.ID {
				right.Add(1)
			} else {
				wrong.Add(1)
			}
		})
		all := int64(len(services))
		figures = []figure{{
			fmt.Sprintf("Right answers from %d services that wake at once", all),
			fmt.Sprintf("%d (%d from another service, %d failed), the last after %s", right.Load(), wrong.Load(), all-right.Load()-wrong.Load(), lab.Brief(woken)),
			fmt.Sprint("the servers alone: ", lab.Brief(alone)), "all", right.Load() == all,
		}}
		return nil
	})
	return figures, err
}

func (b *bench) swap(ctx context.Context) ([]figure, error) {
	const byHand, idle, justWoken = "by hand", "an idle service", "a service that has just woken"
	var times map[string][]time.Duration
	err := b.onServingNode(ctx, rig.NodeConfig{Cards: freeingAtOnce(1)}, func(n *rig.Node) (err error) {
		var asleep, awake service
		for _, s := range []*service{&asleep, &awake} {
			if *s, err = startService(ctx, n, serviceJob(n, `memory = "16GiB"`, "1h")); err != nil {
				return err
			}
		}
		stop, err := startAlone(ctx, n, alonePort)
		defer func() { stop() }()
		if err != nil {
			return err
		}
		times, err = inTurn(b.reruns, []string{byHand, idle, justWoken}, func(rival string) (took time.Duration, err error) {
			if rival == byHand {
				began := time.Now()
				stop()
				stop, err = startAlone(ctx, n, alonePort)
				return time.Since(began), err
			}
			if rival == idle {
				// This outlasts the awake service's turn.
				if err := lab.Sleep(ctx, 3*time.Second); err != nil {
					return 0, err
				}
			}
			asleep, awake = awake, asleep
			return timeFetch(ctx, awake.url)
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	var figures []figure
	for _, name := range []string{idle, justWoken} {
		figures = append(figures, figure{
			name:     fmt.Sprintf("Time added to a swap with %s, median of %d", name, b.reruns),
			value:    fmt.Sprintf("%s (%s in all, worst %s)", lab.Brief(lab.Median(times[name])-lab.Median(times[byHand])), median(times[name]), worst(times[name])),
			baseline: "a stop and a start by hand: " + median(times[byHand]),
		})
	}
	return figures, nil
}
