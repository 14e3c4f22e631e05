package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/prometheus/procfs"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// WithArgument lists the node's processes that have this argument.
func WithArgument(n *rig.Node, argument string) (procfs.Procs, error) {
	all, err := n.Processes()
	return slices.DeleteFunc(all, func(p procfs.Proc) bool {
		args, _ := p.CmdLine() // it may have ended
		return !slices.Contains(args, argument)
	}), err
}

// Driver is the node's driver plugin.
func Driver(n *rig.Node) (procfs.Proc, error) { return only(n.Find("nomad-driver-gpushare")) }

// Awaiting is the workload that has this signal among its steps.
func Awaiting(n *rig.Node, signal string) (procfs.Proc, error) { return only(WithArgument(n, signal)) }

func only(found []procfs.Proc, err error) (procfs.Proc, error) {
	if len(found) != 1 {
		return procfs.Proc{}, errors.Join(fmt.Errorf("found %d processes in place of one", len(found)), err)
	}
	return found[0], nil
}

// Raise lets a workload past its `await` step.
func Raise(signal string) error { return os.WriteFile(signal, nil, 0o644) }

// AwaitSignal waits for a workload's `touch` step.
func AwaitSignal(ctx context.Context, signal string) error {
	return rig.Poll(ctx, func() error { _, err := os.Stat(signal); return err })
}
