package caps

import (
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
)

// HookDir is where the sandbox mounts WriteHook's folder, read-only.
const HookDir = "/.gpushare/python"

// hookBudget names the variable that gives the hook its budget, in MiB.
const hookBudget = "GPUSHARE_CAP_MIB"

//go:embed python/sitecustomize.py python/_gpushare/*.py
var hook embed.FS

// WriteHook writes the Python hook into dir, for every user to read. It
// replaces files atomically, so running tasks may have dir mounted.
func WriteHook(dir string) error {
	err := fs.WalkDir(hook, "python", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		target := filepath.Join(dir, strings.TrimPrefix(name, "python"))
		if entry.IsDir() {
			if err := os.MkdirAll(target, 0o755); err != nil {
				return err
			}
			return os.Chmod(target, 0o755) // whatever the agent's umask
		}
		source, err := hook.ReadFile(name)
		if err != nil {
			return err
		}
		return renameio.WriteFile(target, source, 0o644, renameio.WithStaticPermissions(0o644))
	})
	if err != nil {
		return fmt.Errorf("writing the Python hook to %s: %w", dir, err)
	}
	return nil
}

// addHook puts the hook first on the path, since Python runs only the first
// sitecustomize that it finds. The hook then runs the job's.
func addHook(env map[string]string, s Share) {
	env[hookBudget] = strconv.FormatInt(int64(s.Budget()), 10)
	path := HookDir
	if own := env["PYTHONPATH"]; own != "" { // an empty entry would add the working directory
		path += ":" + own
	}
	env["PYTHONPATH"] = path
}
