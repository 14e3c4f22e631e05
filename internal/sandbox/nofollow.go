package sandbox

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// openInside opens a path in an allocation's folder. Tasks can write there, so
// it refuses a symlink anywhere on the way, even one that stays inside.
func openInside(allocDir, path string, flags int) (*os.File, error) {
	top, err := os.Open(allocDir)
	if err != nil {
		return nil, err
	}
	defer closeAll(top)
	fd, err := unix.Openat2(int(top.Fd()), path, &unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return nil, &fs.PathError{Op: "open without following symlinks", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// pinned names the very file that was opened, whatever has happened to its path.
func pinned(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

// openFIFO opens for reading too: then it never blocks, and output waits in
// the FIFO while Nomad restarts its collector.
func openFIFO(allocDir, path string) (*os.File, error) {
	inside, err := filepath.Rel(allocDir, path)
	if err != nil {
		return nil, err
	}
	f, err := openInside(allocDir, inside, unix.O_RDWR)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
		closeAll(f)
		return nil, fmt.Errorf("%s is not Nomad's log FIFO", inside)
	}
	growPipe(f)
	return f, nil
}
