package sandbox

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

var shells = []string{"sh", "bash", "dash", "ash", "busybox", "zsh", "ksh", "mksh"}

// process is one of an attempt's processes, as it was when it was read.
type process struct {
	pid, parent int
	// pidfd keeps a signal from reaching another process that has got the pid.
	pidfd int
	shell bool
	// background is true if a shell started the process with "&".
	background bool
	// handled are the signals that the process catches or blocks.
	handled, ignored signalSet
	// streams are what its stdin, stdout and stderr lead to.
	streams [3]string

	// filter is true if the process reads the output of one that saves its work, as tee does.
	filter bool
	// commands are the children to which the signal must find its way.
	commands []*process
	// paused is true from our SIGSTOP to our SIGCONT.
	paused bool
}

type signalSet uint64

func (s signalSet) has(signal syscall.Signal) bool { return s>>uint(signal-1)&1 != 0 }

// openProcess fails if the process has ended. The caller closes the pidfd.
func openProcess(pid int) (*process, error) {
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, err
	}
	p := &process{pid: pid, pidfd: pidfd}
	p.parent, _ = strconv.Atoi(p.status("PPid"))
	p.handled, p.ignored = p.signals("SigCgt"), p.signals("SigIgn")
	program, _ := os.Readlink(p.file("exe"))
	p.shell = slices.Contains(shells, path.Base(program))
	if !p.shell {
		p.handled |= p.signals("SigBlk") // as for signalfd; a shell blocks all signals while it forks
	}
	for fd := range p.streams {
		p.streams[fd], _ = os.Readlink(p.file(fmt.Sprint("fd/", fd)))
	}
	// A shell starts a background command with SIGQUIT ignored, and with /dev/null opened read-only as stdin. The command
	// may change either. The task's own stdin is open for writing too, and bash always ignores SIGQUIT.
	stdin, err := os.Lstat(p.file("fd/0"))
	p.background = err == nil && p.streams[0] == os.DevNull && stdin.Mode()&0o200 == 0 || !p.shell && p.ignored.has(unix.SIGQUIT)
	return p, nil
}

func (p *process) file(name string) string { return fmt.Sprintf("/proc/%d/%s", p.pid, name) }

// status reads one field of the process's status now. The field is empty once the process is gone.
func (p *process) status(field string) string {
	text, _ := os.ReadFile(p.file("status"))
	_, rest, _ := strings.Cut(string(text), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

func (p *process) signals(field string) signalSet {
	set, _ := strconv.ParseUint(p.status(field), 16, 64)
	return signalSet(set)
}

func (p *process) send(signal syscall.Signal) {
	_ = unix.PidfdSendSignal(p.pidfd, signal, nil, 0) // it may just have ended
}

// endsWithin is also true of a process that its parent has yet to collect.
func (p *process) endsWithin(limit time.Duration) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.pidfd), Events: unix.POLLIN}}, int(limit.Milliseconds()))
	return ready > 0
}

func (p *process) wait() {
	for !p.endsWithin(time.Minute) {
	}
}

// endsOr reports whether the process ends, or the condition comes true, within a second.
func (p *process) endsOr(condition func() bool) bool {
	for deadline := time.Now().Add(time.Second); time.Now().Before(deadline); {
		if condition() || p.endsWithin(2*time.Millisecond) {
			return true
		}
	}
	return false
}

// pause returns once the process has stopped. Until resume, its signals stay pending, and two of a kind count as one.
func (p *process) pause() {
	p.paused = true
	p.send(unix.SIGSTOP)
	p.endsOr(func() bool { return strings.HasPrefix(p.status("State"), "T") })
}

func (p *process) resume() {
	if p.paused {
		p.paused = false
		p.send(unix.SIGCONT)
	}
}
