package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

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
func (f files) inFolder(create bool, use func(*os.Root) error) error {
	alloc, err := os.OpenRoot(f.allocDir)
	if err != nil {
		return err
	}
	defer func() { _ = alloc.Close() }()
	if create {
		if err := alloc.Mkdir(folderName, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	named, err := alloc.Lstat(folderName)
	if err != nil {
		return err
	}
	taken := fmt.Errorf("something else owns the name %s", folderName)
	if stat, ok := named.Sys().(*syscall.Stat_t); !ok || !named.IsDir() || int(stat.Uid) != os.Geteuid() || named.Mode()&0o022 != 0 {
		return taken
	}
	folder, err := alloc.OpenRoot(folderName)
	if err != nil {
		return err
	}
	defer func() { _ = folder.Close() }()
	if opened, err := folder.Stat("."); err != nil || !os.SameFile(named, opened) {
		return taken
	}
	return use(folder)
}

func (f files) load() (h history, err error) {
	err = f.inFolder(false, func(folder *os.Root) error {
		name := f.name + ".json"
		if info, err := folder.Lstat(name); err != nil {
			return err
		} else if !info.Mode().IsRegular() {
			return fmt.Errorf("%s is not a plain file", name)
		}
		data, err := folder.ReadFile(name)
		if err != nil {
			return err
		}
		return json.Unmarshal(data, &h)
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
	return f.inFolder(true, func(folder *os.Root) error {
		// The present goes first, in place of the past's opening brace.
		err := replace(folder, f.name+".json", fmt.Appendf(nil, "{\n \"now\": %s,%s\n", present, past[1:]))
		if now == nil {
			return err
		}
		return errors.Join(err, replace(folder, f.name+".txt", []byte(text)))
	})
}

func (f files) storeChart(png []byte) error {
	return f.inFolder(false, func(folder *os.Root) error { return replace(folder, f.name+".png", png) })
}

// replace is atomic for readers. It does not sync: on a disk busy with
// checkpoints that would hold up a task's exit, and a torn report only starts afresh.
func replace(folder *os.Root, name string, data []byte) error {
	temporary := "." + name
	_ = folder.Remove(temporary) // left by a killed driver; O_EXCL reports any failure
	file, err := folder.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Close()); err == nil && exchange(folder, temporary, name) != nil {
		err = folder.Rename(temporary, name) // the first of its name
	}
	_ = folder.Remove(temporary)
	return err
}

// exchange swaps two files. A rename over the old one would have ext4 send the
// new one to the disk at once, every few seconds for as long as the task runs.
func exchange(folder *os.Root, a, b string) error {
	dir, err := folder.Open(".")
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return unix.Renameat2(int(dir.Fd()), a, int(dir.Fd()), b, unix.RENAME_EXCHANGE)
}
