package node

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpushare/gpushare/internal/nomadstate"
)

// agentPaths lists the config and state, of Nomad and of the driver, that no task may see.
func agentPaths(stateDir string) []string {
	paths := []string{stateDir, "/etc/nomad.d", "/etc/nomad", "/opt/nomad", "/etc/consul.d", "/etc/vault.d"}
	// The agent is this process's parent, and they have the same working directory.
	cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", os.Getppid()))
	args := strings.Split(string(cmdline), "\x00")
	for i, arg := range args {
		if flag, path, joined := strings.Cut(arg, "="); flag == "-config" || flag == "--config" {
			if !joined && i+1 < len(args) {
				path = args[i+1]
			}
			paths = append(paths, path)
		}
	}
	return resolved(paths)
}

// dataPaths finds Nomad's data_dir from an allocation in it. With `alloc_dir`
// set elsewhere, only the allocations can be found.
func dataPaths(allocDir string) []string {
	allocs := filepath.Dir(allocDir)
	if _, err := os.Stat(nomadstate.Path(allocDir)); err == nil {
		return resolved([]string{filepath.Dir(allocs)})
	}
	return resolved([]string{allocs})
}

// resolved makes paths absolute, and follows the symlinks of those that exist.
func resolved(paths []string) []string {
	for i, path := range paths {
		if absolute, err := filepath.Abs(path); err == nil {
			paths[i] = absolute
		}
		if target, err := filepath.EvalSymlinks(paths[i]); err == nil {
			paths[i] = target
		}
	}
	return paths
}
