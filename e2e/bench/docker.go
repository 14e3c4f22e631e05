package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// docker has tasks of Nomad's docker driver burst, by turns with our own, on one node.
func (b *bench) docker(ctx context.Context) ([]figure, error) {
	config := rig.NodeConfig{Cards: cards(1), DevicePlugin: true, Docker: os.Getenv("GPUSHARE_TEST_DOCKER"), DockerPlugin: "volumes { enabled = true }\ngc { image = false }"}
	if config.Docker == "" {
		return []figure{{"A Docker task's burst to its kill", "not measured: it needs Debian's Docker engine", "", "", true}}, nil
	}
	var ours, theirs []time.Duration
	err := b.onNode(ctx, config, func(n *rig.Node) error {
		// The workload is static and comes from a volume, so the image is empty.
		empty := n.Docker.Command(ctx, "import", os.DevNull, "localhost/empty:1")
		if err := errors.Join(empty.Run(), n.WaitDevices(ctx, 1), occupyThroughCUDA(ctx, n, limiterOn, neighbours, "use 2GiB")); err != nil {
			return err
		}
		for range b.launches {
			own, err := b.watchedBurst(ctx, n, false)
			if err != nil {
				return err
			}
			guest, err := b.dockerBurst(ctx, n)
			if err != nil {
				return err
			}
			ours, theirs = append(ours, own), append(theirs, guest)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("A Docker task's burst to its kill, median of %d", len(theirs)), fmt.Sprintf("%s (worst %s)", median(theirs), worst(theirs)),
		fmt.Sprintf("our own: %s (worst %s)", median(ours), worst(ours)), "250 ms at worst", slices.Max(theirs) <= 250*time.Millisecond,
	}}, nil
}

// dockerBurst is the first that the card sees of the task.
func (b *bench) dockerBurst(ctx context.Context, n *rig.Node) (time.Duration, error) {
	if err := awaitSettled(ctx, n, neighbours); err != nil {
		return 0, err
	}
	ready, burst := b.signal(n.Sim), b.signal(n.Sim)
	job, err := lab.Submit(ctx, n, rig.Job{
		Driver: "docker", Resources: `device "gpushare/gib" { count = 5 }`,
		Config: fmt.Sprintf("image = \"localhost/empty:1\"\nvolumes = [\"%[1]s:%[1]s\"]", n.Sim.Dir()),
		Steps:  fmt.Sprintf("-card 0 touch %s await %s sleep %dms stamp burst use 12GiB forever", ready, burst, (watchdogPeriod + rand.N(watchdogPeriod)).Milliseconds()),
	})
	if err != nil {
		return 0, err
	}
	if err := lab.AwaitSignal(ctx, ready); err != nil {
		return 0, err
	}
	hog, err := containerPID(ctx, n, job)
	if err != nil {
		return 0, err
	}
	died, err := lab.TimeDeath(ctx, hog, func() error { return lab.Raise(burst) })
	if err != nil {
		return 0, err
	}
	allocs, err := job.Ended(ctx)
	if err != nil {
		return 0, err
	}
	if code, _ := allocs[0].Exit(); code != 137 {
		return 0, fmt.Errorf("it was not the watchdog that ended the burst: %s", allocs[0])
	}
	began, err := job.Stamps(ctx, "burst", 1)
	if err != nil {
		return 0, err
	}
	return died.Sub(began[0]), awaitSettled(ctx, n, neighbours)
}

func containerPID(ctx context.Context, n *rig.Node, job lab.Job) (int, error) {
	alloc, err := job.Wait(ctx, rig.Started)
	if err != nil {
		return 0, err
	}
	out, err := n.Docker.Command(ctx, "inspect", "--format", "{{.State.Pid}}", rig.TaskName+"-"+alloc.ID).Output()
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(out)))
}
