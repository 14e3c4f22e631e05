package sandbox

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/statefile"
)

// SupervisorName is the argv[0] under which the program must call Main.
const SupervisorName = "gpushare-supervisor"

const (
	// callTimeout only keeps a frozen supervisor from hanging the driver for ever.
	callTimeout = time.Minute
	// redialEvery and redialFor cover a passing lack of file descriptors or of room in the socket's backlog.
	redialEvery, redialFor = 100 * time.Millisecond, 5 * time.Second
	// watchEvery and watchBurst pace the dials to a supervisor that keeps hanging up.
	watchEvery, watchBurst = time.Second, 5
)

// ErrNoAnswer leaves it open whether the supervisor has acted on a request, or still will.
var ErrNoAnswer = errors.New("the task's supervisor did not answer")

// errGone is the one error that shows that a supervisor has ended.
var errGone = errors.New("it has ended")

// Supervisor is the driver's end of one task's supervisor.
type Supervisor struct {
	dir string
	// child is nil for a supervisor that an earlier driver started.
	child *exec.Cmd
}

// Task is what a supervisor is told when it starts.
type Task struct {
	AllocDir, Name string
	// Stdout and Stderr are Nomad's log FIFOs, inside AllocDir.
	Stdout, Stderr string
	Memo           json.RawMessage
}

// Attach returns the supervisor that has, or will have, this folder.
func Attach(dir string) *Supervisor { return &Supervisor{dir: dir} }

// supervisorCgroup keeps a supervisor out of the agent's, which systemd kills as a whole.
func supervisorCgroup(dir string) Cgroup {
	return Cgroup{Path: "/gpushare-supervisor-" + filepath.Base(dir)}
}

// Start launches the supervisor. Requests queue up until it is ready for them.
func (s *Supervisor) Start(task Task) error {
	// Made now, since the disk may be full or read-only by the time that an attempt starts.
	if err := os.Mkdir(filepath.Join(s.dir, runName), 0o700); err != nil {
		return err
	}
	listener, err := statefile.Listen("unix", s.dir, socketName, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	socket, err := listener.File()
	if err != nil {
		return err
	}
	defer closeAll(socket)
	stdout, err := openFIFO(task.AllocDir, task.Stdout)
	if err != nil {
		return err
	}
	defer closeAll(stdout)
	stderr, err := openFIFO(task.AllocDir, task.Stderr)
	if err != nil {
		return err
	}
	defer closeAll(stderr)
	log, err := os.Create(filepath.Join(s.dir, logName))
	if err != nil {
		return err
	}
	defer closeAll(log)

	child := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{SupervisorName, s.dir}, Dir: "/",
		// It mostly sleeps, and each processor costs memory.
		Env:         []string{"GOMAXPROCS=1"},
		Stderr:      log,
		ExtraFiles:  []*os.File{socket, stdout, stderr},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	brief, err := child.StdinPipe()
	if err != nil {
		return err
	}
	if err := child.Start(); err != nil {
		return err
	}
	s.child = child
	// The driver moves the supervisor, because finding cgroup v1's folders means reading every task's mounts, once for each process.
	// The supervisor waits for its brief meanwhile, and exits if none comes. Once this has returned, it needs no driver.
	defer func() { _ = brief.Close() }()
	if err := supervisorCgroup(s.dir).add(child.Process.Pid); err != nil {
		return fmt.Errorf("joining its cgroup: %w", err)
	}
	return json.NewEncoder(brief).Encode(task)
}

// gone reports whether the supervisor has ended, given the error of a dial.
// A dial can also fail for a reason of the driver's or the disk's.
func (s *Supervisor) gone(dialErr error) bool {
	if errors.Is(dialErr, syscall.ECONNREFUSED) {
		return true
	}
	pids, err := supervisorCgroup(s.dir).Pids()
	return err == nil && len(pids) == 0
}

// redial dials until the supervisor answers or is gone, or the context ends.
func (s *Supervisor) redial(ctx context.Context) (*net.UnixConn, error) {
	for {
		conn, err := statefile.Dial(s.dir, socketName)
		if err == nil {
			return conn, nil
		}
		if s.gone(err) {
			return nil, fmt.Errorf("%w: %w", errGone, err)
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("it is running, but its socket cannot be reached: %w", err)
		case <-time.After(redialEvery):
		}
	}
}

func (s *Supervisor) send(ctx context.Context, r request, files ...*os.File) (*net.UnixConn, error) {
	ctx, cancel := context.WithTimeout(ctx, redialFor)
	defer cancel()
	conn, err := s.redial(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	if err := errors.Join(conn.SetDeadline(time.Now().Add(callTimeout)), writeRequest(conn, r, files)); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	return conn, nil
}

func (s *Supervisor) call(r request) error {
	conn, err := s.send(context.Background(), r)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	var answer reply
	if err := json.NewDecoder(conn).Decode(&answer); err != nil {
		return fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	return answer.err()
}

// Status asks once, and reports whether the supervisor answered in time.
func (s *Supervisor) Status(within time.Duration) (status Status, answered bool) {
	ctx, cancel := context.WithTimeout(context.Background(), within)
	defer cancel()
	_ = s.follow(ctx, func(first Status) {
		status, answered = first, true
		cancel()
	})
	return status, answered
}

// Watch sends the status now and at each change. The channel closes when the
// supervisor is gone, or the context ends.
func (s *Supervisor) Watch(ctx context.Context) <-chan Status {
	updates := make(chan Status)
	deliver := func(status Status) {
		select {
		case updates <- status:
		case <-ctx.Done():
		}
	}
	go func() {
		defer close(updates)
		for pace := rate.NewLimiter(rate.Every(watchEvery), watchBurst); pace.Wait(ctx) == nil; {
			if errors.Is(s.follow(ctx, deliver), errGone) {
				return
			}
			// The attempt runs on while its supervisor cannot be followed, and the supervisor writes the exit down.
			if last, err := s.LastStatus(); err == nil && last.Exit != nil {
				deliver(last)
			}
		}
	}()
	return updates
}

// follow passes on the statuses that one connection brings. It fails only if there is no connection to be had.
func (s *Supervisor) follow(ctx context.Context, deliver func(Status)) error {
	conn, err := s.send(ctx, request{Op: opWatch})
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Time{}) // fails only once closed
	for stream := json.NewDecoder(conn); ; {
		var status Status
		// A refusal, as of another protocol, decodes as an empty status.
		if stream.Decode(&status) != nil || status.Protocol == 0 {
			return nil
		}
		deliver(status)
	}
}

// LastStatus is what a supervisor that is gone had written down, without the memo.
func (s *Supervisor) LastStatus() (Status, error) {
	return statefile.Read[Status](filepath.Join(s.dir, statusName))
}

// LastWords is the first line that a supervisor printed, which it does only when it fails.
func (s *Supervisor) LastWords() string {
	text, _ := os.ReadFile(filepath.Join(s.dir, logName))
	line, _, _ := bytes.Cut(text, []byte("\n"))
	return string(line)
}

// Remember stores a memo in the supervisor's memory, where a full disk or a
// damaged file cannot reach it.
func (s *Supervisor) Remember(memo json.RawMessage) error {
	return s.call(request{Op: opRemember, Memo: memo})
}

// Launch starts an attempt, unless that attempt has been launched before. A
// failure to start shows as the attempt's Exit.
func (s *Supervisor) Launch(l Launch) error { return s.call(request{Op: opLaunch, Launch: &l}) }

// Signal signals the main process of the running attempt, if there is one.
func (s *Supervisor) Signal(signal syscall.Signal) error {
	return s.call(request{Op: opSignal, Signal: signal})
}

// Stop sends a stop's signal to the running attempt, if there is one. The caller kills an attempt that outlasts its timeout.
func (s *Supervisor) Stop(signal syscall.Signal) error {
	return s.call(request{Op: opSignal, Signal: signal, Stop: true})
}

// AttendLimiter is limiter.Attend for the running attempt. It returns at once if there is none.
func (s *Supervisor) AttendLimiter(ctx context.Context, driver limiter.Driver) {
	if conn, err := s.send(ctx, request{Op: opLimiter}); err == nil {
		_ = conn.SetDeadline(time.Time{}) // fails only once closed
		limiter.Attend(ctx, conn, driver)
	}
}

// CloseLogs tells Nomad's log collector that no more output will come.
func (s *Supervisor) CloseLogs() error { return s.call(request{Op: opCloseLogs}) }

// Kill ends the supervisor, and with it any attempt. Its folder stays.
func (s *Supervisor) Kill() error {
	if s.child != nil {
		_ = s.child.Process.Kill() // it may not be in its cgroup yet, or be gone
	}
	return supervisorCgroup(s.dir).Kill()
}

// Remove kills the supervisor, and deletes its cgroup and its folder.
func (s *Supervisor) Remove() error {
	if s.child != nil {
		_ = s.child.Process.Kill()
		_ = s.child.Wait()
	}
	if err := supervisorCgroup(s.dir).Remove(); err != nil {
		return err
	}
	return os.RemoveAll(s.dir)
}
