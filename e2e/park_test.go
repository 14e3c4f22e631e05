package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

func TestParkedTrainerLosesNoStep(t *testing.T) {
	n := startParkNode(t)
	r := n.trainer()
	pids := n.hogs()
	must.Len(t, 1, pids)
	for range 2 {
		other := n.park(r)
		must.GreaterEq(t, trainerHolds, ramOf(t, pids[0]))
		other.leaves()
		r.awaitParked(false)
		r.stepsOn()
		n.cardHolds(0, trainerHolds)
		must.Eq(t, pids, n.hogs())
		must.Less(t, 32, ramOf(t, pids[0]))
	}
	n.losesNoStep(r)
	calls := n.Sim.Card(0).Calls()
	must.Eq(t, []int{2, 2}, []int{calls.Checkpoints, calls.Restores})
	must.Zero(t, n.Sim.Card(0).FailedAllocations())
}

func TestParkTakesEveryProcessOfATask(t *testing.T) {
	n := startParkNode(t)
	// The shell's loop has no CUDA, and only a freeze stops it.
	r := n.submit(n.parkable("", `for name in a b; do HOG need plain 50MiB train @done > @$name & done
		until [ -e @done ]; do echo >> @ticks; sleep 0.02; done &
		HOG `+trainerSteps+"; wait"))
	r.prints("stdout", "step 3\n")
	n.cardHolds(0, trainerHolds+2*82)
	file := func(name string) string {
		text, err := os.ReadFile(n.signal(name))
		must.NoError(t, err)
		return string(text)
	}

	other := n.park(r)
	ticks := file("ticks")
	n.share(`memory = "300MiB"`, "use 300MiB sleep 200ms").succeeds()
	must.Eq(t, len(ticks), len(file("ticks")))
	other.leaves()

	n.cardHolds(0, trainerHolds+2*82)
	n.losesNoStep(r)
	countsUp(t, lab.Labelled(file("a"), "step"))
	countsUp(t, lab.Labelled(file("b"), "step"))
	must.Greater(t, len(ticks), len(file("ticks")))
}

func TestParkOnTwoCards(t *testing.T) {
	n := startParkNodeWith(t, parkConfig(parkingOn, parkCard, parkCard))
	r := n.training(n.parkable("count = 2", "exec HOG need plain 102MiB device 1 "+trainerSteps))

	// The rival needs one card, and the task leaves both.
	other := n.rival("").hasTheCard()
	r.awaitParked(true)
	taken := slices.IndexFunc(n.awaitLoad(1, 1).Cards, func(c control.Card) bool { return len(c.Holders) == 1 })
	n.cardHolds(taken, 600)
	n.cardHolds(1-taken, 0)
	other.leaves()

	n.cardHolds(0, trainerHolds)
	n.cardHolds(1, trainerHolds)
	n.losesNoStep(r)
}

func TestParkedTaskWaitsForItsOwnCard(t *testing.T) {
	n := startParkNodeWith(t, parkConfig(parkingOn, parkCard, parkCard))
	first := n.rival("").hasTheCard()
	r := n.trainer()
	home := r.reports(control.Running).Cards
	second := n.rival("").hasTheCard()
	r.awaitParked(true)

	// The other card is now empty, and is of no use to it.
	first.leaves()
	n.rival("priority = 5").hasTheCard().leaves()
	r.awaitParked(true)
	must.Zero(t, n.Sim.Card(0).Calls().Restores+n.Sim.Card(1).Calls().Restores)

	second.leaves()
	must.Eq(t, home, r.reports(control.Running).Cards)
	n.losesNoStep(r)
}

func TestParkKeepsTheLimitersCounts(t *testing.T) {
	n := startParkNode(t)
	// CUDA's total is the share less the allowance, 472 MiB. The card itself has room for every one of these.
	r := n.submit(n.parkable("", `HOG need plain 200MiB say ready await @seen alloc plain 400MiB alloc plain 272MiB release alloc plain 472MiB say full &
		HOG await @restored alloc plain 400MiB; touch @seen; wait`))
	r.prints("stdout", "ready")
	n.park(r).leaves()
	r.awaitParked(false)
	n.raise("restored")
	r.succeeds()
	must.Eq(t, []string{"attempt 1", "plain 200: 0", "ready", "plain 400: 2", "plain 400: 2", "plain 272: 0", "released", "plain 472: 0", "full"},
		strings.Split(strings.TrimSpace(r.prints("stdout", "full")), "\n"))
	must.Zero(t, n.Sim.Card(0).FailedAllocations())
}

func TestParkedTimeIsNotCountedAgainstTheTimeLimit(t *testing.T) {
	n := startParkNode(t)
	const limit = 8 * time.Second
	j := n.trainerJob()
	j.Config += fmt.Sprintf("time_limit = %q\n", limit*slowness)
	r := n.training(j)
	n.share(parkShare, fmt.Sprint("sleep ", (limit*slowness).Seconds(), "s")).succeeds()
	r.stepsOn()
	r.hasNoExcuse(r.fails("time"))
	must.Eq(t, 1, n.Sim.Card(0).Calls().Restores)
}

func TestParkedTaskIsStillPolicedAfterItsRestore(t *testing.T) {
	n := startParkNode(t)
	r := n.training(n.parkable("", "WORKLOAD await @restored use 1000MiB forever & exec HOG "+trainerSteps))
	n.park(r).leaves()
	r.awaitParked(false)
	n.share(`memory = "400MiB"`, "use 30MiB say ready forever").prints("stdout", "ready")
	n.raise("restored")
	r.fails("GPU share exceeded")
}

func TestParkedTaskStopsAtOnceAndLeavesNothing(t *testing.T) {
	n := startParkNode(t)
	j := n.parkable("", "trap '' TERM INT; exec HOG "+trainerSteps)
	j.Task = `kill_timeout = "30s"`
	r := n.training(j)
	other := n.park(r)
	n.taskFolders()
	r.stop()
	state := r.await(rig.Ended).TaskStates[rig.TaskName]
	killing := slices.IndexFunc(state.Events, func(e *api.TaskEvent) bool { return e.Type == api.TaskKilling })
	must.Less(t, 30*time.Second, state.FinishedAt.Sub(time.Unix(0, state.Events[killing].Time)))
	must.SliceEmpty(t, n.hogs())
	must.Zero(t, n.Sim.Card(0).Calls().Restores)
	other.leaves()
	n.leavesNothing()
}

func TestParkedTaskIsRestoredOnlyOnceItsRoomIsFree(t *testing.T) {
	t.Parallel()
	t.Run("of memory that lingers", func(t *testing.T) {
		card := parkCard
		card.Linger = 2 * time.Second
		n := startParkNodeWith(t, parkConfig(parkingOn, card))
		r := n.training(n.parkable("", "exec HOG need plain 400MiB train @done"))
		other := n.share("fraction = 1", "use 1000MiB say ready await "+n.signal("leave"))
		other.prints("stdout", "ready")
		r.awaitParked(true)
		n.raise("leave")
		n.losesNoStep(r)
		must.Zero(t, n.Sim.Card(0).FailedAllocations())
	})
	t.Run("of a program outside Nomad", func(t *testing.T) {
		n := startParkNode(t)
		r := n.trainer()
		other := n.share(parkShare, "say ready await "+n.signal("leave"))
		other.prints("stdout", "ready")
		r.awaitParked(true)
		_, stop := n.foreign(0, "use 1200MiB forever")
		n.cardHolds(0, 1200)
		n.raise("leave")
		other.succeeds()
		n.awaitReason(r, "outside Nomad")
		must.Zero(t, n.Sim.Card(0).Calls().Restores)
		stop()
		n.losesNoStep(r)
	})
}
