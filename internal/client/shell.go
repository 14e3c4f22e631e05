package client

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/term"

	"github.com/gpushare/gpushare/internal/cluster"
)

const (
	// The node ends a shell's task shellTimeout after the last exec, so the client starts one every touchEvery.
	// The terminal's own heartbeats would not do, as they queue behind input that the shell has not read.
	shellTimeout = "30s"
	touchEvery   = 10 * time.Second
)

// shellHolder keeps a shell's task alive. The terminal is an exec beside it, in which `pkill sleep` must do no harm.
var shellHolder = []string{"/bin/sh", "-c", "while sleep 86400 || [ $? -gt 128 ]; do :; done"}

const (
	// goHome leaves the top of the filesystem, which is the working directory only for want of another.
	goHome = `[ "$PWD" != / ] || cd; `
	// startShell takes the terminal's type and size, and any command. Nomad sends the size only once the command has started.
	startShell = `[ -z "$1" ] || export TERM="$1"; stty rows "$2" cols "$3" 2>/dev/null; shift 3; ` + goHome +
		`[ $# -gt 0 ] || set -- "${SHELL:-$(command -v bash || echo /bin/sh)}"; exec "$@"`
)

func (s *Session) exec(ctx context.Context, alloc string, command []string, tty bool, stdin io.Reader, stdout, stderr io.Writer, sizes <-chan api.TerminalSize) (int, error) {
	// With no node's id the library does not dial the node first, which a laptop seldom reaches.
	return s.nomad.API.Allocations().Exec(ctx, &api.Allocation{ID: alloc, NodeID: "-"}, taskName, tty, command, stdin, stdout, stderr, sizes, nil)
}

// script runs a short script in the task, and returns its output if it succeeds.
func (s *Session) script(ctx context.Context, alloc, script string) (out string, succeeded bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	var stdout strings.Builder
	code, err := s.exec(ctx, alloc, []string{"/bin/sh", "-c", script}, false, strings.NewReader(""), &stdout, io.Discard, nil)
	if err != nil || code != 0 {
		return "", false, err
	}
	return stdout.String(), true, nil
}

// tryScript runs a script in the task until it succeeds or the task has ended, and returns its output.
// The tries keep a shell's task alive while it waits.
func (s *Session) tryScript(ctx context.Context, script string) (out string, err error) {
	err = s.until(ctx, func() (done, busy bool, err error) {
		if s.lingers() && !s.ended() {
			err = s.readEnd(ctx)
		}
		switch {
		case err != nil || s.ended():
			return true, false, err
		case s.end != nil:
			return s.copyStep(ctx) // Nomad may start the task again
		}
		out, done, err = s.script(ctx, s.alloc.ID, script)
		return done, false, err
	})
	return out, err
}

// awaitScript is tryScript for a task that is starting. If the task ends first, the error says why.
func (s *Session) awaitScript(ctx context.Context, script string) (string, error) {
	out, err := s.tryScript(ctx, script)
	if s.ui.Status(""); err != nil || !s.ended() && s.end == nil {
		return out, err
	}
	code, err := s.Follow(ctx)
	if err == nil {
		err = fmt.Errorf("the task ended with exit code %d before it was ready", code)
	}
	return "", err
}

// Attach connects this terminal to a shell in the task, and returns the shell's exit code.
func (s *Session) Attach(ctx context.Context, stdin *os.File, stdout, stderr io.Writer) (int, error) {
	if _, err := s.awaitScript(ctx, ":"); err != nil {
		return 0, err
	}
	// Nomad's library ignores a write that fails.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go s.keepAttended(ctx, s.alloc.ID)
	code, err := s.converse(ctx, stdin, failingWriter{stdout, fail}, failingWriter{stderr, fail})
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	// The driver ends a task with SIGKILL, and Nomad hears why a moment later.
	if err != nil || code == 128+int(syscall.SIGKILL) {
		wait, cancel := context.WithTimeout(ctx, callLimit)
		defer cancel()
		if _, _ = s.tryScript(wait, ":"); s.ended() {
			return s.exit()
		}
	}
	if err != nil {
		return 0, fmt.Errorf("the connection to the terminal broke (%s), so the shell has ended", cluster.Cause(err))
	}
	return code, nil
}

type failingWriter struct {
	io.Writer
	fail context.CancelCauseFunc
}

func (w failingWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if err != nil {
		w.fail(err)
	}
	return n, err
}

func (s *Session) keepAttended(ctx context.Context, alloc string) {
	for ticks := time.Tick(touchEvery); ; {
		select {
		case <-ticks:
			go func() { _, _, _ = s.script(ctx, alloc, ":") }() // the next one may get through
		case <-ctx.Done():
			return
		}
	}
}

func (s *Session) converse(ctx context.Context, stdin *os.File, stdout, stderr io.Writer) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	fd, sizes := int(stdin.Fd()), make(chan api.TerminalSize)
	columns, rows, notTerminal := term.GetSize(fd)
	if notTerminal == nil {
		before, err := term.MakeRaw(fd)
		if err != nil {
			return 0, err
		}
		defer func() { _ = term.Restore(fd, before) }()
		go sendSizes(ctx, fd, sizes)
	}
	command := slices.Concat([]string{"/bin/sh", "-c", startShell, "sh", os.Getenv("TERM"), fmt.Sprint(rows), fmt.Sprint(columns)}, s.Command)
	return s.exec(ctx, s.alloc.ID, command, notTerminal == nil, stdin, stdout, stderr, sizes)
}

// sendSizes sends the terminal's size at once, and at each change.
func sendSizes(ctx context.Context, fd int, sizes chan<- api.TerminalSize) {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	for ctx.Err() == nil {
		columns, rows, _ := term.GetSize(fd)
		select {
		case sizes <- api.TerminalSize{Height: rows, Width: columns}:
		case <-ctx.Done():
		}
		select {
		case <-resized:
		case <-ctx.Done():
		}
	}
}
