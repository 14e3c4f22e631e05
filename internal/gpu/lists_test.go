package gpu

import (
	"fmt"
	"math"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
)

// listedCard has the process with pid 1 in its compute list, 2 in graphics and 3 in MPS, each if it uses anything.
type listedCard struct {
	compute, graphics, mps, unowned uint64
	// computeSays replaces the first figure, in bytes.
	computeSays uint64
	read        listSet
}

func (c *listedCard) total() (size.MiB, error) {
	return size.MiB(c.compute + c.graphics + c.mps + c.unowned), nil
}

func (c *listedCard) readLists(which listSet) (entries []nvml.ProcessInfo, empty listSet, _ error) {
	for i, bytes := range []uint64{max(c.compute<<20, c.computeSays), c.graphics << 20, c.mps << 20} {
		list := which & (1 << i)
		if c.read |= list; bytes == 0 {
			empty |= list
		} else if list != 0 {
			entries = append(entries, nvml.ProcessInfo{Pid: uint32(i + 1), UsedGpuMemory: bytes})
		}
	}
	return entries, empty, nil
}

func TestAQuickListingSkipsOnlyListsThatCanHaveNoNews(t *testing.T) {
	const all = computeList | graphicsList | mpsList
	for name, c := range map[string]struct {
		before, after listedCard
		want          listSet
	}{
		"a program grows":           {listedCard{compute: 1000, unowned: 500}, listedCard{compute: 9000, unowned: 510}, computeList},
		"the first program comes":   {listedCard{}, listedCard{compute: 9000}, computeList},
		"beside a desktop":          {listedCard{graphics: 4}, listedCard{compute: 9000, graphics: 4}, computeList | graphicsList},
		"a graphics program comes":  {listedCard{compute: 1000}, listedCard{compute: 2000, graphics: 32}, all},
		"an MPS client comes":       {listedCard{compute: 1000}, listedCard{compute: 1000, mps: 9000}, all},
		"it takes what was unowned": {listedCard{unowned: 9000}, listedCard{graphics: 8000}, all},
		"a figure is unknown":       {listedCard{}, listedCard{computeSays: math.MaxUint64}, all},
		"a figure is too high":      {listedCard{compute: 1000}, listedCard{compute: 1000, computeSays: 1010 << 20}, all},
		"a figure was too high":     {listedCard{compute: 1000, computeSays: 1010 << 20}, listedCard{compute: 1000}, all},
	} {
		t.Run(name, func(t *testing.T) {
			var l lister
			must.NoError(t, errorOf(l.list(&c.before, 24000, true)))
			must.Eq(t, all, c.before.read)

			quick, err := l.list(&c.after, 24000, true)
			must.NoError(t, err)
			must.Eq(t, c.want, c.after.read)
			yields(t, quick)(l.list(&c.after, 24000, false))
			must.Eq(t, all, c.after.read)
		})
	}
}

// lateCard has a graphics program come just after its lists were read.
type lateCard struct{ listedCard }

func (c *lateCard) readLists(which listSet) ([]nvml.ProcessInfo, listSet, error) {
	defer func() { c.graphics = 9000 }()
	return c.listedCard.readLists(which)
}

func TestAProgramThatComesDuringAListingIsInTheNextQuickOne(t *testing.T) {
	var l lister
	card := &lateCard{}
	yields(t, Listing{After: 9000})(l.list(card, 24000, true))
	yields(t, Listing{Before: 9000, After: 9000, Processes: []Process{{2, 9000, true}}})(l.list(card, 24000, true))
}

func TestListsOfEveryVersionAreReadWholeHoweverLong(t *testing.T) {
	for name, c := range map[string]struct {
		variant simcard.Variant
		fault   simcard.Fault
	}{
		"version 1":                     {variant: simcard.OldLibrary},
		"version 3":                     {variant: simcard.CurrentLibrary},
		"version 3 with longer entries": {simcard.CurrentLibrary, simcard.LongEntries},
		"version 3 with the first's":    {simcard.CurrentLibrary, simcard.ShortEntries},
	} {
		t.Run(name, func(t *testing.T) {
			alone(t, func() {
				node, library := newNode(t, simcard.A100)
				must.NoError(t, node.Install(c.variant))
				discover(t, library)
				card := node.Card(0)
				card.Set(c.fault)
				var want []Process
				for i := range size.MiB(3) {
					pid, _ := hold(t, card.Command("use", fmt.Sprint(int(i+1), "GiB")))
					want = append(want, Process{pid, (i + 1) * size.GiB, true})
				}
				for _, room := range []int{1, firstRoom} {
					entries, err := ask(library, card.UUID, func(d *device, handle nvml.Device) ([]nvml.ProcessInfo, error) {
						entries, empty, err := attached{d, handle}.readListsFrom(computeList|graphicsList, room)
						if empty != graphicsList {
							t.Errorf("the empty lists are %b", empty)
						}
						return entries, err
					})
					must.NoError(t, err)
					must.SliceContainsAll(t, want, merge(entries, card.Total))
				}
			})
		})
	}
}
