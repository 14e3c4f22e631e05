package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// run has a cluster of its own, since `gpushare run` may use any node.
func (b *bench) run(ctx context.Context) (figures []figure, err error) {
	own := &bench{sizes: b.sizes}
	if own.cluster, err = rig.Start(ctx, rig.Config{KitDir: b.cluster.KitDir}); err != nil {
		return nil, err
	}
	defer func() { _ = own.cluster.Close() }() // the figures do not depend on it
	err = own.onNode(ctx, rig.NodeConfig{Cards: cards(1), DevicePlugin: true}, func(n *rig.Node) error {
		if err := n.WaitDevices(ctx, 1); err != nil {
			return err
		}
		var ours, theirs []time.Duration
		for range b.launches {
			took, baseline, err := own.runBothWays(ctx, 0)
			if err != nil {
				return err
			}
			ours, theirs = append(ours, took), append(theirs, baseline)
		}
		mib := b.relayedMiB / 4
		took, baseline, err := own.runBothWays(ctx, mib)
		figures = []figure{{
			fmt.Sprintf("`gpushare run -- true`, start to exit, median of %d", b.launches), fmt.Sprintf("%s (worst %s)", median(ours), worst(ours)),
			"`nomad job run` and `nomad alloc logs`: " + median(theirs), "half, and under 1 s", lab.Median(ours) <= min(time.Second, lab.Median(theirs)/2),
		}, {
			name: fmt.Sprintf("The same with %d MiB of output", mib), value: lab.Brief(took).String(), baseline: lab.Brief(baseline).String(),
		}}
		return err
	})
	return figures, err
}

// counter counts the bytes that it is given.
type counter int

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// runBothWays times a program that writes so many MiB, under `gpushare run` and under Nomad's own commands.
func (b *bench) runBothWays(ctx context.Context, mib int) (ours, theirs time.Duration, _ error) {
	command := func(stdin io.Reader, stdout io.Writer, program string, args ...string) error {
		var stderr bytes.Buffer
		cmd := exec.CommandContext(ctx, program, args...)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = b.cluster.Env(), stdin, stdout, &stderr
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%s %v: %w: %s", program, args, err, &stderr)
		}
		return nil
	}
	whole := func(program string, args ...string) error {
		var got counter
		err := command(nil, &got, program, args...)
		if err == nil && int(got) != mib<<20 {
			return fmt.Errorf("%s gave %d bytes of %d MiB", program, got, mib)
		}
		return err
	}
	gpushare, args := filepath.Join(b.cluster.PluginDir, "gpushare"), []string{"-memory", "1GiB", "--", "true"}
	if mib > 0 {
		args = append(args[:3], "sh", "-c", fmt.Sprintf("yes 'a line of the output of a training run' | head -c %dM", mib))
	}
	began := time.Now()
	if err := whole(gpushare, append([]string{"run"}, args...)...); err != nil {
		return 0, 0, err
	}
	ours = time.Since(began)

	var jobspec strings.Builder
	if err := command(nil, &jobspec, gpushare, append([]string{"run", "-print"}, args...)...); err != nil {
		return 0, 0, err
	}
	began = time.Now()
	if err := command(strings.NewReader(jobspec.String()), nil, b.cluster.Nomad, "job", "run", "-"); err != nil {
		return 0, 0, err
	}
	id := strings.Split(jobspec.String(), `"`)[1]
	err := rig.Poll(ctx, func() error { return whole(b.cluster.Nomad, "alloc", "logs", "-job", id) })
	return ours, time.Since(began), err
}
