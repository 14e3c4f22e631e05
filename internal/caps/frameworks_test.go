package caps

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

func testdata(t *testing.T, name string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("testdata", name))
	must.NoError(t, err)
	return path
}

func TestPyTorchIsHeldToTheBudgetOnEveryCard(t *testing.T) {
	newJob(t, nil).prints(`
CUDA started by import: False
forked worker: [5629, 5629]
spawned worker: [5629, 5629]
smaller from the allocator's settings: [2456, 5629]
main process: [5629, 5629]
current card: 0
job asks for less: [2456, 1024]
job asks for more: [5629, 5629]
bad fraction: refused
`, testdata(t, "torch_job.py"))
}

func TestCatBoostGetsTheSameMiBWhateverIsFree(t *testing.T) {
	libraries := t.TempDir()
	j := newJob(t, vars{"LD_LIBRARY_PATH": libraries})
	out, err := exec.Command("gcc", "-shared", "-fPIC", "-o", filepath.Join(libraries, "libnvidia-ml.so.1"),
		testdata(t, "nvml.c")).CombinedOutput()
	must.NoError(t, err, must.Sprint(string(out)))

	stdout, stderr := j.run(testdata(t, "catboost_job.py"))
	must.Eq(t, strings.TrimSpace(`
part of an idle card: 0.229
idle card: [5629]
refit beside busy neighbours: [5629]
job's parameters changed: False
emptier of two cards: [5629]
job asks for less: [2000]
job asks for more: [5629]
grid search: [5629]
cross-validation: [5629]
less free than the share: [950]
CPU fit predicts: 30
part when NVML fails: 0.229
`), stdout)
	must.Eq(t, 1, strings.Count(stderr, "gpushare:"), must.Sprint(stderr))
	must.StrContains(t, stderr, "could not read free memory")
}

func TestJAXReadsTheSmallerFractionUnderEitherName(t *testing.T) {
	newJob(t, nil).prints("0.229156 False\n0.229156 False\n0.1 False\n6", "-c", `
import os, jax
from jaxlib import xla_client
for own in {}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}, {"XLA_CLIENT_MEM_FRACTION": ".1"}:
    os.environ.update(own)
    options = xla_client.generate_pjrt_gpu_plugin_options()
    print(options["memory_fraction"], options["preallocate"])
print(jax.numpy.arange(4).sum())`)
}

// TensorFlow is too large to install for this, so the test supplies the fields
// of its ConfigProto.
func TestTensorFlowGetsAFractionOrSmallerLogicalDevices(t *testing.T) {
	own := writeFiles(t, t.TempDir(), map[string]string{"tensorflow/python/eager/context.py": `
from types import SimpleNamespace as Message
class Context(Message):
    @property
    def config(self):
        cards = [Message(memory_limit_mb=limits) for limits in self.cards]
        return Message(gpu_options=Message(
            per_process_gpu_memory_fraction=self.fraction, experimental=Message(virtual_devices=cards)))
`})
	newJob(t, vars{"PYTHONPATH": own}).prints(`
0.229156 []
0.229156 []
0.1 []
0 [[1024], [5629], [1407, 4221]]
`, "-c", `
from tensorflow.python.eager.context import Context
for fraction, cards in (0, []), (0.9, []), (0.1, []), (0, [[1024], [], [4000, 12000]]):
    options = Context(fraction=fraction, cards=cards).config.gpu_options
    print(options.per_process_gpu_memory_fraction, [c.memory_limit_mb for c in options.experimental.virtual_devices])`)
}
