package cudabuilds

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
)

// checkpointCalls gives the names of the checkpoint calls that a libcuda exports.
func checkpointCalls(t *testing.T, libcuda string) []string {
	t.Helper()
	names := slices.Sorted(maps.Keys(exportsOf(t, libcuda)))
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, "cuCheckpoint") })
}

// gpushare finds its calls in the simulated libcuda, so their names are checked with these.
func TestTheCheckpointCallsAreNVIDIAs(t *testing.T) {
	t.Parallel()
	compile(t, "-c", "-Wcast-function-type", "-iquote", "../../example/simcard/c", "-iquote", "../../internal", "testdata/checkpoint.c")

	kit, err := simcard.Build(t.TempDir())
	must.NoError(t, err)
	node, err := kit.NewNode(t.TempDir(), simcard.RTX4090)
	must.NoError(t, err)
	must.NoError(t, node.Close())
	simulated := checkpointCalls(t, filepath.Join(node.LibraryDir(), "libcuda.so.1"))
	must.Len(t, 6, simulated)
	must.Eq(t, checkpointCalls(t, installed(t, "nvidia/cuda-compat/libcuda.so.1")), simulated)
}
