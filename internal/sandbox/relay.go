package sandbox

import (
	"cmp"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/oomtext"
)

const (
	// pipeSize lets the task, the relay and Nomad's collector each work in long runs.
	pipeSize = 1 << 20
	// drainTimeout ends the wait for a dead collector, or for a pipe that the task gave away.
	drainTimeout = 30 * time.Second
)

// relay copies one of a task's streams to Nomad's log FIFO, and notes GPU errors in it.
type relay struct {
	from, to *os.File
	done     chan struct{}
	// errorAt may be read after drain.
	errorAt time.Time
}

// startRelay returns the pipe for the task to write to.
func startRelay(log *os.File, patterns []string) (*relay, *os.File, error) {
	// Fd would make a file from os.Pipe blocking, and so deaf to deadlines.
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe2", err)
	}
	_ = unix.SetNonblock(ends[0], true) // cannot fail on an open pipe
	from, pipe := os.NewFile(uintptr(ends[0]), "relay"), os.NewFile(uintptr(ends[1]), "output")
	growPipe(pipe)
	r := &relay{from: from, to: log, done: make(chan struct{})}
	go r.copy(oomtext.New(patterns))
	return r, pipe, nil
}

func growPipe(f *os.File) {
	_, _ = unix.FcntlInt(f.Fd(), unix.F_SETPIPE_SZ, pipeSize) // a small pipe is only slower
}

func (r *relay) copy(scanner *oomtext.Scanner) {
	defer close(r.done)
	buffer := make([]byte, 256<<10)
	for {
		teed := r.tee(len(buffer))
		n, err := r.from.Read(buffer[:cmp.Or(teed, len(buffer))])
		if err != nil {
			return
		}
		if scanner.Scan(buffer[:n]) {
			r.errorAt = time.Now()
		}
		if teed == 0 {
			_, _ = r.to.Write(buffer[:n]) // fails only past drainTimeout
		}
	}
}

// tee passes on output that is already waiting, with no copy, and leaves it to
// be read. It returns 0 where it would have to wait for the task or the collector.
func (r *relay) tee(limit int) int {
	n, _ := unix.Tee(int(r.from.Fd()), int(r.to.Fd()), limit, unix.SPLICE_F_NONBLOCK)
	return max(int(n), 0)
}

// drain waits for the last of a dead task's output.
func (r *relay) drain() {
	deadline := time.Now().Add(drainTimeout)
	_, _ = r.from.SetDeadline(deadline), r.to.SetDeadline(deadline)
	<-r.done
	_, _ = r.from.Close(), r.to.SetDeadline(time.Time{})
}
