package enforcer

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/size"
)

// snapshot is one look at a card.
type snapshot struct {
	at time.Time
	// used is the card's total before and after its lists were read.
	used      [2]size.MiB
	processes []process
	// unlisted tenants have processes that could not be told from others.
	unlisted map[*Tenant]error
	// hostReserve is 0 unless the card's memory is the host's.
	hostReserve size.MiB
	// ram is what the tenants have in that case.
	ram size.MiB
}

// bounds are the least and the most that the total was. They are equal unless it really moved.
func (s snapshot) bounds() (low, high size.MiB) {
	low, high = min(s.used[0], s.used[1]), max(s.used[0], s.used[1])
	if high-low < jitter {
		return low, low
	}
	return low, high
}

type process struct {
	gpu.Process
	// tenant is nil for a process in no tenant's cgroup.
	tenant *Tenant
	name   string
	// started tells a pid's users apart, and is "" for a process that has ended.
	started string
}

func (s *sampler) read() (snap snapshot, err error) {
	snap.at = time.Now()
	// Every list is read once in listEvery, since one change can hide another from the total.
	quick := snap.at.Sub(s.fullyListedAt) < listEvery
	if !quick {
		s.fullyListedAt = snap.at
	}
	// Only the goroutine that samples writes s.last.
	if s.last.host.reserve > 0 {
		snap.ram = s.readRAM()
	}
	listing, err := s.cards.List(s.uuid, quick)
	if err != nil {
		return snap, err
	}
	listed := listing.Processes
	snap.used, snap.hostReserve = [2]size.MiB{listing.Before, listing.After}, listing.HostReserve
	if snap.ram > 0 {
		// RAM that came or went meanwhile may not be in the total, and must not make the host's use seem smaller.
		snap.ram = min(snap.ram, s.readRAM())
	}
	if listing.Unlisted {
		listed = s.standInList()
	}

	if s.knowsOwners(listed, snap.at) {
		snap.processes = s.identified.processes
		return snap, nil
	}
	owners, unlisted := s.owners()
	if slices.ContainsFunc(listed, func(p gpu.Process) bool { return owners[p.PID] == nil && !s.attribution.knows(p.PID) }) {
		s.Stranger()
		owners, unlisted = s.owners()
	}
	snap.unlisted = unlisted
	for _, entry := range listed {
		id := s.Identify(entry.PID)
		p := process{Process: entry, tenant: owners[entry.PID], name: id.Name, started: id.Started}
		if id.Zombie && p.tenant == nil {
			p.started = ""
		}
		snap.processes = append(snap.processes, p)
	}
	s.identified = snap
	return snap, nil
}

// knowsOwners reports whether the last look at /proc and the cgroups still serves. It does only while the list is
// the same, and each process is a tenant's that is within its share. So no stop rests on an old look, or waits for a new one.
func (s *sampler) knowsOwners(listed []gpu.Process, now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.identified
	return now.Sub(last.at) < identifyEvery && len(last.unlisted) == 0 && slices.EqualFunc(listed, last.processes, func(entry gpu.Process, p process) bool {
		on := s.tenants[p.tenant]
		return entry == p.Process && on != nil && on.used <= on.Grant.Share
	})
}

// owners goes by the cgroups' side. On v1, /proc/<pid>/cgroup forgets a process
// whose first thread has exited, while the others run on.
func (s *sampler) owners() (owners map[int]*Tenant, unlisted map[*Tenant]error) {
	owners, unlisted = map[int]*Tenant{}, map[*Tenant]error{}
	for _, on := range s.present() {
		pids, err := on.Pids()
		if err != nil {
			// Its processes count as foreign, and its neighbours are watched as ever.
			unlisted[on.Tenant] = fmt.Errorf("listing the task's processes: %w", err)
		}
		for _, pid := range pids {
			owners[pid] = on.Tenant
		}
	}
	return owners, unlisted
}

// Identity is who has a pid. It is empty for a process that is gone.
type Identity struct {
	// Started tells apart the processes that have had one pid.
	Name, Started string
	Zombie        bool
}

// Identify reads /proc.
func Identify(pid int) Identity {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The name is in brackets, and may itself hold brackets and spaces.
	open, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	fields := bytes.Fields(stat[end+1:])
	const stateField, startField = 0, 19
	if open < 0 || len(fields) <= startField {
		return Identity{}
	}
	return Identity{string(stat[open+1 : end]), string(fields[startField]), string(fields[stateField]) == "Z"}
}
