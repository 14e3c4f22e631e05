package e2e

import (
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// A share is not kept for nobody.

// keeper is a service that has most of the card.
func (n waitNode) keeper(gpu string) run {
	n.t.Helper()
	r := n.submit(rig.Job{Type: "service", Config: gpuBlock(sixteenGiB + "\n" + gpu), Shell: n.expand("exec HOG use 16GiB say ready forever")})
	r.isReady(1)
	return r
}

func TestWaitsKeptShareGivesWayToWhoeverCouldHavePreemptedItsTask(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		must.NoError(t, n.keeper("preemptible = true\nkeep = \"30d\"").Stop(patient(t), true))
		equal := n.cuda(sixteenGiB, "use 16GiB")
		n.awaitReason(equal, "gpu.keep")
		n.cuda(sixteenGiB+"\npriority = 90"+intolerant, "use 16GiB say ready forever").isReady(1)
		equal.hasNotStarted()
	})
}

func TestWaitsKeptShareLastsMaxKeepAtMost(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{Plugin: `max_keep = "6s"`})
	service, waiter := n.keeper(`keep = "30d"`), n.cuda(sixteenGiB, "use 16GiB")
	stopped := time.Now()
	service.stop()
	waiter.succeeds()
	tookAbout(t, 6*time.Second, 6*time.Second, stopped)
}

func TestWaitsKeptShareLapsesInAPullThatGetsNoData(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(t *testing.T, n waitNode) {
		must.NoError(t, unix.Mount("", n.StateDir, "", unix.MS_REMOUNT, "size=64m"))
		registry := imagetest.NewRegistry(t)
		ref := registry.Push(t, "app:2", scriptImage(t, "true")).Ref
		var asked atomic.Bool
		registry.Intercept(func(_ http.ResponseWriter, r *http.Request) bool {
			asked.Store(true)
			select {
			case <-r.Context().Done():
			case <-t.Context().Done():
			}
			return false
		})
		// The share is kept for long enough for the new version to arrive on a busy machine.
		const keep = `keep = "10s"`
		service, waiter := n.keeper(keep), n.cuda(sixteenGiB, "use 16GiB")
		waiter.event("Waiting for GPU")

		updated := time.Now()
		n.submit(rig.Job{Name: service.ID, Exact: true, Type: "service", Config: imageKey(ref) + gpuBlock(sixteenGiB+"\n"+keep)})
		waiter.succeeds()
		tookAbout(t, 15*time.Second, 15*time.Second, updated)
		must.True(t, asked.Load())
		next := service.await(func(a rig.Alloc) bool { return a.JobVersion == 1 })
		must.False(t, rig.Ended(next), must.Sprint(next))
	})
}
