package e2e

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// Sleeping services hold no room that a task could use.

func TestWaitsSleepersShareOneCardAndLeaveTheOther(t *testing.T) {
	bothWays(t, rig.NodeConfig{Cards: twoCards}, func(t *testing.T, n waitNode) {
		// Each works until both are awake, so they begin on different cards.
		j := n.sleeperJob(16, `after = "1s"`)
		j.Shell = strings.Replace(j.Shell, " forever &", n.expand(" busy 80 await @awake busy 0 forever &"), 1)
		services := []sleeper{n.sleeper(j), n.sleeper(j)}
		must.Eq(t, []int{1, 1}, holdersByCard(n.awaitLoad(2, 0)))
		n.raise("awake")
		for _, s := range services {
			n.awaitSleepOf(s)
		}

		task := n.cuda(twelveGiB+intolerant, "use 12GiB say ready await @done")
		task.isReady(1)
		for _, s := range services {
			s.answers("/", http.StatusOK, "attempt 2")
		}
		n.raise("done")
		must.SliceEmpty(t, task.succeeds().Messages("Yielding"))
	})
}

func TestWaitsPreemptibleTaskHasASleepersRoomUntilAWake(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		s := n.asleep(16)
		ordinary := n.cuda(twelveGiB, "use 12GiB")
		ordinary.event("Waiting for GPU")
		task := n.cuda(twelveGiB+"\npreemptible = true"+intolerant, "use 12GiB say ready await @done")
		task.isReady(1)
		s.answers("/", http.StatusOK, "attempt 2")
		task.event("Yielding", s.ID)
		task.isReady(2)
		n.raise("done")
		task.succeeds()

		n.awaitReason(ordinary, "gpu.preemptible")
		n.awaitReason(ordinary, "gpu.priority")
		ordinary.hasNotStarted()
	})
}

func TestWaitsHigherPriorityHasASleepersRoomAndAWakeWaits(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		s := n.asleep(16)
		task := n.cuda(twelveGiB+"\npriority = 60"+intolerant, "use 12GiB say ready await @done")
		task.isReady(1)
		woken := make(chan int, 1)
		go func() { status, _, _ := s.get("/"); woken <- status }()
		n.awaitReason(s.run, task.ID)
		must.Zero(t, len(woken))
		n.raise("done")
		must.SliceEmpty(t, task.succeeds().Messages("Yielding"))
		must.Eq(t, http.StatusOK, <-woken)
	})
}

// keepAsking sends each service one request after another. The function that it returns waits for two more answers from each.
func keepAsking(t *testing.T, services []sleeper) (awaitAnswers func()) {
	answers := make([]atomic.Int32, len(services))
	ctx, stop := context.WithCancel(t.Context())
	var asking sync.WaitGroup
	t.Cleanup(func() { stop(); asking.Wait() })
	for i, s := range services {
		asking.Go(func() {
			for ctx.Err() == nil {
				// The test's end cuts the last request short.
				if status, body, err := s.get("/stream/5"); status != http.StatusOK && ctx.Err() == nil {
					t.Errorf("%s answered %d %q (%v)", s.ID, status, body, err)
					return
				}
				answers[i].Add(1)
			}
		})
	}
	return func() {
		t.Helper()
		for i, s := range services {
			goal := answers[i].Load() + 2
			eventually(t, func() error { return expect(answers[i].Load() >= goal, "%s does not answer", s.ID) })
		}
	}
}

func TestWaitsServicesThatWakeInTurnLetATaskIn(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		var services []sleeper
		for range 3 {
			services = append(services, n.sleeper(n.hogSleeperJob(10, "")).awaitHealthy())
		}
		awaitAnswers := keepAsking(t, services)
		awaitAnswers()

		arrived := time.Now()
		task := n.cuda(`memory = "6GiB"`+intolerant, "use 6GiB say ready await @done")
		task.isReady(1)
		tookAbout(t, 0, 15*time.Second, arrived)
		awaitAnswers()
		n.raise("done")
		must.SliceEmpty(t, task.succeeds().Messages("Yielding"))
	})
}

func TestWaitsNewServiceIsNotHealthyBeforeItsFirstStart(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	n.cuda(sixteenGiB, "say ready await @done").isReady(1)
	s := n.sleeper(n.hogSleeperJob(10, ""))
	s.event("Waiting for GPU")
	s.answers("/health", http.StatusServiceUnavailable)
	n.raise("done")
	s.isReady(1)
	s.awaitHealthy()
}

func TestWaitsIdleServiceMakesWayForAFirstStart(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	old := n.sleeper(n.hogSleeperJob(16, "")).awaitHealthy()
	s := n.sleeper(n.hogSleeperJob(16, ""))
	s.isReady(1)
	old.event("Asleep", s.ID)
	s.answers("/", http.StatusOK, "attempt 1")
	old.answers("/", http.StatusOK, "attempt 2")
}

func TestWaitsSlowFirstStartGivesWayToAWakeAndGetsTwiceTheTime(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	wanted := n.asleep(16)
	j := n.hogSleeperJob(16, `wake_timeout = "5m"`)
	j.Shell = n.expand("echo try $GPUSHARE_ATTEMPT; until [ -e @loaded ]; do sleep 1; done; ") + j.Shell
	before := time.Now()
	slow := n.sleeper(j)
	for i, turn := range []time.Duration{30 * time.Second, time.Minute} {
		slow.prints("stdout", fmt.Sprint("try ", i+1))
		after := time.Now() // the turn began between the two times
		wanted.answers("/", http.StatusOK)
		must.GreaterEq(t, turn, time.Since(before))
		tookAbout(t, 0, turn, after)
		before = time.Now()
		slow.answers("/health", http.StatusServiceUnavailable)
	}
	n.raise("loaded")
	slow.isReady(1)
	slow.answers("/", http.StatusOK, "attempt 3")
}

func TestWaitsIdleServiceSleepsForGrowingForeignMemory(t *testing.T) {
	t.Parallel()
	// The service has a share of 8 GiB, which leaves 15,744 MiB.
	for name, c := range map[string]struct{ service, foreign string }{
		"under 2 GiB free":   {"use 8GiB", "use 14500MiB"},
		"into booked memory": {"use 1GiB", "use 18GiB"},
	} {
		t.Run(name, func(t *testing.T) {
			n := startWaitNode(t, rig.NodeConfig{})
			j := n.hogSleeperJob(8, "")
			j.Shell = strings.Replace(j.Shell, "use 8GiB", c.service, 1)
			s := n.sleeper(j).awaitHealthy()
			_, stop := n.foreign(0, n.expand("use 8GiB await @grow "+c.foreign+" forever"))
			n.awaitForeign(8192)
			// By the time that this one sleeps, the first has been idle for long enough to be sent to sleep.
			n.asleep(1)
			must.SliceEmpty(t, s.alloc().Messages("Asleep"))

			n.raise("grow")
			n.awaitSleepOf(s)
			s.event("Asleep: a program outside Nomad")
			stop()
			s.answers("/", http.StatusOK, "attempt 2")
		})
	}
}
