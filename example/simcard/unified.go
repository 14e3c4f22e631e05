package simcard

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/size"
)

// A GB10's Total is its host's MemTotal. It needs a Host. A GH200 has memory of its own, and needs none.
var (
	GB10  = preset(Spec{Model: "NVIDIA GB10", Capability: [2]int{12, 1}, Total: 124610, Context: 473})
	GH200 = preset(Spec{Model: "NVIDIA GH200 480GB", Capability: [2]int{9, 0}, Total: 97871, Reserve: 504, Context: 516})
)

// A Host is a /proc/meminfo for a machine whose memory is one card's. It follows the card within about 5 ms, and takes no real memory.
type Host struct {
	total    size.MiB
	file     *os.File
	follower *exec.Cmd
	ended    chan error

	mu                    sync.Mutex
	card, programs, cache size.MiB
}

// NewHost also sets the fault UnifiedMemory. Clear it for a driver whose NVML does answer.
func (c *Card) NewHost() (_ *Host, err error) {
	c.Set(UnifiedMemory)
	h := &Host{total: c.Total, follower: c.Command("follow"), ended: make(chan error, 1)}
	output, err := h.follower.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if h.file, err = os.Create(filepath.Join(c.node.dir, "meminfo")); err != nil {
		return nil, err
	}
	if err := errors.Join(h.file.Chmod(0o644), h.Set(0, 0)); err != nil {
		return nil, errors.Join(err, h.file.Close())
	}
	h.follower.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	go func() {
		runtime.LockOSThread() // Pdeathsig fires when this thread ends
		err := h.follower.Start()
		if h.ended <- err; err == nil {
			h.ended <- h.follow(bufio.NewScanner(output))
		}
	}()
	if err := <-h.ended; err != nil {
		return nil, errors.Join(err, h.file.Close())
	}
	return h, nil
}

func (h *Host) follow(lines *bufio.Scanner) (err error) {
	for lines.Scan() && err == nil {
		h.mu.Lock()
		if _, err = fmt.Sscan(lines.Text(), (*int64)(&h.card)); err == nil {
			err = h.write()
		}
		h.mu.Unlock()
	}
	return err
}

// Set says what the host's programs use, the tasks' RAM included, and how much it would keep in its page cache.
func (h *Host) Set(programs, cache size.MiB) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.programs, h.cache = programs, cache
	return h.write()
}

// write keeps the file and its length, since it is mounted and read meanwhile. It needs h.mu.
func (h *Host) write() error {
	available := max(0, h.total-h.card-h.programs)
	cached := min(h.cache, available)
	const format = "MemTotal:       %9d kB\nMemFree:        %9d kB\nMemAvailable:   %9d kB\nBuffers:        %9d kB\nCached:         %9d kB\nSwapTotal:      %9[4]d kB\nSwapFree:       %9[4]d kB\n"
	_, err := h.file.WriteAt(fmt.Appendf(nil, format, int64(h.total<<10), int64((available-cached)<<10), int64(available<<10), 0, int64(cached<<10)), 0)
	return err
}

// Path is the file.
func (h *Host) Path() string { return h.file.Name() }

// Enter gives the calling thread a mount namespace in which /proc/meminfo is the Host's. The thread must be locked, and end so.
func (h *Host) Enter() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Mount("", "/proc", "", unix.MS_PRIVATE, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	return os.NewSyscallError("mount", unix.Mount(h.Path(), "/proc/meminfo", "", unix.MS_BIND, ""))
}

// Close stops following the card.
func (h *Host) Close() error {
	err := errors.Join(h.follower.Process.Kill(), <-h.ended)
	_ = h.follower.Wait() // it was killed
	return errors.Join(err, h.file.Close())
}
