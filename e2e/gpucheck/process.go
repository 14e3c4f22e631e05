package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// A process runs outside Nomad. One that is stuck in NVIDIA's driver outlives
// even SIGKILL, so its output goes to a file and no wait for it is unbounded.
type process struct {
	pid   int
	log   string
	ended chan struct{}
	err   error // how it ended
}

// spawn starts a process that lasts no longer than the current check.
func (s *session) spawn(cmd *exec.Cmd) (*process, error) {
	p := &process{log: s.signal(), ended: make(chan struct{})}
	log, err := os.Create(p.log)
	if err != nil {
		return nil, err
	}
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the parent thread ends, so this goroutine keeps its thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.ended)
		p.err = cmd.Start()
		if started <- p.err; p.err == nil {
			p.err = cmd.Wait()
		}
	}()
	if err := errors.Join(<-started, log.Close()); err != nil {
		return nil, err
	}
	p.pid = cmd.Process.Pid
	s.processes = append(s.processes, p)
	return p, nil
}

// outputOf runs a program to its end. With an error it gives what was printed until then.
func (s *session) outputOf(ctx context.Context, program string, args ...string) (string, error) {
	p, err := s.spawn(exec.Command(program, args...))
	if err != nil {
		return "", err
	}
	err = p.wait(ctx)
	return p.output(), err
}

func (s *session) endProcesses() {
	for _, p := range s.processes {
		_ = p.kill() // it may just have ended
	}
	s.processes = nil
}

func (p *process) running() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

// kill ends the process and its children, and does not wait.
func (p *process) kill() error {
	if !p.running() {
		return nil // its pid may be another's by now
	}
	return syscall.Kill(-p.pid, syscall.SIGKILL)
}

func (p *process) wait(ctx context.Context) error {
	select {
	case <-p.ended:
		return p.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (p *process) output() string {
	text, err := os.ReadFile(p.log)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// said waits for a line that starts with the label, and returns the rest of it.
func (p *process) said(ctx context.Context, label string) (string, error) {
	var lines []string
	err := rig.Poll(ctx, func() error {
		running := p.running()
		if lines = lab.Labelled(p.output(), label); len(lines) == 0 && running {
			return fmt.Errorf("pid %d has not printed %q", p.pid, label)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	if len(lines) == 0 {
		return "", errors.Join(fmt.Errorf("the program fails even outside Nomad: %s", lastLines(p.output(), 3)), p.err)
	}
	return lines[0], nil
}
