package e2e

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/net/websocket"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestAWebSocketWakesARealTornadoServerAndOutlastsTheAgent(t *testing.T) {
	env, python := jupyter(t)
	script, err := os.ReadFile("testdata/echo.py")
	must.NoError(t, err)
	n := startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{env}})
	s := n.sleeper(rig.Job{
		Type: "service", RAM: 256, Group: httpPort, Task: templateBlock("local/echo.py", string(script)),
		Config: fmt.Sprintf("command = %q\nargs = [\"/local/echo.py\"]\n%ssleep {\nport = \"http\"\nafter = \"5s\"\n}\n", python, gpuBlock("")),
	})
	open := func() *websocket.Conn {
		conn, err := websocket.Dial("ws"+strings.TrimPrefix(s.url, "http"), "", s.url)
		must.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		deadline, _ := patient(t).Deadline()
		must.NoError(t, conn.SetDeadline(deadline))
		return conn
	}
	echoes := func(conn *websocket.Conn, attempt int, message string) {
		t.Helper()
		var answer string
		must.NoError(t, websocket.Message.Send(conn, message))
		must.NoError(t, websocket.Message.Receive(conn, &answer))
		must.True(t, answer == fmt.Sprint(attempt, " ", message), must.Sprintf("it answered %.40q", answer))
	}

	n.awaitAsleep(1)
	conn := open()
	echoes(conn, 2, strings.Repeat("long ", 200_000))
	n.restart(func() {
		// Its messages keep it awake for longer than `after`, with the agent or without.
		for began := time.Now(); time.Since(began) < 6*time.Second; time.Sleep(100 * time.Millisecond) {
			echoes(conn, 2, "while the agent is down")
		}
	})
	echoes(conn, 2, "now that it is back")

	// Reading answers the server's pings, which keep nothing awake.
	must.ErrorIs(t, websocket.Message.Receive(conn, new(string)), io.EOF)
	n.awaitAsleep(1)
	echoes(open(), 3, "again")
	s.stop()
}
