package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const (
	seesShare = "cuda free 3328 total 3328\n"
	seesCard  = "total 24192\n"
)

// everyName loads the libraries in each way that programs do, and prints seesShare for each.
const everyName = `HOG info; HOG library libcuda.so info; HOG via proc info
env -i HOG info; env -i HOG library libcuda.so info
HOG library $(ldconfig -p | while read -r name kind arrow file; do [ $name = libcuda.so.1 ] && echo $file && break; done) info
env -i HOG nvml`

func requireSharesSeen(t *testing.T, out string) {
	t.Helper()
	must.Eq(t, 6, strings.Count(out, seesShare), must.Sprint(out))
	must.StrHasSuffix(t, "nvml free 3328 total 4096 used 768\n", out)
}

// toolsLayer has what everyName needs.
func (n cudaNode) toolsLayer() imagetest.Layer {
	return append(programLayer(n.t, "env"), imagetest.HostFile(n.t, "sbin/ldconfig", "/sbin/ldconfig"))
}

func (n cudaNode) inImage(ref, script string, task ...string) run {
	n.t.Helper()
	return n.submit(rig.Job{Task: strings.Join(task, "\n"), Config: fmt.Sprintf("%scommand = \"sh\"\nargs = %s\n%s", imageKey(ref), rig.List("-c", n.expand(script)), gpuBlock(fourGiB))})
}

func TestFrontsAreFoundByEveryName(t *testing.T) {
	plain, specs := cdiNode(t, oneCard, "")
	n := withCUDA(plain)
	image := imagetest.NewRegistry(t).Push(t, "plain:1", shellImage(t, v1.Config{}, n.toolsLayer())).Ref
	requireSharesSeen(t, n.shell(fourGiB, everyName).ranOnce())
	requireSharesSeen(t, n.inImage(image, everyName).ranOnce())
	// As after a package's installation.
	must.Eq(t, seesShare, n.inImage(image, "echo 'include /etc/ld.so.conf.d/*.conf' >/etc/ld.so.conf && ldconfig && env -i HOG info", `user = "root"`).ranOnce())

	// The host's own files, by their paths, as a host program finds them in /usr/lib.
	for _, name := range []string{"libcuda.so", "libcuda.so.1", "libcuda.so.615.00"} {
		must.StrHasSuffix(t, seesShare, n.cuda(fourGiB, "library "+filepath.Join(n.Sim.LibraryDir(), name)+" info").ranOnce())
	}

	n.generateCDISpec(specs)
	out := n.inImage(image, "HOG where cuMemAlloc_v2; "+everyName).ranOnce()
	must.StrHasPrefix(t, "/usr/lib64/libcuda.so.1\n", out)
	requireSharesSeen(t, out)
}

func TestFrontWrapsTheLibcudaThatAnImageBrings(t *testing.T) {
	plain, specs := cdiNode(t, oneCard, "")
	n := withCUDA(plain)
	const compat = "usr/local/cuda-14.0/compat/"
	layer := append(n.toolsLayer(),
		imagetest.HostFile(t, compat+"libcuda.so.700.10.01", filepath.Join(n.Sim.LibraryDir(), "libcuda.so.615.00")),
		imagetest.Symlink(compat+"libcuda.so.1", "libcuda.so.700.10.01"), imagetest.File(compat+"libcuda.so.bak", "no library"),
		imagetest.Symlink("etc/alternatives/cuda", "/usr/local/cuda-14.0"), imagetest.Symlink("usr/local/cuda", "/etc/alternatives/cuda"))
	image := imagetest.NewRegistry(t).Push(t, "compat:1", shellImage(t, v1.Config{}, layer)).Ref

	// It prints the front's file, and then the other name of the file that has a call which the front does not wrap.
	const which = "HOG where cuMemAlloc_v2 where cuLaunchKernel info"
	hosts := strings.SplitAfter(n.inImage(image, which).ranOnce(), "\n")
	images := strings.SplitAfter(n.inImage(image, "LD_LIBRARY_PATH=/usr/local/cuda/compat:$LD_LIBRARY_PATH "+which).ranOnce(), "\n")
	must.Eq(t, []string{"/.gpushare/nvidia/lib/libcuda.so.1\n", seesShare}, []string{hosts[0], hosts[2]})
	must.Eq(t, []string{"/usr/local/cuda/compat/libcuda.so.1\n", seesShare}, []string{images[0], images[2]})
	must.StrHasPrefix(t, "/.gpushare/limiter/", images[1])
	must.NotEq(t, hosts[1], images[1])

	// NVIDIA's hook puts the newer library first.
	n.generateCDISpec(specs)
	out := n.inImage(image, which).ranOnce()
	must.StrContains(t, out, "/compat/libcuda.so.1\n")
	must.StrHasSuffix(t, seesShare, out)
}

func TestProgramsLinkAgainstTheFront(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	must.NoError(t, os.WriteFile(n.signal("linked.c"), []byte(`#include <stdio.h>
int cuInit(unsigned), cuDeviceTotalMem_v2(size_t *, int);
int main(void) { size_t total; return cuInit(0) || cuDeviceTotalMem_v2(&total, 0) || printf("%zu\n", total >> 20) < 0; }`), 0o644))
	// A module that uses no wrapped call, as Triton's launchers are.
	must.NoError(t, os.WriteFile(n.signal("module.c"), []byte("int cuInit(unsigned);\nint start(void) { return cuInit(0); }"), 0o644))
	must.Eq(t, "3328\n1\n", n.submit(rig.Job{RAM: 256, Config: gpuBlock(fourGiB), Shell: n.expand(
		"cd /local && cc @linked.c -lcuda && env -i ./a.out && cc -shared -fPIC -Wl,--as-needed,--no-undefined @module.c -lcuda && ldd a.out | grep -c libcuda.so.1")}).ranOnce())
}

func TestFrontSkipsTheCallsThatAnOldDriverLacks(t *testing.T) {
	n := withCUDA(startNode(t, rig.NodeConfig{Cards: oneCard, Prepare: func(n *rig.Node, _ *rig.NodeConfig) error { return n.Sim.Install(simcard.OldLibrary) }}))
	must.Eq(t, "async 100: 500\nplain 9000: 2\nplain 100: 0\n", n.cuda(fourGiB, "alloc async 100MiB alloc plain 9000MiB alloc plain 100MiB").ranOnce())
}

const tellsCaps = `echo "[$XLA_PYTHON_CLIENT_MEM_FRACTION][$CUPY_GPU_MEMORY_LIMIT][$LLAMA_ARG_FIT_TARGET][$PYTHONPATH]"; HOG info`

// isUnderCaps is for a task that runs tellsCaps.
func (r run) isUnderCaps(reason string) {
	r.t.Helper()
	r.event("No limiter", reason, "Framework caps")
	r.succeeds()
	must.StrNotContains(r.t, r.prints("stdout", seesCard), "[]")
}

func TestLimiterTakesThePlaceOfCapsUnlessItIsOff(t *testing.T) {
	n := withCUDA(startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true}))
	must.Eq(t, "[][][][]\n"+seesShare, n.shell(fourGiB, tellsCaps).ranOnce())
	must.Eq(t, "[][][][]\n"+seesShare, n.submit(rig.Job{Shell: n.expand(tellsCaps), Resources: deviceBlock("gib", 4)}).ranOnce())
	n.shell(fourGiB+"\nlimiter = false", tellsCaps).isUnderCaps("gpu.limiter is off")
	containsAll(t, n.doctor(), "tasks see their share as the card")

	for _, key := range []string{"limiter = false", `action = "report"`} {
		off := withCUDA(anotherNode(t, rig.NodeConfig{Cards: oneCard, Plugin: "watchdog {\n" + key + "\n}"}))
		off.awaitAttribute("limit", "caps")
		off.shell(fourGiB, tellsCaps).isUnderCaps("it is off on this node")
		containsAll(t, off.doctor(), "it is off, so tasks get framework caps")
	}
}

// doctor returns what it prints, in one line. Its exit code depends on the machine.
func (n node) doctor() string {
	out, _ := n.gpushare("doctor")
	return strings.Join(strings.Fields(out), " ")
}

func (n cudaNode) failsItsTry(reason string) {
	t := n.t
	t.Helper()
	n.shell(fourGiB, tellsCaps).isUnderCaps(reason)
	driver := n.awaitAttribute("limit", "caps").Drivers["gpushare"]
	must.True(t, driver.Healthy)
	containsAll(t, driver.HealthDescription, "tasks get framework caps", reason)
	containsAll(t, n.doctor(), "it failed the driver's try", reason)
}

func TestTaskGetsCapsOnADriverThatFailsTheTry(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	n.Sim.Card(0).Set(simcard.PrivateEntryPoints)
	const reason = "cuGetProcAddress gives a cuMemAlloc that goes round the limiter"
	containsAll(t, n.doctor(), "it does not work here", reason)
	n.failsItsTry(reason)
}

func TestTaskGetsCapsIfTheFrontIsBroken(t *testing.T) {
	needsAgents(t)
	program, err := os.ReadFile(filepath.Join(os.Getenv("GPUSHARE_PLUGIN_DIR"), driverProgram))
	must.NoError(t, err)
	front, err := os.ReadFile("../internal/limiter/built/libcuda-" + runtime.GOARCH)
	must.NoError(t, err)
	must.True(t, bytes.Contains(program, front))
	plugins := t.TempDir()
	must.NoError(t, os.WriteFile(filepath.Join(plugins, "broken"), bytes.Replace(program, front, bytes.ReplaceAll(front, []byte("libc.so.6"), []byte("libx.so.6")), 1), 0o644))
	// A copy by another process: a child of this one could hold a file that it wrote open, and running that would fail.
	must.NoError(t, exec.Command("install", filepath.Join(plugins, "broken"), filepath.Join(plugins, driverProgram)).Run())
	withCUDA(startNode(t, rig.NodeConfig{Cards: oneCard, PluginDir: plugins})).failsItsTry("libx.so.6")
}

func TestMuslImageGetsCaps(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	image := imagetest.NewRegistry(t).Push(t, "musl:1", imagetest.New(imagetest.Files(map[string]string{"lib/ld-musl-x86_64.so.1": "the loader"}))).Ref
	r := n.fromImage(image, fmt.Sprintf("command = %q\nargs = %s", n.Sim.Workload(), rig.List("env", "CUPY_GPU_MEMORY_LIMIT", "forever")), gpuBlock(fourGiB))
	r.event("No limiter", "the image has musl", "Framework caps")
	r.prints("stdout", "CUPY_GPU_MEMORY_LIMIT=")
	containsAll(t, n.doctor(), "could not be given to 1 running task", "musl")
}

func TestLimiterIsTriedOnceAndNotJudgedWhereCUDAFails(t *testing.T) {
	fragile := startFragileNode(t, oneCard)
	n, card := withCUDA(fragile.node), fragile.Sim.Card(0)
	card.Set(simcard.Prohibited)
	n.shell(fourGiB, "true").event("No limiter", "could not be tried")
	card.Clear(simcard.Prohibited)
	n.awaitAttribute("limit", "limiter")
	must.Eq(t, seesShare, n.cuda(fourGiB, "info").ranOnce())

	// Another try would now fail.
	card.Set(simcard.PrivateEntryPoints)
	fragile.stopAgent(func() {})
	must.Eq(t, seesShare, n.cuda(fourGiB, "info").ranOnce())
}

func TestRunningTaskKeepsItsLimiterAndItsLoanThroughAnUpgrade(t *testing.T) {
	fragile := startFragileNode(t, oneCard)
	n := withCUDA(fragile.node)
	// From here on the node has a file of its own, which the next upgrade deletes.
	fragile.upgrade(func() {})
	r := n.shell(borrowing, "HOG need plain 9000MiB say ready await @done & HOG await @upgraded; HOG alloc plain 12000MiB alloc plain 2000MiB touch @done; wait")
	r.whenRunning()
	r.await(rig.Started)
	fragile.upgrade(func() {})
	n.awaitLists(0, 2)
	n.raise("upgraded")
	must.Eq(t, "plain 9000: 0\nready\nplain 12000: 2\nplain 2000: 0\n", r.ranOnce())
}
