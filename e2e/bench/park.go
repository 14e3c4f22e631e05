package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// parkedMiB is what each server holds on the card, and so in RAM while it is parked.
const parkedMiB = 2048

func (b *bench) park(ctx context.Context) ([]figure, error) {
	const byHand, parked, cold = "by hand", "parked", "cold"
	var times map[string][]time.Duration
	err := b.onNode(ctx, rig.NodeConfig{Cards: freeingAtOnce(2), Plugin: "parking = true"}, func(n *rig.Node) error {
		hog, err := buildHog(n)
		if err != nil {
			return err
		}
		server := func(port any) []string {
			return strings.Fields(fmt.Sprintf("%s use %dMiB serve %v", hog, parkedMiB, port))
		}
		services := map[string]service{}
		for name, gpu := range map[string]string{parked: "park = true", cold: ""} {
			j := sleepingJob(gpu, "1s", server("$GPUSHARE_PORT"))
			j.RAM = 2 * parkedMiB
			if services[name], err = startService(ctx, n, j); err != nil {
				return err
			}
		}
		times, err = inTurn(b.reruns, []string{byHand, parked, cold}, func(rival string) (time.Duration, error) {
			if err := awaitRest(ctx, n, len(services)); err != nil {
				return 0, err
			}
			if rival == byHand {
				return restoreByHand(ctx, n.Sim.Card(1), server(alonePort))
			}
			began := time.Now()
			var answer strings.Builder
			err := fetch(ctx, services[rival].url, &answer)
			// The server counts its requests in the card's memory.
			if afresh := answer.String() == "count 1\n"; err == nil && afresh != (rival == cold) {
				err = fmt.Errorf("it answered %q", answer.String())
			}
			return time.Since(began), err
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	beyond := lab.Median(times[parked]) - lab.Median(times[byHand])
	return []figure{{
		fmt.Sprintf("A wake from parking beyond the copy of %d MiB, median of %d", parkedMiB, b.reruns),
		fmt.Sprintf("%s (%s in all, worst %s)", lab.Brief(beyond), median(times[parked]), worst(times[parked])),
		fmt.Sprintf("the copy: %s; a cold start that loads nothing: %s", median(times[byHand]), median(times[cold])),
		"100 ms", beyond <= wakeGoal,
	}}, nil
}

// restoreByHand parks a cudahog that runs outside Nomad, and times the call that restores it.
func restoreByHand(ctx context.Context, card *simcard.Card, command []string) (time.Duration, error) {
	server := exec.CommandContext(ctx, command[0], command[1:]...)
	server.Env = card.Env()
	if err := server.Start(); err != nil {
		return 0, err
	}
	defer func() { _, _ = server.Process.Kill(), server.Wait() }()
	if err := rig.Poll(ctx, func() error { return fetch(ctx, fmt.Sprint("http://127.0.0.1:", alonePort), io.Discard) }); err != nil {
		return 0, err
	}
	steps := fmt.Sprintf("process lock %d process checkpoint %[1]d stamp began process restore %[1]d stamp ended", server.Process.Pid)
	caller := exec.CommandContext(ctx, command[0], strings.Fields(steps)...)
	caller.Env = card.Env()
	output, err := caller.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "restore: 0\n") {
		return 0, errors.Join(fmt.Errorf("the calls gave %q", output), err)
	}
	began, errBegan := lab.Stamp(string(output), "began")
	ended, errEnded := lab.Stamp(string(output), "ended")
	return ended.Sub(began), errors.Join(errBegan, errEnded)
}
