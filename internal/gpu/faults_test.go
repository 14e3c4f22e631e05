package gpu

import (
	"context"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
)

// next returns the zero Fault once the channel is closed.
func next(t *testing.T, faults <-chan Fault) Fault {
	t.Helper()
	select {
	case fault := <-faults:
		return fault
	case <-time.After(patience):
		t.Fatal("no fault came, and the channel stayed open")
		return Fault{}
	}
}

func awaitRegistrations(t *testing.T, card *simcard.Card, count int) {
	t.Helper()
	eventually(t, func() bool { return card.Calls().Registrations == count })
}

func TestOnlyTheCardsOwnXIDsAreFaults(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		faults := library.Faults(t.Context())
		awaitRegistrations(t, card, 1)
		for _, xid := range []int{13, 31, 43, 45, 68, 94, 109, 999, 79, 48} {
			card.RaiseXID(xid)
		}
		must.Eq(t, Fault{card.UUID, 79}, next(t, faults))
		must.Eq(t, Fault{card.UUID, 48}, next(t, faults))
	})
}

func TestFaultsCoverCardsFoundLaterAndCardsThatCameBack(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090, simcard.T4)
		faults := library.Faults(t.Context())
		late := node.Card(1)
		late.Set(simcard.Lost)
		discover(t, library)
		awaitRegistrations(t, node.Card(0), 1)

		late.Clear(simcard.Lost)
		discover(t, library)
		awaitRegistrations(t, late, 1)
		late.RaiseXID(79)
		must.Eq(t, Fault{late.UUID, 79}, next(t, faults))

		late.Set(simcard.Lost)
		late.Clear(simcard.Lost)
		awaitRegistrations(t, late, 2)
		late.RaiseXID(62)
		must.Eq(t, Fault{late.UUID, 62}, next(t, faults))
	})
}

func TestAHungCardDelaysNeitherOthersFaultsNorTheEnd(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090, simcard.T4)
		discover(t, library)
		hung, other := node.Card(0), node.Card(1)
		hung.Set(simcard.Hang)
		ctx, cancel := context.WithCancel(t.Context())
		faults := library.Faults(ctx)
		eventually(t, func() bool { return hung.Calls().Hanging == 1 })

		awaitRegistrations(t, other, 1)
		other.RaiseXID(119)
		must.Eq(t, Fault{other.UUID, 119}, next(t, faults))
		cancel()
		must.Eq(t, Fault{}, next(t, faults))
	})
}
