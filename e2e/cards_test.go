package e2e

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/rig"
)

const quickToDistrust = `watchdog { unreadable_after = "2s" }`

func (n node) awaitAttribute(key, want string) *api.Node {
	n.t.Helper()
	return n.awaitNode(func(v *api.Node) bool { return v.Attributes["driver.gpushare."+key] == want })
}

func TestUnreadableCardStopsOnlyItsOwnSharedTasks(t *testing.T) {
	for name, fault := range map[string]simcard.Fault{"errors": simcard.Errors, "hang": simcard.Hang} {
		t.Run(name, func(t *testing.T) {
			n := startNode(t, rig.NodeConfig{Cards: []simcard.Spec{simcard.RTX4090, simcard.RTX4090, simcard.RTX4090}, Plugin: quickToDistrust})
			var runs []run
			for i, gpu := range []string{"", "fraction = 1", ""} { // on cards 0, 1 and 2
				runs = append(runs, n.share(gpu, "use 1GiB forever"))
				n.awaitLoad(i+1, 0)
			}
			n.Sim.Card(0).Set(fault)
			n.Sim.Card(1).Set(fault)
			runs[0].fails("GPU unreadable: card 0", "not to blame")
			must.StrContains(t, n.awaitAttribute("healthy_cards", "1").Drivers["gpushare"].HealthDescription, "card 1 (NVIDIA GeForce RTX 4090) is unhealthy")
			n.awaitLoad(2, 0)

			n.share("fraction = 0.75", "use 20GiB forever").fails("GPU share exceeded", "card 2")
			runs[1].stop()
			runs[1].succeeds()
			n.Sim.Card(0).Clear(fault)
			n.share("fraction = 1", "use 1GiB").succeeds()
		})
	}
}

func TestLostCardStopsItsTasksAndBlockedJobsStartWhenItIsBack(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true})
	whole := n.share("fraction = 1", "use 1GiB say ready forever")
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

func TestOnlyACardsOwnXIDStopsItsTasks(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: quickToDistrust})
	card := n.Sim.Card(0)
	task := n.share("", "use 1GiB say ready forever")
	task.prints("stdout", "ready")
	eventually(t, func() error { return expect(card.Calls().Registrations > 0, "nobody listens for XIDs") })
	card.RaiseXID(31)
	n.awaitLists(0, 3)
	must.True(t, n.awaitLoad(1, 0).Cards[0].Healthy)

	card.RaiseXID(79)
	n.awaitStatus(func(s control.Status) bool { return !s.Cards[0].Healthy })
	task.fails("GPU fault on card 0", "XID 79")
	n.share("", "use 1GiB").succeeds()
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
			for i, fault := range []simcard.Fault{simcard.MIG, simcard.UnifiedMemory, simcard.Exclusive} {
				n.Sim.Card(i).Set(fault)
			}
			return nil
		},
	})
	containsAll(t, strings.ToLower(n.awaitAttribute("cards", "1").Drivers["gpushare"].HealthDescription), "mig", "unified", "exclusive")
	first, second := n.share("", "use 1GiB await "+n.signal("done")), n.share("", "use 1GiB await "+n.signal("done"))
	n.awaitLoad(1, 1)
	n.raise("done")
	first.succeeds()
	second.succeeds()
}
