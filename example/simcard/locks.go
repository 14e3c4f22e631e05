package simcard

import (
	"fmt"
	"math"
	"slices"

	"golang.org/x/sys/unix"
)

// The record locks on the state file, as c/state.h lays them out.
const (
	locksPerCard = 2 * maxSlots
	clientLocks  = maxCards*locksPerCard + maxTargets
)

// NVMLClients returns the pids of the processes that have NVML initialised.
func (n *Node) NVMLClients() ([]int, error) { return n.lockers(clientLocks, math.MaxInt32) }

// users returns the pids of the processes that have a context on the card.
func (c *Card) users() ([]int, error) {
	first := int64(c.entry) * locksPerCard
	return c.node.lockers(first, first+locksPerCard)
}

// lockers returns, in order, the pids that hold a lock from start up to end.
func (n *Node) lockers(start, end int64) ([]int, error) {
	if start >= end {
		return nil, nil
	}
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: start, Len: end - start}
	// Unlike F_GETLK, this also reports the caller's own locks.
	if err := unix.FcntlFlock(n.file.Fd(), unix.F_OFD_GETLK, &lock); err != nil {
		return nil, fmt.Errorf("reading the locks on %s: %w", n.file.Name(), err)
	}
	if lock.Type == unix.F_UNLCK {
		return nil, nil
	}
	// The kernel names just one lock, and not always the first.
	before, err := n.lockers(start, lock.Start)
	if err != nil {
		return nil, err
	}
	after, err := n.lockers(lock.Start+lock.Len, end)
	pids := slices.Concat(before, after, []int{int(lock.Pid)})
	slices.Sort(pids)
	return slices.Compact(pids), err
}
