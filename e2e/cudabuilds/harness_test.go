// Package cudabuilds runs real CUDA builds under real Nomad agents. The card is simulated, and
// libcudart is internal/testbed/simcudart. `make test-cuda` installs the builds and runs these tests.
package cudabuilds

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestMain(m *testing.M) { os.Exit(rig.RunTests(m.Run)) }

// installed is a path among the conda environments, each of which is named after its list in scripts/tools/cuda.
func installed(t *testing.T, path string) string {
	t.Helper()
	root := os.Getenv("GPUSHARE_TEST_CUDA")
	if root == "" {
		testenv.Missing(t, "the CUDA builds that `make test-cuda` installs")
	}
	root, err := filepath.EvalSymlinks(root)
	must.NoError(t, err)
	return filepath.Join(root, path)
}

// node is a client with one simulated card. Its methods fail the test.
type node struct {
	*rig.Node
	card *simcard.Card
	t    *testing.T
	// ctx only turns a hang into a failure.
	ctx context.Context
}

// startNode gives an RTX 4090 this time for which a dead process's memory stays used.
func startNode(t *testing.T, linger time.Duration) node {
	t.Helper()
	card := simcard.RTX4090
	card.Linger = linger
	return startNodeWith(t, rig.NodeConfig{Cards: []simcard.Spec{card}})
}

func startNodeWith(t *testing.T, config rig.NodeConfig) node {
	t.Helper()
	config.HostPaths, config.Client = []string{installed(t, "")}, lab.RoomyClient
	testenv.Root(t)
	c, err := rig.Shared()
	must.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	n, err := c.StartNode(ctx, config)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, n.Close()) })
	must.NoError(t, os.CopyFS(filepath.Join(n.Sim.Dir(), "testdata"), os.DirFS("testdata")))
	return node{n, n.Sim.Card(0), t, ctx}
}

// python is the command that runs a script from testdata in that environment.
func (n node) python(environment, script string) string {
	return installed(n.t, environment+"/bin/python") + " -u " + filepath.Join(n.Sim.Dir(), "testdata", script)
}

// workload is the command that runs the static workload, which goes round the limiter.
func (n node) workload(steps string) string { return n.Sim.Workload() + " " + steps }

func (n node) raise(signal string) {
	n.t.Helper()
	must.NoError(n.t, os.WriteFile(n.Sim.Signal(signal), nil, 0o644))
}

func (n node) until(what string, ok func() bool) {
	n.t.Helper()
	must.NoError(n.t, rig.Poll(n.ctx, func() error {
		if !ok() {
			return fmt.Errorf("waiting until %s", what)
		}
		return nil
	}))
}

// awaitWatchdog waits until the watchdog has had its chance to stop whoever is over its share now.
func (n node) awaitWatchdog() {
	n.t.Helper()
	goal := n.card.Calls().ProcessLists + 2
	n.until("the card's processes are listed again", func() bool { return n.card.Calls().ProcessLists >= goal })
}

// neighbour starts a task that holds so much until the test ends.
func (n node) neighbour(held size.MiB) {
	n.t.Helper()
	n.submit(share(held), n.workload(fmt.Sprintf("use %dMiB forever", held)))
	_, err := lab.AwaitStatus(n.ctx, n.Node, "the neighbour's memory", func(s control.Status) bool { return s.Cards[0].Used >= held })
	must.NoError(n.t, err)
}

// share is a line of a gpu block.
func share(mib size.MiB) string { return fmt.Sprintf("memory = \"%dMiB\"\n", mib) }

// task is a job of one allocation. Its methods fail the test.
type task struct {
	lab.Job
	n node
}

// submit runs a script with these lines in its gpu block. It has no network but its own loopback.
func (n node) submit(gpu, script string) task {
	n.t.Helper()
	job := lab.Sharing(gpu)
	job.Shell = script
	return n.run(job)
}

func (n node) run(job rig.Job) task {
	n.t.Helper()
	job.Config += "network = \"none\"\n"
	job.RAM = 4096
	submitted, err := lab.Submit(n.ctx, n.Node, job)
	must.NoError(n.t, err)
	return task{submitted, n}
}

// describe has the task's events and the end of its output.
func (k task) describe() string {
	allocs, err := k.Allocs(context.Background())
	if len(allocs) == 0 {
		return fmt.Sprint("no allocation: ", err)
	}
	output := k.Output(allocs[0])
	return fmt.Sprintf("%s\n%s", allocs[0], output[max(0, len(output)-8000):])
}

// says waits for a line that starts with the label, and returns the rest of each such line.
func (k task) says(label string) []string {
	k.n.t.Helper()
	said, err := k.Said(k.n.ctx, label, 1)
	must.NoError(k.n.t, err, must.Func(k.describe))
	return said
}

func (k task) succeeds() rig.Alloc {
	k.n.t.Helper()
	allocs, err := k.Succeeded(k.n.ctx)
	must.NoError(k.n.t, err, must.Func(k.describe))
	return allocs[0]
}

// fails requires a failure whose exit message has all these parts.
func (k task) fails(parts ...string) rig.Alloc {
	k.n.t.Helper()
	allocs, err := k.Ended(k.n.ctx)
	must.NoError(k.n.t, err, must.Func(k.describe))
	must.True(k.n.t, lab.Failed(allocs[0]), must.Func(k.describe))
	_, message := allocs[0].Exit()
	for _, part := range parts {
		must.StrContains(k.n.t, message, part, must.Func(k.describe))
	}
	return allocs[0]
}

// reruns counts the attempts after the first.
func reruns(a rig.Alloc) int { return len(a.Messages("Now starting attempt")) }
