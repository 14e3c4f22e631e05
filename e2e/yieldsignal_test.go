package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// savingTrainer counts every signal that it and its worker get. It takes longer to save than a script has to pass a signal on.
const savingTrainer = `
import os, signal, time
heard, hear = os.pipe()
os.set_blocking(hear, False)
signal.set_wakeup_fd(hear)
for number in signal.SIGTERM, signal.SIGINT:
    signal.signal(number, lambda *_: None)
if os.fork() == 0:
    time.sleep(3600)  # the worker shares the pipe, and outlives the trainer with its stdout open
print("ready", flush=True)
signals = os.read(heard, 1)
time.sleep(1.5)
os.write(hear, b"\0")
print("saved after", *(signal.Signals(n).name for n in signals + os.read(heard, 99) if n), flush=True)
`

// savingNode runs scripts in which the command train is savingTrainer.
type savingNode struct {
	node
	python string
}

// Its tasks have an hour to save, so a test ends only if the attempts end with their processes.
func startSavingNode(t *testing.T) savingNode {
	python := frameworksPython(t)
	config := rig.NodeConfig{Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(python))}, Plugin: `max_yield_timeout = "1h"`}
	return savingNode{startNode(t, config), python}
}

func (n savingNode) script(shell, script, config, gpu string) run {
	file := func(name, text string) string {
		return fmt.Sprintf("template {\ndestination = \"local/%s\"\ndata = %s\n}\n", name, rig.Quote(text))
	}
	script = strings.ReplaceAll(script, "train", n.python+" -S /local/train.py")
	return n.submit(rig.Job{
		Config: fmt.Sprintf("command = %q\nargs = [\"/local/job.sh\"]\n%s\n", shell, config) +
			gpuBlock("memory = \"900MiB\"\npreemptible = true\nyield_timeout = \"1h\"\n"+gpu),
		Task: file("job.sh", script+"\n") + file("train.py", savingTrainer) + `kill_timeout = "30s"`, RAM: 64,
	})
}

func TestATrainerBehindAScriptSavesAtAYield(t *testing.T) {
	const saved, interrupted = "ready\nsaved after SIGTERM\n", "ready\nsaved after SIGINT\n"
	const sigint = `yield_signal = "SIGINT"`
	cases := []struct{ name, shell, script, config, gpu, want string }{
		{name: "exec", shell: "bash", script: "exec train", want: saved},
		{name: "bash", shell: "bash", script: "train\necho went on", want: saved},
		{name: "no limiter", shell: "bash", script: "train | tee /local/log\necho went on", gpu: "limiter = false", want: saved},
		{name: "tee", shell: "dash", script: "train 2>&1 | tee /local/log\necho went on", want: saved},
		{name: "filters that are slow, or handle the signal", shell: "bash", script: "train | cat | (trap exit TERM; while read -r line; do sleep 0.3; echo $line; done)", want: saved},
		{name: "tee for the whole script", shell: "bash", script: "exec > >(tee /local/log)\ntrain\necho went on", want: saved},
		{name: "input from a pipe", shell: "bash", script: "yes | train\necho went on", want: saved},
		{name: "input from a program that handles the signal", shell: "bash", script: "perl -e '$SIG{TERM} = sub { exit }; sleep' | train", want: saved},
		{name: "nested", shell: "dash", script: `bash -c "sh -c 'train && echo went on'; echo went on"; echo went on`, want: saved},
		{name: "background", shell: "dash", script: "train &\nwait\necho went on", want: saved},
		{name: "launcher", shell: "bash", script: "echo | xargs train\necho went on", want: saved},
		{name: "launcher that handles the signal, and starts a shell", shell: "bash", script: "exec timeout --foreground 1h bash -c 'train; echo went on'", want: saved},
		{name: "pid 1", shell: "bash", script: "train\necho went on", config: "init = false", want: saved},
		{name: "script ignores it", shell: "bash", script: "trap '' TERM\ntrain\necho went on", want: saved},
		{name: "trap forwards", shell: "bash", script: "trap 'kill $!; wait $!; echo trapped; exit' TERM\ntrain &\nwait", want: saved + "trapped\n"},
		{name: "trap forwards late", shell: "dash", script: "trap 'sleep 1.2; kill $!' TERM\ntrain &\nwait", want: saved},
		{name: "trap forwards and does not wait", shell: "dash", script: "trap 'kill $!' TERM\ntrain &\nwait", want: saved},
		{name: "trap forwards another signal", shell: "bash", script: "trap 'kill -INT $!; wait $!' TERM\ntrain &\nwait", want: interrupted},
		{name: "trap forwards to a script", shell: "bash", script: "trap 'kill $!; wait $!' TERM\nsh -c 'train; echo went on' &\nwait", want: saved},
		{name: "trap waits for the foreground", shell: "dash", script: "trap 'echo trapped; exit' TERM\ntrain\necho went on", want: saved + "trapped\n"},
		{name: "exit trap", shell: "bash", script: "trap 'echo cleaned' EXIT\ntrain | tee /local/log\necho went on", want: saved + "cleaned\n"},
		{name: "exit trap and background", shell: "bash", script: "trap 'rm -f /local/log' EXIT\ntrain &\nwait\necho went on", want: saved},
		{name: "SIGINT", shell: "bash", script: "train | tee /local/log\necho went on", gpu: sigint, want: interrupted},
		{name: "nothing to save", shell: "bash", script: "echo ready\nsleep 3600 | tee /local/log\necho went on", want: "ready\n"},
	}
	n := startSavingNode(t)
	var runs []run
	for _, c := range cases {
		runs = append(runs, n.script("/bin/"+c.shell, c.script, c.config, c.gpu))
	}
	for _, r := range runs {
		r.whenRunning()
	}
	n.share("fraction = 1\npriority = 90", "say ready forever").whenRunning()
	for i, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			r := run{runs[i].Run, t}
			r.stop()
			must.Eq(t, c.want, r.output("stdout"))
		})
	}
}

func TestAPreemptibleTrainerSavesAtItsTimeLimitAndAtAStop(t *testing.T) {
	const script = "train | tee /local/log\necho went on"
	n := startSavingNode(t)
	limit := fmt.Sprintf("time_limit = %q", slowness*10*time.Second)
	limited, exitsCleanly, stopped := n.script("/bin/bash", script, limit, ""), n.script("/bin/bash", "exec train", limit, ""), n.script("/bin/bash", script, "", "")
	deaf := n.submit(rig.Job{Shell: "trap '' TERM; " + idle, Config: "time_limit = \"1s\"\n" + gpuBlock("preemptible = true\nyield_timeout = \"1s\"")})

	stopped.whenRunning()
	stopped.stop()
	must.Eq(t, "ready\nsaved after SIGINT\n", stopped.output("stdout"))
	deaf.fails("Time limit")
	for _, r := range []run{limited, exitsCleanly} {
		r.fails("Time limit", "stopped after running")
		must.Eq(t, "ready\nsaved after SIGTERM\n", r.output("stdout"))
	}
}

func TestExampleResumableSavesAtAStop(t *testing.T) {
	n := startSavingNode(t)
	job, err := n.Cluster.Parse(readExample(t, "jobs/resumable.nomad.hcl"), fmt.Sprintf("python = %q\nsteps = 100000000", n.python))
	must.NoError(t, err)
	job.TaskGroups[0].Tasks[0].Name = rig.TaskName
	must.NoError(t, n.Run(patient(t), job))
	r := run{n.Cluster.Follow(job), t}
	r.prints("stdout", "starting at step 0")
	r.stop()
	must.StrContains(t, r.output("stdout"), "saved at step")
}
