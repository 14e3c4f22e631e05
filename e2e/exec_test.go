package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestExec(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	task := n.submit(rig.Job{
		Shell:  "(id -u; cat /proc/self/cgroup; pwd; echo $GPUSHARE_MEMORY_MIB; grep -E '^(Cap|NoNew|Seccomp)' /proc/self/status) >/local/self; " + idle,
		Config: "work_dir = \"/local\"\n" + gpuBlock(""),
	})
	a := task.whenRunning()

	t.Run("has stdin, two streams and an exit code", func(t *testing.T) {
		cmd := n.in(t).nomad("alloc", "exec", "-t=false", a.ID, "sh", "-c", "tr a-z A-Z; echo err >&2; exit 5")
		var stdout, stderr bytes.Buffer
		cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("in\n"), &stdout, &stderr
		must.Error(t, cmd.Run())
		must.Eq(t, "5 IN\n err\n", fmt.Sprint(cmd.ProcessState.ExitCode(), " ", &stdout, " ", &stderr))
	})
	t.Run("loses none of a long stream", func(t *testing.T) {
		text := strings.Repeat("0123456789abcde\n", 1<<17)
		must.True(t, n.in(t).execIn(a, text, "cat") == execResult{stdout: text})
	})
	t.Run("is in the task's sandbox", func(t *testing.T) {
		result := n.in(t).execIn(a, "", "sh", "-c",
			"(id -u; cat /proc/self/cgroup; pwd; echo $GPUSHARE_MEMORY_MIB; grep -E '^(Cap|NoNew|Seccomp)' /proc/self/status) | diff - self && echo same")
		must.Eq(t, "same\n", result.stdout+result.stderr)
	})
	t.Run("a missing command is a result", func(t *testing.T) {
		result := n.in(t).execIn(a, "", "no-such-program")
		must.Eq(t, 127, result.code)
		must.StrContains(t, result.stderr, "no-such-program")
	})
	t.Run("does not wait for a child left behind", func(t *testing.T) {
		must.Eq(t, "left\n", n.in(t).execIn(a, "", "sh", "-c", "sleep 1000 & echo left").stdout)
	})
	t.Run("a terminal echoes and has a size", func(t *testing.T) {
		sizes := make(chan api.TerminalSize, 1)
		sizes <- api.TerminalSize{Height: 33, Width: 111}
		var screen, stderr bytes.Buffer
		script := `read word; until [ "$(stty size)" = "33 111" ]; do sleep 0.05; done; echo "got $word" >/dev/tty; exit 4`
		code, err := n.Cluster.API.Allocations().Exec(patient(t), a, rig.TaskName, true, []string{"sh", "-c", script},
			strings.NewReader("typed\n"), &screen, &stderr, sizes, nil)
		must.NoError(t, err)
		must.Eq(t, "typed\r\ngot typed\r\n", screen.String())
		must.Eq(t, 4, code)
	})
	t.Run("fails in a task that waits", func(t *testing.T) {
		waiter := n.in(t).share("fraction = 1", "forever")
		queued, err := waiter.await(func(a rig.Alloc) bool { return a.ClientStatus == api.AllocClientStatusRunning }).Full(patient(t))
		must.NoError(t, err)
		waiter.event("Waiting for GPU")
		// The refusal races the end of the input. Without the driver's linger, Nomad loses about one exit code in 100.
		for range 300 {
			result := n.in(t).execIn(queued, "", "true")
			must.Eq(t, 1, result.code)
			containsAll(t, result.stderr, "number 1 in the queue", task.ID)
		}
		var screen bytes.Buffer
		_, err = n.Cluster.API.Allocations().Exec(patient(t), queued, rig.TaskName, true, []string{"sh"}, strings.NewReader(""), &screen, io.Discard, nil, nil)
		must.NoError(t, err)
		must.StrContains(t, screen.String(), "number 1 in the queue")
		must.NoError(t, n.Cluster.API.Allocations().Signal(queued, nil, rig.TaskName, "SIGHUP"))
		waiter.stop()
		waiter.await(rig.Ended)
	})
	t.Run("its GPU memory counts toward the task", func(t *testing.T) {
		// Nomad may close the session first, as the task ends too.
		_ = n.in(t).nomad("alloc", "exec", "-t=false", a.ID, n.Sim.Workload(), "use", "10GiB", "forever").Run()
		run{task.Run, t}.fails("GPU share exceeded", "10,240 MiB")
	})
}

func TestExecRunsScriptChecks(t *testing.T) {
	n := startNode(t, rig.NodeConfig{})
	results := n.useStandInConsul()
	check := func(name, timeout, script string) string {
		return fmt.Sprintf("check {\nname = %q\ntype = \"script\"\ncommand = \"sh\"\nargs = %s\ninterval = \"1s\"\ntimeout = %q\n}\n", name, rig.List("-c", script), timeout)
	}
	task := n.submit(rig.Job{
		Type: "service", Shell: idle,
		Task: templateBlock("local/state", "fine") + "service {\nname = \"work\"\n" +
			check("good", "1m", "cat /local/state") + check("warning", "1m", "printf so-so; exit 1") + check("bad", "1m", "printf broken; exit 2") +
			check("slow", "1s", "[ -s /tmp/child ] && ! kill -0 $(cat /tmp/child) && printf cleaned && exit; sleep 1000 & echo $! >/tmp/child; wait") + "}",
	})
	task.whenRunning()
	// The slow check passes only after a run of it has timed out, and that run's child is dead.
	for _, want := range []string{"passing: fine", "warning: so-so", "critical: broken", "passing: cleaned"} {
		eventually(t, func() error {
			_, seen := results.Load(want)
			return expect(seen, "Consul has not heard %q", want)
		})
	}
}

// useStandInConsul restarts the agent against as much of Consul's API as script
// checks need, and returns the set of "status: output" that it hears.
func (n node) useStandInConsul() *sync.Map {
	results, mux := new(sync.Map), http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") })
	mux.HandleFunc("/v1/agent/self", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"Config": {"Version": "1.20.0", "Datacenter": "test", "NodeName": "test", "Revision": "0", "Server": false}, "Member": {"Tags": {"build": "1.20.0"}}}`)
	})
	mux.HandleFunc("/v1/agent/check/update/", func(_ http.ResponseWriter, r *http.Request) {
		var update struct{ Status, Output string }
		if json.NewDecoder(r.Body).Decode(&update) == nil {
			results.Store(update.Status+": "+update.Output, true)
		}
	})
	consul := httptest.NewServer(mux)
	n.t.Cleanup(consul.Close)

	must.NoError(n.t, n.Stop(syscall.SIGTERM))
	config, err := os.ReadFile(n.ConfigPath())
	must.NoError(n.t, err)
	config = regexp.MustCompile(`(consul \{\s+address\s+= )".*"`).ReplaceAll(config, []byte(`$1"`+consul.Listener.Addr().String()+`"`))
	must.NoError(n.t, os.WriteFile(n.ConfigPath(), bytes.Replace(config, []byte(",consul,"), []byte(","), 1), 0o644))
	must.NoError(n.t, n.Start(patient(n.t)))
	return results
}
