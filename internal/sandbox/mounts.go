package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// stageOwn binds a source inside the allocation to a place that only root can
// change. libcontainer mounts by path, and a task could swap in a symlink.
func (a *attempt) stageOwn(m Mount) (Mount, error) {
	source, err := openInside(a.task.AllocDir, m.Source, unix.O_PATH)
	if err != nil {
		return m, err
	}
	defer closeAll(source)
	m.Source, err = a.stage(pinned(source))
	return m, err
}

// stageHost covers the hidden paths and NVIDIA's libraries in a host folder before the container gets
// it. Covering them afterwards would go by the target, which a job can redirect.
func (a *attempt) stageHost(m Mount) (Mount, error) {
	source, err := filepath.EvalSymlinks(m.Source)
	if err != nil {
		return m, fmt.Errorf("the node cannot provide %s: %w", m.Target, err)
	}
	if m.Source, err = a.stage(source); err != nil {
		return m, err
	}
	for file, front := range a.fronts {
		if inside, err := filepath.Rel(source, file); err == nil && filepath.IsLocal(inside) {
			// The mount may be writable, and the front is not.
			target := filepath.Join(m.Source, inside)
			if err := cmp.Or(unix.Mount(front, target, "", unix.MS_BIND, ""), unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")); err != nil {
				return m, fmt.Errorf("putting the limiter before %s: %w", file, err)
			}
		}
	}
	for _, path := range a.Hidden {
		if inside, err := filepath.Rel(source, path); err == nil && filepath.IsLocal(inside) {
			if err := cover(filepath.Join(m.Source, inside)); err != nil {
				return m, fmt.Errorf("hiding %s: %w", path, err)
			}
		}
	}
	return m, nil
}

func (a *attempt) stage(source string) (string, error) {
	info, err := os.Stat(source)
	if err != nil {
		return "", err
	}
	staged, err := os.MkdirTemp(a.dir, "mount")
	if err != nil {
		return "", err
	}
	if !info.IsDir() {
		staged = filepath.Join(staged, "file")
		if err := os.WriteFile(staged, nil, 0o600); err != nil {
			return "", err
		}
	}
	return staged, unix.Mount(source, staged, "", unix.MS_BIND|unix.MS_REC, "")
}

// cover makes a file or folder look empty.
func cover(path string) error {
	switch info, err := os.Lstat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() == fs.ModeSymlink:
		return nil // hidden paths are resolved, so this one leads nowhere
	case info.IsDir():
		return unix.Mount("hidden", path, "tmpfs", unix.MS_RDONLY, "mode=755")
	default:
		return unix.Mount(os.DevNull, path, "", unix.MS_BIND, "")
	}
}
