package caps

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// A job runs Python with the environment and the hook that a task would get.
type job struct {
	t      *testing.T
	python string
	env    vars
}

func newJob(t *testing.T, own vars) *job {
	t.Helper()
	t.Parallel()
	python := os.Getenv("GPUSHARE_TEST_PYTHON")
	if python == "" {
		testenv.Missing(t, "GPUSHARE_TEST_PYTHON, a Python with the packages in internal/caps/testdata/frameworks.txt")
	}
	dir := t.TempDir()
	must.NoError(t, WriteHook(dir))
	env, _ := Apply(own, nil, quarter())
	env["PYTHONPATH"] = strings.Replace(env["PYTHONPATH"], HookDir, dir, 1)
	env["HOME"] = t.TempDir()
	return &job{t, python, env}
}

// run fails the test unless Python succeeds.
func (j *job) run(args ...string) (stdout, stderr string) {
	j.t.Helper()
	var out, errs strings.Builder
	cmd := exec.CommandContext(j.t.Context(), j.python, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = j.env["HOME"], &out, &errs
	for name, value := range j.env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	must.NoError(j.t, cmd.Run(), must.Sprint(out.String(), errs.String()))
	return strings.TrimSpace(out.String()), strings.TrimSpace(errs.String())
}

// prints also requires that the hook had nothing to warn of.
func (j *job) prints(want string, args ...string) {
	j.t.Helper()
	stdout, stderr := j.run(args...)
	must.StrNotContains(j.t, stderr, "gpushare")
	must.StrNotContains(j.t, stderr, "sitecustomize")
	must.Eq(j.t, strings.TrimSpace(want), stdout, must.Sprint(stderr))
}

func writeFiles(t *testing.T, dir string, files map[string]string) string {
	t.Helper()
	for name, text := range files {
		path := filepath.Join(dir, name)
		must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return dir
}

// tinyTorch prints the fraction that it is given. It imports in no time, for
// tests of how the hook gets loaded.
var tinyTorch = map[string]string{
	"torch/__init__.py": "__version__ = '2.10.0+cu128'\nfrom . import cuda",
	"torch/cuda.py": `
from types import SimpleNamespace
memory = SimpleNamespace()
_lazy_call = lambda call: call()
device_count = lambda: 1
mem_get_info = lambda device: (0, 0)
get_device_properties = lambda device: SimpleNamespace(total_memory=24564 << 20)
set_per_process_memory_fraction = lambda fraction, device: print(round(fraction, 3))
`,
}

func TestWriteHookIsReadableByAllWhateverTheUmask(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "python")
	defer syscall.Umask(syscall.Umask(0o077))
	must.NoError(t, WriteHook(dir))
	writeFiles(t, dir, map[string]string{"sitecustomize.py": "an older version"})
	must.NoError(t, WriteHook(dir))

	must.FileContains(t, filepath.Join(dir, "sitecustomize.py"), "_gpushare.install()")
	must.FileExists(t, filepath.Join(dir, "_gpushare", "__init__.py"))
	must.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		must.NoError(t, err)
		want := fs.FileMode(0o644)
		if info.IsDir() {
			want = fs.ModeDir | 0o755
		}
		must.Eq(t, want, info.Mode(), must.Sprint(path))
		return nil
	}))
}

func TestWriteHookNamesTheFolderItCannotWrite(t *testing.T) {
	dir := filepath.Join(writeFiles(t, t.TempDir(), map[string]string{"file": ""}), "file", "python")
	must.ErrorContains(t, WriteHook(dir), "writing the Python hook to "+dir)
}

func TestPythonWithoutAFrameworkLoadsOnlyTheFinder(t *testing.T) {
	j := newJob(t, nil)
	const listModules = "import sys, __future__; print(*sorted(sys.modules))"
	with, stderr := j.run("-c", listModules)
	must.Eq(t, "", stderr)
	delete(j.env, "PYTHONPATH")
	without, _ := j.run("-c", listModules)
	must.SliceContainsAll(t, append(strings.Fields(without), "_gpushare"), strings.Fields(with))
}

func TestTheCapSurvives(t *testing.T) {
	for name, code := range map[string]string{
		"probes": `
from importlib.util import find_spec
assert find_spec("torch") and find_spec("torch") and not find_spec("no_such_module")
import torch`,
		"a probe that imports": `import importlib.util; importlib.util.find_spec("torch.cuda")`,
		"a lazy import": `
import importlib.util as util, sys
spec = util.find_spec("torch")
spec.loader = util.LazyLoader(spec.loader)
sys.modules["torch"] = torch = util.module_from_spec(spec)
spec.loader.exec_module(torch)
torch.cuda`,
		"a cleared environment": `import os; os.environ.clear(); import torch`,
		"a subprocess":          `import subprocess, sys; subprocess.run([sys.executable, "-c", "import torch"])`,
		"a launcher that passes on sys.path": `
import os, sys
os.environ["PYTHONPATH"] = ":".join(sys.path)
os.execv(sys.executable, [sys.executable, "-c", "import torch"])`,
	} {
		t.Run(name, func(t *testing.T) {
			newJob(t, vars{"PYTHONPATH": writeFiles(t, t.TempDir(), tinyTorch)}).prints("0.229", "-c", code)
		})
	}
}

func TestACappedModuleKeepsItsOwnLoader(t *testing.T) {
	newJob(t, vars{"PYTHONPATH": writeFiles(t, t.TempDir(), tinyTorch)}).prints("0.229\nTrue", "-c", `
import torch
print(type(torch.cuda.__loader__) is type(torch.cuda.__spec__.loader) is type(torch.__loader__))`)
}

func TestAVirtualenvIsCappedAndKeepsItsSitecustomize(t *testing.T) {
	j := newJob(t, nil)
	j.prints("", "-m", "venv", "--without-pip", "venv")
	j.python = filepath.Join(j.env["HOME"], "venv", "bin", "python")
	packages, _ := j.run("-c", "import site; print(site.getsitepackages()[0])")
	writeFiles(t, packages, tinyTorch)
	writeFiles(t, packages, map[string]string{"sitecustomize.py": "print('own')"})
	j.prints("own\n0.229", "-c", "import torch")
}

func TestTheJobsSitecustomizeRunsOnceAndUnderTheCap(t *testing.T) {
	own := writeFiles(t, t.TempDir(), tinyTorch)
	writeFiles(t, own, map[string]string{"sitecustomize.py": "import torch; name = 'own'; print('ran')"})
	newJob(t, vars{"PYTHONPATH": own}).prints("0.229\nran\nown", "-c", "import sitecustomize; print(sitecustomize.name)")
}

func TestAFailureIsToldAndTheTaskRunsOn(t *testing.T) {
	for name, tc := range map[string]struct {
		files   map[string]string
		budget  string
		warning string
	}{
		"a framework that changed": {
			map[string]string{"torch/cuda.py": ""}, "5629", "gpushare: could not cap torch.cuda: AttributeError",
		},
		"a call that fails as CUDA starts": {
			map[string]string{"torch/cuda.py": tinyTorch["torch/cuda.py"] + "device_count = lambda: 1 / 0"},
			"5629", "gpushare: could not cap PyTorch: ZeroDivisionError",
		},
		"a garbled variable": {nil, "lots", "gpushare: no framework caps: ValueError"},
		"the job's sitecustomize": {
			map[string]string{"sitecustomize.py": "import absent"}, "5629", "No module named 'absent'",
		},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t, vars{"PYTHONPATH": writeFiles(t, writeFiles(t, t.TempDir(), tinyTorch), tc.files)})
			j.env[hookBudget] = tc.budget
			stdout, stderr := j.run("-W", "error", "-c", "import torch; print('ran on')")
			must.StrHasSuffix(t, "ran on", stdout)
			must.StrContains(t, stderr, tc.warning)
		})
	}
}
