package devagent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
)

// e2e/gpucheck tests the mounting, on machines made to lack cgroups.
func TestOnlyAContainersTopCgroupMustBeEmpty(t *testing.T) {
	top := t.TempDir()
	write := func(name, text string) { must.NoError(t, os.WriteFile(filepath.Join(top, name), []byte(text), 0o644)) }
	write("cgroup.procs", "1\n")
	must.NoError(t, checkTopCgroup(top))
	write("cgroup.type", "domain\n")
	must.ErrorContains(t, checkTopCgroup(top), "the host's cgroup namespace")
	write("cgroup.procs", "")
	must.NoError(t, checkTopCgroup(top))
}
