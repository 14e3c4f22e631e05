package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// jobCase is a job, and what must come of it.
type jobCase struct {
	name  string
	job   rig.Job
	check func(*testing.T, run)
}

// runCases submits all the jobs before it checks any.
func (n node) runCases(cases []jobCase) {
	runs := make([]run, len(cases))
	for i, c := range cases {
		runs[i] = n.submit(c.job)
	}
	for i, c := range cases {
		n.t.Run(c.name, func(t *testing.T) { c.check(t, run{runs[i].Run, t}) })
	}
}

// succeedsWith requires success, and exactly these lines of output.
func succeedsWith(lines ...string) func(*testing.T, run) {
	return func(t *testing.T, r run) {
		t.Helper()
		r.succeeds()
		must.Eq(t, strings.Join(lines, "\n")+"\n", r.output("stdout"), must.Sprint("stderr: ", r.output("stderr")))
	}
}

func failsWith(parts ...string) func(*testing.T, run) {
	return func(t *testing.T, r run) {
		t.Helper()
		r.fails(parts...)
	}
}

// output is all of a stream of a task that has ended.
func (r run) output(stream string) string {
	r.t.Helper()
	text, err := r.await(rig.Ended).Logs(patient(r.t), stream)
	must.NoError(r.t, err)
	return text
}

// whenRunning returns the allocation once its task has printed "ready".
func (r run) whenRunning() *api.Allocation {
	r.t.Helper()
	r.prints("stdout", "ready")
	a, err := r.await(func(a rig.Alloc) bool { return a.ClientStatus == api.AllocClientStatusRunning }).Full(patient(r.t))
	must.NoError(r.t, err)
	return a
}

// idle is the end of a script that stays, and still answers its traps.
const idle = "echo ready; while :; do sleep 1000 & wait; done"

type execResult struct {
	code           int
	stdout, stderr string
}

// execIn runs a command as `nomad alloc exec` does without a terminal.
func (n node) execIn(a *api.Allocation, stdin string, command ...string) execResult {
	n.t.Helper()
	var stdout, stderr bytes.Buffer
	code, err := n.Cluster.API.Allocations().Exec(patient(n.t), a, rig.TaskName, false, command, strings.NewReader(stdin), &stdout, &stderr, nil, nil)
	must.NoError(n.t, err)
	return execResult{code, stdout.String(), stderr.String()}
}

// openFolder makes a folder whose mode stops no one, with these empty files in it.
func openFolder(t *testing.T, dir string, files ...string) {
	t.Helper()
	must.NoError(t, os.MkdirAll(dir, 0o777))
	must.NoError(t, os.Chmod(dir, 0o777))
	for _, name := range files {
		must.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o644))
	}
}

func hostVolume(name, path string) string {
	return "host_volume " + rig.Quote(name) + " {\npath = " + rig.Quote(path) + "\n}\n"
}

func groupVolume(name string) string {
	return "volume " + rig.Quote(name) + " {\ntype = \"host\"\nsource = " + rig.Quote(name) + "\n}\n"
}

func volumeMount(name, destination, more string) string {
	return "volume_mount {\nvolume = " + rig.Quote(name) + "\ndestination = " + rig.Quote(destination) + "\n" + more + "\n}\n"
}

func templateBlock(destination, data string) string {
	return "template {\ndestination = " + rig.Quote(destination) + "\ndata = " + rig.Quote(data) + "\n}\n"
}
