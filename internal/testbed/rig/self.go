package rig

import (
	"errors"
	"os"
)

// CopySelf puts this program where a task can run it, whatever the umask.
func CopySelf(path string) error {
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	return errors.Join(os.WriteFile(path, program, 0o755), os.Chmod(path, 0o755))
}
