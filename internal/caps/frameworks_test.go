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

// asyncAllocator makes every version of PyTorch cap on first use.
var asyncAllocator = vars{"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}

func TestPyTorchIsCappedOnTheCardsItUsesAndOpensNoOther(t *testing.T) {
	for name, env := range map[string]vars{"default allocator": nil, "asynchronous allocator": asyncAllocator} {
		t.Run(name, func(t *testing.T) {
			newJob(t, env).prints(`
CUDA started by import: False
torch.cuda.get_device_properties(1): [None, None] on 0
torch.cuda.set_device(1): [None, 5629] on 1
torch.cuda.set_device('cuda:1'): [None, 5629] on 1
with torch.cuda.device(1): pass: [None, 5629] on 0
x.to('cuda:1'): [None, 5629] on 0
x.to(1): [None, 5629] on 0
x.to(device=torch.device('cuda', 1)): [None, 5629] on 0
model.to('cuda'): [5629, None] on 0
model.cuda(1): [None, 5629] on 0
model.cuda(): [5629, None] on 0
allocate_natively(1): [None, 5629] on 0
select(0): [5629, None] on 0
`, testdata(t, "torch_job.py"), "first_uses")
		})
	}
}

func TestPyTorchIsCappedBeforeItsFirstTensorWithOneIdleContextAtMost(t *testing.T) {
	newJob(t, vars{"NOMAD_SECRETS_DIR": t.TempDir()}).prints(`
torch.cuda._lazy_init(): [None, None] on 0
torch.cuda._lazy_init(): [None, 5629] on 0
torch.cuda._lazy_init(): [5629, 5629] on 0
torch.cuda._lazy_init()  # in a second process: [None, None] on 0
`, testdata(t, "torch_job.py"), "first_tensors")
}

func TestPyTorchReportsNoMoreFreeThanItsCapAllows(t *testing.T) {
	newJob(t, nil).prints(`
[5629, 24564]
[4629, 24564]
[300, 24564]
[0, 24564]
vLLM: [9000, 24564]
`, testdata(t, "torch_job.py"), "free_memory")
}

func TestPyTorchKeepsTheJobsOwnFractionOnlyIfItIsSmaller(t *testing.T) {
	newJob(t, nil).prints(`
fractions[:] = 0.1, 0.9; torch.cuda.set_device(1); torch.cuda.set_device(0): [2456, 5629] on 0
job asks for less: [2456, 1024] on 0
job asks for more: [5629, 5629] on 0
bad fraction: refused
`, testdata(t, "torch_job.py"), "own_fractions")
}

func TestPyTorchStillCompilesTracesAndScriptsAMove(t *testing.T) {
	newJob(t, asyncAllocator).prints(`
plain: torch.float64 torch.float64
compiled: torch.float64
traced: torch.float64
scripted: torch.float32
lazy module: torch.float64
no CUDA: Torch not compiled with CUDA enabled
`, testdata(t, "torch_job.py"), "moves_on_the_cpu")
}

// The stand-in has nothing that capping on first use would need.
func TestPyTorchFrom210IsCappedOnEveryCardAtTheStart(t *testing.T) {
	own := writeFiles(t, t.TempDir(), tinyTorch)
	writeFiles(t, own, map[string]string{"torch/cuda.py": tinyTorch["torch/cuda.py"] + "device_count = lambda: 2"})
	newJob(t, vars{"PYTHONPATH": own}).prints("0.229\n0.229", "-c", "import torch")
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
