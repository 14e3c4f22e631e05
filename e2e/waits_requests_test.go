package e2e

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// A service's work is cut only for someone who is still there, and will be served.

// ask returns what has come of the answer, once that ends in any way.
func (s sleeper) ask(ctx context.Context, path string) <-chan string {
	answer := make(chan string, 1)
	go func() { _, body, _ := s.getUntil(ctx, path); answer <- body }()
	return answer
}

func (n node) awaitService(s sleeper, ok func(control.Sleeper) bool) {
	n.t.Helper()
	n.awaitStatus(func(status control.Status) bool {
		return slices.ContainsFunc(status.Services, func(seen control.Sleeper) bool { return seen.Job == s.ID && ok(seen) })
	})
}

func (n node) awaitRequests(s sleeper, requests int) {
	n.t.Helper()
	n.awaitService(s, func(seen control.Sleeper) bool { return seen.Requests == requests })
}

func (n node) awaitState(s sleeper, state control.State) {
	n.t.Helper()
	n.awaitService(s, func(seen control.Sleeper) bool { return seen.State == state })
}

// rivals returns a service that is awake and one that sleeps. The card holds only one.
func rivals(t *testing.T, awakeSleep, asleepSleep string) (n waitNode, awake, asleep sleeper) {
	n = startWaitNode(t, rig.NodeConfig{})
	asleep = n.sleeper(n.hogSleeperJob(16, asleepSleep)).awaitHealthy()
	j := n.hogSleeperJob(16, awakeSleep)
	j.Config = strings.Replace(j.Config, `["/health"]`, `["/health", "/heartbeat/*"]`, 1)
	return n, n.sleeper(j).awaitHealthy(), asleep
}

func TestWaitsLongRequest(t *testing.T) {
	t.Parallel()
	const eight, wakeTimeout = `wake_timeout = "8s"`, 8 * time.Second
	// The test ends the request, so that a busy machine cannot let it end too soon.
	begin := func(n waitNode, busy sleeper) <-chan string {
		long := busy.ask(patient(n.t), "/until"+n.signal("end"))
		n.awaitRequests(busy, 1)
		return long
	}
	outlasts := func(n waitNode, long <-chan string, d time.Duration) {
		n.t.Helper()
		time.Sleep(d)
		n.raise("end")
		must.StrHasSuffix(n.t, "end\n", <-long)
	}
	t.Run("outlasts a waiter that times out", func(t *testing.T) {
		n, busy, waiter := rivals(t, eight, eight)
		long := begin(n, busy)
		waiter.answers("/", http.StatusServiceUnavailable, "waiting for its GPU share")
		n.awaitState(busy, control.Running)
		outlasts(n, long, wakeTimeout)
		busy.answers("/", http.StatusOK, "attempt 1")
		must.One(t, waiter.reports(control.Asleep, "Wake failed", "did not wake within 8s").Service.FailedWakes)
	})
	t.Run("outlasts a waiter that hangs up", func(t *testing.T) {
		n, busy, waiter := rivals(t, eight, "")
		long := begin(n, busy)
		there, hangUp := context.WithCancel(patient(t))
		waiter.ask(there, "/")
		n.awaitState(busy, control.Yielding)
		hangUp()
		n.awaitState(busy, control.Running)
		outlasts(n, long, 2*wakeTimeout)
		busy.answers("/", http.StatusOK, "attempt 1")
		waiter.answers("/", http.StatusOK, "attempt 2")
	})
	t.Run("outlasts a pause of its supervisor", func(t *testing.T) {
		n, busy, waiter := rivals(t, "", "")
		long := begin(n, busy)
		n.fragile.taskFolders()
		supervisor := n.fragile.supervisorOf(busy.run).PID
		waiter.ask(patient(t), "/")
		n.awaitState(busy, control.Yielding)
		time.Sleep(12 * time.Second) // past its yield_timeout
		must.NoError(t, unix.Kill(supervisor, unix.SIGSTOP))
		time.Sleep(time.Second)
		must.NoError(t, unix.Kill(supervisor, unix.SIGCONT))
		outlasts(n, long, 6*time.Second)
	})
	t.Run("is cut for a waiter that is served", func(t *testing.T) {
		n, busy, waiter := rivals(t, eight, "")
		asked := time.Now()
		long := begin(n, busy)
		served := waiter.ask(patient(t), "/")
		must.StrContains(t, <-long, busy.ID)
		tookAbout(t, wakeTimeout, 2*wakeTimeout, asked)
		must.StrContains(t, <-served, waiter.ID+" attempt 2")
	})
}

func TestWaitsServiceWithAnEventStreamAnswersAgainOnceItsNeighboursClientHasGone(t *testing.T) {
	n, awake, asleep := rivals(t, "", "")
	stream := awake.ask(patient(t), "/events")
	n.awaitRequests(awake, 1)
	for _, meanwhile := range []func(func()){func(do func()) { do() }, n.fragile.killDriver} {
		there, hangUp := context.WithCancel(patient(t))
		asleep.ask(there, "/")
		n.awaitState(awake, control.Yielding)
		meanwhile(hangUp)
		awake.answers("/", http.StatusOK, "attempt 1")
		n.awaitState(asleep, control.Asleep)
		n.awaitState(awake, control.Running)
	}
	must.SliceEmpty(t, n.status().Queue)
	must.Zero(t, len(stream))
}

func TestWaitsSleepCommandWaitsForARequestButNotForAnEventStream(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	s := n.sleeper(n.hogSleeperJob(16, `wake_timeout = "1h"`)).awaitHealthy()
	stream, long := s.ask(patient(t), "/events"), s.ask(patient(t), "/stream/40")
	n.awaitRequests(s, 2)
	out, err := n.gpushare("sleep", s.ID)
	must.NoError(t, err, must.Sprint(out))
	must.Eq(t, 40, strings.Count(<-long, s.ID))
	must.StrContains(t, <-stream, "data: ")
	s.answers("/", http.StatusOK, "attempt 2")
}

func TestWaitsTabWithAnIgnoredHeartbeatLetsItsNeighbourWake(t *testing.T) {
	_, app, neighbour := rivals(t, "", "")
	heartbeat := app.ask(patient(t), "/heartbeat/k3x9")
	app.prints("stdout", "/heartbeat/k3x9")
	neighbour.answers("/", http.StatusOK, "attempt 2")
	must.StrContains(t, <-heartbeat, "data: ")
	app.answers("/click", http.StatusOK, "attempt 2")
}

func TestWaitsWakeWhoseClientHasGoneStartsForNobody(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	s := n.asleep(16)
	slow := n.submit(rig.Job{
		Config: gpuBlock("memory = \"16GiB\"\npreemptible = true\nyield_timeout = \"2m\""),
		Shell:  n.expand("trap '" + awaitFile("@saved") + "; exit' TERM; HOG use 16GiB say ready forever & wait"),
	})
	slow.isReady(1)
	there, hangUp := context.WithCancel(patient(t))
	s.ask(there, "/")
	slow.event("Yielding")
	hangUp()
	n.awaitState(s, control.Asleep)
	n.raise("saved")
	slow.isReady(2)
	s.answers("/", http.StatusOK, "attempt 2")
}

func TestWaitsExecWakesAServiceAndKeepsItAwake(t *testing.T) {
	n, s, neighbour := rivals(t, `after = "1s"`, "")
	n.awaitSleepOf(s)
	done := make(chan execResult, 1)
	go func() {
		done <- n.execIn(s.whenRunning(), "", "sh", "-c", n.expand("touch @pulling; sleep 8; echo pulled in $GPUSHARE_ATTEMPT"))
	}()
	n.awaitSignal("pulling")
	// Its idle timer runs out first, and then a neighbour wants its turn.
	time.Sleep(3 * time.Second)
	neighbour.answers("/", http.StatusOK)
	must.Eq(t, execResult{stdout: "pulled in 2\n"}, <-done)
}

func TestWaitsMistypedReadyPathIsToldAndHoldsUpNoNeighbour(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	healthy := n.asleep(16)
	j := n.hogSleeperJob(16, "")
	j.Config = strings.Replace(j.Config, `ready_path = "/health"`, `ready_path = "/helth"`, 1)
	before := time.Now()
	mistyped := n.sleeper(j)
	mistyped.isReady(1)
	healthy.answers("/", http.StatusOK)
	tookAbout(t, 30*time.Second, time.Minute, before)
	mistyped.event("Not ready yet", `"/helth" answers 404`)
}

func TestWaitsBrokenVersionBesideAnIdleServiceIsReverted(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	j := n.hogSleeperJob(16, "")
	j.Exact, j.Name = true, "reverted"
	j.Group += "update {\nauto_revert = true\nmin_healthy_time = \"5s\"\n}"
	s := n.sleeper(j)
	n.awaitDeployment(s.run, 0)
	n.sleeper(n.hogSleeperJob(16, "")).awaitHealthy()

	j.Shell, j.Config = "", "command = \"/no/such/program\"\n"+j.Config
	n.submit(j)
	n.awaitDeployment(s.run, 2)
	deployments, _, err := n.Cluster.API.Jobs().Deployments(s.ID, false, nil)
	must.NoError(t, err)
	broken := slices.IndexFunc(deployments, func(d *api.Deployment) bool { return d.JobVersion == 1 })
	must.Eq(t, api.DeploymentStatusFailed, deployments[broken].Status)
}
