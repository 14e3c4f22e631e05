// Package devagent runs real Nomad agents that reach nothing beyond loopback,
// for the tests, the demo and the benchmarks. One server takes any number of
// clients, and closing them leaves no process, mount or cgroup behind.
package devagent

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	pollInterval = 20 * time.Millisecond
	// stopTimeout is well past the 5 s that Nomad allows its own shutdown.
	stopTimeout = 30 * time.Second
)

// agent is one `nomad agent`, or one of Docker's daemons, which can be stopped and started again.
type agent struct {
	nomad string
	dir   string
	// tmp takes the plugins' sockets. It is not under dir, since a socket's
	// path holds only 108 bytes.
	tmp     string
	process *os.Process
	exited  chan struct{}

	dockerEndpoint, dockerHCL string
}

func newAgent(nomad, dir string) (*agent, error) {
	if dir == "" {
		return nil, errors.New("an agent needs a Dir of its own")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	// The mount table shows real paths.
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return nil, err
	}
	tmp, err := os.MkdirTemp("", "nomad")
	if err != nil {
		return nil, err
	}
	return &agent{nomad: nomad, dir: dir, tmp: tmp}, nil
}

// LogPath is the file that holds the output of the agent and its plugins,
// across restarts.
func (a *agent) LogPath() string { return filepath.Join(a.dir, "agent.log") }

// ConfigPath is the agent's HCL file. An edit takes effect at the next start.
func (a *agent) ConfigPath() string { return filepath.Join(a.dir, "agent.hcl") }

// DataDir is Nomad's data_dir.
func (a *agent) DataDir() string { return filepath.Join(a.dir, "data") }

// launch starts the process. If prepare is set, it runs first, on the thread
// whose namespaces the process inherits.
func (a *agent) launch(env []string, prepare func() error) error {
	cmd := exec.Command(a.nomad, "agent", "-config", a.ConfigPath())
	cmd.Env = slices.Concat(slices.DeleteFunc(os.Environ(), namesRealCluster), []string{"TMPDIR=" + a.tmp}, env)
	return a.spawn(cmd, prepare)
}

// spawn is launch for any command.
func (a *agent) spawn(cmd *exec.Cmd, prepare func() error) error {
	if a.running() {
		return errors.New("the agent is already running")
	}
	log, err := os.OpenFile(a.LogPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	cmd.Stdout, cmd.Stderr = log, log
	// In a group of its own, Ctrl-C reaches only the caller, who then closes in order.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}

	started, exited := make(chan error), make(chan struct{})
	go func() {
		// Pdeathsig fires when the parent thread ends, so keep it until the agent has.
		runtime.LockOSThread()
		defer close(exited)
		if prepare != nil {
			if err := prepare(); err != nil {
				started <- err
				return
			}
		}
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // The log says why it ended.
		}
	}()
	if err := <-started; err != nil {
		return fmt.Errorf("starting %s: %w", cmd.Path, err)
	}
	a.process, a.exited = cmd.Process, exited
	return nil
}

func namesRealCluster(variable string) bool {
	prefix, _, _ := strings.Cut(variable, "_")
	return prefix == "NOMAD" || prefix == "CONSUL" || prefix == "VAULT"
}

func (a *agent) running() bool {
	select {
	case <-a.exited:
		return false
	default:
		return a.process != nil
	}
}

// stop signals the agent alone, not its plugins, and waits for its end.
func (a *agent) stop(signal syscall.Signal) error {
	if !a.running() {
		return nil
	}
	if err := a.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	select {
	case <-a.exited:
		return nil
	case <-time.After(stopTimeout):
		err := a.process.Kill()
		<-a.exited
		return errors.Join(fmt.Errorf("the daemon outlived signal %q by %s and was killed", signal, stopTimeout), err)
	}
}

// await polls until check returns nil. It gives up, with the last reason, when
// the context or the agent ends.
func (a *agent) await(ctx context.Context, check func() error) error {
	var reason error
	for {
		err := check()
		if err == nil {
			return nil
		}
		if reason == nil || ctx.Err() == nil {
			reason = err
		}
		select {
		case <-a.exited:
			return fmt.Errorf("the daemon exited; %s", a.logTail())
		case <-ctx.Done():
			return fmt.Errorf("%w: %w; %s", ctx.Err(), reason, a.logTail())
		case <-time.After(pollInterval):
		}
	}
}

// startsLogged counts the starts that the agent has finished. Nomad serves HTTP well before that, but handles
// signals only just after it. An earlier SIGTERM would kill it, and the next agent would keep its plugins.
func (a *agent) startsLogged() int {
	log, _ := os.ReadFile(a.LogPath()) // there is none before the first start
	return strings.Count(string(log), "Nomad agent started!")
}

func (a *agent) logTail() string {
	log, err := os.ReadFile(a.LogPath())
	if err != nil {
		return err.Error()
	}
	lines := slices.DeleteFunc(strings.Split(strings.TrimSpace(string(log)), "\n"), func(line string) bool {
		return strings.Contains(line, "http: request complete") // Our own polling.
	})
	return a.LogPath() + " ends:\n" + strings.Join(lines[max(0, len(lines)-15):], "\n")
}

// Ports come from below Nomad's dynamic range and the kernel's ephemeral one,
// so that nothing takes a port while its agent restarts.
const firstPort, portCount = 10000, 10000

var (
	portOffset = rand.Int64N(portCount)
	portsTried atomic.Int64
)

func freePort() (int, error) {
	for range portCount {
		if port := int(firstPort + (portOffset+portsTried.Add(1))%portCount); isFree(port) {
			return port, nil
		}
	}
	return 0, errors.New("no port is free on 127.0.0.1; is the loopback interface up?")
}

func isFree(port int) bool {
	listener, err := net.Listen("tcp", loopback(port))
	return err == nil && listener.Close() == nil
}

func loopback(port int) string { return fmt.Sprintf("127.0.0.1:%d", port) }
