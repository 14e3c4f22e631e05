package gpu

import (
	"errors"
	"maps"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
)

func awaitActivity(t *testing.T, library *Library, card *simcard.Card, want Activity) {
	t.Helper()
	eventually(t, func() bool {
		got, err := library.Activity(card.UUID)
		must.NoError(t, err)
		return maps.Equal(want, got)
	})
}

func TestActivityNamesOnlyTheProcessesThatWorkedSinceTheLastReading(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		hold(t, card.Command("use", "1GiB"))
		yields(t, Activity{})(library.Activity(card.UUID))

		steady, _ := hold(t, card.Command("busy", "60"))
		finished, _ := hold(t, card.Command("busy", "30", "sleep", "1ms", "busy", "0"))
		// Work shows only once its sample has ended.
		eventually(t, func() bool {
			got, err := library.Activity(card.UUID)
			must.NoError(t, err)
			return got[finished].Any > 0
		})
		awaitActivity(t, library, card, Activity{steady: {60, 60}})

		card.Set(simcard.GarbledActivity)
		for range 2 {
			awaitActivity(t, library, card, Activity{steady: {60, 60}})
		}

		// As after the clock was set back.
		library.devices[card.UUID].newestSample *= 2
		awaitActivity(t, library, card, Activity{steady: {60, 60}})

		card.Set(simcard.NoActivity)
		must.ErrorIs(t, errorOf(library.Activity(card.UUID)), errors.ErrUnsupported)
	})
}

func TestActivityThatHangsHoldsUpNoOtherCall(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		card.Set(simcard.ActivityHangs)
		library.callDeadline = brief
		for range callsPerCard + 1 {
			must.ErrorIs(t, errorOf(library.Activity(card.UUID)), ErrTimeout)
		}
		library.callDeadline = patience
		must.NoError(t, errorOf(library.Processes(card.UUID)))
		eventually(t, func() bool { return card.Calls().Hanging == 1 })

		card.Clear(simcard.ActivityHangs)
		awaitActivity(t, library, card, Activity{})
	})
}

func TestActivityCountsEveryEngineAndNoRubbish(t *testing.T) {
	activity, newest := activitySince(100, []nvml.ProcessUtilizationSample{
		{Pid: 1, TimeStamp: 103, SmUtil: 40, MemUtil: 10},
		{Pid: 2, TimeStamp: 105, EncUtil: 70},
		{Pid: 3, TimeStamp: 101},
		{Pid: 4, TimeStamp: 100, SmUtil: 50},
		{Pid: 5, TimeStamp: 900, SmUtil: 5, DecUtil: 101},
		{Pid: 0, TimeStamp: 900, SmUtil: 5},
	})
	must.Eq(t, Activity{1: {40, 40}, 2: {70, 0}, 3: {1, 0}}, activity)
	must.Eq(t, 105, newest)
}
