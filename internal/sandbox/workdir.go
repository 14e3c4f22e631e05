package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"
)

// libcontainer enters the working directory as root, before it becomes the task's user. A job could so
// start in an open folder inside someone's closed home. Therefore each process gets only a folder that its user can reach.
// A task with a user namespace needs no check, as the root there has rights only to the job's own files.

// workDirFD is the descriptor by which an exec gets its working directory, so that the task cannot swap the folder after the check.
const workDirFD = 3

// openWorkDir needs the container's root.
func (a *attempt) openWorkDir() (*os.File, error) {
	var (
		fd   int
		err  error
		how  = &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
		done = make(chan struct{})
	)
	open := func() {
		// The kernel says EAGAIN if a rename anywhere on the host meets a ".." in a link.
		for err = unix.EAGAIN; errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR); {
			fd, err = unix.Openat2(int(a.root.Fd()), a.WorkDir, how)
		}
	}
	go func() {
		defer close(done)
		runtime.LockOSThread() // the ids are this thread's, which ends with the goroutine
		if err = cmp.Or(unix.Setgroups(a.User.Groups), unix.Setfsgid(a.User.GID), unix.Setfsuid(a.User.UID)); err == nil {
			open()
		}
	}()
	<-done
	if refusal := err; errors.Is(err, unix.EACCES) && a.Image != "" {
		// An image's own folders, such as /root/app, are no secret from its task.
		how.Resolve |= unix.RESOLVE_NO_XDEV
		if open(); err != nil {
			err = refusal
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the task's user cannot enter the working directory %q (%w): change work_dir, or set `user` to an account that may", a.WorkDir, err)
	}
	return os.NewFile(uintptr(fd), a.WorkDir), nil
}

// giveWorkDir is for an exec. The caller closes the process's ExtraFiles.
func (a *attempt) giveWorkDir(p *libcontainer.Process) error {
	if a.User.Inside != nil {
		return nil
	}
	dir, err := a.openWorkDir()
	if err == nil {
		p.ExtraFiles, p.Cwd = []*os.File{dir}, fmt.Sprint("/proc/self/fd/", workDirFD)
	}
	return err
}

// checkWorkDir is for the main process, which has entered its working directory and has yet to run.
func (a *attempt) checkWorkDir() error {
	if a.User.Inside != nil {
		return nil
	}
	dir, err := a.openWorkDir()
	if err != nil {
		return err
	}
	defer closeAll(dir)
	allowed, _ := dir.Stat()
	if entered, _ := os.Stat(fmt.Sprintf("/proc/%d/cwd", a.mainChild.pid)); !os.SameFile(allowed, entered) {
		return fmt.Errorf("the working directory %q was replaced as the task started: run it again", a.WorkDir)
	}
	return nil
}
