package sandbox

import (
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
	from, pipe, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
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
		n, err := r.from.Read(buffer)
		if err != nil {
			return
		}
		if scanner.Scan(buffer[:n]) {
			r.errorAt = time.Now()
		}
		_, _ = r.to.Write(buffer[:n]) // fails only past drainTimeout
	}
}

// drain waits for the last of a dead task's output.
func (r *relay) drain() {
	deadline := time.Now().Add(drainTimeout)
	_, _ = r.from.SetDeadline(deadline), r.to.SetDeadline(deadline)
	<-r.done
	_, _ = r.from.Close(), r.to.SetDeadline(time.Time{})
}
