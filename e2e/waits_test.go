package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// The tests in waits_*_test.go check that every wait ends, and that nobody pays for a loan.
// `make test-waits` runs every test whose name starts with TestWaits. This file has what they share.

const (
	twelveGiB  = `memory = "12GiB"`
	sixteenGiB = `memory = "16GiB"`
	// besideService is what a 12 GiB service leaves of a card.
	besideService = 23936 - 12288
	// intolerant is for a task that fails at its first error.
	intolerant = "\nretries = 0\nallocation_wait = \"0s\""
)

// waitNode runs cudahog for HOG, and has the limiter on or off.
type waitNode struct {
	cudaNode
	fragile fragileNode
}

// sharedHog spares each node a run of the compiler.
var sharedHog = sync.OnceValues(func() (string, error) {
	c, err := rig.Shared()
	if err != nil {
		return "", err
	}
	return cudahog.Build(c.Dir)
})

// linkDevicePlugin gives the installed binary its second name.
func linkDevicePlugin(installed string) error {
	return os.Symlink(driverProgram, filepath.Join(filepath.Dir(installed), "nomad-device-gpushare"))
}

// startWaitNode gives the node one card, unless the config has cards.
func startWaitNode(t *testing.T, config rig.NodeConfig) waitNode {
	t.Helper()
	if config.Cards == nil {
		config.Cards = oneCard
	}
	n := startFragileNodeWith(t, config, func(n *rig.Node, installed string) error {
		if config.DevicePlugin {
			return errors.Join(linkProgram(n, installed), linkDevicePlugin(installed))
		}
		return linkProgram(n, installed)
	})
	built, err := sharedHog()
	must.NoError(t, err)
	hog := filepath.Join(n.Sim.Dir(), "cudahog")
	must.NoError(t, installProgram(built, hog))
	// The context costs 473 MiB, and the rest comes in pages of 2 MiB. So `use` takes 1 MiB less than an even size.
	return waitNode{cudaNode{n.node, hog + " context 474MiB"}, n}
}

// bothWays runs the test on a node with the limiter, and on one without.
func bothWays(t *testing.T, config rig.NodeConfig, test func(*testing.T, waitNode)) {
	t.Helper()
	t.Parallel()
	for name, limiter := range map[string]bool{"limiter": true, "caps": false} {
		t.Run(name, func(t *testing.T) {
			config := config
			config.Plugin += fmt.Sprintf("\nwatchdog { limiter = %t }", limiter)
			n := startWaitNode(t, config)
			test(t, n)
			must.Eq(t, name, string(n.status().Limit))
		})
	}
}

func (n waitNode) status() control.Status {
	n.t.Helper()
	return n.awaitStatus(func(control.Status) bool { return true })
}

// service fills 12 GiB, and stays.
func (n waitNode) service() run {
	n.t.Helper()
	r := n.submit(rig.Job{Name: "service", Type: "service", Config: gpuBlock(twelveGiB), Shell: n.expand("exec HOG use 12GiB say ready forever")})
	r.isReady(1)
	return r
}

// hogSleeperJob is sleeperJob with cudahog for the workload.
func (n waitNode) hogSleeperJob(gib int, sleep string) rig.Job {
	j := n.sleeperJob(gib, sleep)
	j.Name, j.Shell = "sleeper", strings.Replace(j.Shell, n.Sim.Workload(), n.hog, 1)
	return j
}

// asleep returns a service that has had its first start, and that sleeps a second after each use.
func (n waitNode) asleep(gib int) sleeper {
	n.t.Helper()
	s := n.sleeper(n.hogSleeperJob(gib, "after = \"1s\"\nwake_timeout = \"5m\""))
	s.isReady(1)
	n.awaitSleepOf(s)
	return s
}

func (n node) awaitSleepOf(s sleeper) {
	n.t.Helper()
	n.awaitStatus(func(status control.Status) bool {
		return slices.ContainsFunc(status.Cards, func(c control.Card) bool {
			return slices.ContainsFunc(c.Asleep, func(a control.Absent) bool { return a.Job == s.ID })
		})
	})
}

// awaitUse waits until the driver has seen the job's task use at least this much, as cudahog does.
// The task may not have printed its next line yet.
func (n node) awaitUse(r run, used size.MiB) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool {
		return slices.ContainsFunc(s.Cards[0].Holders, func(h control.Holder) bool { return h.Job == r.ID && h.Used != nil && *h.Used >= used-1 })
	})
}

// isReady waits until the task has printed "ready" so many times, and fails if the task fails first.
func (r run) isReady(times int) {
	r.t.Helper()
	_, a := r.awaitLogs("stdout", func(logs string, a rig.Alloc) bool {
		return strings.Count(logs, "ready") >= times || a.ClientStatus == "failed"
	}, fmt.Sprintf("lacks \"ready\" %d times", times))
	must.NotEq(r.t, "failed", a.ClientStatus, must.Sprint(a))
}

// endsUnretried returns at the task's end, and fails at its first retry.
func (r run) endsUnretried() {
	r.t.Helper()
	a := r.await(func(a rig.Alloc) bool { return rig.Ended(a) || len(a.Messages("Retrying")) > 0 })
	must.SliceEmpty(r.t, a.Messages("Retrying"))
}

// meetsNoError requires success at the first attempt, with nothing on stderr.
func (r run) meetsNoError() {
	r.t.Helper()
	r.endsUnretried()
	r.succeeds()
	must.Eq(r.t, "", r.output("stderr"))
}

func (r run) runsOutOfMemory(parts ...string) {
	r.t.Helper()
	_, message := r.fails(parts...).Exit()
	must.StrHasPrefix(r.t, "GPU out of memory", message)
}

// tookAbout checks one of the queue's timeouts. It is generous above, since the machine may be busy.
func tookAbout(t *testing.T, least, most time.Duration, since time.Time) {
	t.Helper()
	must.Between(t, least, time.Since(since), most+slowness*30*time.Second)
}
