package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gpushare/gpushare/internal/sandbox"
)

// fakeCallTimeout is how long the real client waits for a supervisor's answer.
const fakeCallTimeout = time.Minute

const killedCode = 128 + int(syscall.SIGKILL)

// freeze is a supervisor that does nothing, while its attempt runs on.
type freeze struct {
	// written is its last status, and backlog is what it will do when it thaws.
	written sandbox.Status
	backlog []func()
	// over is closed when it thaws or is killed.
	over chan struct{}
}

// These three need the machine's lock.

func (f *fakeTask) freeze() {
	f.frozen, f.froze = &freeze{written: f.status, over: make(chan struct{})}, true
}

func (f *fakeTask) thaw() {
	if frozen := f.frozen; frozen != nil && f.supervised {
		f.frozen = nil
		for _, do := range frozen.backlog {
			do()
		}
		close(frozen.over)
	}
}

func (f *fakeTask) whenThawed(do func()) {
	if f.frozen == nil {
		do()
	} else {
		f.frozen.backlog = append(f.frozen.backlog, do)
	}
}

type fakeSupervisor struct {
	*process
	dir string
}

func (s fakeSupervisor) task() *fakeTask { return s.tasks[filepath.Base(s.dir)] }

// awaitThaw reports whether the supervisor is at work, or gone, before the context ends.
func (s fakeSupervisor) awaitThaw(ctx context.Context) bool {
	leave := s.enter()
	frozen := s.task().frozen
	leave()
	if frozen == nil {
		return true
	}
	defer func() { s.enter()() }()
	select {
	case <-frozen.over:
		return true
	case <-ctx.Done():
	case <-s.ctx.Done():
	}
	return false
}

// call has the supervisor do something, now or when it thaws.
func (s fakeSupervisor) call(do func(*fakeTask)) error {
	leave := s.act()
	f := s.task()
	alive, frozen := f.supervised, f.frozen != nil
	if alive {
		f.whenThawed(func() { do(f) })
	}
	if leave(); alive && frozen {
		ctx, cancel := context.WithTimeout(s.ctx, fakeCallTimeout)
		defer cancel()
		if !s.awaitThaw(ctx) {
			return fmt.Errorf("%w: %w", sandbox.ErrNoAnswer, os.ErrDeadlineExceeded)
		}
		_, _, alive = s.state()
	}
	if !alive {
		return sandbox.ErrNoAnswer
	}
	return nil
}

func (s fakeSupervisor) Start(t sandbox.Task) error {
	defer s.act()()
	f := s.task()
	f.portOpen = false
	f.supervised, f.frozen, f.status, f.changed = true, nil, sandbox.Status{Protocol: 1, Memo: t.Memo}, make(chan struct{})
	return nil
}

func (s fakeSupervisor) Launch(l sandbox.Launch) error {
	return s.call(func(f *fakeTask) {
		s.audit.require(!s.isGuard, "the guard launched an attempt")
		if l.Attempt > f.status.Attempt {
			s.launch(f, l)
		}
	})
}

func (s fakeSupervisor) Remember(memo json.RawMessage) error {
	return s.call(func(f *fakeTask) { f.status.Memo = memo })
}

// state has the last status that the supervisor made.
func (s fakeSupervisor) state() (_ sandbox.Status, changed <-chan struct{}, alive bool) {
	defer s.enter()()
	f := s.task()
	if f.frozen != nil {
		return f.frozen.written, f.frozen.over, f.supervised
	}
	return f.status, f.changed, f.supervised
}

func (s fakeSupervisor) Status(within time.Duration) (sandbox.Status, bool) {
	ctx, cancel := context.WithTimeout(s.ctx, within)
	defer cancel()
	if !s.awaitThaw(ctx) {
		return sandbox.Status{}, false
	}
	status, _, alive := s.state()
	return status, alive
}

func (s fakeSupervisor) Watch(ctx context.Context) <-chan sandbox.Status {
	updates := make(chan sandbox.Status)
	go func() {
		defer close(updates)
		for ctx.Err() == nil && s.awaitThaw(ctx) {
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
	return s.call(func(f *fakeTask) {
		// A hog ignores it, and must be killed.
		if a := f.running(); a != nil && f.behaviour != hog {
			a.end(128 + int(signal))
		}
	})
}

func (s fakeSupervisor) Yield(y sandbox.Yield) error {
	return s.call(func(f *fakeTask) {
		if a := f.running(); a != nil && y.Attempt == f.status.Attempt && y.Parks == f.status.Parks && !a.toldToYield && !a.parked {
			s.audit.yielding(a)
			a.toldToYield, a.signalled = true, true
			s.makesWay(a, y)
		}
	})
}

// Stay is always too late, as the simulation's requests take no time.
func (s fakeSupervisor) Stay(sandbox.Yield) error {
	return errors.Join(s.call(func(*fakeTask) {}), errors.ErrUnsupported)
}

func (s fakeSupervisor) Serve(service sandbox.Service) error {
	return s.call(func(f *fakeTask) {
		if f.portOpen = true; service.Failure != "" {
			f.asked, f.status.Service.Wanted, f.wakeFailure = 0, time.Time{}, service.Failure
			f.publish(f.status.Attempt, f.status.Exit)
		}
	})
}

func (s fakeSupervisor) Kill() error {
	defer s.act()()
	f := s.task()
	if a := f.running(); a != nil {
		s.audit.require(f.frozen != nil, "the supervisor of %s was killed under its attempt", f)
		s.audit.killing(a)
		a.end(killedCode)
	}
	if f.supervised {
		if f.supervised = false; f.frozen != nil {
			close(f.frozen.over)
		}
		f.publish(f.status.Attempt, f.status.Exit)
	}
	return nil
}

func (s fakeSupervisor) Remove() error    { return errors.Join(s.Kill(), os.RemoveAll(s.dir)) }
func (s fakeSupervisor) CloseLogs() error { return s.call(func(*fakeTask) {}) }
func (fakeSupervisor) LastWords() string  { return "" }

func (fakeSupervisor) Exec(context.Context, sandbox.Exec) (sandbox.Exit, error) {
	return sandbox.Exit{}, errors.ErrUnsupported
}
