package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

const (
	idleCompute = `compute = "idle"`
	// Kernels of 20 ms leave the processors time to keep up, on a busy machine too.
	longKernels = "kernels plain 20000000 "
)

// busyRange is from one percent to another.
type busyRange [2]int

var fullSpeed, heldBack = busyRange{80, 100}, busyRange{0, 5}

// awaitTime waits for one reading in which each job has so much of the card's time.
func (n node) awaitTime(want map[string]busyRange) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool {
		matches := 0
		for _, h := range s.Cards[0].Holders {
			if r, named := want[h.Job]; named && h.Busy != nil && *h.Busy >= r[0] && *h.Busy <= r[1] {
				matches++
			}
		}
		return matches == len(want)
	})
}

func TestKindsComputeAQuarterIsHeldOnlyBesideABusyNeighbour(t *testing.T) {
	n := startCUDANode(t, simcard.RTX4090)
	n.Sim.Card(0).Set(simcard.SlowSamples)
	// Its three processes would have three time slices in four.
	bound := n.cuda(`compute = "25%"`, "fork via ptsz kernels ex 10000000 work 30 @end end fork kernels graph 10000000 work 30 @end end via proc "+longKernels+"work 30 @end wait")
	n.awaitTime(map[string]busyRange{bound.ID: {95, 100}})

	free := n.cuda("", longKernels+"work 20 @rest await @end")
	for inARow := 0; inARow < 4; time.Sleep(time.Second) {
		began := time.Now()
		if n.awaitTime(map[string]busyRange{bound.ID: {20, 30}, free.ID: {70, 80}}); time.Since(began) > time.Second {
			inARow = 0
		}
		inARow++
	}
	n.raise("rest")
	n.awaitTime(map[string]busyRange{bound.ID: fullSpeed, free.ID: {0, 0}})
}

// With one short kernel in its queue, a task would run for 50 µs of each 2 ms.
func TestKindsComputeAQuarterHasItsPartWithShortKernels(t *testing.T) {
	n := startCUDANode(t, simcard.RTX4090)
	free := n.cuda("", longKernels+"work 50 @end")
	n.awaitTime(map[string]busyRange{free.ID: fullSpeed})
	bound := n.cuda(`compute = "25%"`, "kernels plain 50000 work 1000 @end")
	bound.prints("stdout", "step")
	time.Sleep(2 * time.Second) // past the reading in which it began
	n.awaitTime(map[string]busyRange{bound.ID: {20, 30}})
}

func TestKindsComputeIdleGivesWayToAnyNeighbour(t *testing.T) {
	n := startCUDANode(t, simcard.RTX4090)
	idler := n.cuda(idleCompute, "kernels graph 20000000 work 50 @end")
	n.awaitTime(map[string]busyRange{idler.ID: fullSpeed})

	// Only the card tells of these two.
	bare := n.cuda("limiter = false", longKernels+"work 10 @rest")
	n.awaitTime(map[string]busyRange{idler.ID: heldBack, bare.ID: fullSpeed})
	n.raise("rest")
	n.awaitTime(map[string]busyRange{idler.ID: fullSpeed})
	_, endGame := n.foreign(0, "busy 60 forever")
	n.awaitTime(map[string]busyRange{idler.ID: heldBack})
	endGame()
	n.awaitTime(map[string]busyRange{idler.ID: fullSpeed})
}

// awaitStep waits for a step that began after now, and whose time is as wanted.
func (r run) awaitStep(want func(took time.Duration) bool) {
	r.t.Helper()
	from := time.Now()
	r.awaitLogs("stdout", func(logs string, _ rig.Alloc) bool {
		for _, line := range lab.Labelled(logs, "step") {
			var took time.Duration
			var ended int64
			_, err := fmt.Sscanf(line, "%d at %d", &took, &ended)
			if must.NoError(r.t, err); time.Unix(0, ended).Add(-took).After(from) && want(took) {
				return true
			}
		}
		return false
	}, "has no such step")
}

// A launch that is held waits for a second.
func isHeld(took time.Duration) bool { return took >= time.Second }
func isFree(took time.Duration) bool { return took < time.Second/2 }

// The card gives no utilisation here, as under MIG, so all goes by the limiters' word.
func TestKindsComputeIsNeverLeftHeld(t *testing.T) {
	for name, mishap := range map[string]func(fragileNode, run){
		"the neighbour's process is killed as it waits":  func(n fragileNode, _ run) { n.raise("kill") },
		"the neighbour's supervisor freezes":             func(n fragileNode, r run) { freezeUntilTheEnd(n.t, n.supervisorOf(r).PID) },
		"the neighbour's process is stopped as it waits": func(n fragileNode, _ run) { n.raise("stop") },
		"the driver freezes":                             func(n fragileNode, _ run) { freezeUntilTheEnd(n.t, n.awaitProcesses(driverProgram, 1)[0].PID) },
	} {
		t.Run(name, func(t *testing.T) {
			fragile := startFragileNode(t, oneCard)
			n := withCUDA(fragile.node)
			n.Sim.Card(0).Set(simcard.NoActivity)
			idler := n.cuda(idleCompute, longKernels+"work 1 @end")
			idler.awaitStep(isFree)
			neighbour := n.shell("", "HOG kernels copy 20000000 work 1000 @end & hog=$!; (WORKLOAD await @stop; kill -STOP $hog) & WORKLOAD await @kill; kill -9 $hog; wait")
			idler.awaitStep(isHeld)
			mishap(fragile, neighbour)
			idler.awaitStep(isFree)
		})
	}
}

func freezeUntilTheEnd(t *testing.T, pid int) {
	t.Helper()
	must.NoError(t, unix.Kill(pid, unix.SIGSTOP))
	t.Cleanup(func() { _ = unix.Kill(pid, unix.SIGCONT) }) // it may have been ended
}

// The server has one thread, which launches a kernel for each check. At SIGTERM it launches a hundred more.
const checkedServer = `
import ctypes, http.server, os, signal
cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
context, module, kernel, out = handle(), handle(), handle(), handle()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not (cuda.cuModuleLoadData(ctypes.byref(module), b"k mov.u32 r, 1") or cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"k"))
assert not cuda.cuMemAlloc_v2(ctypes.byref(out), ctypes.c_size_t(4))
def launch():
    began = os.times().elapsed
    assert not cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, (handle * 1)(ctypes.addressof(out)), None)
    return os.times().elapsed - began
def save(*_):
    for _ in range(100): launch()
    print("saved", flush=True)
    os._exit(0)
signal.signal(signal.SIGTERM, save)
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        held = launch() > 0.9
        self.send_response(200 if held else 503)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(os.environ["NOMAD_PORT_http"])), Health).serve_forever()
`

func TestKindsComputeHeldTaskAnswersChecksAndSavesItsWork(t *testing.T) {
	python := os.Getenv("GPUSHARE_TEST_PYTHON")
	if python == "" {
		testenv.Missing(t, "a Python, in GPUSHARE_TEST_PYTHON")
	}
	n := withCUDA(startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(python))}}))
	n.cuda("", longKernels+"work 50 @end")
	server := n.submit(rig.Job{
		Type: "service", RAM: 512, Config: fmt.Sprintf("command = %q\nargs = %s\n%s", python, rig.List("-c", checkedServer), gpuBlock(idleCompute)),
		Task: "kill_signal = \"SIGTERM\"\nkill_timeout = \"30s\"",
		Group: `network {
			port "http" {}
		}
		service {
			provider = "nomad"
			name     = "held"
			port     = "http"
			check {
				type     = "http"
				path     = "/"
				interval = "2s"
				timeout  = "10s"
			}
		}`,
	})
	eventually(t, func() error {
		checks, err := n.Cluster.API.Allocations().Checks(server.alloc().ID, nil)
		for _, check := range checks {
			return expect(check.Status == "success", "the check is %+v", check)
		}
		return expect(false, "there is no check: %v", err)
	})
	server.stop()
	server.prints("stdout", "saved")
}

func TestKindsComputeIsNotHeldPastItsTimeLimit(t *testing.T) {
	n := startCUDANode(t, simcard.RTX4090)
	n.cuda("", longKernels+"work 50 @end").prints("stdout", "step")
	// Held, a step of 200 launches would outlast the yield_timeout.
	n.submit(rig.Job{
		Shell:  n.expand("trap 'HOG kernels plain 1000 work 200 @end' TERM; WORKLOAD forever & wait"),
		Config: "time_limit = \"3s\"\n" + gpuBlock(idleCompute+"\npreemptible = true\nyield_timeout = \"60s\""),
	}).prints("stdout", "step")
}

func TestKindsComputeWrapsOnlyThatTasksLaunches(t *testing.T) {
	n := startCUDANode(t, simcard.RTX4090)
	const script = "for how in symbol proc ptsz; do HOG via $how where cuLaunchKernel where cuLaunchKernelEx; done; echo done"
	for gpu, want := range map[string]int{"": 6, `compute = "100%"`: 6, `compute = "50%"`: 0} {
		must.Eq(t, want, strings.Count(n.shell(gpu, script).prints("stdout", "done"), "/.gpushare/limiter/nvidia-"), must.Sprint(gpu))
	}
}

func TestKindsComputeWithNoLimiterSaysSo(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: "watchdog {\nlimiter = false\n}"})
	r := n.share(idleCompute, "use 1GiB")
	r.event("Ignoring gpu.compute", "needs the limiter")
	r.succeeds()
}
