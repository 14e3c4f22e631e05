//go:build linux && cgo

package cli

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/gpushare/gpushare/internal/control"
)

// followLibraryPath looks for NVML as the running driver does. The driver has
// the agent's LD_LIBRARY_PATH, which sudo and a login shell do not.
func (e *exam) followLibraryPath(client control.Client) {
	if e.driver == nil || strings.Contains(e.setup.NVMLLibrary, "/") {
		return
	}
	env, err := driverEnv(client)
	if err != nil {
		e.warn("driver", "its LD_LIBRARY_PATH cannot be read, so NVML is looked for without it: "+err.Error(), "")
	}
	for _, pair := range env {
		if list, ok := strings.CutPrefix(pair, "LD_LIBRARY_PATH="); ok {
			e.setup.NVMLLibrary = cmp.Or(firstIn(filepath.SplitList(list), e.setup.NVMLLibrary), e.setup.NVMLLibrary)
		}
	}
}

// firstIn passes over relative folders, which here would lie in the operator's working directory.
func firstIn(dirs []string, name string) string {
	for _, dir := range dirs {
		path := filepath.Join(dir, name)
		if _, err := os.Stat(path); err == nil && filepath.IsAbs(dir) {
			return path
		}
	}
	return ""
}

func driverEnv(client control.Client) ([]string, error) {
	pid, err := client.PID()
	if err != nil {
		return nil, err
	}
	driver, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	return driver.Environ()
}
