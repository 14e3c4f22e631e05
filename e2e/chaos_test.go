package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

var (
	chaosSeed   = flag.Uint64("chaos.seed", 1, "decides the chaos test's tasks and faults, but not their timing")
	chaosTasks  = flag.Int("chaos.tasks", 40, "how many tasks the chaos test runs")
	chaosFaults = flag.Int("chaos.faults", 8, "how many faults the chaos test inflicts; every 8 have one of each kind")
)

// chaosInFlight keeps two cards of four shares full, with a queue.
const chaosInFlight = 14

// chaosTask is a job, and what has been done to it. Its name in the journal is its number.
type chaosTask struct {
	run
	number int
	// code is what it exits with, if it gets to its end.
	code                      int
	bursts, stopped, orphaned bool
}

type chaos struct {
	fragileNode
	// plan is for choices that the seed decides, and luck for those that depend on timing.
	plan, luck *rand.Rand
	inFlight   []*chaosTask
	tally      map[string]int
	// mayYield has the numbers of the tasks that borrow or are preemptible.
	mayYield map[string]bool
	// service sleeps between the faults, and is woken after each.
	service sleeper
}

func TestChaos(t *testing.T) {
	c := &chaos{
		fragileNode: startFragileNode(t, twoCards), tally: map[string]int{}, mayYield: map[string]bool{},
		plan: rand.New(rand.NewPCG(*chaosSeed, 1)), luck: rand.New(rand.NewPCG(*chaosSeed, 2)),
	}
	t.Logf("-chaos.seed=%d -chaos.tasks=%d -chaos.faults=%d", *chaosSeed, *chaosTasks, *chaosFaults)
	endAudit := c.audit()
	defer endAudit()

	c.service = c.sleeper(c.sleeperJob(2, `after = "1s"`)).awaitHealthy()

	var deck []string
	for arrived, inflicted := 1, 0; arrived <= *chaosTasks; arrived++ {
		c.awaitInFlight(chaosInFlight - 1)
		c.arrive(arrived)
		if c.plan.IntN(12) == 0 {
			c.stopOne()
		}
		for ; inflicted < arrived**chaosFaults / *chaosTasks; inflicted++ {
			if len(deck) == 0 {
				deck = slices.Sorted(maps.Keys(c.faults()))
				c.plan.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
			}
			c.inflict(deck[0])
			deck = deck[1:]
		}
	}
	c.awaitInFlight(0)
	c.service.stop()
	c.forget(c.service.run, c.service.await(rig.Ended))
	c.leavesNothing()
	c.checkJournal()
	c.tally["status readings audited"] = endAudit()
	for _, what := range slices.Sorted(maps.Keys(c.tally)) {
		t.Logf("%5d %s", c.tally[what], what)
	}
}

func (c *chaos) arrive(number int) {
	task := &chaosTask{number: number, code: c.plan.IntN(2) * (10 + number%100)}
	pause := func() string { return fmt.Sprintf("sleep %dms", c.plan.IntN(1500)) }
	gpu, steps := "", "use 1GiB "+pause()+" use 5GiB "+pause()
	switch c.plan.IntN(16) {
	case 0, 1:
		task.bursts, steps = true, pause()+" use 14GiB forever"
	case 2:
		gpu, steps = "fraction = 0.5", "use 11GiB "+pause()
	case 3:
		gpu = "count = 2"
	case 4:
		gpu, steps = "count = 0", pause()
	case 5:
		gpu, steps = "memory = \"2GiB\"\nmemory_max = \"12GiB\"", "use 1GiB "+pause()+" use 9GiB "+pause()
	case 6:
		gpu = `memory = "auto"`
	case 7, 8:
		gpu = "preemptible = true"
	case 9:
		gpu = "priority = 80"
	}
	c.mayYield[fmt.Sprint(number)] = strings.Contains(gpu, "memory") || strings.Contains(gpu, "preemptible")
	gpu += fmt.Sprintf("\nowner = \"team-%d\"", c.plan.IntN(3))
	task.run = c.submit(rig.Job{Name: "chaos", Config: "disk = \"1GiB\"\n" + gpuBlock(gpu), Task: `kill_timeout = "1s"`, Shell: fmt.Sprintf(
		"%s; %s %s || exit; %s; exit %d",
		c.note(fmt.Sprint(number, " start $GPUSHARE_ATTEMPT")), c.Sim.Workload(), steps, c.note(fmt.Sprint(number, " end")), task.code)})
	c.inFlight = append(c.inFlight, task)
}

func (c *chaos) stopOne() {
	task := c.inFlight[c.luck.IntN(len(c.inFlight))]
	task.alloc()
	task.stopped = true
	task.stop()
}

func (c *chaos) faults() map[string]func(meanwhile func()) {
	return map[string]func(func()){
		"driver killed":     c.killDriver,
		"agent stopped":     c.stopAgent,
		"agent killed":      c.killAgent,
		"binary replaced":   c.upgrade,
		"records damaged":   c.damageRecords,
		"supervisor killed": func(func()) { c.orphanOne() },
		"disk full": func(meanwhile func()) {
			defer c.fillDisk()()
			meanwhile()
			c.killDriver(meanwhile)
			c.awaitService()
		},
		"reboot": func(func()) {
			c.reboot(func() { must.NoError(c.t, exec.Command("/bin/sh", "-c", c.note("reboot")).Run()) })
		},
	}
}

func (c *chaos) inflict(fault string) {
	// These pauses wait for nothing: they move the fault to a random moment.
	before, during := c.plan.IntN(300), c.plan.IntN(700)
	time.Sleep(time.Duration(before) * time.Millisecond)
	c.faults()[fault](func() { time.Sleep(time.Duration(during) * time.Millisecond) })
	c.tally["faults: "+fault]++
	c.awaitService()
}

// awaitService spaces the faults: Nomad itself gives a task up if the driver dies again while it is being recovered.
func (c *chaos) awaitService() {
	probe := c.submit(rig.Job{Name: "probe", Shell: "true"})
	c.forget(probe, probe.succeeds())
	c.service.awaitHealthy().answers("/", http.StatusOK, c.service.ID)
	for _, task := range c.inFlight {
		eventually(c.t, func() error { return c.recovered(task) })
	}
}

// recovered goes by the task's stats, which Nomad collects only once it has finished taking the task back.
func (c *chaos) recovered(task *chaosTask) error {
	allocs, err := task.Allocs(patient(c.t))
	if err != nil || len(allocs) == 0 || rig.Ended(allocs[0]) {
		return err
	}
	stats, err := c.Cluster.API.Allocations().Stats(&api.Allocation{ID: allocs[0].ID}, nil)
	if err != nil {
		return err
	}
	return expect(len(stats.Tasks) > 0, "Nomad has no stats of %s", allocs[0])
}

func (c *chaos) orphanOne() {
	eventually(c.t, func() error {
		supervisors := c.supervisors()
		for _, i := range c.luck.Perm(len(c.inFlight)) {
			if o, found := supervisors[c.inFlight[i].ID]; found {
				c.inFlight[i].orphaned = true
				c.kill(o.Proc)
				return nil
			}
		}
		c.reap()
		return expect(len(c.inFlight) == 0, "no task has a supervisor")
	})
}

func (c *chaos) awaitInFlight(most int) {
	for len(c.inFlight) > most {
		before := len(c.inFlight)
		eventually(c.t, func() error {
			c.reap()
			return expect(len(c.inFlight) < before, "no task ends; the oldest is %s", c.inFlight[:min(1, len(c.inFlight))])
		})
	}
}

func (task *chaosTask) String() string { return fmt.Sprint("task ", task.number, ", ", task.alloc()) }

// reap judges the tasks that have ended, and has Nomad forget them.
func (c *chaos) reap() {
	c.inFlight = slices.DeleteFunc(c.inFlight, func(task *chaosTask) bool {
		allocs, err := task.Allocs(patient(c.t))
		must.NoError(c.t, err)
		must.LessEq(c.t, 1, len(allocs))
		if len(allocs) == 0 || !rig.Ended(allocs[0]) {
			return false
		}
		outcome := c.outcome(task, allocs[0])
		if outcome == "" {
			c.t.Errorf("nothing explains the end of %s", task)
		}
		c.tally["tasks: "+outcome]++
		c.forget(task.run, allocs[0])
		return true
	})
}

// forget keeps the agent from restoring a thousand dead allocations at each start.
func (c *chaos) forget(r run, a rig.Alloc) {
	must.NoError(c.t, r.Stop(patient(c.t), true))
	// The client may not be ready to collect it, and the purge at the end takes what is left.
	if reply, err := c.Cluster.API.Raw().Response("/v1/client/allocation/"+a.ID+"/gc", nil); err == nil {
		_ = reply.Close()
	}
}

// outcome is empty unless what Nomad reports agrees with what the task did, and with what was done to it.
func (c *chaos) outcome(task *chaosTask, a rig.Alloc) string {
	var started, finished bool
	for _, line := range c.journal() {
		if what, ours := strings.CutPrefix(line, fmt.Sprint(task.number, " ")); ours {
			started, finished = true, what == "end"
		}
	}
	code, message := a.Exit()
	says := func(start string) bool { return strings.HasPrefix(message, start) }
	terminated := slices.ContainsFunc(a.Events(), func(e *api.TaskEvent) bool { return e.Type == api.TaskTerminated })
	switch {
	case finished && terminated && code == task.code && message == "":
		return "ran to the end, with their own exit code"
	case task.stopped && (!terminated || slices.Contains([]int{-1, 1, 130, 137, 143}, code)):
		return "stopped by their owner"
	case task.orphaned && code == -1 && says("Supervisor died"):
		return "lost with their supervisor"
	case !started && len(a.Events()) == 0:
		return "failed by Nomad, which got them as the driver died"
	case finished || !started:
		return ""
	case task.bursts && code == 137 && says("GPU share exceeded"):
		return "stopped by the watchdog"
	case task.bursts && code == 1 && says("GPU out of memory"):
		return "burst, and did not fit"
	case code == 1 && says("GPU out of memory through a neighbour's fault"):
		return "victims with no rerun left"
	}
	return ""
}

// checkJournal requires that, within a boot, each task's attempts follow one
// another and none follows its end. One that yields may be ended before its first line, or after its last.
func (c *chaos) checkJournal() {
	attempts, finished := map[string]int{}, map[string]bool{}
	for _, line := range c.journal() {
		switch words := strings.Fields(line); {
		case line == "reboot":
			clear(attempts)
			clear(finished)
		case c.mayYield[words[0]]:
			if words[1] == "start" {
				attempt, _ := strconv.Atoi(words[2])
				must.Greater(c.t, attempts[words[0]], attempt, must.Sprint(line))
				attempts[words[0]] = attempt
				c.tally["resumptions"] += min(1, attempt-1)
			}
		case finished[words[0]]:
			c.t.Errorf("the journal has %q after that task's end", line)
		case words[1] == "end":
			finished[words[0]] = true
		default:
			attempts[words[0]]++
			if want := fmt.Sprint(words[0], " start ", attempts[words[0]]); line != want {
				c.t.Errorf("the journal has %q in place of %q", line, want)
			}
			if attempts[words[0]] > 1 {
				c.tally["reruns"]++
			}
		}
	}
}

// audit checks the driver's bookings whenever it answers. The function that ends it counts the readings.
func (c *chaos) audit() (end func() int) {
	ctx, cancel := context.WithCancel(context.Background())
	readings := make(chan int)
	go func() {
		count, order := 0, queueOrder{map[[2]string]bool{}, map[string]bool{}}
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			c.taskFolders()
			if s, err := c.Control.Status(); err == nil {
				count++
				if err := errors.Join(checkBookings(s), order.check(s.Queue)); err != nil {
					c.t.Errorf("%v: %+v", err, s)
					break
				}
			}
		}
		readings <- count
	}()
	return sync.OnceValue(func() int { cancel(); return <-readings })
}

func checkBookings(s control.Status) error {
	holding := map[string]bool{}
	for _, card := range s.Cards {
		var booked size.MiB
		here := map[string]bool{}
		for _, h := range card.Holders {
			if here[h.Alloc] {
				return fmt.Errorf("%s is booked twice", h.Job)
			}
			booked, here[h.Alloc], holding[h.Alloc] = booked+h.Share, true, true
		}
		for _, kept := range card.Kept {
			booked += kept.Share
		}
		if booked != card.Booked || booked > card.Usable {
			return fmt.Errorf("card %d has shares of %s", card.Index, booked)
		}
	}
	for _, w := range s.Queue {
		if holding[w.Alloc] {
			return fmt.Errorf("%s has two places", w.Job)
		}
		holding[w.Alloc] = true
	}
	return nil
}

// queueOrder remembers which waiter was seen ahead of which, as owners take turns but each one's tasks keep their order.
// A waiter is its allocation and the start of its wait, which is new for a victim and after a reboot.
type queueOrder struct {
	ahead map[[2]string]bool
	// passes has the waiters for which others have yielded. They go first, but only until that memory is gone.
	passes map[string]bool
}

func (o queueOrder) check(queue []control.Waiter) error {
	id := func(w control.Waiter) string { return fmt.Sprint(w.Alloc, w.Since.UnixNano()) }
	for i, first := range queue {
		o.passes[id(first)] = o.passes[id(first)] || strings.Contains(first.Reason, "making way")
		// While the cards are closed, as under a new driver, the reason says only that.
		if o.passes[id(first)] || strings.Contains(first.Reason, "too few cards") {
			continue
		}
		for _, second := range queue[i+1:] {
			if first.Owner == second.Owner && first.Priority == second.Priority && o.ahead[[2]string{id(second), id(first)}] {
				return fmt.Errorf("%s has overtaken %s", first.Job, second.Job)
			}
			o.ahead[[2]string{id(first), id(second)}] = true
		}
	}
	return nil
}
