package sandbox

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// GuardName is the argv[0] under which the program must act as the guard.
const GuardName = "gpushare-guard"

// prepareEvery is how often a guard that is not ready tries again.
const prepareEvery = 2 * time.Second

// Guard is the driver's end of the process that watches the cards when the driver is gone.
// Only the holder of state_dir may use one, and it is not safe for concurrent use.
type Guard struct {
	stateDir string
	// stdin closes when the driver dies, which tells the guard to begin. It is nil while there is no guard.
	stdin io.Closer
	ended chan struct{}
	// unready is the guard's last word on why it could not watch, or "".
	unready atomic.Value
}

// GuardOf returns the guard of this state_dir, which need not be running.
func GuardOf(stateDir string) *Guard { return &Guard{stateDir: stateDir} }

// cgroup keeps the guard out of the agent's, and lets the next driver find it.
// It is named after the folder itself, which a new config may reach by another path.
func (g *Guard) cgroup() (Cgroup, error) {
	var dir unix.Stat_t
	err := unix.Stat(g.stateDir, &dir)
	return Cgroup{Path: fmt.Sprintf("/gpushare-guard-%x.%x", dir.Dev, dir.Ino)}, os.NewSyscallError("stat", err)
}

// Keep starts a guard with this config, unless one of this driver's is running. It fails for one that is not ready.
func (g *Guard) Keep(config any) error {
	if g.stdin != nil {
		select {
		case <-g.ended:
		default:
			if cause, _ := g.unready.Load().(string); cause != "" {
				return errors.New(cause)
			}
			return nil
		}
	}
	return g.start(config)
}

func (g *Guard) start(config any) error {
	cgroup, err := g.cgroup()
	if err != nil {
		return err
	}
	// Not its standard output, as a write to that would end it once the driver is gone.
	hear, say, err := os.Pipe()
	if err != nil {
		return err
	}
	defer closeAll(say)
	child := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{GuardName}, Dir: "/", ExtraFiles: []*os.File{say}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	stdin, err := child.StdinPipe()
	if err == nil {
		err = child.Start()
	}
	if err != nil {
		closeAll(hear)
		return err
	}
	ended := make(chan struct{})
	g.stdin, g.ended = stdin, ended
	g.unready.Store("")
	go func() {
		defer close(ended)
		defer closeAll(hear)
		for lines := bufio.NewScanner(hear); lines.Scan(); {
			g.unready.Store(lines.Text())
		}
		_ = child.Wait() // the next Keep starts another
	}()
	// It does nothing without its config, so a guard that acts is always in the cgroup, where Dismiss finds it.
	if err = cgroup.add(child.Process.Pid); err == nil {
		err = json.NewEncoder(stdin).Encode(config)
	}
	if err != nil {
		return errors.Join(err, child.Process.Kill())
	}
	return nil
}

// Dismiss kills the guard, also one that an earlier driver left, and reports
// whether there was one. SIGKILL is safe, as the guard saves each decision before it acts.
func (g *Guard) Dismiss() (found bool, err error) {
	cgroup, err := g.cgroup()
	if err != nil {
		return false, err
	}
	pids, _ := cgroup.Pids() // Remove fails in the same way
	err = cgroup.Remove()
	if g.stdin != nil && err == nil {
		<-g.ended
	}
	g.stdin = nil
	return len(pids) > 0, err
}

// AwaitDriversEnd is the guard's side. It reads the config, and returns when the driver is gone.
// Meanwhile it calls what open returns until that succeeds, and tells the driver of each failure.
func AwaitDriversEnd(config any, open func() (prepare func() error)) error {
	_ = os.WriteFile("/proc/self/comm", []byte(GuardName), 0) // only a label for ps
	if err := json.NewDecoder(os.Stdin).Decode(config); err != nil {
		return fmt.Errorf("only the driver starts a guard: %w", err)
	}
	unix.CloseOnExec(3)
	go func(prepare func() error, driver io.Writer) {
		for err := prepare(); err != nil; err = prepare() {
			_, _ = fmt.Fprintln(driver, err) // the driver may be gone
			time.Sleep(prepareEvery)
		}
		_, _ = fmt.Fprintln(driver)
	}(open(), os.NewFile(3, "driver"))
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}
