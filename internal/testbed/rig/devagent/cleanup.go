package devagent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// cgroupsBefore lists the top cgroups that predate the running clients. It is
	// a file, as the last client to close may be in another process than the first.
	cgroupsBefore = "/run/gpushare-devagent.cgroups"
)

// cgroupLease stands for one client's use of the top cgroups, which all
// clients on a machine share. It is a shared lock on the note's folder, since
// a program with private mounts may have a cgroupRoot of its own.
type cgroupLease struct{ folder *os.File }

func leaseCgroups() (*cgroupLease, error) {
	folder, err := os.Open(filepath.Dir(cgroupsBefore))
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(folder.Fd()), unix.LOCK_SH); err == nil {
		err = noteCgroups()
	}
	if err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	return &cgroupLease{folder}, nil
}

func noteCgroups() error {
	// Look first: a client that wins the race below starts making cgroups.
	before := topCgroups()
	note, err := os.OpenFile(cgroupsBefore, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	_, err = note.WriteString(strings.Join(before, "\n"))
	return errors.Join(err, note.Close())
}

// release removes the cgroups that the clients made, if this one is the last.
func (l *cgroupLease) release() error {
	defer func() { _ = l.folder.Close() }()
	// A failed upgrade drops the shared lock, so of two that close together one succeeds.
	if err := unix.Flock(int(l.folder.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	} else if err != nil {
		return err
	}
	before, err := os.ReadFile(cgroupsBefore)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	for _, top := range topCgroups() {
		if !slices.Contains(strings.Split(string(before), "\n"), top) {
			err = errors.Join(err, removeCgroup(top))
		}
	}
	return errors.Join(err, os.Remove(cgroupsBefore))
}

func topCgroups() []string {
	return append(cgroupDirs("nomad"), cgroupDirs("nomad.slice")...)
}

// cgroupDirs finds a cgroup's folders: one on cgroup v2, one a hierarchy on v1.
func cgroupDirs(cgroup string) (dirs []string) {
	// A pattern that ended in the name would list each hierarchy, which can hold thousands of supervisors' cgroups.
	hierarchies, _ := filepath.Glob(filepath.Join(cgroupRoot, "*"))
	for _, root := range append([]string{cgroupRoot}, hierarchies...) {
		if _, err := os.Stat(filepath.Join(root, cgroup)); err == nil {
			dirs = append(dirs, filepath.Join(root, cgroup))
		}
	}
	return dirs
}

// isDrivers tells the cgroups that gpushare makes for tasks and supervisors.
func isDrivers(cgroup string) bool { return strings.HasPrefix(filepath.Base(cgroup), "gpushare-") }

// removeCgroup removes a tree, but for what is in use. The driver's cgroups in
// it count as in use even when empty: they may be a sandbox test's.
func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() && !isDrivers(entry.Name()) {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	if err == nil {
		err = os.Remove(dir)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EBUSY) {
		return nil
	}
	return err
}

func unmountUnder(dir string) error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err != nil {
		return err
	}
	for _, mount := range slices.Backward(mounts) {
		if mount.Mountpoint == dir {
			continue // The caller's own.
		}
		if failure := unix.Unmount(mount.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); failure != nil {
			err = errors.Join(err, fmt.Errorf("unmounting %s: %w", mount.Mountpoint, failure))
		}
	}
	return err
}
