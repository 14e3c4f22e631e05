package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// Parking fills real RAM, so its tests have a small card. It has room for 1,024 MiB, and so for one parkShare.
var parkCard = simcard.Spec{Model: "Small", Capability: [2]int{8, 9}, Total: 1280, Context: 30, CopySpeed: 5e9}

const (
	parkShare = "memory = \"600MiB\"\n"
	parkingOn = "parking = true\n"
	// patientYield keeps a busy machine's slow copy, or one that a test holds, from being given up.
	patientYield = "yield_timeout = \"2m\"\n"
	trainerSteps = "need plain 100MiB train @done"
	// trainerHolds is the context, the block, and a page for the count.
	trainerHolds size.MiB = 132
)

type parkNode struct {
	fragileNode
	cuda cudaNode
}

func parkConfig(plugin string, cards ...simcard.Spec) rig.NodeConfig {
	return rig.NodeConfig{Cards: cards, Client: lab.RoomyClient, Plugin: plugin + "watchdog {\ncontext_allowance = \"128MiB\"\n}\n"}
}

func startParkNode(t *testing.T) parkNode {
	t.Helper()
	return startParkNodeWith(t, parkConfig(parkingOn, parkCard))
}

func startParkNodeWith(t *testing.T, config rig.NodeConfig) parkNode {
	t.Helper()
	n := startFragileNodeWith(t, config, linkProgram)
	return parkNode{n, withCUDA(n.node)}
}

// parkable is a preemptible job that may be parked. Its script is expanded as a cudaNode's, and first prints the attempt.
func (n parkNode) parkable(gpu, script string) rig.Job {
	return rig.Job{
		RAM: 1024, Shell: "echo attempt $GPUSHARE_ATTEMPT; " + n.cuda.expand(script),
		Config: gpuBlock(parkShare + "park = true\npreemptible = true\npriority = 10\n" + patientYield + gpu),
	}
}

// impatient is a job whose calls, if they hang, are given up after about this long.
func impatient(j rig.Job, timeout time.Duration) rig.Job {
	j.Config = strings.Replace(j.Config, patientYield, fmt.Sprintf("yield_timeout = %q\n", slowness*timeout), 1)
	return j
}

// trainer returns once the task trains, which it does until the signal "done".
func (n parkNode) trainer() run {
	n.t.Helper()
	return n.training(n.trainerJob())
}

func (n parkNode) trainerJob() rig.Job { return n.parkable("", "exec HOG "+trainerSteps) }

func (n parkNode) training(j rig.Job) run {
	n.t.Helper()
	r := n.submit(j)
	r.prints("stdout", "step 3\n")
	return r
}

// A rival is a task of higher priority that needs a parkable task's share.
type rival struct {
	run
	n parkNode
}

func (n parkNode) rival(gpu string) rival {
	n.t.Helper()
	script := "exec WORKLOAD use 600MiB say ready await @leave-$NOMAD_JOB_ID"
	return rival{n.submit(rig.Job{Shell: n.cuda.expand(script), Config: gpuBlock(parkShare + gpu)}), n}
}

func (r rival) hasTheCard() rival {
	r.t.Helper()
	r.prints("stdout", "ready")
	return r
}

// leaves requires that the rival was never disturbed.
func (r rival) leaves() {
	r.t.Helper()
	r.n.raise("leave-" + r.ID)
	must.Eq(r.t, "ready\n", r.ranOnce())
}

// park has a rival take the card, and requires that the task is parked and holds none of it.
func (n parkNode) park(r run) rival {
	n.t.Helper()
	other := n.rival("").hasTheCard()
	r.awaitParked(true)
	n.cardHolds(0, 600)
	return other
}

func (n parkNode) cardHolds(card int, want size.MiB) {
	n.t.Helper()
	eventually(n.t, func() error {
		used, err := n.Sim.Card(card).Used()
		return expect(err == nil && used == want, "card %d holds %s, not %s (%v)", card, used, want, err)
	})
}

func (n parkNode) awaitHanging() {
	n.t.Helper()
	eventually(n.t, func() error { return expect(n.Sim.Card(0).Calls().Hanging > 0, "no call hangs") })
}

// awaitParked goes by the task's report. An event that says it cannot be so fails the test at once.
func (r run) awaitParked(want bool) control.Now {
	r.t.Helper()
	var report struct{ Now control.Now }
	eventually(r.t, func() error {
		a := r.alloc()
		r.hasNoExcuse(a)
		text, err := a.File(patient(r.t), "gpu-reports/work.json")
		if err == nil {
			err = json.Unmarshal([]byte(text), &report)
		}
		return expect(err == nil && report.Now.Parked == want, "the report is %s (%v); %s", text, err, a)
	})
	return report.Now
}

func (r run) hasNoExcuse(a rig.Alloc) {
	r.t.Helper()
	must.SliceEmpty(r.t, append(a.Messages("Not parked"), a.Messages("Not restored")...), must.Sprint(a))
}

// finish ends the training, and returns all that the task printed. Its scripts must end with that training.
func (n parkNode) finish(r run) string {
	n.t.Helper()
	n.raise("done")
	a := r.succeeds()
	must.Zero(n.t, a.TaskStates[rig.TaskName].Restarts)
	return r.prints("stdout", "step")
}

// stepsOn waits until the trainer has taken a few more steps.
func (r run) stepsOn() {
	r.t.Helper()
	before := strings.Count(r.prints("stdout", "step"), "step")
	r.awaitLogs("stdout", func(logs string, _ rig.Alloc) bool { return strings.Count(logs, "step") > before+3 }, "has no more steps")
}

// losesNoStep requires that the trainer goes on, in its first attempt, to a good end.
func (n parkNode) losesNoStep(r run) {
	n.t.Helper()
	r.awaitParked(false)
	r.stepsOn()
	output := n.finish(r)
	must.Eq(n.t, []string{"1"}, lab.Labelled(output, "attempt"))
	countsUp(n.t, lab.Labelled(output, "step"))
	r.hasNoExcuse(r.alloc())
}

func countsUp(t *testing.T, steps []string) {
	t.Helper()
	must.SliceNotEmpty(t, steps)
	for i, step := range steps {
		must.Eq(t, fmt.Sprint(i+1), step)
	}
}

// startsAfresh requires that the trainer runs a second attempt, from its first step, to a good end.
func (n parkNode) startsAfresh(r run) {
	n.t.Helper()
	r.prints("stdout", "attempt 2\nplain 100: 0\nstep 1\n")
	must.Eq(n.t, []string{"1", "2"}, lab.Labelled(n.finish(r), "attempt"))
	n.cardHolds(0, 0)
}

// hogs are the pids of the node's cudahogs.
func (n parkNode) hogs() (pids []int) {
	n.t.Helper()
	processes, err := n.Find("cudahog")
	must.NoError(n.t, err)
	for _, p := range processes {
		pids = append(pids, p.PID)
	}
	return pids
}

// ramOf is the memory of a process that no file backs.
func ramOf(t *testing.T, pid int) (ram size.MiB) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must.NoError(t, err)
	return sumOf(t, `RssAnon:\s+(\d+) kB`, string(status)) / 1024
}
