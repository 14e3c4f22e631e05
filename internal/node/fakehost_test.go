package node

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// process is one driver's or guard's way to the machine. Once it has been
// killed, each of its goroutines ends at its next call, before that has any effect.
type process struct {
	*machine
	ctx     context.Context
	die     context.CancelFunc
	since   time.Time
	isGuard bool
	// It dies before its call with the number diesAtCall, or just after it kills a task.
	calls, diesAtCall int
	diesAfterKill     bool
}

func (m *machine) newProcess(ctx context.Context) *process {
	p := &process{machine: m}
	p.ctx, p.die = context.WithCancel(ctx)
	return p
}

// enter begins a call, and returns what ends it.
func (p *process) enter() (leave func()) {
	p.mu.Lock()
	if p.calls++; p.calls == p.diesAtCall {
		p.die()
	}
	if p.ctx.Err() != nil {
		p.mu.Unlock()
		runtime.Goexit()
	}
	return p.mu.Unlock
}

// act is enter, for a call that changes something.
func (p *process) act() (leave func()) {
	leave = p.enter()
	p.audit.require(p.actor == p, "two processes act at once")
	return leave
}

func (p *process) host() Host {
	return Host{
		Cards: fakeCards{p}, Guard: fakeGuard{p}, HasCgroup2: true, WriteFile: p.writeFile,
		FreePort:   func(sandbox.Service) (int, error) { return 1, nil },
		Supervisor: func(dir string) Supervisor { return fakeSupervisor{p, dir} },
		Cgroup: func(c sandbox.Cgroup) Cgroup {
			return fakeCgroup{p, c.Path[strings.LastIndex(c.Path, "-")+1:]}
		},
		Identify:   func(int) enforcer.Identity { return enforcer.Identity{Name: "program", Started: "1"} },
		OpenReport: func(report.Subject) Report { return noReport{} },
		OpenImages: func(image.Options) (Images, error) { return nil, errors.ErrUnsupported },
	}
}

func (p *process) writeFile(path string, value any) error {
	defer p.act()()
	text, err := json.Marshal(value)
	if filepath.Base(path) == recordName {
		p.audit.recorded(p.tasks[filepath.Base(filepath.Dir(path))], text)
	}
	if p.diskFull {
		return syscall.ENOSPC
	}
	// Some file systems go to the disk for a file that is replaced.
	_ = os.Remove(path)
	return errors.Join(err, os.WriteFile(path, text, 0o600))
}

type fakeGuard struct{ *process }

func (g fakeGuard) Keep(any) error {
	defer g.act()()
	g.standingBy = true
	return nil
}

func (g fakeGuard) Dismiss() (found bool, err error) {
	defer g.enter()()
	found, g.standingBy = g.standingBy, false
	if last := g.actor; last != g.process {
		if last != nil && last.isGuard {
			found = last.ctx.Err() == nil
			last.die()
		}
		g.actor, g.since = g.process, time.Now()
	}
	return found, nil
}

type fakeCards struct{ *process }

func (c fakeCards) Discover() (found gpu.Inventory, err error) {
	defer c.enter()()
	for _, card := range c.cards {
		found.Cards = append(found.Cards, card.Card)
	}
	return found, nil
}

func (c fakeCards) Used(uuid string) (size.MiB, error) {
	defer c.enter()()
	return c.card(uuid).used(), c.card(uuid).err
}

func (c fakeCards) Processes(uuid string) (listed []gpu.Process, err error) {
	defer c.enter()()
	card := c.card(uuid)
	if card.foreign > 0 {
		listed = append(listed, gpu.Process{PID: foreignPID, Used: card.foreign, Known: true})
	}
	for _, a := range card.attempts {
		listed = append(listed, gpu.Process{PID: a.pid, Used: a.used, Known: true})
	}
	return listed, card.err
}

func (c fakeCards) RecoveryAction(uuid string) (gpu.Action, error) {
	defer c.enter()()
	return c.card(uuid).action, c.card(uuid).err
}

func (c fakeCards) SetLimit(_, key string, limit size.MiB) error {
	defer c.act()()
	c.tasks[key].hardLimit = limit
	return nil
}

func (fakeCards) Faults(ctx context.Context) <-chan gpu.Fault {
	faults := make(chan gpu.Fault)
	context.AfterFunc(ctx, func() { close(faults) })
	return faults
}

func (fakeCards) Utilization(string) (int, error) { return 0, errors.ErrUnsupported }
func (fakeCards) Release() error                  { return errors.ErrUnsupported }
func (fakeCards) Resume()                         {}

type fakeCgroup struct {
	*process
	key string
}

func (c fakeCgroup) Create() (string, error) { return c.key, nil }
func (fakeCgroup) Usage() sandbox.Usage      { return sandbox.Usage{} }
func (c fakeCgroup) Remove() error           { return c.Kill() }

func (c fakeCgroup) Pids() ([]int, error) {
	defer c.enter()()
	if a := c.tasks[c.key].running(); a != nil {
		return []int{a.pid}, nil
	}
	return nil, nil
}

func (c fakeCgroup) Kill() error {
	defer c.act()()
	if a := c.tasks[c.key].running(); a != nil {
		c.audit.killing(a)
		a.end(128 + int(syscall.SIGKILL))
		if c.diesAfterKill {
			c.die()
		}
	}
	return nil
}

type fakeSupervisor struct {
	*process
	dir string
}

func (s fakeSupervisor) task() *fakeTask { return s.tasks[filepath.Base(s.dir)] }

func (s fakeSupervisor) Start(t sandbox.Task) error {
	defer s.act()()
	f := s.task()
	f.supervised, f.status, f.changed = true, sandbox.Status{Protocol: 1, Memo: t.Memo}, make(chan struct{})
	return nil
}

func (s fakeSupervisor) Launch(l sandbox.Launch) error {
	defer s.act()()
	s.audit.require(!s.isGuard, "the guard launched an attempt")
	if f := s.task(); l.Attempt > f.status.Attempt {
		s.launch(f, l)
	}
	return nil
}

func (s fakeSupervisor) Remember(memo json.RawMessage) error {
	defer s.act()()
	s.task().status.Memo = memo
	return nil
}

func (s fakeSupervisor) state() (sandbox.Status, <-chan struct{}, bool) {
	defer s.enter()()
	return s.task().status, s.task().changed, s.task().supervised
}

func (s fakeSupervisor) Status(time.Duration) (sandbox.Status, bool) {
	status, _, alive := s.state()
	return status, alive
}

func (s fakeSupervisor) Watch(ctx context.Context) <-chan sandbox.Status {
	updates := make(chan sandbox.Status)
	go func() {
		defer close(updates)
		for ctx.Err() == nil {
			status, changed, alive := s.state()
			if !alive {
				return
			}
			select {
			case updates <- status:
			case <-ctx.Done():
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}()
	return updates
}

func (s fakeSupervisor) LastStatus() (sandbox.Status, error) {
	status, _, _ := s.state()
	return status, nil
}

func (s fakeSupervisor) Stop(signal syscall.Signal) error { return s.Signal(signal) }

func (s fakeSupervisor) Signal(signal syscall.Signal) error {
	defer s.act()()
	// A hog ignores it, and must be killed.
	if a := s.task().running(); a != nil && a.task.behaviour != hog {
		a.end(128 + int(signal))
	}
	return nil
}

func (s fakeSupervisor) Yield(y sandbox.Yield) error {
	defer s.act()()
	if a := s.task().running(); a != nil && y.Attempt == s.task().status.Attempt && !a.toldToYield {
		s.audit.yielding(a)
		a.toldToYield = true
		go s.makeWay(a, y.Timeout)
	}
	return nil
}

func (s fakeSupervisor) Serve(service sandbox.Service) error {
	defer s.act()()
	if f := s.task(); service.Failure != "" {
		f.asked, f.status.Service.Wanted = 0, time.Time{}
		f.publish(f.status.Attempt, f.status.Exit)
	}
	return nil
}

func (s fakeSupervisor) Kill() error {
	defer s.act()()
	f := s.task()
	s.audit.require(f.running() == nil, "a supervisor was killed under its attempt")
	if f.supervised {
		f.supervised = false
		f.publish(f.status.Attempt, f.status.Exit)
	}
	return nil
}

func (s fakeSupervisor) Remove() error   { return errors.Join(s.Kill(), os.RemoveAll(s.dir)) }
func (fakeSupervisor) LastWords() string { return "" }
func (fakeSupervisor) CloseLogs() error  { return nil }

func (fakeSupervisor) AttendLimiter(context.Context, <-chan limiter.Reading, func(limiter.Loan) size.MiB) {
}

func (fakeSupervisor) Exec(context.Context, sandbox.Exec) (sandbox.Exit, error) {
	return sandbox.Exit{}, errors.ErrUnsupported
}

type noReport struct{}

func (noReport) Attempt(int, time.Time, []report.Card)                  {}
func (noReport) Restarts() int                                          { return 0 }
func (noReport) Show(control.Now)                                       {}
func (noReport) Finish(control.Now)                                     {}
func (noReport) Busy(time.Duration, int)                                {}
func (noReport) Sample(int, time.Time, size.MiB, size.MiB)              {}
func (noReport) Verdict(time.Time, control.VerdictKind, string, string) {}
func (noReport) Ended(time.Time, int)                                   {}
func (noReport) MayBorrow(size.MiB)                                     {}
func (noReport) Close()                                                 {}
