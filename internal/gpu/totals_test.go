package gpu

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// watchStill watches for any change in a card's total.
func watchStill(t *testing.T, library *Library, card *simcard.Card) <-chan struct{} {
	t.Helper()
	used, err := library.Used(card.UUID)
	must.NoError(t, err)
	news := library.WatchTotal(card.UUID, Band{used, used, time.Millisecond})
	must.NotNil(t, news)
	return news
}

func hasNews(news <-chan struct{}) bool {
	select {
	case <-news:
		return true
	default:
		return false
	}
}

func awaitNews(t *testing.T, news <-chan struct{}) {
	t.Helper()
	eventually(t, func() bool { return hasNews(news) })
}

// awaitQuiet waits for many readings of the card with no news.
func awaitQuiet(t *testing.T, card *simcard.Card, news <-chan struct{}) {
	t.Helper()
	goal := card.Calls().MemoryReads + 20
	eventually(t, func() bool { return hasNews(news) || card.Calls().MemoryReads >= goal })
	must.False(t, hasNews(news))
}

func TestAWatchHasNewsOnlyWhenItsOwnCardLeavesTheBand(t *testing.T) {
	alone(t, func() {
		spec := simcard.RTX4090
		spec.Linger = 0
		node, library := newNode(t, spec, spec)
		library.stuckAfter = patience
		discover(t, library)
		card, other := node.Card(0), node.Card(1)
		library.devices[other.UUID].memoryV2 = false // which counts the reserve too
		still := watchStill(t, library, other)

		yields(t, size.MiB(8))(library.Used(card.UUID))
		band := Band{8, 8 + size.GiB, time.Millisecond}
		grew := library.WatchTotal(card.UUID, band)
		hold(t, card.Command("use", "1GiB"))
		awaitQuiet(t, card, grew)
		must.True(t, grew == library.WatchTotal(card.UUID, band))
		_, kill := hold(t, card.Command("use", "1GiB"))
		awaitNews(t, grew)

		shrank := watchStill(t, library, card)
		awaitQuiet(t, card, shrank)
		kill()
		awaitNews(t, shrank)

		failed := watchStill(t, library, card)
		card.Set(simcard.Errors)
		awaitNews(t, failed)
		awaitQuiet(t, other, still)

		must.Nil(t, library.WatchTotal(other.UUID, Band{}))
		awaitNews(t, still)
	})
}

func TestACardThatHangsInTheLoopIsToldOfAndHoldsUpNoOther(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090, simcard.T4)
		discover(t, library)
		hung, other := node.Card(0), node.Card(1)
		band := Band{8, 8, time.Millisecond}
		yields(t, size.MiB(8))(library.Used(hung.UUID))
		hung.Set(simcard.Hang)
		// On a busy machine a loop can be given up before it has reached the card.
		eventually(t, func() bool { return library.WatchTotal(hung.UUID, band) == nil })
		eventually(t, func() bool { return hung.Calls().Hanging == 1 })

		yields(t, size.MiB(8))(library.Used(other.UUID))
		goal := other.Calls().MemoryReads + 20
		eventually(t, func() bool {
			must.Nil(t, library.WatchTotal(hung.UUID, band))
			library.WatchTotal(other.UUID, band)
			return other.Calls().MemoryReads >= goal
		})
		must.Eq(t, 1, hung.Calls().Hanging)

		hung.Clear(simcard.Hang)
		var news <-chan struct{}
		eventually(t, func() bool { news = library.WatchTotal(hung.UUID, band); return news != nil })
		hung.Set(simcard.Hang)
		awaitNews(t, news)
	})
}

func TestAWatchDoesNotKeepNVMLOpen(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090)
		library.stuckAfter = patience
		discover(t, library)
		card := node.Card(0)
		news := watchStill(t, library, card)
		awaitQuiet(t, card, news)
		must.NoError(t, library.Release())
		must.NoError(t, card.Reset())
		awaitNews(t, news)

		library.Resume()
		discover(t, library)
		awaitQuiet(t, card, watchStill(t, library, card))
	})
}

func TestStillInstancesAreWatchedThroughTheirParent(t *testing.T) {
	alone(t, func() {
		testenv.Root(t) // the parent answers nobody else
		node, library := newNode(t, simcard.A100)
		library.stuckAfter = patience
		parent := node.Card(0)
		first, second := addInstance(t, parent, 1, 1), addInstance(t, parent, 1, 1)
		discover(t, library)
		yields(t, NoAction)(library.RecoveryAction(parent.UUID))
		still, grew := watchStill(t, library, first), watchStill(t, library, second)
		before, began := first.Calls().MemoryReads, time.Now()
		for range 5 {
			awaitQuiet(t, parent, still)
		}
		// Once for each start of the loop, and then once a second.
		must.LessEq(t, 4+int(time.Since(began)/time.Second), first.Calls().MemoryReads-before)

		hold(t, second.Command("use", "1GiB"))
		awaitNews(t, grew)
		must.False(t, hasNews(still))
	})
}
