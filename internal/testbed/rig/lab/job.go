// Package lab has the instruments that the benchmarks and the real-card check
// share. Times come from the tasks' own clocks or from the kernel, never from polling.
package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// RoomyClient keeps the machine's RAM from limiting how many tasks Nomad places.
const RoomyClient = "memory_total_mb = 1000000\n"

// lateOutput is how long a task's last lines may take to reach its log.
const lateOutput = 10 * time.Second

// Job is a submitted job.
type Job struct {
	*rig.Run
	node  *rig.Node
	count int
}

// Submit runs a job, and does not wait for it.
func Submit(ctx context.Context, n *rig.Node, j rig.Job) (Job, error) {
	run, err := n.Submit(ctx, j)
	return Job{run, n, max(1, j.Count)}, err
}

// Sharing is a job with these lines in its gpu block. It books so little disk that hundreds fit a node.
func Sharing(gpu string) rig.Job {
	return rig.Job{
		Config: "gpu {\n" + gpu + "\n}\n",
		Group:  "ephemeral_disk {\nsize = 20\n}\n", Task: "logs {\nmax_files = 1\n}\n",
	}
}

// Ended waits for the end of all its allocations.
func (j Job) Ended(ctx context.Context) ([]rig.Alloc, error) {
	// Listing hundreds of allocations again and again would slow what is being measured.
	err := rig.Poll(ctx, func() error {
		summary, _, err := j.node.Cluster.API.Jobs().Summary(j.ID, new(api.QueryOptions).WithContext(ctx))
		if err != nil {
			return err
		}
		for _, group := range summary.Summary {
			if group.Complete+group.Failed < j.count {
				return fmt.Errorf("job %s has not ended: %+v", j.ID, group)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return j.Allocs(ctx)
}

// Succeeded is Ended, with an error for the first allocation that failed.
func (j Job) Succeeded(ctx context.Context) ([]rig.Alloc, error) {
	allocs, err := j.Ended(ctx)
	if i := slices.IndexFunc(allocs, Failed); i >= 0 {
		return nil, fmt.Errorf("job %s failed: %s", j.ID, allocs[i])
	}
	return allocs, err
}

// Failed reports whether an allocation has ended in failure.
func Failed(a rig.Alloc) bool { return a.ClientStatus == api.AllocClientStatusFailed }

// Output is what the allocation has written so far: stdout, then stderr.
func (j Job) Output(a rig.Alloc) string {
	var output []byte
	for _, stream := range []string{"stdout", "stderr"} {
		// There is no file before the task starts.
		text, _ := os.ReadFile(filepath.Join(j.node.AllocDir(a.ID), "alloc", "logs", rig.TaskName+"."+stream+".0"))
		output = append(output, text...)
	}
	return string(output)
}

// Said waits until the job has printed at least so many lines that start with
// the label, and returns the rest of each.
func (j Job) Said(ctx context.Context, label string, least int) (said []string, err error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	lastAlive := time.Now()
	err = rig.Poll(ctx, func() error {
		allocs, err := j.Allocs(ctx)
		if err != nil {
			return err
		}
		said = nil
		for _, a := range allocs {
			said = append(said, Labelled(j.Output(a), label)...)
			if !rig.Ended(a) {
				lastAlive = time.Now()
			}
		}
		if len(said) >= least {
			return nil
		}
		if len(allocs) > 0 && time.Since(lastAlive) > lateOutput {
			giveUp()
		}
		return fmt.Errorf("job %s printed %q %d times, not %d: %v", j.ID, label, len(said), least, allocs[:min(1, len(allocs))])
	})
	return said, err
}

// Stamps is Said for the workload's `stamp` step. The earliest comes first.
func (j Job) Stamps(ctx context.Context, label string, least int) ([]time.Time, error) {
	said, err := j.Said(ctx, label, least)
	if err != nil {
		return nil, err
	}
	return parseStamps(said)
}

// Labelled returns the rest of each whole line that starts with the label.
func Labelled(output, label string) (found []string) {
	for line := range strings.Lines(output) {
		if rest, ok := strings.CutPrefix(line, label+" "); ok && strings.HasSuffix(rest, "\n") {
			found = append(found, strings.TrimSpace(rest))
		}
	}
	return found
}

// Stamp finds the last stamp with this label in a workload's output.
func Stamp(output, label string) (time.Time, error) {
	stamps, err := parseStamps(Labelled(output, label))
	if len(stamps) == 0 {
		return time.Time{}, errors.Join(fmt.Errorf("no stamp %q in %q", label, output), err)
	}
	return stamps[len(stamps)-1], nil
}

func parseStamps(texts []string) ([]time.Time, error) {
	stamps := make([]time.Time, len(texts))
	for i, text := range texts {
		nanoseconds, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return nil, err
		}
		stamps[i] = time.Unix(0, nanoseconds)
	}
	slices.SortFunc(stamps, time.Time.Compare)
	return stamps, nil
}

// AwaitStatus waits until the driver's status satisfies ok, which the words describe.
func AwaitStatus(ctx context.Context, n *rig.Node, words string, ok func(control.Status) bool) (s control.Status, err error) {
	err = rig.Poll(ctx, func() (err error) {
		if s, err = n.Control.Status(); err == nil && !ok(s) {
			return errors.New("the driver never showed " + words)
		}
		return err
	})
	return s, err
}
