package simcard

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"github.com/shoenig/test/wait"

	"github.com/gpushare/gpushare/example/cudahog"
)

var smallCard = Spec{Model: "small", Total: 200, Context: 10}

// A target is a cudahog on which the checkpoint calls are made.
type target struct {
	t     *testing.T
	node  *Node
	cmd   *exec.Cmd
	lines *bufio.Scanner
	kill  func()
}

// startTarget returns once the steps have printed "ready".
func startTarget(t *testing.T, node *Node, cmd *exec.Cmd) target {
	t.Helper()
	cmd.Env = node.Env()
	output, err := cmd.StdoutPipe()
	must.NoError(t, err)
	k := target{t, node, cmd, bufio.NewScanner(output), start(t, cmd)}
	for k.line() != "ready" {
	}
	return k
}

func (k target) line() string {
	k.t.Helper()
	must.True(k.t, k.lines.Scan(), must.Sprint("the target has ended"))
	return k.lines.Text()
}

// begin makes the calls from a process that sees no card. The function that it returns waits for their lines.
func (k target) begin(calls string) (caller *exec.Cmd, results func() string) {
	k.t.Helper()
	caller = exec.Command(k.cmd.Path)
	for call := range strings.FieldsSeq(calls) {
		caller.Args = append(caller.Args, "process", call, strconv.Itoa(k.cmd.Process.Pid))
	}
	var output strings.Builder
	caller.Env, caller.Stdout = []string{"LD_LIBRARY_PATH=" + k.node.LibraryDir()}, &output
	start(k.t, caller)
	return caller, func() string {
		must.NoError(k.t, caller.Wait())
		return strings.ReplaceAll(strings.TrimSpace(output.String()), "\n", ", ")
	}
}

func (k target) gives(calls, want string) {
	k.t.Helper()
	_, results := k.begin(calls)
	must.Eq(k.t, want, results())
}

func (k target) residentMiB() int {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", k.cmd.Process.Pid))
	must.NoError(k.t, err)
	pages, err := strconv.Atoi(strings.Fields(string(text))[1])
	must.NoError(k.t, err)
	return pages * os.Getpagesize() >> 20
}

func await(t *testing.T, condition func() bool) {
	t.Helper()
	must.Wait(t, wait.InitialSuccess(wait.Timeout(time.Minute), wait.Gap(time.Millisecond), wait.BoolFunc(condition)))
}

func TestCheckpoints(t *testing.T) {
	program, err := cudahog.Build(t.TempDir())
	must.NoError(t, err)
	hog := func(steps string) *exec.Cmd { return exec.Command(program, strings.Fields(steps)...) }
	// holding starts a target with 100 MiB on a card of its own.
	holding := func(t *testing.T, spec Spec) (target, *Card) {
		node := newNode(t, spec)
		return startTarget(t, node, hog("need plain 90MiB say ready forever")), node.Card(0)
	}

	t.Run("memory moves from all cards to RAM and back", func(t *testing.T) {
		node := newNode(t, smallCard, smallCard)
		k := startTarget(t, node, hog("need plain 90MiB device 1 need vmm 40MiB say ready forever"))
		k.gives("state lock state checkpoint state", "state 0, lock: 0, state 1, checkpoint: 0, state 2")
		must.Between(t, 150, k.residentMiB(), 170)
		for _, card := range node.cards {
			awaitUsed(t, card, 0)
			users, err := card.users()
			must.NoError(t, err)
			must.SliceEmpty(t, users)
		}
		k.gives("restore state unlock state", "restore: 0, state 1, unlock: 0, state 0")
		must.Less(t, 20, k.residentMiB())
		awaitUsed(t, node.Card(0), 100)
		awaitUsed(t, node.Card(1), 50)
		must.Eq(t, Calls{Checkpoints: 1, Restores: 1}, node.Card(1).Calls())
	})

	t.Run("a call in the wrong state is refused", func(t *testing.T) {
		k, _ := holding(t, smallCard)
		k.gives("checkpoint restore unlock lock", "checkpoint: 401, restore: 401, unlock: 401, lock: 0")
		k.gives("lock restore checkpoint", "lock: 401, restore: 401, checkpoint: 0")
		k.gives("lock checkpoint unlock state", "lock: 401, checkpoint: 401, unlock: 401, state 2")
	})

	t.Run("only a process that has started CUDA answers", func(t *testing.T) {
		node := newNode(t, smallCard)
		startTarget(t, node, hog("say ready forever")).gives("thread state lock", "thread: 3, state: 3, lock: 3")
		startTarget(t, node, hog("count say ready forever")).gives("lock checkpoint restore unlock", "lock: 0, checkpoint: 0, restore: 0, unlock: 0")
	})

	t.Run("pids are the caller's", func(t *testing.T) {
		if os.Geteuid() != 0 {
			t.Skip("a pid namespace needs root")
		}
		cmd := hog("count say ready forever")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
		_, results := startTarget(t, newNode(t, smallCard), cmd).begin("thread")
		name, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/comm", cmd.Process.Pid, strings.TrimPrefix(results(), "thread ")))
		must.NoError(t, err)
		must.Eq(t, "cuda-restore\n", string(name))
	})

	t.Run("a trainer loses no step", func(t *testing.T) {
		node := newNode(t, smallCard)
		k := startTarget(t, node, hog("count say ready train "+node.Signal("never")))
		for step := 1; step <= 20; step++ {
			must.Eq(t, fmt.Sprint("step ", step), k.line())
			if step%5 == 0 {
				k.gives("lock checkpoint restore unlock", "lock: 0, checkpoint: 0, restore: 0, unlock: 0")
			}
		}
	})

	t.Run("only CUDA calls wait for the unlock", func(t *testing.T) {
		k := startTarget(t, newNode(t, smallCard), hog("say ready serve 0"))
		url := "http://127.0.0.1:" + strings.TrimPrefix(k.line(), "serving ")
		get := func(path string) string {
			response, err := http.Get(url + path)
			if err != nil {
				return err.Error()
			}
			defer func() { _ = response.Body.Close() }()
			body, _ := io.ReadAll(response.Body) // the text is checked
			return string(body)
		}
		must.Eq(t, "count 1\n", get("/"))
		k.gives("lock checkpoint", "lock: 0, checkpoint: 0")
		answer := make(chan string, 1)
		go func() { answer <- get("/") }()
		must.Eq(t, "ok\n", get("/health"))
		k.gives("restore", "restore: 0")
		must.Zero(t, len(answer))
		k.gives("unlock", "unlock: 0")
		must.Eq(t, "count 2\n", <-answer)
	})

	t.Run("a restore that lacks room is final", func(t *testing.T) {
		k, card := holding(t, smallCard)
		k.gives("lock checkpoint", "lock: 0, checkpoint: 0")
		leave := start(t, card.Command("use", "101MiB", "forever"))
		awaitUsed(t, card, 101)
		k.gives("restore", "restore: 2")
		leave()
		awaitUsed(t, card, 0)
		k.gives("restore unlock state", "restore: 304, unlock: 401, state 3")
	})

	t.Run("managed memory is unsupported", func(t *testing.T) {
		k := startTarget(t, newNode(t, smallCard), hog("need managed 20MiB say ready forever"))
		k.gives("lock checkpoint unlock", "lock: 0, checkpoint: 801, unlock: 0")
	})

	t.Run("an old driver lacks the calls", func(t *testing.T) {
		node := newNode(t, smallCard)
		must.NoError(t, node.Install(OldLibrary))
		startTarget(t, node, hog("count say ready forever")).gives("thread lock", "thread: 500, lock: 500")
	})

	t.Run("a copy takes its time, and outlasts its caller", func(t *testing.T) {
		slow := smallCard
		slow.CopySpeed = 200 << 20
		k, card := holding(t, slow)
		began := time.Now()
		caller, _ := k.begin("lock checkpoint")
		await(t, func() bool { return card.Calls().Checkpoints == 1 })
		must.NoError(t, caller.Process.Kill())
		k.gives("state restore", "state 2, restore: 0")
		must.GreaterEq(t, time.Second, time.Since(began))
	})

	t.Run("calls wait for a stopped process", func(t *testing.T) {
		k, card := holding(t, smallCard)
		must.NoError(t, k.cmd.Process.Signal(syscall.SIGSTOP))
		_, err := syscall.Wait4(k.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
		must.NoError(t, err)
		_, results := k.begin("lock checkpoint")
		_, thread := k.begin("thread")
		must.StrHasPrefix(t, "thread ", thread())
		must.Zero(t, card.Calls().Checkpoints)
		must.NoError(t, k.cmd.Process.Signal(syscall.SIGCONT))
		must.Eq(t, "lock: 0, checkpoint: 0", results())
	})

	t.Run("a call fails if the process dies", func(t *testing.T) {
		k, card := holding(t, smallCard)
		card.Set(CheckpointHangs)
		_, results := k.begin("lock checkpoint")
		await(t, func() bool { return card.Calls().Hanging == 1 })
		k.kill()
		must.Eq(t, "lock: 0, checkpoint: 304", results())
	})

	for name, c := range map[string]struct {
		fault Fault
		want  string
	}{
		"a lock times out":   {LockHangs, "lock: 600, checkpoint: 401, restore: 401, unlock: 401, state 0"},
		"a checkpoint fails": {CheckpointFails, "lock: 0, checkpoint: 304, restore: 401, unlock: 0, state 0"},
		"MIG is unsupported": {MIG, "lock: 0, checkpoint: 2, restore: 401, unlock: 0, state 0"},
		"a restore fails":    {RestoreFails, "lock: 0, checkpoint: 0, restore: 304, unlock: 401, state 3"},
	} {
		t.Run(name, func(t *testing.T) {
			k, card := holding(t, smallCard)
			card.Set(c.fault)
			k.gives("lock checkpoint restore unlock state", c.want)
		})
	}

	for name, fault := range map[string]Fault{"checkpoint": CheckpointHangs, "restore": RestoreHangs} {
		t.Run("a "+name+" hangs until the fault is cleared", func(t *testing.T) {
			k, card := holding(t, smallCard)
			card.Set(fault)
			_, results := k.begin("lock checkpoint restore unlock")
			await(t, func() bool { return card.Calls().Hanging == 1 })
			awaitUsed(t, card, 100)
			card.Clear(fault)
			must.Eq(t, "lock: 0, checkpoint: 0, restore: 0, unlock: 0", results())
		})
	}
}
