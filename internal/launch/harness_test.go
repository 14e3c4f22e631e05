package launch

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/driverlibs"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// These tests run real sandboxes with no Nomad, so that they can also run in the arm64 guest, which has none.

func TestMain(m *testing.M) {
	if os.Args[0] == sandbox.SupervisorName {
		if err := sandbox.Main(os.Args[1:]); err != nil {
			panic(err)
		}
		return
	}
	m.Run()
}

// host has two simulated cards, and the programs HOG and PROBE. A process can load only one NVML, so one test has it.
type host struct {
	Machine
	sim      *simcard.Node
	nvml     *gpu.Library
	cards    []gpu.Card
	programs *strings.Replacer
}

func newHost(t *testing.T) host {
	testenv.Root(t)
	// Not t.TempDir, which is closed to the tasks' users.
	dir, err := os.MkdirTemp("", "launch")
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, os.RemoveAll(dir)) })
	must.NoError(t, os.Chmod(dir, 0o755))
	// An emulated compiler is slow, so `make test-arm64` brings what this would build.
	if built := os.Getenv("GPUSHARE_TEST_PROGRAMS"); built != "" {
		must.NoError(t, os.CopyFS(dir, os.DirFS(built)))
	} else {
		_, err = simcard.Build(dir)
		must.NoError(t, err)
		_, err = cudahog.Build(dir)
		must.NoError(t, err)
		out, err := exec.Command("cc", "-pthread", "-o", dir+"/probe", "../../e2e/testdata/probe.c").CombinedOutput()
		must.NoError(t, err, must.Sprint(string(out)))
	}
	kit, err := simcard.OpenKit(dir)
	must.NoError(t, err)
	sim, err := kit.NewNode(dir+"/node", simcard.RTX4090, simcard.RTX4090)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, sim.Close()) })
	nvml := gpu.Open(sim.Library(), model.Kinds{})
	inventory, err := nvml.Discover()
	must.NoError(t, err)
	must.Len(t, 2, inventory.Cards)
	return host{
		Machine{NVMLLibrary: sim.Library(), DevRoot: sim.DevRoot(), DriverVersion: inventory.DriverVersion, HostPaths: []sandbox.Mount{HostPath(dir + ":rw")}},
		sim, nvml, inventory.Cards, strings.NewReplacer("HOG", dir+"/cudahog", "PROBE", dir+"/probe"),
	}
}

func (h host) probe(t *testing.T) Probe {
	unique := t.TempDir()
	return Probe{Machine: h.Machine, Dir: filepath.Join(unique, filepath.Base(filepath.Dir(unique)))}
}

// task is a shell script in a sandbox with the second card.
type task struct {
	*sandbox.Supervisor
	t   *testing.T
	log *os.File
}

func (h host) start(t *testing.T, script string, changes ...func(*sandbox.Launch)) task {
	p := h.probe(t)
	l := sandbox.Launch{
		Attempt: 1, Args: []string{"/bin/sh", "-c", h.programs.Replace(script)}, WorkDir: "/", User: sandbox.Nobody, Network: sandbox.Network{None: true},
		Mounts: h.HostPaths, Devices: h.Devices(h.cards[1:]), Cgroup: p.Cgroup(), Limits: sandbox.Limits{Memory: 128, Shm: 1, Processes: 64},
	}
	for _, change := range changes {
		change(&l)
	}
	files, err := driverlibs.Find(h.NVMLLibrary, h.DriverVersion)
	must.NoError(t, err)
	env := map[string]string{"PATH": "/usr/bin:/usr/sbin:/bin:/sbin"}
	files.Give(&l, env)
	l.SetEnv(env)

	folders, log, err := makeAllocation(p.Dir, p.Dir+"/unused")
	must.NoError(t, err)
	supervisor := sandbox.Attach(p.Dir)
	t.Cleanup(func() {
		must.NoError(t, supervisor.Remove())
		must.NoError(t, l.Cgroup.Remove())
		must.NoError(t, log.Close())
	})
	must.NoError(t, supervisor.Start(folders))
	must.NoError(t, supervisor.Launch(l))
	return task{supervisor, t, log}
}

// ends returns how the task ended, and all that it printed.
func (k task) ends() (sandbox.Exit, string) {
	k.t.Helper()
	ctx, cancel := context.WithTimeout(k.t.Context(), 5*time.Minute)
	defer cancel()
	for status := range k.Watch(ctx) {
		if status.Exit != nil {
			must.Eq(k.t, "", status.Exit.StartError)
			must.NoError(k.t, k.CloseLogs())
			output, err := io.ReadAll(k.log)
			must.NoError(k.t, err)
			return *status.Exit, string(output)
		}
	}
	k.t.Fatal("the task did not end: ", k.LastWords())
	panic("unreachable")
}

func (k task) prints(lines ...string) {
	k.t.Helper()
	exit, output := k.ends()
	must.Eq(k.t, strings.Join(lines, "\n")+"\n", output)
	must.Zero(k.t, exit.Code)
}
