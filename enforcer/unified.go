package enforcer

import (
	"maps"
	"slices"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// On a card with unified memory the total is all that the host uses. This file takes out of it what the host's
// reserve and the tenants' booked RAM cover. The rest is as on any card: what the host has beyond its reserve is unowned memory.

// hostShare is the host's part of one sample.
type hostShare struct {
	HostUse
	// room is what the host leaves of its reserve.
	reserve, room size.MiB
	// beyond is what it has outside its reserve. This rests on the limiters' figures, so it may only keep waiters out.
	beyond size.MiB
}

// hostPart remembers enough to tell the host's memory from what ended processes have left.
type hostPart struct {
	listed map[int]size.MiB
	// left is what the processes had that have just ended.
	left []level
	// absorbed is how much of the reserve is known to be the host's own.
	absorbed size.MiB
}

// takeOutHost rewrites the snapshot's totals. The caller holds s.sampling.
func (s *sampler) takeOutHost(snap *snapshot) hostShare {
	if snap.hostReserve == 0 {
		return hostShare{}
	}
	var ram, counted size.MiB
	s.mu.Lock()
	for _, on := range s.tenants {
		ram, counted = ram+on.ram, counted+max(0, on.counted-on.used)
	}
	s.mu.Unlock()
	return s.host.takeOut(snap, ram, counted)
}

// takeOut is given the tenants' RAM, and what their limiters count beyond the card's figures.
func (h *hostPart) takeOut(snap *snapshot, ram, counted size.MiB) hostShare {
	share := hostShare{reserve: snap.hostReserve}
	listed, onCard, left := map[int]size.MiB{}, size.MiB(0), size.MiB(0)
	for _, p := range snap.processes {
		if p.started != "" {
			listed[p.PID], onCard, share.NoFigure = p.Used, onCard+p.Used, share.NoFigure || !p.Known
		}
	}
	h.left = slices.DeleteFunc(h.left, func(l level) bool { return snap.at.Sub(l.at) >= model.LongestLinger })
	for pid, had := range h.listed {
		if _, stays := listed[pid]; !stays {
			h.left = append(h.left, level{snap.at, had})
		}
	}
	for _, l := range h.left {
		left += l.amount
	}

	low, high := snap.bounds()
	others := max(0, low+share.reserve-onCard)
	ram = min(ram, others)
	others -= ram
	// The reserve does not absorb what may be an ended process's, or the next task would start in the host's room.
	absorbed := min(others, share.reserve, max(h.absorbed, others-left))
	if h.listed = listed; absorbed > h.absorbed || low == high && left == 0 {
		h.absorbed = absorbed
	}
	for i, used := range snap.used {
		// The kernel's figure can trail the card's, which must not make a process's figure look impossible.
		snap.used[i] = max(onCard, used+share.reserve-absorbed-ram)
	}
	share.Host, share.Absorbed = max(0, others-counted), absorbed+ram
	share.room, share.beyond = share.reserve-absorbed, max(0, share.Host-absorbed)
	return share
}

// doubted is the host's memory that has been presumed to be that of tenants with no figure, though their limiters deny it.
func (t breakdown) doubted() size.MiB {
	beyond := t.host.beyond - t.unowned
	for _, amount := range t.lingering {
		beyond -= amount
	}
	return max(0, beyond)
}

// readRAM asks each tenant that can tell.
func (s *sampler) readRAM() {
	for _, on := range s.present() {
		if on.RAM != nil {
			ram := on.RAM()
			s.mu.Lock()
			on.ram = ram
			s.mu.Unlock()
		}
	}
}

// standInList is for a card with no list of its own. It has each process of each tenant, with no figure.
func (s *sampler) standInList() (listed []gpu.Process) {
	owners, _ := s.owners()
	for _, pid := range slices.Sorted(maps.Keys(owners)) {
		listed = append(listed, gpu.Process{PID: pid})
	}
	return listed
}
