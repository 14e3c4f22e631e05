package e2e

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const (
	distrustAfter   = 2 * time.Second
	quickToDistrust = `watchdog { unreadable_after = "2s" }`
	cardTrouble     = "Retrying after a card's trouble"
)

func (n node) awaitAttribute(key, want string) *api.Node {
	n.t.Helper()
	return n.awaitNode(func(v *api.Node) bool { return v.Attributes["driver.gpushare."+key] == want })
}

func TestUnreadableCardStopsOnlyTasksThatShareIt(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]simcard.Fault{"errors": simcard.Errors, "hang": simcard.Hang} {
		t.Run(name, func(t *testing.T) {
			n := startNode(t, rig.NodeConfig{Cards: slices.Repeat(oneCard, 3), Plugin: quickToDistrust + "\nplacement = \"pack\""})
			var runs []run
			for i, gpu := range []string{"retries = 0", "", "fraction = 0.75"} { // on cards 0, 0 and 1
				runs = append(runs, n.share(gpu, "env GPUSHARE_CARDS use 1GiB await "+n.signal("done")))
				n.awaitLoad(i+1, 0)
				runs[i].prints("stdout", "GPU-")
			}
			spent, moved, alone := runs[0], runs[1], runs[2]
			n.Sim.Card(1).Set(fault)
			n.Sim.Card(0).Set(fault)
			spent.fails("GPU unreadable: card 0", "not to blame")
			moved.event(cardTrouble, "card 0", "no reading for 2s", "Attempt 2 of 4")
			moved.prints("stdout", n.Sim.Card(2).UUID)
			must.StrContains(t, n.awaitAttribute("healthy_cards", "1").Drivers["gpushare"].HealthDescription, "card 1 (NVIDIA GeForce RTX 4090) is unhealthy")

			n.share("fraction = 0.75", "use 20GiB forever").fails("GPU share exceeded", "card 2")
			n.raise("done")
			succeedsWith("GPUSHARE_CARDS="+n.Sim.Card(1).UUID)(t, alone)
			must.Eq(t, 0, moved.succeeds().TaskStates[rig.TaskName].Restarts)
			n.Sim.Card(0).Clear(fault)
			n.share("count = 2\nfraction = 1", "use 1GiB").succeeds()
		})
	}
}

func TestHardLimitKeepsTasksRunningOnAnUnreadableCardAcrossARestart(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: hardLimitCard(t), Plugin: quickToDistrust})
	held, other := n.pair()
	n.Sim.Card(0).Set(simcard.LimitsFail)
	unheld := n.share("retries = 0", "use 1GiB say ready forever")
	unheld.whenRunning()
	n.restart(func() { n.Sim.Card(0).Set(simcard.Errors) })
	unheld.fails("GPU unreadable")
	must.Len(t, 1, n.awaitLoad(2, 0).Verdicts)
	other.stop()
	n.raise("done")
	succeedsWith("GPUSHARE_ATTEMPT=1", "ready")(t, held)
}

func TestLostCardStopsItsTasksAndBlockedJobsStartWhenItIsBack(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true})
	whole := n.submit(rig.Job{Steps: "use 1GiB say ready forever", Resources: deviceBlock("gib", 23)})
	whole.prints("stdout", "ready")
	n.Sim.Card(0).Set(simcard.Lost)
	whole.fails("GPU fault on card 0", "lost", "not to blame")
	n.awaitNode(func(v *api.Node) bool {
		return v.Attributes["driver.gpushare.healthy_cards"] == "0" && !v.NodeResources.Devices[0].Instances[0].Healthy
	})

	queued := n.share("", "use 1GiB")
	blocked := n.submit(rig.Job{Steps: "use 1GiB", Resources: `device "gpushare/gib" { count = 2 }`})
	queued.event("Waiting for GPU", "card 0 is closed: the card is lost")
	eventually(t, func() error {
		evaluations, _, err := n.Cluster.API.Jobs().Evaluations(blocked.ID, nil)
		return errors.Join(err, expect(slices.ContainsFunc(evaluations, func(e *api.Evaluation) bool { return e.Status == api.EvalStatusBlocked }), "not blocked"))
	})
	n.Sim.Card(0).Clear(simcard.Lost)
	queued.succeeds()
	blocked.succeeds()
}

func TestOldLibraryThatAppearsLateWorks(t *testing.T) {
	n := startNode(t, rig.NodeConfig{
		Cards: oneCard, Plugin: `watchdog { grace = "0s" }`,
		Prepare: func(n *rig.Node, _ *rig.NodeConfig) error { return n.Sim.Uninstall() },
	})
	n.awaitAttribute("cards", "0")
	must.NoError(t, n.Sim.Install(simcard.BareLibrary))
	s := n.awaitStatus(func(s control.Status) bool { return len(s.Cards) == 1 })
	must.SliceNotEmpty(t, s.Notes)
	n.share("", "use 10GiB forever").fails("GPU share exceeded", "10,240 MiB")
	n.awaitAttribute("cards", "1")
}

func TestLibraryThatIsTooOldIsRefusedWithAReason(t *testing.T) {
	n := startNode(t, rig.NodeConfig{
		Cards: oneCard, Prepare: func(n *rig.Node, _ *rig.NodeConfig) error { return n.Sim.Install(simcard.AncientLibrary) },
	})
	containsAll(t, n.awaitAttribute("cards", "0").Drivers["gpushare"].HealthDescription, "too old")
}

func TestOddCardsWorkOrAreSkippedWithAReason(t *testing.T) {
	n := startNode(t, rig.NodeConfig{
		Cards: slices.Repeat(oneCard, 4), Plugin: `ignored_gpu_ids = ["3"]`,
		Prepare: func(n *rig.Node, _ *rig.NodeConfig) error {
			for i, fault := range []simcard.Fault{simcard.MIG, simcard.Prohibited, simcard.Exclusive} {
				n.Sim.Card(i).Set(fault)
			}
			return nil
		},
	})
	containsAll(t, strings.ToLower(n.awaitAttribute("cards", "1").Drivers["gpushare"].HealthDescription), "mig", "prohibits", "exclusive")
	first, second := n.share("", "use 1GiB await "+n.signal("done")), n.share("", "use 1GiB await "+n.signal("done"))
	n.awaitLoad(1, 1)
	n.raise("done")
	first.succeeds()
	second.succeeds()
}
