package e2e

import (
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
)

func TestParkOutlastsTheDriver(t *testing.T) {
	t.Parallel()
	// Each call is held by its fault. It ends either while there is no driver, or under the next one.
	for name, endsUnseen := range map[string]bool{"calls end unseen": true, "calls go on": false} {
		t.Run(name, func(t *testing.T) {
			n := startParkNode(t)
			r, card := n.trainer(), n.Sim.Card(0)
			restartDuring := func(fault simcard.Fault) {
				n.awaitHanging()
				n.killDriver(func() {
					if endsUnseen {
						card.Clear(fault)
					}
				})
				card.Clear(fault)
				eventually(t, func() error { return expect(card.Calls().Hanging == 0, "the call still hangs") })
			}

			card.Set(simcard.LockHangs)
			other := n.rival("")
			restartDuring(simcard.LockHangs)
			other.hasTheCard()
			r.awaitParked(true)
			other.leaves()
			r.awaitParked(false)

			card.Set(simcard.CheckpointHangs | simcard.RestoreHangs)
			other = n.rival("")
			restartDuring(simcard.CheckpointHangs)
			other.hasTheCard()
			r.awaitParked(true)
			other.leaves()
			restartDuring(simcard.RestoreHangs)

			n.losesNoStep(r)
			must.Zero(t, card.FailedAllocations())
			n.leavesNothing()
		})
	}
}

func TestParkedTaskOutlastsTheDriverAndTheAgent(t *testing.T) {
	n := startParkNode(t)
	r := n.trainer()
	other := n.park(r)
	for _, restart := range []func(func()){n.killDriver, n.killAgent} {
		restart(func() {})
		must.Eq(t, r.ID, n.awaitLoad(1, 1).Queue[0].Job)
		r.awaitParked(true)
	}
	must.Zero(t, n.Sim.Card(0).Calls().Restores)
	other.leaves()
	n.losesNoStep(r)
	n.leavesNothing()
}

func TestParkedTaskWhoseSupervisorIsKilledLeavesNothing(t *testing.T) {
	n := startParkNode(t)
	r := n.trainer()
	other := n.park(r)
	n.taskFolders()
	n.kill(n.supervisorOf(r).Proc)
	r.fails()
	must.SliceEmpty(t, n.hogs())
	other.leaves()
	n.leavesNothing()
}

func TestParkedTaskWhoseProcessIsKilledStartsAfresh(t *testing.T) {
	n := startParkNode(t)
	r := n.trainer()
	other := n.park(r)
	hogs, err := n.Find("cudahog")
	must.NoError(t, err)
	must.Len(t, 1, hogs)
	// On cgroup v1 it dies only at the thaw.
	must.NoError(t, unix.Kill(hogs[0].PID, unix.SIGKILL))
	other.leaves()
	n.startsAfresh(r)
}
