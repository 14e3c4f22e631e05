package sandbox

import (
	"bytes"
	"cmp"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/oomtext"
)

const (
	// pipeSize lets the task, the relay and Nomad's collector each work in long runs.
	pipeSize = 1 << 20
	// drainTimeout ends the wait for a dead collector, or for a pipe that the task gave away.
	drainTimeout = 30 * time.Second
	// keptStart has room for libcontainer's line about a program with a long path.
	keptStart = 1024
	// keptEnd has room for the last lines of a traceback.
	keptEnd = 2048
)

// relay copies one of a task's streams to Nomad's log FIFO, and notes GPU errors in it.
type relay struct {
	from, to *os.File
	done     chan struct{}
	latest   *latestError
	// These may be read after drain. first is the start of the stream, and last its end.
	errors      []oomtext.Sighting
	first, last []byte
	lines       int
	// bytes includes the notice.
	bytes int64
}

// startRelay returns the pipe for the task to write to. The notice goes to the log first.
func startRelay(log *os.File, notice string, patterns []string, latest *latestError) (*relay, *os.File, error) {
	// Fd would make a file from os.Pipe blocking, and so deaf to deadlines.
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe2", err)
	}
	_ = unix.SetNonblock(ends[0], true) // cannot fail on an open pipe
	from, pipe := os.NewFile(uintptr(ends[0]), "relay"), os.NewFile(uintptr(ends[1]), "output")
	growPipe(pipe)
	_ = pipe.Chmod(0o666) // so that /dev/stdout opens for any user that the task becomes
	r := &relay{from: from, to: log, done: make(chan struct{}), latest: latest}
	go r.copy(notice, oomtext.New(patterns))
	return r, pipe, nil
}

func growPipe(f *os.File) {
	_, _ = unix.FcntlInt(f.Fd(), unix.F_SETPIPE_SZ, pipeSize) // a small pipe is only slower
}

func (r *relay) copy(notice string, scanner *oomtext.Scanner) {
	defer close(r.done)
	if notice != "" {
		_, _ = r.to.WriteString(notice + "\n") // fails only past drainTimeout
		r.bytes = int64(len(notice) + 1)
	}
	buffer := make([]byte, 256<<10)
	for {
		teed := r.tee(len(buffer))
		n, err := r.from.Read(buffer[:cmp.Or(teed, len(buffer))])
		if err != nil {
			return
		}
		r.first = append(r.first, buffer[:min(n, keptStart-len(r.first))]...)
		r.lines += bytes.Count(buffer[:n], []byte{'\n'})
		r.bytes += int64(n)
		fresh := buffer[max(0, n-keptEnd):n]
		r.last = append(slices.Delete(r.last, 0, max(0, len(r.last)+len(fresh)-keptEnd)), fresh...)
		found := scanner.Scan(buffer[:n])
		if found {
			r.errors = withSighting(r.errors, time.Now())
		}
		// The size can come later than the text.
		if last := len(r.errors) - 1; found || last >= 0 && r.errors[last].Asked != scanner.Asked() {
			r.errors[last].Asked = scanner.Asked()
			r.latest.set(r.errors[last])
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
