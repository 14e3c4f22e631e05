package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/model"
)

const (
	// taskAPISocket leads to Nomad's whole API, if ACLs are off.
	taskAPISocket = "secrets/api.sock"
)

// HideTaskAPI puts an empty file in the place of Nomad's socket, and mounts the
// file on itself. A restarted agent makes the socket anew, but cannot remove what
// is a mount point on the host. The container needs TaskAPICover for the same reason.
func HideTaskAPI(allocDir, task string) error {
	taskDir, err := os.OpenRoot(filepath.Join(allocDir, task))
	if err != nil {
		return err
	}
	defer func() { _ = taskDir.Close() }()
	if !TaskAPIWasHidden(taskDir.Name()) {
		if err := taskDir.WriteFile(model.HiddenMark, nil, 0o400); err != nil {
			return err
		}
	}
	if err := taskDir.RemoveAll(taskAPISocket); errors.Is(err, syscall.EBUSY) {
		return nil // the mount is there already
	} else if err != nil {
		return err
	}
	empty, err := taskDir.OpenFile(taskAPISocket, os.O_CREATE|os.O_EXCL, 0)
	if err != nil {
		return err
	}
	defer closeAll(empty)
	return os.NewSyscallError("mount", unix.Mount(pinned(empty), pinned(empty), "", unix.MS_BIND, ""))
}

// TaskAPICover keeps the task from deleting the empty file, which would take the host's mount with it.
func TaskAPICover(taskDir string) Mount {
	return Mount{Source: filepath.Join(taskDir, model.HiddenMark), Target: "/" + taskAPISocket, ReadOnly: true}
}

// TaskAPIWasHidden reports whether any start of the task in this folder has had the socket hidden.
func TaskAPIWasHidden(taskDir string) bool {
	_, err := os.Lstat(filepath.Join(taskDir, model.HiddenMark))
	return !errors.Is(err, fs.ErrNotExist)
}

// UnmountTaskAPI undoes HideTaskAPI's mount, if there is one. Until then Nomad cannot delete the task's folder.
func UnmountTaskAPI(taskDir string) {
	_ = unix.Unmount(filepath.Join(taskDir, taskAPISocket), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
}

// ReadSecret returns the start of a regular file in the task's secrets folder, or nothing.
func ReadSecret(allocDir, task, name string) string {
	f, err := openInside(allocDir, filepath.Join(task, "secrets", name), unix.O_PATH)
	if err != nil {
		return ""
	}
	defer closeAll(f)
	return string(startOf(f, 16<<10))
}
