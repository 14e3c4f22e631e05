package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// busyNode has one card, and a task at each point of a task's life.
type busyNode struct {
	fragileNode
	// These hold a quarter each. The finisher exits with 7 at "finish", and the
	// hog outgrows its share at "gorge". The other two were victims of a burst:
	// one is in its second attempt, and one waits for the burst to end.
	finisher, hog, rerunning, paused run
	// Each of the queued asks for the whole card.
	queued   []run
	endBurst func()
}

// journalled submits the workload, which first notes its name and attempt.
func (n fragileNode) journalled(name, gpu, steps string) run {
	n.t.Helper()
	return n.submit(rig.Job{Name: name, Config: gpuBlock(gpu), Shell: fmt.Sprintf(
		"%s; exec %s %s", n.note(name+" $GPUSHARE_ATTEMPT"), n.Sim.Workload(), steps)})
}

func (n busyNode) fill() busyNode {
	n.t.Helper()
	victim := func(name string) run {
		return n.journalled(name, "", fmt.Sprintf("use 500MiB touch %s await %s use 5GiB free touch %s await %s say done",
			n.signal(name+"-ready"), n.signal(name+"-go"), n.signal(name+"-fitted"), n.signal("end")))
	}
	burstOn := func(name string) func() {
		n.awaitSignal(name + "-ready")
		_, stop := n.foreign(0, "use 20GiB touch "+n.signal(name+"-go")+" forever")
		return stop
	}
	n.finisher = n.journalled("finisher", "", "use 500MiB await "+n.signal("finish")+" say last-words exit 7")
	n.hog = n.journalled("hog", "", "use 500MiB await "+n.signal("gorge")+" use 12GiB forever")
	n.rerunning, n.paused = victim("rerunning"), victim("paused")
	n.awaitLoad(4, 0)
	for i := range 3 {
		n.queued = append(n.queued, n.journalled(fmt.Sprint("queued", i), "fraction = 1", "use 20GiB"))
		n.awaitLoad(4, i+1)
	}
	awaitReruns := func(count int) {
		n.awaitStatus(func(s control.Status) bool { return len(s.Verdicts) == count })
	}
	endFirst := burstOn("rerunning")
	awaitReruns(1)
	endFirst()
	n.awaitSignal("rerunning-fitted")
	n.endBurst = burstOn("paused")
	awaitReruns(2)
	// A verdict is made known just before it is written down.
	n.awaitRecord(n.paused, `"phase":"paused"`)
	return n
}

func (n fragileNode) awaitRecord(r run, text string) {
	n.t.Helper()
	supervisor := sandbox.Attach(n.supervisorOf(r).folder)
	eventually(n.t, func() error {
		status, _ := supervisor.Status(time.Minute)
		return expect(strings.Contains(string(status.Memo), text), "the record lacks %s", text)
	})
}

func startBusyNode(t *testing.T) busyNode {
	t.Helper()
	return busyNode{fragileNode: startFragileNode(t, oneCard)}.fill()
}

// finish has the finisher exit, whether or not anyone is there to see it.
func (n busyNode) finish() {
	n.t.Helper()
	supervisor := sandbox.Attach(n.supervisorOf(n.finisher).folder)
	n.raise("finish")
	eventually(n.t, func() error {
		status, alive := supervisor.Status(time.Minute)
		return expect(!alive || status.Exit != nil, "the finisher is still running")
	})
}

// awaitBookings waits for these holders of a quarter, and this queue.
func (n busyNode) awaitBookings(holders []run, queue ...run) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool {
		card := s.Cards[0]
		return len(card.Holders) == len(holders) && int(card.Booked) == 5984*len(holders) &&
			!slices.ContainsFunc(holders, func(r run) bool {
				return !slices.ContainsFunc(card.Holders, func(h control.Holder) bool { return h.Job == r.ID })
			}) &&
			slices.EqualFunc(s.Queue, queue, func(w control.Waiter, r run) bool { return w.Job == r.ID })
	})
}

// carriesOn requires that each task ends as if nothing had happened.
func (n busyNode) carriesOn() {
	t := n.t
	t.Helper()
	code, message := n.finisher.fails().Exit()
	must.Eq(t, 7, code)
	must.Eq(t, "", message)
	n.finisher.prints("stdout", "last-words")
	n.awaitBookings([]run{n.hog, n.rerunning}, append([]run{n.paused}, n.queued...)...)

	n.endBurst()
	n.awaitSignal("paused-fitted")
	n.raise("gorge")
	n.hog.fails("GPU share exceeded", "12,288 MiB")
	n.raise("end")
	for _, r := range append([]run{n.rerunning, n.paused}, n.queued...) {
		must.Eq(t, 0, r.succeeds().TaskStates[rig.TaskName].Restarts)
	}
	n.paused.prints("stdout", "done")

	journal := n.journal()
	must.SliceContainsAll(t, []string{"finisher 1", "hog 1", "rerunning 1", "paused 1"}, journal[:4])
	must.Eq(t, []string{"rerunning 2", "paused 2", "queued0 1", "queued1 1", "queued2 1"}, journal[4:])
	must.Eq(t, 2, n.Sim.Card(0).FailedAllocations())
	n.leavesNothing()
}

func TestRecoveryFromAKilledDriver(t *testing.T) {
	n := startBusyNode(t)
	n.killDriver(n.finish)
	n.carriesOn()
}

func TestRecoveryFromAKilledAgent(t *testing.T) {
	n := startBusyNode(t)
	n.killAgent(n.finish)
	n.carriesOn()
}

func TestRecoveryFromAStoppedAgentAndAReplacedBinary(t *testing.T) {
	n := busyNode{fragileNode: startFragileNode(t, oneCard)}
	// From here on the node has a file of its own, which the next upgrade deletes.
	n.upgrade(func() {})
	n = n.fill()
	n.upgrade(n.finish)
	program, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", n.supervisorOf(n.paused).PID))
	must.NoError(t, err)
	must.StrHasSuffix(t, "(deleted)", program)
	n.carriesOn()
}

func TestRecoveryFromDamagedRecords(t *testing.T) {
	n := startBusyNode(t)
	n.damageRecords(n.finish)
	n.carriesOn()
}

func TestRecoveryOnAFullDisk(t *testing.T) {
	n := busyNode{fragileNode: startFragileNode(t, oneCard)}
	// One task's file falls behind its supervisor's copy. The later tasks never get a file.
	gate := n.share("fraction = 1", "await "+n.signal("full"))
	n.awaitLoad(1, 0)
	stale := n.share("", "say once await "+n.signal("end")+"-stale")
	n.awaitLoad(1, 1)
	n.fillDisk()
	n.raise("full")
	gate.succeeds()
	stale.prints("stdout", "once")
	n.killDriver(func() {})
	n.awaitBookings([]run{stale})
	n.raise("end-stale")
	stale.succeeds()
	must.Eq(t, "once\n", stale.prints("stdout", "once"))

	n = n.fill()
	must.FileNotExists(t, filepath.Join(n.supervisorOf(n.paused).folder, "task.json"))
	n.stopAgent(n.finish)
	n.carriesOn()
}

func TestRecoveryFromKilledSupervisors(t *testing.T) {
	n := startBusyNode(t)
	lost := func(runs ...run) {
		t.Helper()
		for _, r := range runs {
			code, _ := r.fails("Supervisor died").Exit()
			must.Eq(t, -1, code)
		}
	}
	n.kill(n.supervisorOf(n.rerunning).Proc, n.supervisorOf(n.paused).Proc, n.supervisorOf(n.queued[0]).Proc)
	lost(n.rerunning, n.paused, n.queued[0])
	n.awaitBookings([]run{n.finisher, n.hog}, n.queued[1:]...)

	// With no driver to see it: one that had written down the exit and loses its record too, and one that had not.
	n.stopAgent(func() {
		finisher := n.supervisorOf(n.finisher)
		n.finish()
		n.kill(finisher.Proc, n.supervisorOf(n.hog).Proc)
		must.NoError(t, os.Truncate(filepath.Join(finisher.folder, "task.json"), 10))
	})
	code, _ := n.finisher.fails().Exit()
	must.Eq(t, 7, code)
	lost(n.hog)
	n.endBurst()
	n.queued[1].succeeds()
	n.queued[2].succeeds()
	must.Eq(t, []string{"rerunning 2", "queued1 1", "queued2 1"}, n.journal()[4:])
	n.leavesNothing()
}

func TestRecoveryFromARebootStartsEachTaskAfresh(t *testing.T) {
	n := startBusyNode(t)
	before := len(n.journal())
	n.reboot(func() {
		n.endBurst()
		n.raise("finish")
		n.raise("end")
	})
	must.DirNotExists(t, filepath.Join(n.StateDir, "tasks", "an-earlier-boot"))
	n.raise("gorge")
	code, _ := n.finisher.fails().Exit()
	must.Eq(t, 7, code)
	n.hog.fails("GPU share exceeded")
	for _, r := range append([]run{n.rerunning, n.paused}, n.queued...) {
		r.succeeds()
	}
	// The hog may make a victim of a neighbour again.
	firsts := slices.DeleteFunc(n.journal()[before:], func(line string) bool { return !strings.HasSuffix(line, " 1") })
	must.SliceContainsAll(t, []string{"finisher 1", "hog 1", "rerunning 1", "paused 1", "queued0 1", "queued1 1", "queued2 1"}, firsts)
	n.leavesNothing()
}

func TestRecoveryCarriesOnWithAStop(t *testing.T) {
	n := startFragileNode(t, oneCard)
	stubborn := n.submit(rig.Job{Config: gpuBlock(""), Task: `kill_timeout = "4s"`, Shell: fmt.Sprintf(
		"trap '%s' INT; %s; while :; do sleep 0.1; done", n.note("interrupted"), n.note("started"))})
	n.awaitJournal("started")
	// Unlike a stop, a restart is not asked for again when the driver dies.
	restart := n.nomad("alloc", "restart", stubborn.alloc().ID)
	must.NoError(t, restart.Start())
	n.awaitJournal("interrupted")
	n.killDriver(func() {})
	_ = restart.Wait() // it may have seen the driver die
	code, _ := stubborn.await(func(a rig.Alloc) bool { code, _ := a.Exit(); return code != 0 }).Exit()
	must.Eq(t, 137, code)
	must.Eq(t, 1, strings.Count(strings.Join(n.journal(), " "), "interrupted"))
	n.leavesNothing()
}

func TestRecoveryPastAFrozenSupervisor(t *testing.T) {
	n := startFragileNode(t, oneCard)
	frozen := n.submit(rig.Job{Config: gpuBlock("fraction = 1"), Steps: "use 20GiB say ready forever", Task: `kill_timeout = "1s"`})
	frozen.prints("stdout", "ready")
	next := n.journalled("next", "fraction = 1", "use 20GiB")
	n.awaitLoad(1, 1)
	must.NoError(t, unix.Kill(n.supervisorOf(frozen).PID, unix.SIGSTOP))
	n.killDriver(func() {})
	must.Eq(t, frozen.ID, n.awaitLoad(1, 1).Cards[0].Holders[0].Job)

	frozen.stop()
	frozen.await(rig.Ended)
	next.succeeds()
	must.Eq(t, []string{"next 1"}, n.journal())
	n.leavesNothing()
}

func TestRecoveryRemembersAnExitThatAKilledAgentAsksForAgain(t *testing.T) {
	n := startFragileNode(t, oneCard)
	// Nomad keeps the handle of the destroyed task during the delay.
	failing := n.submit(rig.Job{Shell: n.note("ran") + "; exit 3", Restart: "attempts = 1\ndelay = \"1h\"\ninterval = \"24h\""})
	awaitDelays := func(count int) {
		failing.await(func(a rig.Alloc) bool {
			return len(slices.DeleteFunc(a.Events(), func(e *api.TaskEvent) bool { return e.Type != api.TaskRestarting })) == count
		})
	}
	awaitDelays(1)
	must.SliceEmpty(t, n.taskFolders())
	n.killAgent(func() {})
	awaitDelays(2)
	must.Eq(t, []string{"ran"}, n.journal())
}

func TestRecoveryRunsATaskOnceIfTheAgentDiesAsItStarts(t *testing.T) {
	n := startFragileNode(t, oneCard)
	send := func(program string, signal unix.Signal) {
		processes, err := n.Find(program)
		must.NoError(t, err)
		for _, p := range processes {
			_ = unix.Kill(p.PID, signal) // it may have ended
		}
	}
	agent := filepath.Base(n.Cluster.Nomad)
	defer send(agent, unix.SIGCONT)
	send(driverProgram, unix.SIGSTOP)
	task := n.journalled("task", "fraction = 1", "use 20GiB")
	// They take turns, so that the driver gets the start and the agent never hears back.
	const turn = 100 * time.Millisecond
	eventually(t, func() error {
		send(driverProgram, unix.SIGSTOP)
		send(agent, unix.SIGCONT)
		time.Sleep(turn)
		send(agent, unix.SIGSTOP)
		send(driverProgram, unix.SIGCONT)
		time.Sleep(turn)
		return expect(len(n.taskFolders()) > 0, "the driver has no task")
	})
	n.awaitLoad(1, 0)
	n.killAgent(func() { send(agent, unix.SIGCONT) })
	task.succeeds()
	must.Eq(t, []string{"task 1"}, n.journal())
	n.leavesNothing()
}
