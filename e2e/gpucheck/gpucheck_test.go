package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/devagent"
	"github.com/gpushare/gpushare/internal/rig"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testenv"
)

func TestMain(m *testing.M) {
	if err := devagent.Isolate(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// A process can load only one NVML, so this is the only test here that has cards.
func TestGPUCheckPassesOnTheSimulatedCard(t *testing.T) {
	testenv.Root(t)
	if os.Getenv("GPUSHARE_NOMAD") == "" {
		testenv.Missing(t, "Nomad and a built plugin")
	}
	o := options{simulated: true, python: os.Getenv("GPUSHARE_TEST_PYTHON")}
	o.rig = rig.Config{PluginDir: os.Getenv("GPUSHARE_PLUGIN_DIR"), KitDir: t.TempDir()}
	must.NoError(t, compile(o.rig.KitDir))
	r := runChecks(t.Context(), o, checks, t.Output())
	must.SliceLen(t, 1+len(checks), r.Results)

	const onCPU = "only on the CPU"
	skips := map[string]string{"torch": onCPU, "torch-probed": onCPU, "jax": onCPU, "catboost": onCPU, "slowdown": onCPU, "cupy": "cupy"}
	if !cgroups.IsCgroup2UnifiedMode() {
		skips["hard-limit"] = "cgroup v2"
	}
	for _, res := range r.Results {
		t.Run(res.Check, func(t *testing.T) {
			reason, skipping := skips[res.Check]
			if !skipping {
				must.Eq(t, pass, res.Outcome, must.Sprint(res.Detail))
				return
			}
			if o.python == "" && res.Check != "hard-limit" {
				testenv.Missing(t, "a Python with PyTorch, JAX and CatBoost in $GPUSHARE_TEST_PYTHON")
			}
			must.Eq(t, skip, res.Outcome, must.Sprint(res.Detail))
			must.StrContains(t, res.Detail, reason)
		})
	}
}

func TestGPUCheckJudgesAFrameworksCap(t *testing.T) {
	for _, c := range []struct {
		name, refusal, fault string
		held, peak           size.MiB
		hardLimit            bool
	}{
		{name: "refused at the budget", refusal: "out of memory", held: 19400, peak: 20020},
		{name: "never refused", held: 20100, peak: 20200, fault: "did not hold"},
		{name: "refused past the budget", refusal: "out of memory", held: 19800, peak: 20100, fault: "did not hold"},
		{name: "a hard limit has no allowance", refusal: "out of memory", held: 19800, peak: 20000, hardLimit: true},
		{name: "a context past the tolerance", refusal: "out of memory", held: 19400, peak: 20400, fault: "did not hold"},
		{name: "capped twice", refusal: "out of memory", held: 4800, peak: 5300, fault: "too tight"},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := filled{Share: 20000, Held: &c.held, Refusal: c.refusal}.judge(c.peak, 0.9, c.hardLimit)
			if c.fault == "" {
				must.NoError(t, err)
			} else {
				must.ErrorContains(t, err, c.fault)
			}
		})
	}
}

func TestGPUCheckSlowdownComparesWindowsInPairs(t *testing.T) {
	var steps, edges []time.Time
	for second, count := range []int{98, 100, 192, 200} {
		edges = append(edges, time.Unix(int64(second), 0))
		for i := range count {
			steps = append(steps, time.Unix(int64(second), int64(i)))
		}
	}
	loss, doubt := slowdownOf(steps, append(edges, time.Unix(4, 0)))
	must.InDelta(t, 3, loss, 1e-6)
	must.InDelta(t, 1, doubt, 1e-6)
}

func TestGPUCheckMountsOnlyFoldersThatTasksLack(t *testing.T) {
	venv := t.TempDir()
	must.NoError(t, os.Mkdir(filepath.Join(venv, "lib"), 0o755))
	must.Eq(t, []string{venv}, unseenFolders([]string{"", "/", "/usr/lib", venv + "/lib", venv, venv + "-gone", "."}))
}

func TestGPUCheckDocsListEveryCheck(t *testing.T) {
	page, err := os.ReadFile("../../docs/real-card.md")
	must.NoError(t, err)
	for _, c := range checks {
		test.True(t, strings.Contains(string(page), "| `"+c.name+"` |"), test.Sprint(c.name))
	}
}
