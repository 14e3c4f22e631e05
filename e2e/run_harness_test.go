package e2e

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
)

// transcript is output that is read while it is written.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// started is a member's command that has not been waited for.
type started struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr *transcript
	// terminal is nil unless it runs in one. All its output is then in stdout.
	terminal *os.File
	ended    context.Context
}

func (m member) start(args ...string) started {
	m.t.Helper()
	s := started{Cmd: m.command(args...), t: m.t, stdout: new(transcript), stderr: new(transcript)}
	s.Stdout, s.Stderr = s.stdout, s.stderr
	must.NoError(m.t, s.Start())
	return s.reaped(func() {})
}

func (m member) startInTerminal(rows, columns uint16, args ...string) started {
	m.t.Helper()
	s := started{Cmd: m.command(args...), t: m.t, stdout: new(transcript), stderr: new(transcript)}
	s.Env = append(slices.Clone(s.Env), "TERM=vt220")
	var err error
	s.terminal, err = pty.StartWithSize(s.Cmd, &pty.Winsize{Rows: rows, Cols: columns})
	must.NoError(m.t, err)
	m.t.Cleanup(func() { _ = s.terminal.Close() })
	return s.reaped(func() { _, _ = io.Copy(s.stdout, s.terminal) })
}

// reaped waits for the command in the background, once read has returned.
func (s started) reaped(read func()) started {
	ended, end := context.WithCancel(context.Background())
	s.ended = ended
	go func() {
		defer end()
		read()
		_ = s.Wait() // the code says how it ended
	}()
	return s
}

// shows waits for a match in the output, and returns the match's last group.
func (s started) shows(output *transcript, pattern string) string {
	s.t.Helper()
	var match []string
	eventually(s.t, func() error {
		ended := s.ended.Err() != nil
		match = regexp.MustCompile(pattern).FindStringSubmatch(output.String())
		err := expect(match != nil, "no %q in stdout %.2000q and stderr %q", pattern, s.stdout, s.stderr)
		if ended {
			must.NoError(s.t, err)
		}
		return err
	})
	return match[len(match)-1]
}

func (s started) types(text string) {
	s.t.Helper()
	_, err := s.terminal.WriteString(text)
	must.NoError(s.t, err)
}

// ends gives the negative of a signal for the code of a command that died of it.
func (s started) ends() outcome {
	<-s.ended.Done()
	code := s.ProcessState.ExitCode()
	if status := s.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		code = -int(status.Signal())
	}
	return outcome{s.stdout.String(), s.stderr.String(), code}
}

// startUnread returns once the command has written a byte to stdout. The rest waits in the pipe.
func (m member) startUnread(args ...string) (started, *os.File) {
	m.t.Helper()
	s := started{Cmd: m.command(args...), t: m.t, stdout: new(transcript), stderr: new(transcript)}
	out, in, err := os.Pipe()
	must.NoError(m.t, err)
	m.t.Cleanup(func() { _ = out.Close() })
	s.Stdout, s.Stderr = in, s.stderr
	must.NoError(m.t, errors.Join(s.Start(), in.Close()))
	_, err = out.Read(make([]byte, 1))
	must.NoError(m.t, err, must.Sprint(s.stderr))
	return s.reaped(func() {}), out
}

// write puts a file in the member's home, with the folders above it.
func (m member) write(name, text string, mode os.FileMode) {
	m.t.Helper()
	path := filepath.Join(m.home, name)
	must.NoError(m.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must.NoError(m.t, os.WriteFile(path, []byte(text), mode))
}

// shell runs a script as the member, with gpushare on the PATH.
func (m member) shell(script string) outcome {
	m.t.Helper()
	cmd := m.command()
	cmd.Path, cmd.Args = "/bin/bash", []string{"bash", "-ec", script}
	return m.finish(cmd)
}

// bookedOnNodes counts the namespace's tasks that a node holds a share for or has in its queue.
func (m team) bookedOnNodes(t *testing.T, namespace string) (count int) {
	t.Helper()
	for _, n := range m.nodes {
		s := n.in(t).awaitStatus(func(control.Status) bool { return true })
		for _, c := range s.Cards {
			for _, h := range c.Holders {
				if h.Namespace == namespace {
					count++
				}
			}
		}
		for _, w := range s.Queue {
			if w.Namespace == namespace {
				count++
			}
		}
	}
	return count
}

// booked adds the allocations that Nomad counts. It counts a stopped one too, until its node says that it has ended.
func (m team) booked(t *testing.T, namespace string) int {
	t.Helper()
	allocs, _, err := m.API.Allocations().List(&api.QueryOptions{Namespace: namespace, Filter: `ClientStatus == "pending" or ClientStatus == "running"`})
	must.NoError(t, err)
	return m.bookedOnNodes(t, namespace) + len(allocs)
}

func (m team) awaitNothingBooked(t *testing.T, namespace string) {
	t.Helper()
	eventually(t, func() error { return expect(m.booked(t, namespace) == 0, "%s still has something booked", namespace) })
}

// flakyLink leads to Nomad's API, and breaks each connection once it has carried so many bytes from there.
type flakyLink struct {
	net.Listener
	breaks atomic.Int64
}

func (m team) flakyLink(t *testing.T, bytes int64) *flakyLink {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	link := &flakyLink{Listener: listener}
	carry := func(user net.Conn) {
		defer func() { _ = user.Close() }()
		nomad, err := net.Dial("tcp", strings.TrimPrefix(m.Address, "https://"))
		if err != nil {
			return
		}
		go func() {
			_, _ = io.Copy(nomad, user)
			_ = nomad.Close()
		}()
		if _, err := io.CopyN(user, nomad, bytes); err == nil {
			link.breaks.Add(1)
		}
	}
	go func() {
		for user, err := listener.Accept(); err == nil; user, err = listener.Accept() {
			go carry(user)
		}
	}()
	return link
}
