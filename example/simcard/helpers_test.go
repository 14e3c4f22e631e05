package simcard

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"github.com/shoenig/test/wait"

	"github.com/gpushare/gpushare/internal/size"
)

var kit *Kit

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "simcard-kit")
	if err == nil {
		defer func() { _ = os.RemoveAll(dir) }()
		kit, err = Build(dir)
	}
	if err != nil {
		panic(err)
	}
	m.Run()
}

// newNode avoids t.TempDir, whose parent other users cannot enter.
func newNode(t *testing.T, cards ...Spec) *Node {
	t.Helper()
	dir, err := os.MkdirTemp("", "simcard-node")
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, os.RemoveAll(dir)) })
	node, err := kit.NewNode(dir, cards...)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, node.Close()) })
	return node
}

func lingering(linger time.Duration) Spec {
	spec := RTX4090
	spec.Linger = linger
	return spec
}

// run returns both streams together, and the exit code.
func run(t *testing.T, cmd *exec.Cmd) (string, int) {
	t.Helper()
	output, err := cmd.CombinedOutput()
	must.NotNil(t, cmd.ProcessState, must.Sprint(err))
	return string(output), cmd.ProcessState.ExitCode()
}

func succeed(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	output, code := run(t, cmd)
	must.Zero(t, code, must.Sprint(output))
	return output
}

// start returns a function that kills the process and waits for it.
func start(t *testing.T, cmd *exec.Cmd) (kill func()) {
	t.Helper()
	must.NoError(t, cmd.Start())
	kill = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	t.Cleanup(kill)
	return kill
}

func awaitUsed(t *testing.T, card *Card, want size.MiB) {
	t.Helper()
	must.Wait(t, wait.InitialSuccess(wait.Timeout(time.Minute), wait.Gap(5*time.Millisecond), wait.ErrorFunc(func() error {
		used, err := card.Used()
		if err == nil && used != want {
			return fmt.Errorf("%v used, not %v", used, want)
		}
		return err
	})))
}
