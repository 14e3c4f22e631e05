package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/net/websocket"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const (
	countingServer = "exec HOG need plain 100MiB serve $GPUSHARE_PORT"
	healthChecked  = "ready_path = \"/health\"\nignore_paths = [\"/health\"]\n"
)

func (n parkNode) service(sleep, script string) rig.Job {
	return rig.Job{
		Type: "service", Group: httpPort, RAM: 1024, Shell: n.cuda.expand(script),
		Config: gpuBlock(parkShare+"park = true\n"+patientYield) + "sleep {\nport = \"http\"\n" + sleep + "\n}\n",
	}
}

// sleepsParked waits until the status and the report both show the service as parked.
func (n parkNode) sleepsParked(s sleeper) {
	n.t.Helper()
	s.awaitParked(true)
	n.awaitStatus(func(status control.Status) bool {
		return slices.ContainsFunc(status.Services, func(z control.Sleeper) bool { return z.Job == s.ID && z.Parked && z.State == control.Asleep })
	})
}

func (s sleeper) connect() net.Conn {
	t := s.t
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
	must.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	deadline, _ := patient(t).Deadline()
	must.NoError(t, conn.SetDeadline(deadline))
	return conn
}

func TestParkedServicesTakeTurnsAndKeepTheirState(t *testing.T) {
	n := startParkNode(t)
	a := n.sleeper(n.service(healthChecked, countingServer)).awaitHealthy()
	b := n.sleeper(n.service(healthChecked, countingServer)).awaitHealthy()
	pids := n.hogs()
	must.Len(t, 2, pids)
	for count := 1; count <= 2; count++ {
		for _, turn := range [][2]sleeper{{a, b}, {b, a}} {
			turn[0].answers("/", http.StatusOK, fmt.Sprintf("count %d\n", count))
			n.sleepsParked(turn[1])
			turn[1].answers("/health", http.StatusOK)
			n.cardHolds(0, trainerHolds)
		}
	}
	must.Eq(t, pids, n.hogs())
	a.stop()
	b.stop()
	n.leavesNothing()
	must.SliceEmpty(t, n.hogs())
}

func TestParkedServiceKeepsATCPConnection(t *testing.T) {
	n := startParkNode(t)
	s := n.sleeper(n.service("protocol = \"tcp\"\nafter = \"1s\"", countingServer))
	s.prints("stdout", "serving")
	conn := s.connect()
	answers := bufio.NewReader(conn)
	for count := 1; count <= 3; count++ {
		_, err := io.WriteString(conn, "GET / HTTP/1.1\r\n\r\n")
		must.NoError(t, err)
		response, err := http.ReadResponse(answers, nil)
		must.NoError(t, err)
		body, err := io.ReadAll(response.Body)
		must.NoError(t, errors.Join(err, response.Body.Close()))
		must.Eq(t, fmt.Sprintf("count %d\n", count), string(body))
		n.cardHolds(0, 0)
		n.sleepsParked(s)
	}
}

func TestParkedServiceKeepsAWebSocket(t *testing.T) {
	env, python := jupyter(t)
	script, err := os.ReadFile("testdata/echo.py")
	must.NoError(t, err)
	config := parkConfig(parkingOn, parkCard)
	config.HostPaths = []string{env}
	n := startParkNodeWith(t, config)
	j := n.service(`after = "2s"`, "HOG need plain 100MiB touch @held forever & WORKLOAD await @held; exec "+python+" /local/echo.py")
	j.Task = templateBlock("local/echo.py", string(script))
	s := n.sleeper(j)
	n.sleepsParked(s)

	handshake, err := websocket.NewConfig("ws"+strings.TrimPrefix(s.url, "http"), s.url)
	must.NoError(t, err)
	conn, err := websocket.NewClient(handshake, s.connect())
	must.NoError(t, err)
	for _, message := range []string{"before", "after"} {
		var answer string
		must.NoError(t, websocket.Message.Send(conn, message))
		must.NoError(t, websocket.Message.Receive(conn, &answer))
		must.Eq(t, "1 "+message, answer)
		n.cardHolds(0, 0)
		n.sleepsParked(s)
	}
	must.Eq(t, 2, n.Sim.Card(0).Calls().Restores)
}

func TestParkedServiceWakesAfterARestartOfTheDriver(t *testing.T) {
	n := startParkNode(t)
	s := n.sleeper(n.service(healthChecked+`after = "1s"`, countingServer)).awaitHealthy()
	s.answers("/", http.StatusOK, "count 1\n")
	n.sleepsParked(s)
	answer := make(chan string, 1)
	n.killDriver(func() {
		go func() { _, body, _ := s.get("/"); answer <- body }()
	})
	must.Eq(t, "count 2\n", <-answer)
}

func TestParkedServiceWhoseRestoreFailsStillAnswers(t *testing.T) {
	n := startParkNode(t)
	s := n.sleeper(n.service(healthChecked+`after = "1s"`, countingServer)).awaitHealthy()
	s.answers("/", http.StatusOK, "count 1\n")
	n.sleepsParked(s)
	n.Sim.Card(0).Set(simcard.RestoreFails)
	s.answers("/", http.StatusOK, "count 1\n")
	s.event("Not restored")
}

func TestParkHoldsARequestThatComesDuringTheCopy(t *testing.T) {
	n := startParkNode(t)
	card := n.Sim.Card(0)
	card.Set(simcard.CheckpointHangs)
	s := n.sleeper(n.service(healthChecked+`after = "1s"`, countingServer))
	n.awaitHanging()
	conn := s.connect()
	_, err := io.WriteString(conn, "GET / HTTP/1.1\r\nHost: service\r\nConnection: close\r\n\r\n")
	must.NoError(t, err)
	card.Clear(simcard.CheckpointHangs)
	answer, err := io.ReadAll(conn)
	must.NoError(t, err)
	must.StrHasSuffix(t, "count 1\n", string(answer))
	must.Eq(t, 1, strings.Count(s.prints("stdout", "serving"), "serving"))
}

func TestParkedServiceWakesForAnExec(t *testing.T) {
	n := startParkNode(t)
	s := n.sleeper(n.service(healthChecked+`after = "1s"`, countingServer)).awaitHealthy()
	s.answers("/", http.StatusOK, "count 1\n")
	n.sleepsParked(s)
	a, err := s.alloc().Full(patient(t))
	must.NoError(t, err)
	must.Eq(t, execResult{stdout: "1\n"}, n.execIn(a, "", "/bin/sh", "-c", "echo $GPUSHARE_ATTEMPT"))
	s.answers("/", http.StatusOK, "count 2\n")
}

func TestParkedExecWakesItsServiceAndEnds(t *testing.T) {
	n := startParkNode(t)
	neighbour := n.sleeper(n.service(healthChecked+`after = "1s"`, countingServer)).awaitHealthy()
	s := n.sleeper(n.service(healthChecked+`wake_timeout = "4s"`, countingServer)).awaitHealthy()
	a, err := s.alloc().Full(patient(t))
	must.NoError(t, err)
	done := make(chan execResult, 1)
	go func() {
		done <- n.execIn(a, "", "sh", "-c", "touch "+n.signal("pulling")+"; "+awaitFile(n.signal("go"))+"; echo pulled")
	}()
	n.awaitSignal("pulling")
	neighbour.answers("/", http.StatusOK)
	n.raise("go")
	must.Eq(t, execResult{stdout: "pulled\n"}, <-done)
}
