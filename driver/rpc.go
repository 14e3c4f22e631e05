package driver

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// errUnknownTask has the wording that Nomad looks for.
var errUnknownTask = errors.New("task not found for given id")

func (p *plugin) task(id string) (*task, error) {
	n, err := p.open()
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if t := n.tasks[keyOf(id)]; t != nil {
		return t, nil
	}
	return nil, errUnknownTask
}

func (p *plugin) Start(t nomadplugin.Task, config nomadplugin.Config) error {
	n, err := p.open()
	if err != nil {
		return nomadplugin.Recoverable(err)
	}
	return n.start(t, config)
}

func (p *plugin) Recover(id string) error {
	t, err := p.task(id)
	if err == nil {
		t.claim()
	}
	return err
}

func (p *plugin) Wait(ctx context.Context, id string) (nomadplugin.Exit, error) {
	t, err := p.task(id)
	if err != nil {
		return nomadplugin.Exit{}, err
	}
	err = t.wait(ctx)
	return t.view.Load().Exit, err
}

func (p *plugin) Stop(ctx context.Context, id, signalName string, timeout time.Duration) error {
	t, err := p.task(id)
	if err != nil {
		return err
	}
	signal, err := parseSignal(signalName)
	if err != nil && signalName != "" {
		// A task must stop even if its kill_signal is misspelt.
		t.emit(unknownKillSignal(err))
	}
	return t.stop(ctx, signal, timeout)
}

func (p *plugin) Destroy(ctx context.Context, id string, force bool) error {
	t, err := p.task(id)
	switch {
	case errors.Is(err, errUnknownTask):
		return nil
	case err != nil:
		return err
	case !force && t.view.Load().Phase != ended:
		return errors.New("the task is still running")
	}
	return t.destroy(ctx)
}

func (p *plugin) Inspect(id string) (nomadplugin.TaskStatus, error) {
	t, err := p.task(id)
	if err != nil {
		return nomadplugin.TaskStatus{}, err
	}
	v := t.view.Load()
	status := nomadplugin.TaskStatus{Name: v.Task.Name, Started: v.Started, Exit: v.Exit}
	if v.Phase == ended {
		status.Ended = v.Since
	}
	return status, nil
}

func (p *plugin) Stats(ctx context.Context, id string, interval time.Duration, send func(nomadplugin.Usage) error) error {
	t, err := p.task(id)
	if err != nil {
		return err
	}
	var (
		cgroup = t.view.Load().Cgroup
		last   sandbox.Usage
		lastAt time.Time
	)
	return nomadplugin.Every(ctx, interval, func() error {
		now, elapsed := cgroup.Usage(), time.Since(lastAt)
		// The counters start again at each attempt.
		percent := func(now, last time.Duration) float64 { return max(0, 100*float64(now-last)/float64(elapsed)) }
		u := nomadplugin.Usage{
			User: percent(now.User, last.User), System: percent(now.System, last.System), RSS: now.RSS, Cache: now.Cache, Total: now.Total,
		}
		u.MHz = (u.User + u.System) / 100 * p.host.CoreMHz
		last, lastAt = now, time.Now()
		return send(u)
	})
}

// Signal succeeds for a task that is not running yet: Nomad kills a task whose template's signal fails.
func (p *plugin) Signal(id, signalName string) error {
	t, err := p.task(id)
	if err != nil {
		return err
	}
	signal, err := parseSignal(signalName)
	if err != nil {
		return err
	}
	return t.supervisor.Signal(signal)
}

// Exec answers with a failed command rather than an error where it can, as script checks expect.
func (p *plugin) Exec(ctx context.Context, id string, e nomadplugin.Exec) (nomadplugin.Exit, error) {
	t, err := p.task(id)
	if err != nil {
		return nomadplugin.Exit{}, err
	}
	if len(e.Command) == 0 {
		return nomadplugin.Exit{}, errors.New("there is no command to run")
	}
	exit, err := t.supervisor.Exec(ctx, sandbox.Exec(e))
	if errors.Is(err, sandbox.ErrNotRunning) {
		_, err := fmt.Fprintln(e.Stderr, notRunningYet)
		return nomadplugin.Exit{Code: 1}, err
	}
	if exit.StartError != "" {
		_, err = fmt.Fprintln(e.Stderr, couldNotStart(exit.StartError))
	}
	return nomadplugin.Exit{Code: exit.Code, Signal: exit.Signal}, err
}

// parseSignal reads "SIGHUP", "hup" or "1".
func parseSignal(name string) (syscall.Signal, error) {
	const lastSignal = 64
	if number, err := strconv.Atoi(name); err == nil && number > 0 && number <= lastSignal {
		return syscall.Signal(number), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, errNoSuchSignal(name)
}
