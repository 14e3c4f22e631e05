package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/prometheus/procfs"

	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// waiterRAM is what one waiter costs, in bytes.
type waiterRAM struct{ supervisor, driver, kernel float64 }

func (w waiterRAM) sum() float64 { return w.supervisor + w.driver + w.kernel }

func (w waiterRAM) String() string {
	return fmt.Sprintf("%.1f MiB (supervisor %.2f, driver %.2f, kernel %.2f)", w.sum()/(1<<20), w.supervisor/(1<<20), w.driver/(1<<20), w.kernel/(1<<20))
}

func (b *bench) waiters(ctx context.Context) ([]figure, error) {
	const noise = 1.1
	few, err := b.weighWaiters(ctx, b.manyWaiters/10)
	if err != nil {
		return nil, err
	}
	many, err := b.weighWaiters(ctx, b.manyWaiters)
	// The figure stands even if Nomad is too slow at purging so many allocations.
	if many.sum() == 0 {
		return nil, err
	}
	return []figure{{
		fmt.Sprintf("RAM for each of %d waiters", b.manyWaiters), many.String(), fmt.Sprintf("of %d: %s", b.manyWaiters/10, few),
		"the same, within 10%", many.sum() <= noise*few.sum(),
	}}, err
}

func (b *bench) weighWaiters(ctx context.Context, count int) (each waiterRAM, err error) {
	err = b.onNode(ctx, rig.NodeConfig{Cards: cards(1), Client: "disk_total_mb = 1000000\ndisk_free_mb = 1000000\n"}, func(n *rig.Node) error {
		if err := errors.Join(occupy(ctx, n, "gpushare", 4, ""), lab.Sleep(ctx, settle)); err != nil {
			return err
		}
		before, err := weighNode(n)
		if err != nil {
			return err
		}
		// Nomad's log collector would weigh several times as much as all that is measured.
		job := sharing(count, "", "forever")
		job.Resources, job.Group = "cpu = 10", "ephemeral_disk {\nsize = 10\n}\n"
		job.Task = "logs {\ndisabled = true\nmax_files = 1\nmax_file_size = 1\n}\n"
		if _, err := lab.Submit(ctx, n, job); err != nil {
			return err
		}
		// A status of thousands of waiters is costly, so it is asked for seldom.
		for queued := false; !queued; {
			status, _ := n.Control.Status() // a busy driver is asked again
			queued = len(status.Queue) == count
			if err := lab.Sleep(ctx, settle); err != nil {
				return fmt.Errorf("%d of %d tasks were queued: %w", len(status.Queue), count, err)
			}
		}
		after, err := weighNode(n)
		grown := func(from, to float64) float64 { return max(0, to-from) / float64(count) }
		each = waiterRAM{grown(before.supervisor, after.supervisor), grown(before.driver, after.driver), grown(before.kernel, after.kernel)}
		return err
	})
	return each, err
}

// weighNode gives the totals. The kernel's is the whole machine's.
func weighNode(n *rig.Node) (waiterRAM, error) {
	supervisors, supervisorsErr := weigh(n, sandbox.SupervisorName)
	driver, driverErr := driverUsage(n)
	proc, err := procfs.NewDefaultFS()
	if err = errors.Join(supervisorsErr, driverErr, err); err != nil {
		return waiterRAM{}, err
	}
	machine, err := proc.Meminfo()
	if err != nil {
		return waiterRAM{}, err
	}
	kernel := *machine.SUnreclaimBytes + *machine.KernelStackBytes + *machine.PageTablesBytes + *machine.PercpuBytes
	return waiterRAM{float64(supervisors.Anonymous), float64(driver.memory.Anonymous), float64(kernel)}, nil
}
