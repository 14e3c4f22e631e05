package sandbox

/*
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

// This runs before the Go runtime, so a reaper has one thread and no heap.
__attribute__((constructor)) static void reap(void) {
	char byte;
	if (getpid() != 1 || !getenv("GPUSHARE_REAPER"))
		return;
	// The kernel then reaps orphans by itself.
	signal(SIGCHLD, SIG_IGN);
	// Standard input ends when the supervisor dies.
	while (read(0, &byte, 1) < 0 && errno == EINTR) {
	}
	_exit(0);
}
*/
import "C"

import (
	"fmt"
	"os/exec"
	"syscall"
)

// reaper is pid 1 of an attempt's pid namespace, which the container joins. It
// stays outside the container's filesystem, so it works for any image, and the
// main process is an ordinary one, with default signal actions and a true exit
// status. When the reaper dies, the kernel kills everything in the namespace.
type reaper struct{ cmd *exec.Cmd }

func startReaper() (*reaper, error) {
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"gpushare-reaper"}, Env: []string{"GPUSHARE_REAPER=1"}, Dir: "/",
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID},
	}
	// cmd holds the pipe open until Wait.
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &reaper{cmd}, nil
}

func (r *reaper) namespace() string { return fmt.Sprintf("/proc/%d/ns/pid", r.cmd.Process.Pid) }

func (r *reaper) kill() { _ = r.cmd.Process.Kill() }

// wait returns when the namespace is empty.
func (r *reaper) wait() { _ = r.cmd.Wait() }
