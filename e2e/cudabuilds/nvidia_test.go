package cudabuilds

import (
	"debug/elf"
	"fmt"
	"maps"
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

	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// The tests in this file use NVIDIA's own libcuda, libcudart and headers, and no stand-in.

const (
	toolkit = "nvidia/targets/x86_64-linux"
	// compat is where an image brings a libcuda of its own.
	compat = "/usr/local/cuda/compat"
)

// compile returns the path of what cc wrote.
func compile(t *testing.T, args ...string) string {
	t.Helper()
	output := filepath.Join(t.TempDir(), "output")
	text, err := exec.Command("cc", append([]string{
		"-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-fPIE", "-pie", "-isystem", installed(t, toolkit+"/include"), "-o", output,
	}, args...)...).CombinedOutput()
	must.NoError(t, err, must.Sprint(string(text)))
	return output
}

func TestTheFrontsDeclareWhatNVIDIAsHeadersDo(t *testing.T) {
	t.Parallel()
	compile(t, "-c", "-Wcast-function-type", "-Wno-deprecated-declarations", "-iquote", "../../internal/limiter/c", "testdata/declarations.c")
}

// place is where a function is: a file, and an offset in it.
type place struct {
	file   string
	offset uint64
}

// places reads the lines of testdata/addresses.c that have this label.
func (k task) places(label string) map[string]place {
	found := map[string]place{}
	for _, line := range k.says(label) {
		var name string
		var p place
		_, err := fmt.Sscan(line, &name, &p.file, &p.offset)
		must.NoError(k.n.t, err)
		found[name] = p
	}
	return found
}

// exportsOf gives the offset of each function that a library exports.
func exportsOf(t *testing.T, path string) map[string]uint64 {
	t.Helper()
	library, err := elf.Open(path)
	must.NoError(t, err)
	symbols, err := library.DynamicSymbols()
	must.NoError(t, err)
	must.NoError(t, library.Close())
	exports := map[string]uint64{}
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF {
			exports[s.Name] = s.Value
		}
	}
	return exports
}

// linkAgainstFront compiles a program with `-lcuda`, in a folder where that is the front on this library.
func linkAgainstFront(t *testing.T, libcuda, source string) string {
	t.Helper()
	library, err := os.Open(libcuda)
	must.NoError(t, err)
	front, err := limiter.Terms{}.Front(library, libcuda, "/nowhere")
	must.NoError(t, err)
	must.NoError(t, library.Close())
	folder := t.TempDir()
	must.NoError(t, os.WriteFile(filepath.Join(folder, "libcuda.so"), front, 0o755))
	return compile(t, source, "-L", folder, "-lcuda", "-ldl")
}

var lddPath = regexp.MustCompile(`(/\S+) \(0x`)

// compatImage has NVIDIA's libcuda where NVIDIA's images do, these programs in /bin, and the libraries of both.
func compatImage(t *testing.T, libcuda string, programs map[string]string) imagetest.Image {
	t.Helper()
	layer := imagetest.Layer{
		imagetest.HostFile(t, compat+"/"+filepath.Base(libcuda), libcuda),
		imagetest.Symlink(compat+"/libcuda.so.1", filepath.Base(libcuda)),
		imagetest.Symlink(compat+"/libcuda.so", "libcuda.so.1"),
	}
	for name, path := range programs {
		layer = append(layer, imagetest.HostFile(t, "bin/"+name, path))
	}
	listing, err := exec.Command("ldd", append(slices.Collect(maps.Values(programs)), libcuda)...).Output()
	must.NoError(t, err)
	libraries := map[string]bool{}
	for _, match := range lddPath.FindAllStringSubmatch(string(listing), -1) {
		if path := filepath.Clean(match[1]); !libraries[path] && !limiter.LibraryName.MatchString(filepath.Base(path)) {
			layer, libraries[path] = append(layer, imagetest.HostFile(t, path, path)), true
		}
	}
	return imagetest.Image{
		Layers: []imagetest.Layer{layer}, LayerType: types.OCIUncompressedLayer,
		Config: v1.Config{Env: []string{"PATH=/bin", "LD_LIBRARY_PATH=" + compat}},
	}
}

func TestTheFrontOnNVIDIAsOwnLibcuda(t *testing.T) {
	t.Parallel()
	n := startNode(t, 0)
	libcuda, err := filepath.EvalSymlinks(installed(t, "nvidia/cuda-compat/libcuda.so.1"))
	must.NoError(t, err)
	exports, runtime := exportsOf(t, libcuda), installed(t, toolkit+"/lib")
	image := imagetest.NewRegistry(t).Push(t, "compat:1", compatImage(t, libcuda, map[string]string{
		"sh":        "/bin/sh",
		"addresses": linkAgainstFront(t, libcuda, "testdata/addresses.c"),
		"shared":    compile(t, "testdata/runtime.c", "-L", runtime, "-Wl,-rpath,"+runtime, "-lcudart"),
		"static":    compile(t, "testdata/runtime.c", "-L", runtime, "-lcudart_static", "-ldl", "-lrt", "-pthread"),
	})).Ref
	run := func(gpu string) task {
		job := lab.Sharing(gpu)
		job.Config += fmt.Sprintf("image = %q\n", image)
		job.Shell = "set -e; addresses " + strings.Join(slices.Sorted(maps.Keys(exports)), " ") + "; shared; static; echo all done"
		k := n.run(job)
		k.succeeds()
		k.says("all")
		return k
	}
	bare, fronted := run("limiter = false"), run("")

	// Every export resolves: a wrapped one to the front, and any other to NVIDIA's own code.
	resolved := fronted.places("export")
	must.MapLen(t, len(exports), resolved)
	front, nvidias := resolved["cuMemAlloc_v2"].file, resolved["cuLaunchKernel"].file
	must.NotEq(t, front, nvidias)
	hookFor, wrappedCalls := map[uint64]place{}, map[string]bool{}
	for name, offset := range exports {
		if resolved[name].file == front {
			call, _, _ := strings.Cut(name, "_")
			hookFor[offset], wrappedCalls[call] = resolved[name], true
			must.False(t, strings.HasPrefix(name, "cuLaunch") || strings.HasPrefix(name, "cuMemcpyHtoD"), must.Sprint(name))
		} else {
			must.Eq(t, place{nvidias, offset}, resolved[name], must.Sprint(name))
		}
	}
	for name, linked := range fronted.places("linked") {
		must.Eq(t, resolved[name], linked, must.Sprint(name))
	}

	// cuGetProcAddress gives the form that NVIDIA's would, and no form of a wrapped call goes round the front.
	want, got := bare.places("lookup"), fronted.places("lookup")
	must.MapLen(t, len(want), got)
	for lookup, theirs := range want {
		if call, _, _ := strings.Cut(lookup, "/"); wrappedCalls[call] {
			must.Eq(t, hookFor[theirs.offset], got[lookup], must.Sprint(lookup))
		} else {
			must.Eq(t, place{nvidias, theirs.offset}, got[lookup], must.Sprint(lookup))
		}
	}
	t.Logf("%d exports, of which the front wraps %d, and %d lookups", len(exports), len(hookFor), len(want))

	// With gpu.compute, each launch of a kernel is wrapped too, in every form.
	paced := run(`compute = "idle"`)
	front, launches := paced.places("export")["cuMemAlloc_v2"].file, 0
	for _, label := range []string{"export", "lookup"} {
		for name, at := range paced.places(label) {
			if strings.HasPrefix(name, "cuLaunch") && !strings.Contains(name, "HostFunc") && !strings.Contains(name, "MultiDevice") {
				must.Eq(t, front, at.file, must.Sprint(name))
				launches++
			}
		}
	}
	must.Greater(t, 30, launches)

	// Error 100 says that there is no card. It comes only after the runtime has accepted the driver.
	for _, k := range []task{bare, fronted, paced} {
		must.Eq(t, []string{"100"}, k.says("init"))
		must.Eq(t, slices.Repeat([]string{"driver 13020, count 100, malloc 100"}, 2), k.says("runtime"))
	}
}
