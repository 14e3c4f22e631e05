package node

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// lockWait covers a driver that is still on its way out.
const lockWait = 10 * time.Second

// lockStateDir writes nothing to a state_dir that is in order, so it works on a full or read-only disk.
func lockStateDir(dir string) (*os.File, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o755), os.MkdirAll(dir, 0o700)); err != nil {
		return nil, fmt.Errorf("making state_dir: %w", err)
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, fmt.Errorf("opening state_dir: %w", err)
	}
	// Records hold secrets, and say what root will run.
	if info, err := lock.Stat(); err != nil || info.Sys().(*syscall.Stat_t).Uid != uint32(os.Geteuid()) || info.Mode().Perm()&0o022 != 0 {
		_ = lock.Close()
		return nil, fmt.Errorf("state_dir %s must be a folder of its own that only root can write to", dir)
	}
	_ = lock.Chmod(0o700) // what is in it is closed to others too
	for deadline := time.Now().Add(lockWait); syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			_ = lock.Close()
			return nil, fmt.Errorf("another gpushare driver is using state_dir %s: stop it, or give each agent its own", dir)
		}
	}
	return lock, nil
}
