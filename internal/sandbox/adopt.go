package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/account"
	"github.com/gpushare/gpushare/internal/model"
)

// Nomad writes templates and artifacts as root. Its own drivers give a task the
// capability to overlook a file's owner. Ours have none, so the files become theirs.

const (
	// adoptEvery is how long a template that Nomad renders anew, with no signal, can stay closed to the task.
	adoptEvery = 250 * time.Millisecond
	// maxAdopted bounds the work of that. Templates are few, but an artifact can have any number of files.
	maxAdopted = 64
	// openWithin is how long an attempt that resumes waits for the walk through /alloc. It covers some thousand files.
	openWithin = 15 * time.Millisecond
)

// adoptFiles gives the task what is in its own folders, and lets it use what other drivers' tasks left in /alloc.
func (a *attempt) adoptFiles() error {
	if a.inherited != nil {
		a.adopted = a.inherited.adopted
		a.adoptAgain()
		opened := make(chan error, 1)
		go func() { opened <- a.openSharedFiles() }()
		select {
		case err := <-opened:
			return err
		case <-time.After(openWithin):
			return nil
		}
	}
	entries, err := os.ReadDir(filepath.Join(a.task.AllocDir, a.task.Name))
	if err != nil {
		return err
	}
	var closed []*entry
	for _, top := range entries {
		if slices.Contains(model.ReservedNames, top.Name()) {
			continue
		}
		err := walk(a.task.AllocDir, a.inTask(top.Name()), func(e *entry) error {
			if a.User.adopt(e) && !e.is(unix.S_IFDIR) && e.Mode&0o004 == 0 {
				closed = append(closed, e)
			}
			return nil
		})
		if err != nil && !errors.Is(err, errTooDeep) {
			return err
		}
	}
	// Nomad renders templates last, so they are the newest.
	slices.SortFunc(closed, func(a, b *entry) int { return int(b.Mtim.Nano() - a.Mtim.Nano()) })
	for _, e := range closed[:min(len(closed), maxAdopted)] {
		a.adopted = append(a.adopted, e.path)
	}
	return a.openSharedFiles()
}

// openSharedFiles is safe while the task runs.
func (a *attempt) openSharedFiles() error {
	named := map[int]bool{a.User.UID: false}
	err := walk(a.task.AllocDir, "alloc", func(e *entry) error {
		uid := int(e.Uid)
		if _, known := named[uid]; !known {
			named[uid] = isNamedUser(uid)
		}
		// Their owners may still be running, so they keep these files. A disk with no ACLs leaves them as they are.
		if !a.User.owns(uid) && !named[uid] && e.Mode&0o006 != 0o006 && (e.is(unix.S_IFDIR) || e.is(unix.S_IFREG) && e.Nlink == 1) {
			if f, err := e.open(); err == nil {
				_ = grant(pinned(f), a.User.UID, e.Mode>>6&0o7)
				closeAll(f)
			}
		}
		return a.running.Err()
	})
	if errors.Is(err, errTooDeep) {
		return nil
	}
	return err
}

// isNamedUser is true of the host's accounts, but for those that tasks have under Docker and `exec` when their job names none.
func isNamedUser(uid int) bool {
	if uid == 0 || uid == nobodyID || uid >= FirstJobID {
		return false
	}
	name, err := account.NameOf(uid)
	return name != "" || err != nil
}

// adopt makes a file the task's, and reports whether it is.
func (u User) adopt(e *entry) bool {
	uid, gid := u.UID, u.GID
	switch {
	case u.owns(int(e.Uid)):
		return true
	// A second link may be outside the task's folder. A file with no mode covers Nomad's socket.
	case !e.is(unix.S_IFDIR) && e.Nlink > 1, e.Mode&0o777 == 0:
		return false
	case u.Inside != nil:
		// A template's `uid` and `gid` mean those of the image.
		named := func(id uint32, own int) bool { return id != 0 && id < nobodyID && int(id) != own }
		if named(e.Uid, u.Inside.UID) {
			uid = u.FirstID + int(e.Uid)
		}
		if named(e.Gid, u.Inside.GID) {
			gid = u.FirstID + int(e.Gid)
		}
	}
	f, err := e.open()
	if err != nil {
		return false
	}
	defer closeAll(f)
	return unix.Fchownat(int(f.Fd()), "", uid, gid, unix.AT_EMPTY_PATH) == nil
}

// adoptAgain is for files that Nomad has replaced.
func (a *attempt) adoptAgain() {
	for _, path := range a.adopted {
		_ = walk(a.task.AllocDir, path, func(e *entry) error { a.User.adopt(e); return fs.SkipDir }) // the task may have removed it
	}
}

// keepAdopting polls, because all of root's processes share 128 inotify instances.
func (a *attempt) keepAdopting() {
	for len(a.adopted) > 0 {
		select {
		case <-a.running.Done():
			return
		case <-time.After(adoptEvery):
			a.adoptAgain()
		}
	}
}

// openVolume lets the task into a folder that Nomad made for tasks. The first to
// write there becomes its owner. Files in it stay as open or closed as their modes say.
func (u User) openVolume(m Mount) error {
	var top unix.Stat_t
	switch err := unix.Stat(m.Source, &top); {
	case err != nil || u.owns(int(top.Uid)):
		return err
	case top.Uid == 0 && !m.ReadOnly:
		return os.Chown(m.Source, u.UID, u.GID)
	case top.Mode&0o007 == 0o007, m.ReadOnly && top.Mode&0o005 == 0o005:
		return nil
	default:
		// A read-only mount refuses writes by itself, and the same job may have a writable one too.
		return grant(m.Source, u.UID, 0o7)
	}
}
