package gpu

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
)

// These read the machine's own /proc/meminfo, and hold it to another call of the kernel's.
func TestUnifiedMemoryIsKnownByNVMLsRefusalOrByThePart(t *testing.T) {
	alone(t, func() {
		var machine unix.Sysinfo_t
		must.NoError(t, unix.Sysinfo(&machine))
		ram := size.FromBytes(machine.Totalram * uint64(machine.Unit))
		asLargeAsRAM := simcard.RTX4090
		asLargeAsRAM.Total = ram
		unknownPart := asLargeAsRAM
		unknownPart.Capability = [2]int{14, 1}
		node, library := newNode(t, simcard.RTX4090, simcard.GB10, unknownPart, simcard.GH200, asLargeAsRAM)
		library.stuckAfter = patience
		node.Card(0).Set(simcard.UnifiedMemory | simcard.NoProcessList)

		cards := discover(t, library).Cards
		must.Len(t, 5, cards)
		for _, c := range cards[:3] {
			must.True(t, c.Unified)
			must.Eq(t, []size.MiB{ram, min(8*size.GiB, ram/4)}, []size.MiB{c.Total, c.Reserve})
			listing, err := library.List(c.UUID, false)
			must.NoError(t, err)
			must.Between(t, 1, listing.After+listing.HostReserve, ram)
			must.Eq(t, c.Index == 0, listing.Unlisted)
		}
		// The loop in C has the same figure, and a burst ends its watch.
		uuid, room := cards[1].UUID, cards[1].Reserve/2
		used, err := library.Used(uuid)
		must.NoError(t, err)
		select {
		case <-library.WatchTotal(uuid, Band{Low: used - room, High: used + room, Every: time.Millisecond}):
			t.Fatal("the host's memory is in the band")
		case <-time.After(brief):
		}
		<-library.WatchTotal(uuid, Band{Low: used - 2*room, High: used - room, Every: time.Millisecond})

		must.False(t, cards[3].Unified || cards[4].Unified)
		must.Eq(t, simcard.GH200.Total, cards[3].Total)
	})
}
