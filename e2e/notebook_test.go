package e2e

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

const takeInKernel = `import ctypes
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert (cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)) == (0, 0, 0)
def take(gib):
    if code := cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(gib << 30)):
        raise MemoryError("CUDA error %d" % code)
`

func notebookWith(t *testing.T, cells ...string) string {
	var all []map[string]any
	for i, source := range cells {
		all = append(all, map[string]any{"cell_type": "code", "id": fmt.Sprint(i), "source": source, "metadata": struct{}{}, "outputs": []any{}, "execution_count": nil})
	}
	kernel := map[string]any{"kernelspec": map[string]string{"name": "python3", "display_name": "Python 3"}}
	text, err := json.Marshal(map[string]any{"cells": all, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5})
	must.NoError(t, err)
	return string(text)
}

func TestFleetNotebookInABrowser(t *testing.T) {
	jupyter := os.Getenv("GPUSHARE_TEST_JUPYTER")
	if jupyter == "" {
		testenv.Missing(t, "a conda environment with JupyterLab, named in GPUSHARE_TEST_JUPYTER")
	}
	jupyter, err := filepath.EvalSymlinks(jupyter)
	must.NoError(t, err)
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		testenv.Missing(t, "chromium on PATH")
	}
	m := startTeam(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true, HostPaths: []string{jupyter}})
	user := m.member(t, "vision")
	missing := user.gpushare("notebook", "-memory", "1GiB")
	must.Eq(t, 125, missing.code, must.Sprint(missing))
	must.StrContains(t, missing.stderr, "The task has no jupyter")

	user.write("work/modest.ipynb", notebookWith(t, takeInKernel+`take(2); kept = 41; print("took", 2)`, `print("still", kept + 1)`), 0o644)
	user.write("work/greedy.ipynb", notebookWith(t, takeInKernel+"take(4)", `take(1); print("took", 1)`), 0o644)
	// Each flag after the command keeps Jupyter from looking for news and extensions on the internet.
	s := user.start("notebook", "-memory", "6GiB", "-copy", "work", "-env", "PATH="+jupyter+"/bin:/usr/bin:/bin", "--", "jupyter", "lab",
		"--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly", "--expose-app-in-browser")
	server, token, _ := strings.Cut(s.shows(s.stdout, `^(http://127\.0\.0\.1:\d+/lab\?token=.{32,})\n$`), "/lab?token=")

	for path, status := range map[string]int{"/api/kernels": http.StatusForbidden, "/api/contents/none?token=" + token: http.StatusNotFound} {
		refused, err := http.Get(server + path)
		must.NoError(t, err)
		must.NoError(t, refused.Body.Close())
		must.Eq(t, status, refused.StatusCode)
	}

	b := openBrowser(t, chromium)
	b.do(chromedp.Navigate(strings.TrimSpace(s.stdout.String())))
	b.shows("modest.ipynb", "greedy.ipynb")
	// The cell is named by a part of its source.
	runCell := func(notebook, cell, output string) {
		t.Helper()
		b.do(chromedp.Poll[chromedp.Void](fmt.Sprintf(`(async () => {
			await jupyterapp.restored
			const panel = await jupyterapp.commands.execute("docmanager:open", {path: %q})
			await Promise.all([panel.revealed, panel.sessionContext.ready])
			return true
		})()`, notebook), chromedp.WithPollingTimeout(0)))
		b.do(chromedp.Click(fmt.Sprintf(`//div[contains(@class, "cm-line") and contains(., %q)]`, cell)), chromedp.KeyEvent("\r", chromedp.KeyModifiers(chromedp.ModifierCtrl)))
		b.shows(output)
	}
	runCell("modest.ipynb", "take(2)", "took 2")
	runCell("greedy.ipynb", "take(4)", "MemoryError: CUDA error 2")
	runCell("greedy.ipynb", "take(1)", "took 1")
	runCell("modest.ipynb", "kept + 1", "still 42")

	// Others in the namespace may read the job, the allocation, and all its files but for /secrets.
	allocs, _, err := m.API.Allocations().List(&api.QueryOptions{Namespace: "vision", Filter: `ClientStatus == "running"`})
	must.NoError(t, err)
	whole, _, err := m.API.Allocations().Info(allocs[0].ID, nil)
	must.NoError(t, err)
	text, err := json.Marshal(whole)
	must.NoError(t, err)
	must.StrNotContains(t, string(text), token)
	must.NoError(t, filepath.WalkDir(m.nodes[0].AllocDir(whole.ID), func(path string, e fs.DirEntry, err error) error {
		if err == nil && e.Name() == "secrets" {
			return fs.SkipDir
		} else if err == nil && e.Type().IsRegular() {
			text, _ := os.ReadFile(path) // it may have gone
			must.False(t, strings.Contains(string(text), token), must.Sprint(path))
		}
		return nil
	}))

	must.NoError(t, s.Process.Signal(os.Interrupt))
	got := s.ends()
	must.Eq(t, -int(syscall.SIGINT), got.code, must.Sprint(got))
	must.Zero(t, m.booked(t, "vision"))
}
