package main

// These tests run the program as the bundle does, on machines made to look like borrowed ones.
// The two longest mostly wait, so they run side by side.

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// bundle is laid out as scripts/gpu-check.sh does it. This test program, under the name gpu-check, is the check.
var bundle string

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "gpu-check" {
		main()
		return
	}
	var err error
	if bundle, err = os.MkdirTemp("", "bundle"); err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(bundle) }()
	m.Run()
}

var fillBundle = sync.OnceValue(func() error {
	self, err := os.ReadFile("/proc/self/exe")
	return errors.Join(err, os.Chmod(bundle, 0o755), compile(filepath.Join(bundle, "workloads")),
		os.WriteFile(filepath.Join(bundle, "gpu-check"), self, 0o755),
		os.Symlink(os.Getenv("GPUSHARE_NOMAD"), filepath.Join(bundle, "nomad")),
		os.Symlink(os.Getenv("GPUSHARE_PLUGIN_DIR"), filepath.Join(bundle, "plugins")))
})

// A trial is one run of the program.
type trial struct {
	*exec.Cmd
	path string
}

// newTrial runs the script in a mount namespace of its own. The script starts the check with "$@".
func newTrial(t *testing.T, script string, args ...string) trial {
	testenv.Root(t)
	if os.Getenv("GPUSHARE_NOMAD") == "" {
		testenv.Missing(t, "Nomad and a built plugin")
	}
	must.NoError(t, fillBundle())
	path := filepath.Join(t.TempDir(), "record.json")
	// The limits are lifted, as they would judge this machine's load. A later option wins.
	cmd := exec.CommandContext(t.Context(), "/bin/sh", append([]string{"-ec", script, "sh", filepath.Join(bundle, "gpu-check"),
		"-json", path, "-python", os.Getenv("GPUSHARE_TEST_PYTHON"), "-limit", "20m", "-each", "5m"}, args...)...)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR=" + os.TempDir()}
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	cmd.Stderr = t.Output()
	return trial{cmd, path}
}

const asItIs = `exec "$@"`

func (tr trial) record() (r *record, err error) {
	text, err := os.ReadFile(tr.path)
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	return r, err
}

func (tr trial) finish(t *testing.T, code int) *record {
	t.Helper()
	err := tr.Run()
	must.Eq(t, code, tr.ProcessState.ExitCode(), must.Sprint(err))
	r, err := tr.record()
	must.NoError(t, err)
	must.True(t, r.Finished)
	return r
}

func (r *record) of(t *testing.T, check string) result {
	t.Helper()
	i := slices.IndexFunc(r.Results, func(res result) bool { return res.Check == check })
	must.NonNegative(t, i, must.Sprint("no result for ", check))
	return r.Results[i]
}

func (r *record) has(t *testing.T, check string, want outcome, words string) {
	t.Helper()
	res := r.of(t, check)
	test.Eq(t, want, res.Outcome, test.Sprint(check, ": ", res.Detail))
	test.StrContains(t, res.Detail, words)
}

func fact[T any](t *testing.T, r *record, check, name string) (value T) {
	t.Helper()
	must.NoError(t, json.Unmarshal(r.of(t, check).Facts[name], &value), must.Sprint(check, " ", name))
	return value
}

// rawAnswer is the first answer to a call, with these words for its arguments.
func rawAnswer(t *testing.T, r *record, check, call, with string) map[string]any {
	t.Helper()
	answers := fact[[]map[string]any](t, r, check, "answers")
	i := slices.IndexFunc(answers, func(a map[string]any) bool { w, _ := a["with"].(string); return a["call"] == call && w == with })
	must.NonNegative(t, i, must.Sprint("no answer to ", call))
	return answers[i]
}

func needFrameworks(t *testing.T) {
	if os.Getenv("GPUSHARE_TEST_PYTHON") == "" {
		testenv.Missing(t, "a Python with PyTorch, JAX and CatBoost in $GPUSHARE_TEST_PYTHON")
	}
}

// outsideAllocator is what python/on_simulated_card.py holds.
const outsideAllocator size.MiB = 850

func TestGPUCheckPassesOnTheSimulatedCard(t *testing.T) {
	t.Parallel()
	r := newTrial(t, asItIs, "-simulated").finish(t, 0)
	must.SliceLen(t, len(checks), r.Results)

	const onCPU = "only on the CPU"
	skips := map[string]string{"torch": onCPU, "torch-probed": onCPU, "jax": onCPU, "catboost": onCPU, "slowdown": onCPU, "cupy": "cupy",
		"limiter-step": onCPU, "host-devices": "real card", "nvenc": "real card", "limiter-smi": "simulated card", "unified-memory": "of its own", "unified-share": "of its own"}
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) {
			reason, skipping := skips[c.name]
			if skipping || c.name == "training" || c.name == "torch-overhead" || c.name == "limiter-torch" || c.name == "park" {
				needFrameworks(t)
			}
			if c.name == "hard-limit" && !cgroups.IsCgroup2UnifiedMode() {
				reason, skipping = "cgroup v2", true
			}
			r.has(t, c.name, map[bool]outcome{true: skip, false: pass}[skipping], reason)
		})
	}
	t.Run("training's figures", func(t *testing.T) {
		needFrameworks(t)
		stages := fact[[]stage](t, r, "training", "full")
		must.SliceLen(t, runsPerCard, stages)
		for _, st := range stages {
			test.Eq(t, outsideAllocator, st.Overhead)
			test.GreaterEq(t, outsideAllocator-tolerance, st.Allowance)
			test.Between(t, st.Cap-16, st.Reserved, st.Cap)
		}
	})
	t.Run("parking's figures", func(t *testing.T) {
		needFrameworks(t)
		test.Eq(t, simcard.H100.Context+64, fact[size.MiB](t, r, "park", "held_mib"))
		for _, name := range []string{"park_gb_per_second", "restore_gb_per_second"} {
			test.Between(t, 0.001, fact[float64](t, r, "park", name), float64(simcard.H100.CopySpeed)/1e9)
		}
	})
	t.Run("raw answers", func(t *testing.T) {
		raw := func(call, with string) map[string]any { return rawAnswer(t, r, "nvml-raw-busy", call, with) }
		bytes := func(amount size.MiB) any { return float64(amount.Bytes()) }
		card, held := simcard.H100, fact[size.MiB](t, r, "nvml-raw-busy", "asked_mib")
		test.Eq(t, bytes(card.Reserve+card.Unowned+held), raw("nvmlDeviceGetMemoryInfo", "")["used"])
		test.Eq(t, bytes(card.Unowned+held), raw("nvmlDeviceGetMemoryInfo_v2", "")["used"])
		test.Eq(t, bytes(card.Reserve), raw("nvmlDeviceGetMemoryInfo_v2", "")["reserved"])
		const list = "nvmlDeviceGetComputeRunningProcesses_v3"
		test.Eq[any](t, 7.0, raw(list, "no room")["return"])
		entry := raw(list, "")["value"].([]any)[0].(map[string]any)
		test.Eq(t, bytes(held), entry["used"])
		test.Eq(t, fact[any](t, r, "nvml-raw-busy", "pid"), entry["pid"])
		test.GreaterEq(t, float64(card.ListLatency.Microseconds()), raw(list, "")["microseconds"].(float64))
		test.Eq[any](t, 3.0, raw("nvmlDeviceGetMemoryLimits_v1", "/sys/fs/cgroup")["return"])
		test.SliceContains(t, fact[[]string](t, r, "nvml-raw", "symbols"), "nvmlShutdown")
	})
}

func TestGPUCheckFailsTrainingWhenTheAllowanceIsTooSmall(t *testing.T) {
	needFrameworks(t)
	r := newTrial(t, asItIs, "-simulated", "-only", "training", "-context-allowance", "512MiB").finish(t, 1)
	r.has(t, "training", fail, "up to 850 MiB outside the allocator, with an allowance of 512 MiB")
	r.has(t, "training", fail, "an honest task")
	st := fact[[]stage](t, r, "training", "trained")[0]
	must.Eq(t, []size.MiB{outsideAllocator, 512}, []size.MiB{st.Overhead, st.Allowance})
}

const noCgroups = "umount --recursive --lazy /sys/fs/cgroup\n"

func TestGPUCheckMountsCgroupsWhereThereAreNone(t *testing.T) {
	// The last line finds that the mounts were the check's alone.
	r := newTrial(t, noCgroups+`"$@"; ! grep /sys/fs/cgroup /proc/self/mountinfo`, "-simulated", "-only", "sandbox,stop").finish(t, 0)
	r.has(t, "sandbox", pass, "the watchdog read")
	r.has(t, "stop", pass, "the neighbour ran on")
}

func without(capability string) string { return `exec setpriv --bounding-set -` + capability + ` "$@"` }

func TestGPUCheckBringsFactsWhereNoSandboxCanRun(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ script, reason string }{
		"read-only cgroups": {
			`for m in $(findmnt -nrt cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro "$m"; done; ` + asItIs,
			"is read-only, so Nomad cannot make cgroups",
		},
		"nowhere to mount cgroups": {"mount -t tmpfs none /sys/fs; " + asItIs, "no cgroups are mounted, and mounting them on /sys/fs/cgroup failed"},
		"no CAP_SYS_ADMIN":         {noCgroups + without("sys_admin"), "making namespaces: operation not permitted: in a container, it must be privileged"},
		"no CAP_NET_ADMIN":         {without("net_admin"), "bringing loopback up: operation not permitted"},
		"no CAP_SETUID":            {without("setuid"), "no task can run here"},
	} {
		t.Run(name, func(t *testing.T) {
			needFrameworks(t)
			r := newTrial(t, c.script, "-simulated").finish(t, 1)
			for _, check := range checks {
				if check.name == nomad {
					r.has(t, nomad, fail, c.reason)
				} else if check.needs == nomad || check.needs == limited {
					r.has(t, check.name, fail, "not run: set-up failed: "+r.of(t, nomad).Detail[:40])
				} else if check.name == "unified-memory" {
					r.has(t, check.name, skip, "of its own")
				} else {
					r.has(t, check.name, pass, "")
				}
			}
			test.Eq(t, simcard.H100.Context, fact[size.MiB](t, r, "context", "context_mib"))
			test.Positive(t, fact[float64](t, r, "linger", "linger_seconds"))
			test.Eq(t, outsideAllocator, fact[stage](t, r, "torch-overhead", "trained").Overhead)
		})
	}
}

// inContainerDriver is a trial with no -simulated, on a machine whose driver lies in /usr/local/nvidia
// and is in no search path. Its NVML is the simulated card's, and its libcuda is cudahog's stand-in.
func inContainerDriver(t *testing.T, start string, args ...string) (trial, *simcard.Node) {
	tr := newTrial(t, `
		mount -t tmpfs none /usr/local
		mkdir -p /usr/local/nvidia/lib64
		cp -a "$LIBRARIES"/lib* /usr/local/nvidia/lib64
		cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o /usr/local/nvidia/lib64/libcuda.so.1 ../../example/cudahog/testdata/libcuda.c
		cp -a /dev/null /dev/zero /dev/random /dev/urandom "$NODES"
		mount --bind "$NODES" /dev
		`+noCgroups+start, args...)
	kit, err := simcard.OpenKit(filepath.Join(bundle, "workloads"))
	must.NoError(t, err)
	node, err := kit.NewNode(t.TempDir(), simcard.H100)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, node.Close()) })
	tr.Env = append(tr.Env, "LIBRARIES="+node.LibraryDir(), "NODES="+node.DevRoot())
	return tr, node
}

func TestGPUCheckRunsCUDAFromADriverInUsrLocalNvidia(t *testing.T) {
	tr, _ := inContainerDriver(t, asItIs, "-only", "machine,nvml-raw,driver-libraries,image-cuda")
	r := tr.finish(t, 0)
	must.False(t, r.Simulated)
	r.has(t, "nvml-raw", pass, "/usr/local/nvidia/lib64/libnvidia-ml.so.1")
	r.has(t, "driver-libraries", pass, "ran a kernel")
	r.has(t, "image-cuda", pass, "ran a kernel")
	test.StrContains(t, strings.Join(fact[[]string](t, r, "machine", "driver"), "\n"), "libcuda.so.1")
}

// cudahog's stand-in for libcuda gives no UUID, so the limiter cannot tell which card it is.
func TestGPUCheckSaysWhyTheLimitersTryFailed(t *testing.T) {
	tr, _ := inContainerDriver(t, asItIs, "-only", "limiter-kernel")
	r := tr.finish(t, 1)
	r.has(t, limited, fail, "got no limiter")
	r.has(t, limited, fail, "No limiter: ")
	r.has(t, "limiter-kernel", fail, "not run: limiter failed")
}

func TestGPUCheckFindsThatDriverWithoutPrivilegesToo(t *testing.T) {
	tr, _ := inContainerDriver(t, without("sys_admin"), "-only", "cards")
	tr.finish(t, 0).has(t, "cards", pass, "H100")
}

func TestGPUCheckReportsACardThatNeedsAReset(t *testing.T) {
	tr, node := inContainerDriver(t, asItIs, "-only", "nvml-raw,sandbox")
	node.Card(0).SetRecoveryAction(1)
	r := tr.finish(t, 1)
	test.Eq[any](t, 1.0, rawAnswer(t, r, "nvml-raw", "nvmlDeviceGetFieldValues", "field 230")["value"])
	r.has(t, nomad, fail, "reset")
}

func TestGPUCheckRecordsWhatAnOldNVMLLacks(t *testing.T) {
	tr, node := inContainerDriver(t, asItIs, "-only", "nvml-raw")
	must.NoError(t, node.Install(simcard.BareLibrary))
	r := tr.finish(t, 0)
	r.has(t, "nvml-raw", pass, "nvmlDeviceGetMemoryInfo_v2")
	test.Eq[any](t, true, rawAnswer(t, r, "nvml-raw", "nvmlDeviceGetFieldValues", "field 230")["missing"])
}

func TestGPUCheckFailsWhenADeviceNodeStaysOpen(t *testing.T) {
	// The simulated NVML opens none, so the probe inherits one. In a new mount namespace it would lose its name.
	tr, _ := inContainerDriver(t, without("sys_admin")+" 9>/dev/nvidia-held", "-only", "nvml-raw")
	tr.finish(t, 1).has(t, "nvml-raw", fail, `keeps ["/dev/nvidia-held"] open`)
}

func TestGPUCheckNamesTheCallInWhichACardHangs(t *testing.T) {
	tr, node := inContainerDriver(t, asItIs, "-each", "10s")
	node.Card(0).Set(simcard.Hang)
	r := tr.finish(t, 1)
	r.has(t, "nvml-raw", fail, `no end within 10s, at: {"call": "nvmlDeviceGetHandleByIndex_v2", "card": 0`)
	test.Eq[any](t, 1.0, rawAnswer(t, r, "nvml-raw", "nvmlDeviceGetCount_v2", "")["value"])
	r.has(t, "stop", fail, "not run: cards failed")
}

func TestGPUCheckLeavesItsRecordWhenEndedEarly(t *testing.T) {
	for _, c := range []struct {
		signal        syscall.Signal
		during, after string
	}{
		{syscall.SIGKILL, "the run was killed during this check", "not run: the run was killed first"},
		{syscall.SIGTERM, "terminated", "not run: terminated"},
	} {
		t.Run(c.signal.String(), func(t *testing.T) {
			tr, node := inContainerDriver(t, asItIs)
			node.Card(0).Set(simcard.Hang)
			must.NoError(t, tr.Start())
			must.NoError(t, rig.Poll(t.Context(), func() error {
				if node.Card(0).Calls().Hanging == 0 {
					return errors.New("nothing has asked the card")
				}
				return nil
			}))
			must.NoError(t, tr.Process.Signal(c.signal))
			must.Error(t, tr.Wait())
			r, err := tr.record()
			must.NoError(t, err)
			test.Eq(t, c.signal == syscall.SIGTERM, r.Finished)
			r.has(t, "machine", pass, "")
			r.has(t, "nvml-raw", fail, c.during)
			r.has(t, "stop", fail, c.after)
			// Nothing is left on the card.
			must.NoError(t, rig.Poll(t.Context(), func() error {
				if clients, err := node.NVMLClients(); len(clients) > 0 || err != nil {
					return errors.Join(fmt.Errorf("%v have NVML open", clients), err)
				}
				return nil
			}))
		})
	}
}

func TestGPUCheckEndsWhenItsTimeIsUsedUp(t *testing.T) {
	tr, node := inContainerDriver(t, asItIs, "-limit", "3s")
	node.SetDriver(simcard.DriverHung)
	tr.finish(t, 1).has(t, "stop", fail, "not run: the run's 3s were used up")
}
