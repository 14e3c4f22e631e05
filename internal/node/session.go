package node

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// This file carries out a job's `session` block.

// lingerOnceStopped is short, as a drain or another job may be waiting.
const lingerOnceStopped = 5 * time.Second

// unpackFiles gives the task its session's files, unless an earlier start has. They are unpacked
// at the top of the allocation, where no task can put a link in the way, and then moved.
func unpackFiles(task nomadplugin.Task, files fs.FS) error {
	if files == nil {
		return nil
	}
	alloc, err := os.OpenRoot(task.AllocDir)
	if err != nil {
		return err
	}
	defer func() { _ = alloc.Close() }()
	target := filepath.Join(task.Name, jobspec.ProjectDir)
	if _, err := alloc.Lstat(target); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	staging, err := os.MkdirTemp(task.AllocDir, ".project")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(staging) }()
	if err := os.CopyFS(staging, files); err != nil {
		return err
	}
	return alloc.Rename(filepath.Base(staging), target)
}

// linger lets a client read the last output of an ended task. On a full disk or a busy node, Nomad removes an allocation as it ends.
func (t *Task) linger(ctx context.Context) error {
	v := t.view.Load()
	// Nothing could be read while the agent was down.
	since := slices.MaxFunc([]time.Time{v.Since, t.restoredAt}, time.Time.Compare)
	for most, stopped := v.Job.Session.Linger, t.stopped.Done(); time.Since(since) < most; {
		select {
		case <-stopped:
			most, stopped = min(most, lingerOnceStopped), nil
		case <-t.released.Done():
			return nil
		case <-time.After(most - time.Since(since)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// endIfUnattended kills the task once no exec has been asked for during the timeout.
// A new driver starts the time afresh.
func (t *Task) endIfUnattended(timeout time.Duration) {
	for {
		select {
		case <-t.attended:
		case <-t.done:
			return
		case <-time.After(timeout):
			t.event(unattended(timeout))
			time.Sleep(eventLead)
			t.stopBy(time.Now())
			return
		}
	}
}
