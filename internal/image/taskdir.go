package image

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// openInTaskDir opens a regular file under a folder that a task can write. It
// follows no symlink, not even one that os.Root would: that could lead into private/.
func openInTaskDir(taskDir, name string) (*os.File, error) {
	const flags = unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOCTTY
	notRegular := errors.New("the archive must be a regular file, with no symlink on the way to it: copy it into the task's local/ folder")

	fd, err := unix.Open(taskDir, flags|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, fmt.Errorf("open the task's folder: %w", err)
	}
	for part := range strings.SplitSeq(name, "/") {
		next, err := unix.Openat(fd, part, flags|unix.O_NOFOLLOW, 0)
		_ = unix.Close(fd)
		switch {
		case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
			return nil, fail(ErrNotFound, "the archive was not found in the task's folder: check the path, and set `archive = false` in the options of the artifact that fetches it")
		case errors.Is(err, unix.ELOOP), errors.Is(err, unix.ENXIO):
			return nil, notRegular
		case err != nil:
			return nil, fmt.Errorf("open the archive: %w", err)
		}
		fd = next
	}
	file := os.NewFile(uintptr(fd), name)
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, notRegular
	}
	return file, nil
}
