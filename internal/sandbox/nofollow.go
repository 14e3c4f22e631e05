package sandbox

import (
	"errors"
	"fmt"
	"io"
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

// startOf reads the first bytes of a file that was opened with O_PATH. It
// gives nil for anything but a regular file, as opening a FIFO or a device can block.
func startOf(f *os.File, most int64) []byte {
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	opened, err := os.Open(pinned(f))
	if err != nil {
		return nil
	}
	defer closeAll(opened)
	start, _ := io.ReadAll(io.LimitReader(opened, most)) // what could be read will do
	return start
}

// openFIFO opens for reading too: then it never blocks, and output waits in
// the FIFO while Nomad restarts its collector.
func openFIFO(allocDir, path string) (*os.File, error) {
	if path == os.DevNull { // the job has disabled its logs
		return os.OpenFile(path, os.O_WRONLY, 0)
	}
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

// makeInside makes each folder on this path that is missing, for the user.
func (u User) makeInside(allocDir, path string) error {
	found, err := openInside(allocDir, path, unix.O_PATH)
	if !errors.Is(err, fs.ErrNotExist) {
		closeAll(found)
		return err
	}
	if err := u.makeInside(allocDir, filepath.Dir(path)); err != nil {
		return err
	}
	parent, err := openInside(allocDir, filepath.Dir(path), unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer closeAll(parent)
	if err := unix.Mkdirat(int(parent.Fd()), filepath.Base(path), 0o755); err != nil {
		return &fs.PathError{Op: "mkdir", Path: path, Err: err}
	}
	return unix.Fchownat(int(parent.Fd()), filepath.Base(path), u.UID, u.GID, unix.AT_SYMLINK_NOFOLLOW)
}

// maxDepth bounds the folders that a walk has open.
const maxDepth = 256

var errTooDeep = fmt.Errorf("folders are nested more than %d deep", maxDepth)

// entry is a file that a walk has found.
type entry struct {
	unix.Stat_t
	// path is relative to the allocation's folder.
	path string
	dir  *os.File
}

func (e *entry) is(kind uint32) bool { return e.Mode&unix.S_IFMT == kind }

// open fails if the name has come to stand for another file.
func (e *entry) open() (*os.File, error) {
	fd, err := unix.Openat(int(e.dir.Fd()), filepath.Base(e.path), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), e.path)
	var now unix.Stat_t
	if err := unix.Fstat(fd, &now); err != nil || now.Ino != e.Ino || now.Dev != e.Dev || now.Mode != e.Mode {
		closeAll(f)
		return nil, fs.ErrNotExist
	}
	return f, nil
}

// walk visits a path in the allocation and all below it, but for Nomad's logs. It follows
// no symlink, and passes over what a task removes meanwhile. visit may return fs.SkipDir.
func walk(allocDir, path string, visit func(*entry) error) error {
	dir, err := openInside(allocDir, filepath.Dir(path), unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer closeAll(dir)
	return walkFrom(&entry{path: path, dir: dir}, 0, visit)
}

func walkFrom(e *entry, depth int, visit func(*entry) error) error {
	name := filepath.Base(e.path)
	if e.path == logsFolder || unix.Fstatat(int(e.dir.Fd()), name, &e.Stat_t, unix.AT_SYMLINK_NOFOLLOW) != nil {
		return nil //nolint:nilerr // it is gone
	}
	switch err := visit(e); {
	case errors.Is(err, fs.SkipDir), err == nil && !e.is(unix.S_IFDIR):
		return nil
	case err != nil:
		return err
	case depth == maxDepth:
		return errTooDeep
	}
	fd, err := unix.Openat(int(e.dir.Fd()), name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil //nolint:nilerr // it is gone, or no folder any more
	}
	dir := os.NewFile(uintptr(fd), e.path)
	defer closeAll(dir)
	for {
		names, end := dir.Readdirnames(1024)
		for _, name := range names {
			if err := walkFrom(&entry{path: e.path + "/" + name, dir: dir}, depth+1, visit); err != nil {
				return err
			}
		}
		if end != nil {
			return nil //nolint:nilerr // the last name, or the folder is gone
		}
	}
}
