package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// What the CUDA probe prints with the libraries beside NVML, and with those of a CDI spec.
const (
	besideNVML = "1 card, driver 615.00, /.gpushare/nvidia/lib/libcuda.so.1\n"
	throughCDI = "1 card, driver 615.00, /usr/lib64/libcuda.so.1\n"
)

// cdiNode reads specs from a folder that starts empty, and so never from the machine's own.
func cdiNode(t *testing.T, cards []simcard.Spec, plugin string) (_ node, specs string) {
	t.Helper()
	specs = t.TempDir()
	return startNode(t, rig.NodeConfig{Cards: cards, Plugin: fmt.Sprintf("cdi_spec_dirs = [%q]\n%s", specs, plugin)}), specs
}

// generateCDISpec runs NVIDIA's own tool on the simulated node, and returns the spec.
func (n node) generateCDISpec(dir string, flags ...string) string {
	n.t.Helper()
	ctk, file := os.Getenv("GPUSHARE_TEST_NVIDIA_CTK"), filepath.Join(dir, "nvidia.yaml")
	if ctk == "" {
		testenv.Missing(n.t, "nvidia-ctk, named in GPUSHARE_TEST_NVIDIA_CTK, with nvidia-cdi-hook beside it")
	}
	out, err := exec.CommandContext(patient(n.t), ctk, append([]string{
		"cdi", "generate", "--output", file, "--driver-root", n.Sim.Dir(),
		"--nvidia-cdi-hook-path", filepath.Join(filepath.Dir(ctk), "nvidia-cdi-hook"),
	}, flags...)...).CombinedOutput()
	must.NoError(n.t, err, must.Sprint(string(out)))
	spec, err := os.ReadFile(file)
	must.NoError(n.t, err)
	return string(spec)
}

// cudaProbe is at the same path for host programs and for images.
func (n node) cudaProbe() string {
	n.t.Helper()
	probe := filepath.Join(n.Sim.Dir(), "cudaprobe")
	out, err := exec.Command("cc", "-o", probe, "testdata/cudaprobe.c", "-ldl").CombinedOutput()
	must.NoError(n.t, err, must.Sprint(string(out)))
	return probe
}

// runsScript is the config for an image of shellImage's to run a script with a share.
func runsScript(script string) string {
	return fmt.Sprintf("command = \"sh\"\nargs = %s\n%s", rig.List("-c", script), gpuBlock(""))
}

func TestTasksGetTheLibrariesBesideNVML(t *testing.T) {
	n, _ := cdiNode(t, oneCard, "")
	probe := n.cudaProbe()
	// As in /usr/lib, where the host's libc lies beside the driver.
	must.NoError(t, os.WriteFile(filepath.Join(n.Sim.LibraryDir(), "libc.so.6"), []byte("the host's"), 0o755))
	image := imagetest.NewRegistry(t).Push(t, "plain:1",
		shellImage(t, v1.Config{Env: []string{"LD_LIBRARY_PATH=/of/image"}}, librariesOf(t, probe))).Ref

	script := probe + "; echo $LD_LIBRARY_PATH; cd /.gpushare/nvidia/lib && echo *"
	const listing = ":/.gpushare/nvidia/lib\nlibcuda.so libcuda.so.1 libcuda.so.615.00 libnvidia-ml.so libnvidia-ml.so.1 libnvidia-ml.so.615.00\n"
	onHost := n.submit(rig.Job{Shell: script, Config: gpuBlock(""), Task: `env { LD_LIBRARY_PATH = "/of/job" }`})
	inImage, cardless := n.fromImage(image, runsScript(script)), n.submit(rig.Job{Shell: `echo "[$LD_LIBRARY_PATH]" /.gpushare/*`})
	onHost.outputIs(besideNVML + "/of/job" + listing)
	inImage.outputIs(besideNVML + "/of/image" + listing)
	must.SliceEmpty(t, inImage.succeeds().Messages("No NVIDIA libraries"))
	cardless.outputIs("[] /.gpushare/python\n")

	// Another version is installed, while the kernel still runs 615.00.
	must.NoError(t, n.Sim.Install(simcard.OldLibrary))
	n.fromImage(image, runsScript(probe)).outputIs(besideNVML)

	early := n.fromImage(image, runsScript(fmt.Sprintf("%s touch %s await %s; %s", n.Sim.Workload(), n.signal("started"), n.signal("removed"), probe)))
	n.awaitSignal("started")
	files, err := filepath.Glob(filepath.Join(n.Sim.LibraryDir(), "libcuda*"))
	must.NoError(t, err)
	for _, file := range files {
		must.NoError(t, os.Remove(file))
	}
	n.raise("removed")
	early.outputIs(besideNVML)
	n.fromImage(image, runsScript(probe)).event("No NVIDIA libraries in the image", "libcuda.so.1 is not beside NVML in "+n.Sim.LibraryDir())
}

func TestImagesUseTheSpecAndHooksOfNVIDIAsToolkit(t *testing.T) {
	n, specs := cdiNode(t, twoCards, "pool {\nname = \"other\"\ncards = [\"1\"]\n}")
	probe := n.cudaProbe()
	image := imagetest.NewRegistry(t).Push(t, "cuda:1", shellImage(t, v1.Config{
		Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}, Cmd: []string{"sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia* /usr/lib64/libcuda*; " + probe + " || :"},
	}, librariesOf(t, probe))).Ref

	t.Run("for the granted card only", func(t *testing.T) {
		n := n.in(t)
		n.generateCDISpec(specs)
		// The links are one hook's work, and the loader finds the folder through another's cache.
		n.fromImage(image, gpuBlock(`pool = "other"`)).outputIs(fmt.Sprintf(
			"void /dev/nvidia-uvm /dev/nvidia%d /dev/nvidiactl /usr/lib64/libcuda.so /usr/lib64/libcuda.so.1 /usr/lib64/libcuda.so.615.00\n%s", n.Sim.Card(1).Minor, throughCDI))
		n.fromImage(image).outputIs("all /dev/nvidia* /usr/lib64/libcuda*\n")
		doctor, _ := n.gpushare("doctor") // its exit code depends on the machine
		containsAll(t, doctor, "nvidia.yaml gives NVIDIA's libraries to images", "it starts in a sandbox, with the libraries in")
	})

	t.Run("unless it names cards only by index", func(t *testing.T) {
		n := n.in(t)
		n.generateCDISpec(specs, "--device-name-strategy", "index")
		n.fromImage(image, runsScript(probe)).outputIs(besideNVML)
		doctor, _ := n.gpushare("doctor")
		containsAll(t, doctor, "does not name card 0 by its UUID")
	})

	t.Run("without the sockets of NVIDIA's daemons", func(t *testing.T) {
		n := n.in(t)
		doors := []string{"/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"}
		for _, door := range doors {
			path := filepath.Join(n.Sim.Dir(), door)
			must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
			// Bound under a shorter name, as a socket's may have only 107 bytes.
			short := filepath.Join(n.Sim.Dir(), "s")
			daemon, err := net.Listen("unix", short)
			must.NoError(t, err)
			t.Cleanup(func() { _ = daemon.Close() })
			must.NoError(t, os.Rename(short, path))
		}
		spec := n.generateCDISpec(specs)
		containsAll(t, spec, doors...)
		script := runsScript("for door in " + strings.Join(doors, " ") + `; do [ -e $door ] && echo $door; done; ` + probe)
		n.fromImage(image, script).outputIs(throughCDI)

		// Older toolkits mount them read-only, which does not close a socket.
		older := strings.ReplaceAll(spec, "- noexec\n", "- noexec\n            - ro\n")
		must.NotEq(t, spec, older)
		must.NoError(t, os.WriteFile(filepath.Join(specs, "nvidia.yaml"), []byte(older), 0o644))
		// Nor is a spec out of date because a daemon has stopped.
		must.NoError(t, os.Remove(filepath.Join(n.Sim.Dir(), doors[0])))
		n.fromImage(image, script).outputIs(throughCDI)
	})

	t.Run("unless an upgrade has removed its files", func(t *testing.T) {
		n := n.in(t)
		n.generateCDISpec(specs)
		must.NoError(t, n.Sim.Install(simcard.OldLibrary))
		must.NoError(t, os.Remove(filepath.Join(n.Sim.LibraryDir(), "libcuda.so.615.00")))
		r := n.fromImage(image, runsScript(probe))
		r.event("Not using CDI", "out of date", "libcuda.so.615.00", "nvidia-ctk cdi generate")
		r.outputIs(besideNVML)
	})
}

// With these variables NVIDIA's hook would replace the limit on cgroup v2, and fail the start on v1.
func TestHardLimitIsNotReplacedThroughNVIDIAsHook(t *testing.T) {
	n, specs := cdiNode(t, hardLimitCard(t), "")
	containsAll(t, n.generateCDISpec(specs), "apply-cuda-memory-limits")
	n.awaitAttribute("hard_limit", "true")
	registry := imagetest.NewRegistry(t)
	image := func(tag string, env ...string) string {
		return imageKey(registry.Push(t, tag, shellImage(t, v1.Config{Env: env})).Ref) + runsScript("exec "+n.Sim.Workload()+" total")
	}
	plain := image("plain:1")
	for _, c := range []struct {
		variable string
		job      rig.Job
	}{
		{"NVIDIA_GPU_MEMORY_LIMIT", rig.Job{Config: plain, Task: `env { NVIDIA_GPU_MEMORY_LIMIT = "20000" }`}},
		{"NVIDIA_GPU_MEMORY_REQUEST", rig.Job{Config: plain, Task: `env { NVIDIA_GPU_MEMORY_REQUEST = "1" }`}},
		{"NVIDIA_GPU_MEMORY_LIMIT", rig.Job{Config: image("greedy:1", "NVIDIA_GPU_MEMORY_LIMIT=20000")}},
	} {
		r := n.submit(c.job)
		r.outputIs(strings.TrimSuffix(quarter, "MiB") + "\n")
		r.event("Ignoring the variable", c.variable)
	}
}

// spyHook finds the container's root as NVIDIA's hooks do, and leaves there what it saw of the task's variables.
const spyHook = `#!/bin/sh -e
bundle=$(sed 's/.*"bundle":"\([^"]*\)".*/\1/')
root=$(sed 's/.*"root":{"path":"\([^"]*\)".*/\1/' "$bundle/config.json")
echo "hook saw [$(env | cat - "$bundle/config.json" | grep -o 'from-[a-z]*')]" >"$root/hooked"
`

func TestCDIHooksSeeNoneOfTheTasksVariables(t *testing.T) {
	n, specs := cdiNode(t, oneCard, "")
	hook := filepath.Join(specs, "hook")
	must.NoError(t, os.WriteFile(hook, []byte(spyHook), 0o755))
	must.NoError(t, os.WriteFile(filepath.Join(specs, "spy.json"), fmt.Appendf(nil, `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": %q,
		"containerEdits": {"env": ["BOTH=spec"], "hooks": [{"hookName": "createContainer", "path": %q}]}}]}`, n.Sim.Card(0).UUID, hook), 0o644))
	image := imagetest.NewRegistry(t).Push(t, "plain:1", shellImage(t, v1.Config{Env: []string{"IMAGE=from-image", "PATH=/from-image:/usr/bin:/bin"}})).Ref
	n.submit(rig.Job{
		Config: imageKey(image) + runsScript(`read line </hooked; echo "$line" $IMAGE $JOB $BOTH`), Task: "env {\nJOB = \"from-job\"\nBOTH = \"from-job\"\n}",
	}).outputIs("hook saw [] from-image from-job spec\n")
}

// Debian's nvidia-smi gets as far as nvmlInternalGetExportTable, which is private and so not simulated.
func TestDebiansNvidiaSmiStartsNVMLInAnImage(t *testing.T) {
	smi := os.Getenv("GPUSHARE_TEST_NVIDIA_SMI")
	if smi == "" {
		testenv.Missing(t, "Debian's nvidia-smi, from `make .tools/nvidia-smi/nvidia-smi`")
	}
	n, specs := cdiNode(t, oneCard, "")
	must.NoError(t, exec.Command("install", "-D", smi, filepath.Join(n.Sim.Dir(), "usr/bin/nvidia-smi")).Run())
	image := imagetest.NewRegistry(t).Push(t, "plain:1", shellImage(t, v1.Config{}, librariesOf(t, smi))).Ref
	says := func(path, text string) {
		t.Helper()
		containsAll(t, n.fromImage(image, runsScript("command -v nvidia-smi; nvidia-smi -L; echo end")).prints("stdout", "end\n"), path+"\n", text)
	}
	const started = "Mismatch in versions between nvidia-smi and NVML"
	says("/.gpushare/nvidia/bin/nvidia-smi", started)
	n.generateCDISpec(specs)
	says("/usr/bin/nvidia-smi", started)
	n.Sim.SetDriver(simcard.DriverNotLoaded)
	says("/usr/bin/nvidia-smi", "couldn't communicate with the NVIDIA driver")
}

func TestSandboxMayLockAsMuchMemoryAsItHasRAM(t *testing.T) {
	const ram = 200 << 20
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	var own unix.Rlimit
	must.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &own))
	want := max(ram, own.Cur)
	if exec.Command("sh", "-c", fmt.Sprint("ulimit -l ", ram>>10)).Run() != nil {
		t.Log("this machine refuses to raise the hard limit, so the task must start with that; `make test-cgroup2` raises it")
		want = own.Max
	}
	text := fmt.Sprintln(want >> 10)
	if want == unix.RLIM_INFINITY {
		text = "unlimited\n"
	}
	n.submit(rig.Job{Shell: "ulimit -l", RAM: ram >> 20}).outputIs(text)
}
