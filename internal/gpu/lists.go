package gpu

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sync/atomic"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/size"
)

// Jitter is how far a desktop moves a card's total without anything happening.
const Jitter size.MiB = 32

// Near reports whether two readings differ by less than Jitter.
func Near(a, b size.MiB) bool { return max(a-b, b-a) < Jitter }

// Listing is a card's processes, with its total before and after they were read.
type Listing struct {
	Before, After size.MiB
	Processes     []Process
	// HostReserve is Card.Reserve on a card with unified memory, and else 0. The totals then have all that the host uses, less that.
	HostReserve size.MiB
	// Unlisted is true if the card has no process list.
	Unlisted bool
}

// listSet has a bit for each of NVML's process lists.
type listSet uint8

const (
	computeList listSet = 1 << iota
	graphicsList
	mpsList
)

// fullListing is what a read of all the lists showed.
type fullListing struct {
	// empty never has the compute list.
	empty    listSet
	unlisted size.MiB
}

// listSource is one card.
type listSource interface {
	// readLists also says which of those that it read were empty.
	readLists(which listSet) (entries []nvml.ProcessInfo, empty listSet, _ error)
	total() (size.MiB, error)
}

// lister remembers which of a card's lists it may skip.
type lister struct{ last atomic.Pointer[fullListing] }

// list, if quick, leaves out the lists that were empty, unless the others fail to account for the total.
func (l *lister) list(card listSource, capacity size.MiB, quick bool) (found Listing, err error) {
	var (
		last    fullListing
		entries []nvml.ProcessInfo
		empty   listSet
	)
	if known := l.last.Load(); quick && known != nil {
		last = *known
	}
	read := func(which listSet) error {
		more, alsoEmpty, err := card.readLists(which)
		if err != nil {
			return err
		}
		entries, empty = append(entries, more...), empty|alsoEmpty
		found.Processes = merge(entries, capacity)
		found.After, err = card.total()
		return err
	}
	if found.Before, err = card.total(); err != nil {
		return found, err
	}
	if err := read(^last.empty); err != nil {
		return found, err
	}
	if last.empty != 0 {
		if rest, known := found.unlisted(); known && Near(rest, last.unlisted) {
			return found, nil
		}
		if err := read(last.empty); err != nil {
			return found, err
		}
	}
	rest, known := found.unlisted()
	// What came during the reading may belong to a list that had been read already.
	if !known || !Near(found.Before, found.After) {
		empty = 0
	}
	l.last.Store(&fullListing{empty &^ computeList, rest})
	return found, nil
}

// unlisted is the memory that none of the processes has. It is not known if any figure is in doubt.
func (l Listing) unlisted() (rest size.MiB, known bool) {
	rest, known = l.After, true
	for _, p := range l.Processes {
		rest, known = rest-p.Used, known && p.Known
	}
	return rest, known && rest >= 0
}

// merge gives each pid its largest believable figure: a process in two lists
// has the same memory in both.
func merge(entries []nvml.ProcessInfo, total size.MiB) []Process {
	byPID := make(map[uint32]Process, len(entries))
	for _, entry := range entries {
		// These name no process, and kill(2) would take them for process groups.
		if entry.Pid == 0 || entry.Pid > math.MaxInt32 {
			continue
		}
		process := byPID[entry.Pid]
		process.PID = int(entry.Pid)
		// NVML's "unknown" is MaxUint64, so it fails this test too.
		if used := size.FromBytes(entry.UsedGpuMemory); used <= total {
			process.Used, process.Known = max(process.Used, used), true
		}
		byPID[entry.Pid] = process
	}
	return slices.SortedFunc(maps.Values(byPID), func(a, b Process) int { return cmp.Compare(a.PID, b.PID) })
}
