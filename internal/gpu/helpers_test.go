package gpu

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"github.com/shoenig/test/wait"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// kitVariable names the built kit, and tells a process that it is a test's own.
const kitVariable = "GPUSHARE_TEST_KIT"

const (
	patience = time.Minute // for what should happen, however loaded the machine
	brief    = 50 * time.Millisecond
)

var kitDir = os.Getenv(kitVariable)

func TestMain(m *testing.M) {
	if kitDir == "" {
		var err error
		if kitDir, err = os.MkdirTemp("", "simcard-kit"); err == nil {
			defer func() { _ = os.RemoveAll(kitDir) }()
			_, err = simcard.Build(kitDir)
		}
		if err != nil {
			panic(err)
		}
	}
	m.Run()
}

// alone runs a test in a process of its own, since a process can load only one NVML.
func alone(t *testing.T, test func()) {
	t.Helper()
	if os.Getenv(kitVariable) != "" {
		test()
		return
	}
	t.Parallel()
	cmd := exec.Command(os.Args[0], "-test.v", "-test.timeout=5m", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$",
		"-test.gocoverdir="+flag.Lookup("test.gocoverdir").Value.String())
	cmd.Env = append(os.Environ(), kitVariable+"="+kitDir, "GORACE=atexit_sleep_ms=0")
	output, err := cmd.CombinedOutput()
	must.NoError(t, err, must.Sprintf("%s", output))
	if strings.Contains(string(output), "--- SKIP") {
		t.Skipf("%s", output)
	}
	must.StrContains(t, string(output), "--- PASS: "+t.Name())
}

func newNode(t testing.TB, cards ...simcard.Spec) (*simcard.Node, *Library) {
	t.Helper()
	kit, err := simcard.OpenKit(kitDir)
	must.NoError(t, err)
	node, err := kit.NewNode(t.TempDir(), cards...)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, node.Close()) })
	library := Open(node.Library(), model.Kinds{UnifiedReserve: 8 * size.GiB})
	library.callDeadline = patience
	return node, library
}

func discover(t testing.TB, library *Library) Inventory {
	t.Helper()
	inventory, err := library.Discover()
	must.NoError(t, err)
	return inventory
}

// oneCard returns a card that has been discovered.
func oneCard(t testing.TB, spec simcard.Spec) (*simcard.Card, *Library) {
	t.Helper()
	node, library := newNode(t, spec)
	must.Len(t, 1, discover(t, library).Cards)
	return node.Card(0), library
}

// hold starts a workload and returns once it has taken its steps. It lives until killed.
func hold(t testing.TB, cmd *exec.Cmd) (pid int, kill func()) {
	t.Helper()
	cmd.Args = append(cmd.Args, "say", "ready", "forever")
	output, err := cmd.StdoutPipe()
	must.NoError(t, err)
	must.NoError(t, cmd.Start())
	kill = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	t.Cleanup(kill)
	_, err = fmt.Fscanf(output, "ready\n")
	must.NoError(t, err)
	return cmd.Process.Pid, kill
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	must.Wait(t, wait.InitialSuccess(wait.BoolFunc(condition), wait.Timeout(patience), wait.Gap(5*time.Millisecond)))
}

// yields makes a check on a call's two results: yields(t, 3)(call()).
func yields[T any](t *testing.T, want T) func(T, error) {
	return func(got T, err error) {
		t.Helper()
		must.NoError(t, err)
		must.Eq(t, want, got)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func mustNote(t *testing.T, inventory Inventory, text string) {
	t.Helper()
	noted := slices.ContainsFunc(inventory.Notes, func(note string) bool { return strings.Contains(note, text) })
	must.True(t, noted, must.Sprintf("%q is not in %q", text, inventory.Notes))
}

// Processes is the processes of a full listing.
func (l *Library) Processes(uuid string) ([]Process, error) {
	listing, err := l.List(uuid, false)
	return listing.Processes, err
}
