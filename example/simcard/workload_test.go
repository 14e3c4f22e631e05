package simcard

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestStepsRunInOrderUntilExit(t *testing.T) {
	cmd := newNode(t, RTX4090).Card(0).Command("say", "100%s sure", "warn two words", "env", "A", "env", "B", "exit", "7", "say", "unreached")
	cmd.Env = []string{"A=1"}
	output, code := run(t, cmd)
	must.Eq(t, "100%s sure\ntwo words\nA=1\nB is unset\n", output)
	must.Eq(t, 7, code)
}

func TestStampsGiveTheWallClockAroundASleep(t *testing.T) {
	cmd := newNode(t, RTX4090).Card(0).Command("stamp", "a", "sleep", "25ms", "stamp", "b")
	before := time.Now().UnixNano()
	var a, b int64
	_, err := fmt.Sscanf(succeed(t, cmd), "a %d\nb %d\n", &a, &b)
	must.NoError(t, err)
	must.Ascending(t, []int64{before, a, b - int64(25*time.Millisecond), time.Now().UnixNano()})
}

func TestSegvIsASegmentationFault(t *testing.T) {
	cmd := newNode(t, RTX4090).Card(0).Command("segv")
	cmd.Dir = t.TempDir() // for the core file
	run(t, cmd)
	must.Eq(t, syscall.SIGSEGV, cmd.ProcessState.Sys().(syscall.WaitStatus).Signal())
}

func TestADetachedChildOutlivesItsParentWithNoEnvironment(t *testing.T) {
	node := newNode(t, lingering(0))
	cmd := node.Card(0).Command("use", "1GiB", "detach", "use", "2GiB", "env", "A", "await", node.Signal("end"), "end", "wait")
	cmd.Env = []string{"A=1"}
	output, input, err := os.Pipe()
	must.NoError(t, err)
	cmd.Stdout = input
	t.Cleanup(func() {
		must.NoError(t, os.WriteFile(node.Signal("end"), nil, 0o644))
		awaitUsed(t, node.Card(0), 8)
		must.NoError(t, output.Close())
	})
	must.NoError(t, cmd.Run())
	must.NoError(t, input.Close())

	line, err := bufio.NewReader(output).ReadString('\n')
	must.NoError(t, err)
	must.Eq(t, "A is unset\n", line)
	awaitUsed(t, node.Card(0), 2056)
}

func TestAMistakeIsNamedBeforeAnyStepRuns(t *testing.T) {
	card := newNode(t, RTX4090).Card(0)
	for steps, want := range map[string]string{
		"jump":      `unknown step "jump"`,
		"use":       "use needs an operand",
		"use 6":     `"6" is not a size`,
		"use -1GiB": `"-1GiB" is not a size`,
		"use 3s":    `"3s" is not a size`,
		"sleep 3":   `"3" is not a time`,
		"exit 256":  `"256" is not a number`,
		"fork free": "has no end",
		"end":       "has no fork",
	} {
		output, code := run(t, card.Command(strings.Fields("say ran "+steps)...))
		must.Eq(t, 2, code)
		must.StrHasPrefix(t, "workload: ", output)
		must.StrContains(t, output, want)
	}
}

// jailed runs the workload as a task would run: unprivileged, in a pid namespace
// and a root folder with no libc, and with only the named device nodes.
func jailed(t *testing.T, nodes []string, env string, steps ...string) (*Node, *exec.Cmd) {
	t.Helper()
	testenv.Root(t)
	if !kit.Static {
		testenv.Missing(t, "a static libc (Fedora's glibc-static)")
	}
	root := t.TempDir()
	must.NoError(t, os.Chmod(root, 0o755))
	node, err := kit.NewNode(filepath.Join(root, "sim"), RTX4090, T4, A100)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, node.Close()) })

	const script = `root=$1 nodes=$2; shift 2
		mkdir -m 755 "$root/proc" "$root/dev"
		mount -t proc proc "$root/proc"
		mount -t tmpfs tmpfs "$root/dev"
		for node in $nodes; do cp -a "$root/sim/dev/$node" "$root/dev/"; done
		exec chroot --userspec=65534:65534 "$root" /sim/workload "$@"`
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh", root, strings.Join(nodes, " ")}, steps...)...)
	cmd.Env = append(strings.Fields(env), "PATH=/usr/sbin:/usr/bin:/sbin:/bin")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS}
	return node, cmd
}

// The nodes of cards 0 and 2 of three.
var granted = []string{"nvidiactl", "nvidia-uvm", "nvidia5", "nvidia3"}

func TestATaskSeesOnlyTheCardsItMayOpenFilteredAsByCUDA(t *testing.T) {
	for env, want := range map[string][]int{
		"":                           {0, 2},
		"CUDA_VISIBLE_DEVICES=1":     {2},
		"CUDA_VISIBLE_DEVICES=1,0":   {2, 0},
		"CUDA_VISIBLE_DEVICES=0,2,1": {0},
		"CUDA_VISIBLE_DEVICES=":      {},
	} {
		node, cmd := jailed(t, granted, env, "devices")
		uuids := ""
		for _, index := range want {
			uuids += node.Card(index).UUID + "\n"
		}
		must.Eq(t, uuids, succeed(t, cmd), must.Sprint(env))
	}
	node, cmd := jailed(t, granted, "", "devices")
	cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES="+node.Card(2).UUID+","+node.Card(1).UUID)
	must.Eq(t, node.Card(2).UUID+"\n", succeed(t, cmd))
}

func TestATaskAllocatesOnEachDeviceItSelects(t *testing.T) {
	node, cmd := jailed(t, granted, "", "use 1GiB", "device 1", "use 2GiB", "touch /sim/signals/ready", "forever")
	start(t, cmd)
	succeed(t, node.Card(0).Command("await", node.Signal("ready")))
	for index, want := range []string{"1032\n", "8\n", "2056\n"} {
		must.Eq(t, want, succeed(t, node.Card(index).Command("used")))
	}
}

func TestATaskWithoutACardOrItsControlNodesFindsNoDevice(t *testing.T) {
	for _, nodes := range [][]string{{"nvidiactl", "nvidia-uvm"}, {"nvidiactl", "nvidia5"}} {
		_, cmd := jailed(t, nodes, "", "use", "1GiB")
		output, code := run(t, cmd)
		must.Eq(t, 1, code)
		must.StrContains(t, output, "no CUDA-capable device is detected")
	}
}
