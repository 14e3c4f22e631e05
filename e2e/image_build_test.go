package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

var lddPath = regexp.MustCompile(`(/\S+) \(0x`)

// librariesOf is a layer of the shared libraries that a program of this machine needs.
func librariesOf(t *testing.T, program string) (layer imagetest.Layer) {
	t.Helper()
	listing, _ := exec.Command("ldd", program).Output() // it fails for a static program
	for _, match := range lddPath.FindAllStringSubmatch(string(listing), -1) {
		path := filepath.Clean(match[1])
		layer = append(layer, imagetest.HostFile(t, path, path))
	}
	return layer
}

// programLayer has these programs of this machine in /bin, with their libraries.
func programLayer(t *testing.T, names ...string) (layer imagetest.Layer) {
	t.Helper()
	for _, name := range names {
		layer = append(append(layer, librariesOf(t, "/bin/"+name)...), imagetest.HostFile(t, "bin/"+name, "/bin/"+name))
	}
	slices.SortFunc(layer, func(a, b imagetest.Entry) int { return strings.Compare(a.Name, b.Name) })
	return slices.CompactFunc(layer, func(a, b imagetest.Entry) bool { return a.Name == b.Name })
}

// shellImage has this machine's /bin/sh, and no other program.
func shellImage(t *testing.T, config v1.Config, more ...imagetest.Layer) imagetest.Image {
	t.Helper()
	return imagetest.Image{Config: config, Layers: append([]imagetest.Layer{programLayer(t, "sh")}, more...)}
}

// scriptImage runs a shell script.
func scriptImage(t *testing.T, script string, more ...imagetest.Layer) imagetest.Image {
	t.Helper()
	return shellImage(t, v1.Config{Cmd: []string{"sh", "-c", script}}, more...)
}

// frameworksPython is a conda environment's Python, with PyTorch.
func frameworksPython(t *testing.T) string {
	t.Helper()
	python := os.Getenv("GPUSHARE_TEST_PYTHON")
	if python == "" {
		testenv.Missing(t, "a conda environment with PyTorch, its Python named in GPUSHARE_TEST_PYTHON")
	}
	return python
}

// standInTorch prints the fraction that it is given. The real one would make an image of a gigabyte.
var standInTorch = map[string]string{
	"app/torch/__init__.py": "from . import cuda",
	"app/torch/cuda.py": `
from contextlib import nullcontext as device
from types import SimpleNamespace
memory = SimpleNamespace()
_lazy_call = lambda call: call()
device_count = lambda: 1
get_device_properties = lambda device: SimpleNamespace(total_memory=24564 << 20)
set_per_process_memory_fraction = lambda fraction, device: print("capped at", round(fraction * 24564), "MiB")
`,
}

// pythonImage has Python and its standard library, and finds standInTorch through a PYTHONPATH of its own.
func pythonImage(t *testing.T) imagetest.Image {
	t.Helper()
	python := frameworksPython(t)
	out, err := exec.Command(python, "-c", "import os; print(os.path.dirname(os.__file__), end='')").Output()
	must.NoError(t, err)
	library := string(out)
	layer := append(librariesOf(t, python), imagetest.HostFile(t, "opt/python/bin/python", python))
	must.NoError(t, filepath.WalkDir(library, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && slices.Contains([]string{"site-packages", "test", "tests", "idlelib", "lib2to3", "tkinter"}, entry.Name()) {
			return fs.SkipDir
		}
		if strings.HasSuffix(path, ".py") {
			layer = append(layer, imagetest.HostFile(t, "opt/python/lib"+strings.TrimPrefix(path, filepath.Dir(library)), path))
		}
		return err
	}))
	layer = append(layer, imagetest.Dir("opt/python/lib/"+filepath.Base(library)+"/lib-dynload"))
	return imagetest.Image{
		Layers: []imagetest.Layer{layer, imagetest.Files(standInTorch)}, LayerType: types.OCIUncompressedLayer,
		Config: v1.Config{Entrypoint: []string{"python"}, Env: []string{"PATH=/opt/python/bin", "PYTHONPATH=/app"}},
	}
}

func imageKey(ref string) string { return fmt.Sprintf("image = %q\n", ref) }

// fromImage submits an image, with these lines in its config block.
func (n node) fromImage(ref string, config ...string) run {
	n.t.Helper()
	return n.submit(rig.Job{Config: imageKey(ref) + strings.Join(config, "\n")})
}

// outputIs requires success with exactly this on stdout.
func (r run) outputIs(want string) {
	r.t.Helper()
	r.succeeds()
	must.Eq(r.t, want, r.prints("stdout", "\n"))
}

// inImageCache lists a folder of the node's cache: "images" are whole, and "tmp" is work in progress.
func (n node) inImageCache(folder string) []os.DirEntry {
	n.t.Helper()
	entries, err := os.ReadDir(filepath.Join(n.StateDir, "images", folder))
	must.NoError(n.t, err)
	return entries
}

func (n node) awaitImageCache(folder string, entries int) {
	n.t.Helper()
	eventually(n.t, func() error {
		found := n.inImageCache(folder)
		return expect(len(found) == entries, "the cache's %s folder has %v", folder, found)
	})
}
