package sandbox

import (
	"sync"
	"time"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"
)

// children collects every child of the supervisor, not just those that it
// started. A task can hand it more, with CLONE_PARENT or PTRACE_TRACEME, and
// one zombie would keep the pid namespace, and so the share, for ever.
type children struct {
	// mu is held during a start, when libcontainer waits for helpers of its own.
	mu      sync.Mutex
	awaited map[int]chan<- *Exit
	gone    chan struct{}
}

// child is a process in the container.
type child struct {
	pid  int
	exit <-chan *Exit
}

// collectChildren runs until the last one, which has this pid, has ended.
func collectChildren(last int) *children {
	c := &children{awaited: map[int]chan<- *Exit{}, gone: make(chan struct{})}
	go func() {
		defer close(c.gone)
		for c.collect() != last {
		}
	}()
	return c
}

// collect waits for news of a child, and returns its pid if it has ended.
func (c *children) collect() int {
	_ = unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT|unix.WALL, nil) // if interrupted, there is no news
	c.mu.Lock()
	defer c.mu.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
	if err != nil || pid == 0 || status.Stopped() {
		return 0
	}
	if awaiting := c.awaited[pid]; awaiting != nil {
		delete(c.awaited, pid)
		awaiting <- exitOf(status)
	}
	return pid
}

func exitOf(status unix.WaitStatus) *Exit {
	if status.Signaled() {
		return &Exit{At: time.Now(), Code: 128 + int(status.Signal()), Signal: int(status.Signal())}
	}
	return &Exit{At: time.Now(), Code: status.ExitStatus()}
}

// start takes a container's Start or Run.
func (c *children) start(launch func(*libcontainer.Process) error, p *libcontainer.Process) (child, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := launch(p); err != nil {
		return child{}, err
	}
	pid, err := p.Pid()
	if err != nil {
		return child{}, err
	}
	exit := make(chan *Exit, 1)
	c.awaited[pid] = exit
	return child{pid, exit}, nil
}

// killGroup kills a child's process group, unless the child has ended and its pid may be another's.
func (c *children) killGroup(leader child) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.awaited[leader.pid] != nil {
		_ = unix.Kill(-leader.pid, unix.SIGKILL) // it leads a session, so the group exists
	}
}
