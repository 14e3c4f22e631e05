package gpu

import (
	"context"
	"errors"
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

func TestOnlyXIDsThatNeedAResetAreTheCardsFault(t *testing.T) {
	for _, xid := range []int{46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158} {
		must.True(t, CardsFault(xid), must.Sprint(xid))
	}
	for _, xid := range []int{0, 13, 31, 43, 45, 63, 68, 94, 109, 154, 999} {
		must.False(t, CardsFault(xid), must.Sprint(xid))
	}
}

func TestRecoveryActionIsReadWhereTheDriverHasOne(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		yields(t, NoAction)(library.RecoveryAction(card.UUID))
		card.SetRecoveryAction(4)
		yields(t, DrainAndReset)(library.RecoveryAction(card.UUID))
		card.Set(simcard.NoRecoveryAction)
		must.ErrorIs(t, errorOf(library.RecoveryAction(card.UUID)), errors.ErrUnsupported)
	})
}

func TestACardCanBeResetBetweenReleaseAndResume(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		faults := library.Faults(t.Context())
		awaitRegistrations(t, card, 1)
		must.Error(t, card.Reset())

		must.NoError(t, library.Release())
		must.ErrorIs(t, errorOf(library.Discover()), ErrReleased)
		must.ErrorIs(t, errorOf(library.Used(card.UUID)), ErrReleased)
		must.NoError(t, card.Reset())

		library.Resume()
		must.Len(t, 1, discover(t, library).Cards)
		yields(t, card.Unowned)(library.Used(card.UUID))
		awaitRegistrations(t, card, 2)
		card.RaiseXID(13)
		must.Eq(t, Fault{UUID: card.UUID, XID: 13}, next(t, faults))
	})
}

func TestReleaseIsRefusedWhileACallIsStuck(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090, simcard.T4)
		discover(t, library)
		library.callDeadline = time.Second
		node.Card(0).Set(simcard.Hang)
		must.ErrorIs(t, errorOf(library.Used(node.Card(0).UUID)), ErrTimeout)
		must.ErrorContains(t, library.Release(), "stuck")
		library.callDeadline = patience
		must.NoError(t, errorOf(library.Used(node.Card(1).UUID)))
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
		must.Eq(t, Fault{UUID: late.UUID, XID: 79}, next(t, faults))

		late.Set(simcard.Lost)
		late.Clear(simcard.Lost)
		awaitRegistrations(t, late, 2)
		late.RaiseXID(62)
		must.Eq(t, Fault{UUID: late.UUID, XID: 62}, next(t, faults))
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
		must.Eq(t, Fault{UUID: other.UUID, XID: 119}, next(t, faults))
		cancel()
		must.Eq(t, Fault{}, next(t, faults))
	})
}
