package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// awaitLists waits until the watchdog has read a card's process lists so many more times.
func (n node) awaitLists(card, times int) {
	n.t.Helper()
	goal := n.Sim.Card(card).Calls().ProcessLists + times
	eventually(n.t, func() error {
		return expect(n.Sim.Card(card).Calls().ProcessLists >= goal, "the lists are not being read")
	})
}

// awaitEmpty waits until the card has no booking and no lingering memory.
func (n node) awaitEmpty() {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Booked == 0 && s.Cards[0].Used < 100 })
}

func TestWatchdogCannotBeEscaped(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: twoCards, Plugin: `watchdog { grace = "0s" }`})
	small, w := gpuBlock(`memory = "1GiB"`), n.Sim.Workload()
	for _, r := range []run{
		n.submit(rig.Job{Name: "fork", Config: small, Steps: "use 700MiB fork use 700MiB forever end forever"}),
		n.submit(rig.Job{Name: "detach", Config: small, Steps: "detach use 1400MiB forever end forever"}),
		n.submit(rig.Job{Name: "clean-env", Config: small, Shell: "env -i setsid -w " + w + " use 1400MiB forever"}),
		n.submit(rig.Job{Name: "cuda-env", Config: small, Shell: "GPUSHARE_MEMORY_MIB=99999 CUDA_VISIBLE_DEVICES=0,1 " + w + " use 1400MiB forever"}),
	} {
		r.fails("GPU share exceeded", "1,400 MiB", "1,024 MiB")
	}
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used+s.Cards[1].Used < 100 })
}

func TestWatchdogBlamesNoOneForDoubtfulReadings(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: `watchdog { grace = "0s" }`})
	card := n.Sim.Card(0)
	card.Set(simcard.UnknownUsage)
	unmeasured := n.share("", "use 1GiB say ready await "+n.signal("seen"))
	unmeasured.prints("stdout", "ready")
	n.awaitLists(0, 2)
	must.Nil(t, n.awaitLoad(1, 0).Cards[0].Holders[0].Used)
	n.raise("seen")
	report, err := unmeasured.succeeds().File(patient(t), "gpu-reports/work.json")
	must.NoError(t, err)
	must.RegexMatch(t, regexp.MustCompile(`"peak_mib": ?null`), report)
	card.Clear(simcard.UnknownUsage)

	honest := n.share("", "use 5GiB say ready await "+n.signal("done"))
	honest.prints("stdout", "ready")
	for _, fault := range []simcard.Fault{simcard.TwoLists, simcard.GarbledUsage} {
		card.Set(fault)
		n.awaitLists(0, 2)
		card.Clear(fault)
	}
	// A figure below the card's size, but above all that is in use, for the task's own pid.
	workloads, err := n.Find(filepath.Base(n.Sim.Workload()))
	must.NoError(t, err)
	card.Invent(workloads[0].PID, 20000)
	n.awaitLists(0, 2)
	n.raise("done")
	honest.succeeds()
}

func TestWatchdogForgivesASpikeUnlessItEatsBookedMemory(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: `watchdog { grace = "1h" }`})
	spiky := n.share("", fmt.Sprintf("use 10GiB await %s use 5700MiB await %s use 7GiB forever", n.signal("seen"), n.signal("booked")))
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used > 10000 })
	n.awaitLists(0, 3)
	n.raise("seen")
	spiky.event("Near GPU share", "5,700 MiB", quarterText)

	idle := n.share("fraction = 0.75", "await "+n.signal("done"))
	n.awaitLoad(2, 0)
	n.raise("booked")
	spiky.fails("GPU share exceeded", "7,168 MiB")
	n.raise("done")
	idle.succeeds()
}

func TestWatchdogOnlyTellsInReportMode(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: "watchdog {\naction = \"report\"\ngrace = \"0s\"\n}"})
	hog := n.share("", "use 10GiB await "+n.signal("done"))
	hog.event("GPU share exceeded", "10,240 MiB", "the task runs on")
	n.awaitLists(0, 2)
	n.raise("done")
	must.Len(t, 1, hog.succeeds().Messages("GPU share exceeded"))
}

func TestWatchdogReadsASharedCardAtTheIntervalThatIsSet(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: `watchdog { interval = "500ms" }`})
	n.share("fraction = 0.75", "forever")
	hog := n.share("", "use 1GiB say ready await "+n.signal("burst")+" use 12GiB forever")
	hog.prints("stdout", "ready")
	before, began := n.Sim.Card(0).Calls().MemoryReads, time.Now()
	n.awaitLists(0, 2)
	// The default would be 40 a second. A slow machine only makes it fewer.
	must.Less(t, 20, float64(n.Sim.Card(0).Calls().MemoryReads-before)/max(1, time.Since(began).Seconds()))
	n.raise("burst")
	hog.fails("GPU share exceeded", "12,288 MiB")
}
