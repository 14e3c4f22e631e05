package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
)

const folderName = control.ReportFolder

// files is where one task's report lives. It holds nothing open, so each use
// sees whether the allocation is gone or the folder has changed hands.
type files struct {
	allocDir string
	name     string // without an extension
}

func filesOf(s Subject) files { return files{s.AllocDir, control.ReportName(s.Task)} }

// inFolder calls use on the reports' folder, if that is a real folder which
// only this user can change. A task named gpu-reports owns the name instead.
func (f files) inFolder(create bool, use func(folder) error) error {
	if f.allocDir == "" {
		return fs.ErrNotExist
	}
	path := filepath.Join(f.allocDir, folderName)
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Open(path, flags, 0)
	if create && errors.Is(err, fs.ErrNotExist) {
		if err = unix.Mkdir(path, 0o755); err == nil || errors.Is(err, fs.ErrExist) {
			fd, err = unix.Open(path, flags, 0)
		}
	}
	if err != nil {
		return fmt.Errorf("opening %s: %w", folderName, err)
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || int(stat.Uid) != os.Geteuid() || stat.Mode&0o022 != 0 {
		return fmt.Errorf("something else owns the name %s", folderName)
	}
	return use(folder(fd))
}

// Leave puts another file beside an allocation's reports.
func Leave(allocDir, name string, data []byte) error {
	return files{allocDir: allocDir}.inFolder(true, func(d folder) error { return d.replace(name, data) })
}

// folder is an open folder's descriptor. An os.Root would take twice as many system calls for each write.
type folder int

// open follows no link.
func (d folder) open(name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(int(d), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o644)
	return os.NewFile(uintptr(fd), name), err
}

func (f files) load() (h history, err error) {
	err = f.inFolder(false, func(d folder) error {
		file, err := d.open(f.name+".json", unix.O_RDONLY|unix.O_NONBLOCK)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		return json.NewDecoder(file).Decode(&h)
	})
	if err == nil && (h.Version != formatVersion || h.StepMillis <= 0) {
		err = fmt.Errorf("%s.json is not a report of format %d", f.name, formatVersion)
	}
	return h, err
}

// store writes the JSON and the text. past is the history but for its Now, as encoded.
func (f files) store(now *control.Now, past []byte, text string) error {
	present, err := json.MarshalIndent(now, " ", " ")
	if err != nil {
		return err
	}
	return f.inFolder(true, func(d folder) error {
		// The present goes first, in place of the past's opening brace.
		err := d.replace(f.name+".json", fmt.Appendf(nil, "{\n \"now\": %s,%s\n", present, past[1:]))
		if now == nil {
			return err
		}
		return errors.Join(err, d.replace(f.name+".txt", []byte(text)))
	})
}

// replace is atomic for readers. It does not sync: on a disk busy with
// checkpoints that would hold up a task's exit, and a torn report only starts afresh.
func (d folder) replace(name string, data []byte) error {
	temporary := "." + name
	remove := func() { _ = unix.Unlinkat(int(d), temporary, 0) }
	remove() // left by a killed driver; O_EXCL reports any failure
	defer remove()
	file, err := d.open(temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	// The two files are swapped. A rename over the old one would have ext4 send the
	// new one to the disk at once, every few seconds for as long as the task runs.
	if err = errors.Join(err, file.Close()); err == nil && unix.Renameat2(int(d), temporary, int(d), name, unix.RENAME_EXCHANGE) != nil {
		err = unix.Renameat(int(d), temporary, int(d), name) // the first of its name
	}
	return err
}
