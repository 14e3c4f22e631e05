package gpu

import (
	"errors"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func TestDiscoverDescribesEveryCard(t *testing.T) {
	alone(t, func() {
		limited := simcard.T4
		limited.HardLimits = true
		node, library := newNode(t, simcard.RTX4090, limited)
		ratings := model.Ratings{BAR1: 256, Watts: 450, CoresMHz: 3120, MemoryMHz: 10501, PCIMBPerSecond: 32768, Display: "0", Persistence: "1"}
		must.Eq(t, Inventory{DriverVersion: "615.00", CUDAVersion: "13.4", Skipped: map[int]string{}, Cards: []Card{
			{UUID: node.Card(0).UUID, Model: "NVIDIA GeForce RTX 4090", ComputeCapability: "8.9", PCIBusID: "00000000:01:00.0", Index: 0, Minor: 3, Total: 24564, Reserve: 372, Ratings: ratings},
			{UUID: node.Card(1).UUID, Model: "Tesla T4", ComputeCapability: "7.5", PCIBusID: "00000000:02:00.0", Index: 1, Minor: 2, Total: 15360, Reserve: 450, HardLimit: true, Ratings: ratings},
		}}, discover(t, library))
	})
}

func TestDiscoverNamesWhatIsMissingUntilItAppears(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090)
		must.NoError(t, node.Uninstall())
		must.ErrorContains(t, errorOf(library.Discover()), "no NVML library")
		must.ErrorContains(t, errorOf(library.Used(node.Card(0).UUID)), "no NVML library")

		must.NoError(t, node.Install(simcard.CurrentLibrary))
		node.SetDriver(simcard.DriverNotLoaded)
		must.ErrorContains(t, errorOf(library.Discover()), "modprobe nvidia")
		node.SetDriver(simcard.DriverMismatched)
		must.ErrorContains(t, errorOf(library.Discover()), "reboot")

		node.SetDriver(simcard.DriverHung)
		library.startDeadline = brief
		must.ErrorIs(t, errorOf(library.Discover()), ErrTimeout)
		must.ErrorIs(t, errorOf(library.Discover()), ErrTimeout)

		node.SetDriver(simcard.DriverLoaded)
		library.startDeadline = patience
		must.Len(t, 1, discover(t, library).Cards)
	})
}

func TestALibraryThatIsNotNVMLIsRefused(t *testing.T) {
	must.ErrorContains(t, errorOf(Open("libc.so.6", model.Kinds{}).Discover()), "lacks nvmlInit_v2")
}

func TestALibraryTooOldIsRefusedUntilItIsUpgraded(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090)
		must.NoError(t, node.Install(simcard.AncientLibrary))
		must.ErrorContains(t, errorOf(library.Discover()), "lacks nvmlDeviceGetComputeRunningProcesses: upgrade")
		must.NoError(t, node.Install(simcard.CurrentLibrary))
		must.Len(t, 1, discover(t, library).Cards)
	})
}

func TestALibraryThatLacksOptionalFunctionsWorksAndSaysSo(t *testing.T) {
	for name, test := range map[string]struct {
		variant     simcard.Variant
		notes       int
		utilization error
	}{
		"old":  {simcard.OldLibrary, 3, nil},
		"bare": {simcard.BareLibrary, 7, errors.ErrUnsupported},
	} {
		t.Run(name, func(t *testing.T) {
			alone(t, func() {
				node, library := newNode(t, simcard.T4)
				must.NoError(t, node.Install(test.variant))
				card := node.Card(0)
				faults := library.Faults(t.Context())

				inventory := discover(t, library)
				must.Zero(t, inventory.Cards[0].Reserve)
				must.Len(t, test.notes, inventory.Notes)
				mustNote(t, inventory, "no hard memory limits")

				pid, _ := hold(t, card.Command("use", "1GiB"))
				yields(t, size.MiB(450+8+1024))(library.Used(card.UUID))
				yields(t, []Process{{pid, 1024, true}})(library.Processes(card.UUID))
				must.ErrorIs(t, errorOf(library.Utilization(card.UUID)), test.utilization)
				must.ErrorIs(t, library.SetLimit(card.UUID, "/sys/fs/cgroup/task", 1024), errors.ErrUnsupported)
				select {
				case fault := <-faults:
					t.Fatalf("a library without events reported %v", fault)
				default:
				}
			})
		})
	}
}

func TestACardThatCannotBeSharedIsSkippedWithAReasonUntilItCan(t *testing.T) {
	alone(t, func() {
		skips := []struct {
			fault simcard.Fault
			note  string
		}{
			{simcard.MIG, "Card 0 is skipped: it is in MIG mode"},
			{simcard.Prohibited, "Card 1 is skipped: its compute mode prohibits"},
			{simcard.Lost, "Card 2 is skipped: finding it: the card is lost"},
			{simcard.NoProcessList, "Card 3 is skipped: it gives no process list"},
			{simcard.BadListSize, "Card 4 is skipped: listing compute processes: NVML gave a malformed answer"},
			{simcard.Errors, "Card 5 is skipped: finding it: Unknown Error"},
		}
		specs := make([]simcard.Spec, len(skips)+1)
		for i := range specs {
			specs[i] = simcard.RTX4090
		}
		node, library := newNode(t, specs...)
		for i, skip := range skips {
			node.Card(i).Set(skip.fault)
		}
		inventory := discover(t, library)
		must.Len(t, 1, inventory.Cards)
		must.Eq(t, len(skips), inventory.Cards[0].Index)

		for i, skip := range skips {
			mustNote(t, inventory, skip.note)
			node.Card(i).Clear(skip.fault)
		}
		inventory = discover(t, library)
		must.Len(t, len(specs), inventory.Cards)
		must.SliceEmpty(t, inventory.Notes)
	})
}

func TestACardHungAtTheStartIsSkippedOnOneThread(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090, simcard.T4)
		node.Card(0).Set(simcard.Hang)
		library.callDeadline = 4 * brief
		for range 3 {
			eventually(t, func() bool {
				inventory, err := library.Discover()
				return err == nil && len(inventory.Cards) == 1
			})
		}
		eventually(t, func() bool { return node.Card(0).Calls().Hanging == 1 })
		must.ErrorIs(t, errorOf(library.Used(node.Card(0).UUID)), ErrTimeout)

		node.Card(0).Clear(simcard.Hang)
		library.callDeadline = patience
		must.Len(t, 2, discover(t, library).Cards)
	})
}

func TestACardThatGivesErrorsAtTheStartIsNotTakenForBlocked(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090)
		must.ErrorIs(t, errorOf(library.Used(node.Card(0).UUID)), ErrTimeout)
		node.Card(0).Set(simcard.Errors)
		must.True(t, discover(t, library).Incomplete)
		err := errorOf(library.Used(node.Card(0).UUID))
		must.Error(t, err)
		must.False(t, errors.Is(err, ErrTimeout))
	})
}

func TestNVMLThatCountsNoCardIsShutDownUntilTheNextLook(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t)
		for range 2 {
			must.EqError(t, errorOf(library.Discover()), "no NVIDIA card was found")
			clients, err := node.NVMLClients()
			must.NoError(t, err)
			must.SliceEmpty(t, clients)
		}
	})
}

func TestAnExclusiveCardIsListedWithANote(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090)
		node.Card(0).Set(simcard.Exclusive)
		inventory := discover(t, library)
		must.True(t, inventory.Cards[0].Exclusive)
		mustNote(t, inventory, "nvidia-smi -i 0 -c DEFAULT")
	})
}

func TestAKnownCardStaysListedAndIsNotProbedAgain(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		before := card.Calls()
		first := discover(t, library)
		must.Eq(t, before, card.Calls())
		card.Set(simcard.Lost)
		must.Eq(t, first, discover(t, library))
	})
}
