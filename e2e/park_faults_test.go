package e2e

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// yieldsInstead requires that the trainer gives the card up as one without gpu.park does, and says why.
func (n parkNode) yieldsInstead(r run, why string) {
	n.t.Helper()
	other := n.rival("").hasTheCard()
	r.event("Not parked", why)
	must.SliceEmpty(n.t, n.hogs())
	n.cardHolds(0, 600)
	other.leaves()
	n.startsAfresh(r)
}

func TestParkingThatIsNotPossibleIsAYield(t *testing.T) {
	t.Parallel()
	t.Run("parking is off", func(t *testing.T) {
		n := startParkNodeWith(t, parkConfig("", parkCard))
		n.yieldsInstead(n.trainer(), "parking")
		must.Zero(t, n.Sim.Card(0).Calls().Checkpoints)
	})
	t.Run("the driver is old", func(t *testing.T) {
		n := startParkNode(t)
		n.stopAgent(func() { must.NoError(t, n.Sim.Install(simcard.OldLibrary)) })
		n.yieldsInstead(n.trainer(), "580")
	})
	t.Run("too little RAM", func(t *testing.T) {
		n := startParkNode(t)
		j := n.trainerJob()
		j.RAM = 100
		r := n.training(j)
		n.yieldsInstead(r, "RAM")
		must.Zero(t, n.Sim.Card(0).Calls().Checkpoints)
	})
	for name, c := range map[string]struct{ script, why string }{
		"memory that is not CUDA's": {"WORKLOAD use 300MiB touch @held forever & WORKLOAD await @held", "300 MiB"},
		"managed memory":            {"HOG need managed 20MiB touch @held forever > /dev/null & WORKLOAD await @held", "error 801"},
	} {
		t.Run(name, func(t *testing.T) {
			n := startParkNode(t)
			r := n.training(n.parkable("", c.script+"; exec HOG "+trainerSteps))
			n.yieldsInstead(r, c.why)
		})
	}
}

// The task passes the check of its RAM, and only then grows past what a copy could fit in.
func TestParkingNeverGetsATaskKilledForRAM(t *testing.T) {
	n := startParkNode(t)
	j := n.parkable("", "exec HOG need plain 20MiB say ready await @grow need plain 400MiB train @done")
	j.RAM = 200
	r, card := n.submit(j), n.Sim.Card(0)
	r.prints("stdout", "ready")
	card.Set(simcard.AllocationsHang)
	n.raise("grow")
	n.awaitHanging()
	other := n.submit(rig.Job{Config: gpuBlock(parkShare), Steps: "say ready"})
	r.reports(control.Yielding)
	card.Clear(simcard.AllocationsHang)

	r.event("Not parked", "RAM")
	other.succeeds()
	r.prints("stdout", "attempt 2\n")
	n.finish(r)
	must.Eq(t, 1, card.Calls().Checkpoints)
}

func TestParkingThatFailsIsAYield(t *testing.T) {
	t.Parallel()
	// A script that traps the signal, and can then use CUDA, has been given back what parking took.
	const saves = "trap 'touch @save' TERM; (trap '' TERM; exec HOG need plain 20MiB touch @held await @save kernel say saved) & " +
		"WORKLOAD await @held; HOG " + trainerSteps + " & wait; wait"
	for name, fault := range map[string]simcard.Fault{"a lock times out": simcard.LockHangs, "a checkpoint fails": simcard.CheckpointFails} {
		t.Run(name, func(t *testing.T) {
			n := startParkNode(t)
			r := n.training(impatient(n.parkable("", saves), 15*time.Second))
			n.Sim.Card(0).Set(fault)
			other := n.rival("").hasTheCard()
			r.event("Not parked")
			r.prints("stdout", "saved\n")
			other.leaves()
			r.prints("stdout", "attempt 2\n")
			n.finish(r)
		})
	}
	t.Run("a checkpoint hangs", func(t *testing.T) {
		n := startParkNode(t)
		r := n.training(impatient(n.trainerJob(), time.Second))
		n.Sim.Card(0).Set(simcard.CheckpointHangs)
		n.yieldsInstead(r, "did not return")
		n.leavesNothing()
	})
}

func TestParkedTaskWhoseRestoreFailsStartsAfresh(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]simcard.Fault{"with an error": simcard.RestoreFails, "by hanging": simcard.RestoreHangs} {
		t.Run(name, func(t *testing.T) {
			n := startParkNode(t)
			r := n.training(impatient(n.trainerJob(), 15*time.Second))
			other := n.park(r)
			n.Sim.Card(0).Set(fault)
			other.leaves()
			r.event("Not restored")
			n.startsAfresh(r)
			n.leavesNothing()
		})
	}
}

func TestParkIsEndedByAStopInTheMiddleOfACall(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]simcard.Fault{"a checkpoint": simcard.CheckpointHangs, "a restore": simcard.RestoreHangs} {
		t.Run(name, func(t *testing.T) {
			n := startParkNode(t)
			r := n.trainer()
			n.taskFolders()
			n.Sim.Card(0).Set(fault)
			other := n.rival("")
			n.raise("leave-" + other.ID)
			n.awaitHanging()
			r.stop()
			r.await(rig.Ended)
			other.leaves()
			must.SliceEmpty(t, n.hogs())
			n.cardHolds(0, 0)
			n.leavesNothing()
		})
	}
}

func TestParkLeavesAStoppedTaskToSaveItsWork(t *testing.T) {
	t.Parallel()
	for _, when := range []string{"before the yield", "during the copy"} {
		t.Run(when, func(t *testing.T) {
			n := startParkNode(t)
			j := n.parkable("", "trap 'echo saving; "+awaitFile("@go")+"; echo saved; exit 0' TERM; (trap '' TERM; exec HOG need plain 100MiB say ready forever) & wait")
			j.Task = "kill_timeout = \"30s\"\nkill_signal = \"SIGTERM\""
			r := n.submit(j)
			r.prints("stdout", "ready")
			if when == "during the copy" {
				n.Sim.Card(0).Set(simcard.CheckpointHangs)
				n.rival("")
				n.awaitHanging()
			}
			r.stop()
			r.prints("stdout", "saving")
			if when == "during the copy" {
				n.Sim.Card(0).Clear(simcard.CheckpointHangs)
				eventually(t, func() error { return expect(n.Sim.Card(0).Calls().Restores == 1, "it has not been restored") })
			} else {
				n.rival("")
				r.event("Yielding", "to save its work")
			}
			n.raise("go")
			r.prints("stdout", "saved")
		})
	}
}
