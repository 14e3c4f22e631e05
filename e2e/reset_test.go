package e2e

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// NVML's numbers for the recovery actions.
const needsReset, drainAndReset = 1, 4

func (n node) raiseXID(card, xid int) {
	n.t.Helper()
	eventually(n.t, func() error { return expect(n.Sim.Card(card).Calls().Registrations > 0, "nobody listens for XIDs") })
	n.Sim.Card(card).RaiseXID(xid)
}

// outlast waits for longer than an unreadable card is trusted, and returns the status then.
func (n node) outlast() control.Status {
	n.t.Helper()
	from := time.Now()
	return n.awaitStatus(func(s control.Status) bool { return s.Time.Sub(from) > 2*distrustAfter })
}

func TestCardIsResetWithoutStoppingNomadOrOtherCardsTasks(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: twoCards, Plugin: quickToDistrust + "\nplacement = \"pack\""})
	card := n.Sim.Card(0)
	honest, hog := n.pair()
	n.raiseXID(0, 119)
	must.True(t, n.outlast().Cards[0].Healthy, must.Sprint("the NVIDIA driver asks for no action"))
	n.gpushareRefuses([]string{"release", "0"}, "still has 2 tasks")
	n.gpushareSays("undrain", "0")

	card.SetRecoveryAction(needsReset)
	n.raiseXID(0, 119)
	honest.event(cardTrouble, "card 0", "needs a reset")
	honest.prints("stdout", "GPUSHARE_ATTEMPT=2\nready")
	hog.prints("stdout", "ready\nready")
	n.awaitHealth(true, "gpushare release 0")
	n.gpushareSays("undrain", "0")
	must.False(t, n.outlast().Cards[0].Healthy, must.Sprint("the NVIDIA driver still asks for a reset"))
	must.Error(t, card.Reset())

	must.StrContains(t, n.gpushareSays("release", "0"), "nvidia-smi --gpu-reset -i 0")
	whole := n.share("fraction = 1", "use 1GiB")
	must.Len(t, 2, n.outlast().Cards[1].Holders)
	must.NoError(t, card.Reset())
	n.gpushareSays("undrain", "0")
	whole.succeeds()

	n.raise("gorge")
	hog.fails("GPU share exceeded", "card 1")
	n.raise("done")
	succeedsWith("GPUSHARE_ATTEMPT=1", "ready", "GPUSHARE_ATTEMPT=2", "ready")(t, honest)
}

func TestTasksFinishOnACardThatIsToBeDrainedBeforeItsReset(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	running := n.share("", "env GPUSHARE_ATTEMPT use 1GiB await "+n.signal("done"))
	running.prints("stdout", "ATTEMPT")
	n.Sim.Card(0).SetRecoveryAction(drainAndReset)
	n.awaitStatus(func(s control.Status) bool { return !s.Cards[0].Healthy })
	next := n.share("", "use 1GiB")
	next.event("Waiting for GPU", "needs a reset")
	n.raise("done")
	succeedsWith("GPUSHARE_ATTEMPT=1")(t, running)
	n.Sim.Card(0).SetRecoveryAction(0)
	next.succeeds()
}

func TestXIDClosesACardUntilTheOperatorOpensItWhereTheDriverNamesNoAction(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: quickToDistrust})
	n.Sim.Card(0).Set(simcard.NoRecoveryAction)
	task := n.share("retries = 0", "use 1GiB say ready forever")
	task.prints("stdout", "ready")
	n.raiseXID(0, 31)
	n.awaitLists(0, 3)
	must.True(t, n.awaitLoad(1, 0).Cards[0].Healthy)

	n.raiseXID(0, 143)
	task.fails("GPU fault on card 0", "XID 143")
	next := n.share("", "use 1GiB")
	n.awaitLoad(0, 1)
	n.restart(func() {})
	n.awaitLoad(0, 1)
	must.StrContains(t, n.outlast().Cards[0].Problem, "XID 143")
	n.gpushareSays("undrain", "0")
	next.succeeds()
}
