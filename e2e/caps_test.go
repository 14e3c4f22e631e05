package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// catboostScript stops where CatBoost would go to the card.
const catboostScript = `import catboost, sys
def show(model, train, test, params, *rest):
    print("part", round(params["gpu_ram_part"], 3))
    sys.exit()
catboost.CatBoost._train = show
catboost.CatBoostClassifier(task_type="GPU").fit([[0], [1]], [0, 1])`

// hardLimitCard is one card whose driver can hold a task to its limit.
func hardLimitCard(t *testing.T) []simcard.Spec {
	t.Helper()
	if !sandbox.HasCgroup2() {
		testenv.Missing(t, "a cgroup v2 hierarchy, alone or beside v1")
	}
	limited := simcard.RTX4090
	limited.HardLimits = true
	return []simcard.Spec{limited}
}

func TestHardLimitMakesBurstsImpossible(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: hardLimitCard(t), Plugin: `watchdog { limiter = false }`})
	n.awaitAttribute("hard_limit", "true")
	const steps = "total env GPUSHARE_FRAMEWORK_FRACTION env XLA_PYTHON_CLIENT_MEM_FRACTION use 10GiB forever"
	held := n.share("", steps)
	held.fails("GPU out of memory: the task needed more than its own share")
	containsAll(t, held.prints("stdout", "XLA"), "5984\n", "GPUSHARE_FRAMEWORK_FRACTION=0.87", "XLA_PYTHON_CLIENT_MEM_FRACTION is unset")

	n.Sim.Card(0).Set(simcard.LimitsFail)
	unheld := n.share("", steps)
	unheld.event("No hard limit")
	unheld.fails("GPU share exceeded")
	containsAll(t, unheld.prints("stdout", "XLA"), "24192\n", "GPUSHARE_FRAMEWORK_FRACTION=0.215", "XLA_PYTHON_CLIENT_MEM_FRACTION=0.215")
}

func TestFrameworksAreToldTheShare(t *testing.T) {
	python := os.Getenv("GPUSHARE_TEST_PYTHON")
	if python == "" {
		testenv.Missing(t, "a Python with CatBoost, in GPUSHARE_TEST_PYTHON")
	}
	n := startNode(t, rig.NodeConfig{
		Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(python))}, Plugin: "watchdog {\nlimiter = false\ncontext_allowance = \"1GiB\"\n}",
	})
	expanded := n.submit(rig.Job{
		Steps: "say --share=$GPUSHARE_MEMORY_MIB env CARDS env CUDA_VISIBLE_DEVICES env CUPY_GPU_MEMORY_LIMIT env XLA_PYTHON_CLIENT_MEM_FRACTION", Config: gpuBlock(""),
		Task: "env {\nCARDS = \"on $GPUSHARE_CARDS\"\nXLA_PYTHON_CLIENT_MEM_FRACTION = \"0.1\"\n}",
	})
	uncapped := n.share("framework_caps = false", "env CUPY_GPU_MEMORY_LIMIT env PYTHONPATH")
	// Real CatBoost reads the simulated card's free memory from inside the sandbox.
	hooked := n.submit(rig.Job{
		RAM: 1024, Config: fmt.Sprintf("command = %q\nargs = %s\n%s", python, rig.List("-c", catboostScript), gpuBlock("")),
		Task: `template {
			destination = "local/lib/sitecustomize.py"
			data        = "print('own hook')"
		}
		env {
			PYTHONPATH = "/local/lib"
		}`,
	})

	must.Eq(t, fmt.Sprintf("--share=5984\nCARDS=on %s\nCUDA_VISIBLE_DEVICES=0\nCUPY_GPU_MEMORY_LIMIT=%d\nXLA_PYTHON_CLIENT_MEM_FRACTION=0.1\n",
		n.Sim.Card(0).UUID, (5984-1024)<<20), expanded.prints("stdout", "XLA"))
	uncapped.prints("stdout", "CUPY_GPU_MEMORY_LIMIT is unset\nPYTHONPATH is unset")
	hooked.succeeds()
	containsAll(t, hooked.prints("stdout", "part"), "own hook", "part 0.205")
}
