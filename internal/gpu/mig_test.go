package gpu

import (
	"os"
	"slices"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
)

func addInstance(t *testing.T, parent *simcard.Card, sliceCount, computes int) *simcard.Card {
	t.Helper()
	instance, err := parent.AddInstance(sliceCount, computes)
	must.NoError(t, err)
	return instance
}

func labels(inventory Inventory) (all []string) {
	for _, c := range inventory.Cards {
		all = append(all, c.Label())
	}
	return all
}

func TestAnInstanceIsNeverReadThroughAHandleThatHasGoneToAnother(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.A100)
		old := addInstance(t, node.Card(0), 1, 1)
		discover(t, library)
		yields(t, old.Unowned)(library.Used(old.UUID))

		must.NoError(t, old.Destroy())
		made := addInstance(t, node.Card(0), 3, 1)
		hold(t, made.Command("use", "1GiB"))
		must.ErrorIs(t, errorOf(library.Used(old.UUID)), ErrDestroyed)
		must.Eq(t, made.UUID, discover(t, library).Cards[0].UUID)
		must.ErrorIs(t, errorOf(library.Processes(old.UUID)), ErrDestroyed)
		yields(t, size.GiB+made.Unowned)(library.Used(made.UUID))
	})
}

func TestACardIsFollowedIntoMIGModeAndOutAndKeepsItsInstancesWhileItFails(t *testing.T) {
	alone(t, func() {
		spec := simcard.H100
		spec.HardLimits = true
		card, library := oneCard(t, spec)
		instance := addInstance(t, card, 7, 1)
		found := discover(t, library)
		must.Eq(t, []string{"0:0"}, labels(found))
		must.False(t, found.Cards[0].HardLimit)
		must.ErrorIs(t, errorOf(library.Used(card.UUID)), ErrLost)
		card.SetRecoveryAction(int(Reset))
		yields(t, Reset)(library.RecoveryAction(instance.UUID))

		card.Set(simcard.Errors)
		must.Eq(t, found, discover(t, library))
		card.Clear(simcard.Errors)

		library.kinds.NoMIG = true
		found = discover(t, library)
		must.SliceEmpty(t, found.Cards)
		mustNote(t, found, "mig = false")

		must.NoError(t, instance.Destroy())
		card.Clear(simcard.MIG)
		must.Eq(t, []string{"0"}, labels(discover(t, library)))
		yields(t, card.Unowned)(library.Used(card.UUID))
	})
}

func TestAnInstanceWithNoMemoryFigureIsSkippedAndNotTakenForUnified(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.A100)
		addInstance(t, node.Card(0), 1, 1).Set(simcard.UnifiedMemory)
		addInstance(t, node.Card(0), 1, 1)
		found := discover(t, library)
		must.Eq(t, []string{"0:1"}, labels(found))
		mustNote(t, found, "Card 0:0 is skipped: it gives no figure for its memory")
	})
}

func TestOneComputeInstanceStandsForItsGPUInstance(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.A100)
		split := addInstance(t, node.Card(0), 3, 3)
		addInstance(t, node.Card(0), 1, 1)
		choose := func(known []Card, ignored ...string) Inventory {
			found := discover(t, library)
			found.Choose(func(c Card) bool { return slices.Contains(ignored, c.Label()) }, node.DevRoot(), known)
			return found
		}
		must.Eq(t, []string{"0:0", "0:3"}, labels(choose(nil)))

		// A driver that restarts keeps to the one on which its tasks run.
		kept := choose(discover(t, library).Cards[1:2])
		must.Eq(t, []string{"0:1", "0:3"}, labels(kept))
		must.Eq(t, split.CapNodes(1), []string{kept.Cards[0].MIG.Caps[0].Node(), kept.Cards[0].MIG.Caps[1].Node()})

		some := choose(nil, "0:2")
		must.Eq(t, []string{"0:3"}, labels(some))
		must.MapEmpty(t, some.Skipped)

		must.NoError(t, os.RemoveAll(node.ProcDriver()))
		if _, err := os.Stat(capMinorsFile); err != nil { // else this machine's own stands in
			none := choose(nil)
			must.SliceEmpty(t, none.Cards)
			mustNote(t, none, "Card 0:3 is skipped: /proc/driver/nvidia-caps/mig-minors does not name")
		}
	})
}
