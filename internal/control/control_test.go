package control

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/testenv"

	"github.com/gpushare/gpushare/internal/usage"
)

// echoDriver refuses every change with an error that repeats its arguments.
type echoDriver struct{}

func (echoDriver) Usage(q usage.Query) (usage.Report, error) { return usage.Report{By: q.By}, nil }

func (echoDriver) Status() Status { return Status{Version: "9.9.9", Cards: []Card{{UUID: "GPU-1"}}} }

func (echoDriver) SetRunsPerCard(pool string, runs int) error {
	return fmt.Errorf("runs %s %d", pool, runs)
}

func (echoDriver) Sleep(job string) ([]Task, error) { return []Task{{Job: job}}, nil }

func (echoDriver) MakeRoom(string)           {}
func (echoDriver) Release(card string) error { return errors.New("released " + card) }

func (echoDriver) SetDrained(card string, drained bool) error {
	return fmt.Errorf("drained %s %t", card, drained)
}

func serve(t *testing.T, dir string) Client {
	t.Helper()
	server, err := Serve(dir, echoDriver{})
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, server.Close()) })
	return Client{dir}
}

func mustAnswer(t *testing.T, c Client) {
	t.Helper()
	status, err := c.Status()
	must.NoError(t, err)
	must.Eq(t, echoDriver{}.Status(), status)
}

func TestArgumentsReachTheDriverAndItsErrorsComeBackAsTheyAre(t *testing.T) {
	c := serve(t, t.TempDir())
	must.EqError(t, c.SetRunsPerCard("class", 3), "runs class 3")
	must.EqError(t, c.SetDrained("GPU-1", true), "drained GPU-1 true")
	must.EqError(t, c.Release("GPU-1"), "released GPU-1")
	asked, err := c.Sleep("llm")
	must.NoError(t, err)
	must.Eq(t, []Task{{Job: "llm"}}, asked)
}

func TestStateDirMayBeLongerThanASocketAddress(t *testing.T) {
	mustAnswer(t, serve(t, filepath.Join(t.TempDir(), strings.Repeat("long", 60))))
}

func TestADeadDriversSocketReadsAsNotRunningAndIsReplaced(t *testing.T) {
	dir := t.TempDir()
	must.NoError(t, unix.Mknod(filepath.Join(dir, socketName), unix.S_IFSOCK|0o600, 0))
	_, err := Client{dir}.Status()
	must.ErrorIs(t, err, ErrNotRunning)
	mustAnswer(t, serve(t, dir))
}

func TestALiveDriversSocketIsNotTaken(t *testing.T) {
	c := serve(t, t.TempDir())
	_, err := Serve(c.StateDir, echoDriver{})
	must.ErrorContains(t, err, "another driver")
	mustAnswer(t, c)
}

func TestNoDriverIsRunningBeforeServeOrAfterClose(t *testing.T) {
	c := Client{filepath.Join(t.TempDir(), "state")}
	_, err := c.Status()
	must.ErrorIs(t, err, ErrNotRunning)
	must.ErrorContains(t, err, c.StateDir)

	server, err := Serve(c.StateDir, echoDriver{})
	must.NoError(t, err)
	must.NoError(t, server.Close())
	must.ErrorIs(t, c.SetDrained("0", true), ErrNotRunning)
	must.FileNotExists(t, filepath.Join(c.StateDir, socketName))
}

// statusAsNobody changes the user of one thread, which ends with its goroutine.
func statusAsNobody(c Client) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 0, 65534, 0); errno != 0 {
			result <- errno
			return
		}
		_, err := c.Status()
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 0, 0, 0); errno != 0 {
			err = errors.Join(err, errno)
		}
		result <- err
	}()
	return <-result
}

func TestOtherUsersAreRefusedWhateverTheSocketsMode(t *testing.T) {
	testenv.Root(t)
	c := serve(t, t.TempDir())
	must.NoError(t, os.Chmod(filepath.Dir(c.StateDir), 0o755))
	must.NoError(t, os.Chmod(c.StateDir, 0o755))
	err := statusAsNobody(c)
	must.ErrorIs(t, err, ErrPermission)
	must.ErrorContains(t, err, "sudo")

	must.NoError(t, os.Chmod(filepath.Join(c.StateDir, socketName), 0o666))
	must.EqError(t, statusAsNobody(c), ErrPermission.Error())
}

func TestBadAndSilentClientsHoldUpNoOne(t *testing.T) {
	c := serve(t, t.TempDir())
	dial := func() net.Conn {
		conn, err := c.dial()
		must.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	dial()
	for text, want := range map[string]string{"hello\n": "unreadable request", `{"op": "newer"}`: "restart the Nomad agent"} {
		conn := dial()
		_, err := io.WriteString(conn, text)
		must.NoError(t, err)
		answer, err := io.ReadAll(conn)
		must.NoError(t, err)
		must.StrContains(t, string(answer), want)
	}
	mustAnswer(t, c)
}
