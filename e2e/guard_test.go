package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// awaitProcesses waits until the node has just so many of a program.
func (n node) awaitProcesses(program string, count int) (found []procfs.Proc) {
	n.t.Helper()
	eventually(n.t, func() (err error) {
		if found, err = n.Find(program); err != nil {
			return err
		}
		return expect(len(found) == count, "the node has %d of %s, not %d", len(found), program, count)
	})
	return found
}

// burstPair is a hog and its victim, which are both running and have not met yet.
type burstPair struct {
	fragileNode
	hog, victim run
}

func (n fragileNode) startBurstPair() burstPair {
	n.t.Helper()
	p := burstPair{fragileNode: n}
	p.victim = n.share("", n.victimSteps("use 5GiB say trained"))
	p.hog = n.share("", fmt.Sprintf("use 1GiB say ready await %s use 20GiB touch %s forever", n.signal("gorge"), n.signal("burst")))
	n.awaitSignal("ready")
	p.hog.whenRunning()
	for _, r := range []run{p.hog, p.victim} {
		r.await(rig.Started)
	}
	return p
}

// burstUnderGuard requires that the hog is stopped with no driver alive, and that the guard then leaves.
func (p burstPair) burstUnderGuard() {
	p.t.Helper()
	p.awaitProcesses(driverProgram, 0)
	p.awaitProcesses(sandbox.GuardName, 1)
	p.raise("gorge")
	p.awaitProcesses(filepath.Base(p.Sim.Workload()), 0)
	p.awaitProcesses(sandbox.GuardName, 0)
}

func (p burstPair) isToldAndRerun() {
	t := p.t
	t.Helper()
	p.hog.fails("GPU share exceeded", "20,480 MiB", "card 0 (NVIDIA GeForce RTX 4090)")
	p.victim.event(retrying, p.hog.ID, "20,480 MiB", "Attempt 2 of 4")
	succeedsWith("GPUSHARE_ATTEMPT=1", "GPUSHARE_ATTEMPT=2", "trained")(t, p.victim)
	must.Eq(t, 0, p.victim.succeeds().TaskStates[rig.TaskName].Restarts)
	s := p.awaitLoad(0, 0)
	must.Len(t, 2, s.Verdicts)
	must.SliceContainsAll(t, []control.VerdictKind{control.ShareExceeded, control.Rerun}, []control.VerdictKind{s.Verdicts[0].Kind, s.Verdicts[1].Kind})
	p.leavesNothing()
}

func startGuardedNode(t *testing.T) fragileNode {
	t.Helper()
	return startFragileNode(t, lingering(longLinger))
}

func TestMainJobHoldsWhileTheAgentIsStopped(t *testing.T) {
	p := startGuardedNode(t).startBurstPair()
	p.stopAgent(p.burstUnderGuard)
	p.isToldAndRerun()
}

func TestGuardStandsInForAKilledDriver(t *testing.T) {
	p := startGuardedNode(t).startBurstPair()
	// A frozen agent cannot launch the next driver yet.
	agent := p.awaitAgent()
	must.NoError(t, unix.Kill(agent, unix.SIGSTOP))
	wake := func() { _ = unix.Kill(agent, unix.SIGCONT) } // the test fails anyway if it is gone
	defer wake()
	p.killDriver(func() {
		p.burstUnderGuard()
		wake()
	})
	p.isToldAndRerun()
}

// awaitAgent returns the agent's pid. Its log collectors have the same name.
func (n fragileNode) awaitAgent() int {
	n.t.Helper()
	stat, err := n.awaitProcesses(driverProgram, 1)[0].Stat()
	must.NoError(n.t, err)
	return stat.PPID
}

func TestGuardNeedsNoRoomOnTheDisk(t *testing.T) {
	p := startGuardedNode(t).startBurstPair()
	p.fillDisk()
	p.stopAgent(p.burstUnderGuard)
	p.isToldAndRerun()
}

func TestVictimThatOutlivesTheGuardIsStillRerun(t *testing.T) {
	n := startGuardedNode(t)
	victim := n.submit(rig.Job{Config: gpuBlock(""), Shell: fmt.Sprintf(
		"%[1]s %[2]s && exit; touch %[3]s; %[1]s await %[4]s; exit 1", n.Sim.Workload(), n.victimSteps("use 5GiB say trained"), n.signal("failed"), n.signal("exit"))})
	hog := n.submit(rig.Job{
		Config: gpuBlock(""), Restart: "attempts = 1\ndelay = \"0s\"\nmode = \"fail\"",
		Steps: fmt.Sprintf("use 1GiB say ready await %s use 20GiB touch %s forever", n.signal("gorge"), n.signal("burst")),
	})
	n.awaitSignal("ready")
	hog.whenRunning()
	victim.prints("stdout", "ATTEMPT")
	n.stopAgent(func() {
		n.raise("gorge")
		n.awaitSignal("failed")
		eventually(t, func() error {
			used, err := n.Sim.Card(0).Used()
			return errors.Join(err, expect(used < 2000, "the burst is still on the card"))
		})
	})
	hog.event("Waiting for GPU", "a task whose memory it took")
	n.raise("exit")
	victim.event(retrying, hog.ID)
	victim.succeeds()
}

func TestGuardIsFoundUnderAnotherNameOfStateDir(t *testing.T) {
	n := startGuardedNode(t)
	_, hog := n.pair()
	before := n.awaitProcesses(sandbox.GuardName, 1)[0]
	must.NoError(t, os.Symlink(n.StateDir, n.StateDir+"-link"))
	n.restartEdited(n.StateDir, n.StateDir+"-link")
	must.NotEq(t, before.PID, n.awaitProcesses(sandbox.GuardName, 1)[0].PID)
	n.raise("gorge")
	hog.fails("GPU share exceeded")
}

func TestGuardThatCannotLoadNVMLIsNamedInTheStatus(t *testing.T) {
	n := startGuardedNode(t)
	n.awaitStatus(func(s control.Status) bool { return len(s.Cards) == 1 && s.Cards[0].Healthy })
	must.NoError(t, os.Rename(n.Sim.Library(), n.Sim.Library()+".away"))
	n.pair()
	n.awaitNote("no guard would watch", true)
	must.NoError(t, os.Rename(n.Sim.Library()+".away", n.Sim.Library()))
	n.awaitNote("no guard would watch", false)
}

func TestGuardAndDriverReportAnExcessOnce(t *testing.T) {
	n := startFragileNodeWith(t, rig.NodeConfig{Cards: oneCard, Plugin: "watchdog {\naction = \"report\"\ngrace = \"0s\"\n}"}, linkProgram)
	_, hog := n.pair()
	n.raise("gorge")
	hog.event("GPU share exceeded")
	n.stopAgent(func() { n.awaitLists(0, 2) })
	n.awaitLists(0, 3)
	must.SliceEmpty(t, n.awaitLoad(2, 0).Verdicts)
}

func TestNodeHasOneGuardForAsLongAsATaskWantsACard(t *testing.T) {
	n := startGuardedNode(t)
	n.submit(rig.Job{Shell: idle}).whenRunning()
	n.awaitProcesses(sandbox.GuardName, 0)

	honest, hog := n.pair()
	killed := n.awaitProcesses(sandbox.GuardName, 1)[0]
	n.kill(killed)
	before := n.awaitProcesses(sandbox.GuardName, 1)[0]

	// The driver that comes back ends the guard that stood in, and has one of its own.
	n.stopAgent(func() {})
	must.NotEq(t, before.PID, n.awaitProcesses(sandbox.GuardName, 1)[0].PID)

	n.raise("gorge")
	hog.fails("GPU share exceeded")
	n.raise("done")
	succeedsWith("GPUSHARE_ATTEMPT=1", "ready")(t, honest)
	n.awaitProcesses(sandbox.GuardName, 0)
	n.leavesNothing()
}
