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
	// room is what the host leaves of its reserve, for the tenants' RAM.
	reserve, room size.MiB
	// beyond is what it has outside its reserve. This rests on the limiters' figures, so it may only keep waiters out.
	beyond size.MiB
}

// takeOutHost rewrites the snapshot's totals. The caller holds s.sampling.
func (s *sampler) takeOutHost(snap *snapshot) hostShare {
	if snap.hostReserve == 0 {
		return hostShare{}
	}
	var counted size.MiB
	s.mu.Lock()
	for _, on := range s.tenants {
		counted += max(0, on.counted-on.used)
	}
	s.mu.Unlock()
	return takeOut(snap, &s.hostUse, snap.ram, counted)
}

// takeOut is given the tenants' RAM, and what their limiters count beyond the card's figures.
func takeOut(snap *snapshot, history *levels, ram, counted size.MiB) hostShare {
	share := hostShare{reserve: snap.hostReserve}
	var onCard size.MiB
	for _, p := range snap.processes {
		if p.started != "" {
			onCard, share.NoFigure = onCard+p.Used, share.NoFigure || !p.Known
		}
	}
	low, high := snap.bounds()
	others := max(0, low+share.reserve-onCard)
	ram = min(ram, others)
	others -= ram
	// A host always uses something, so at 0 the kernel's figure has yet to catch up.
	if low == high && others > 0 {
		history.note(level{snap.at, others})
	}
	// The reserve absorbs only what has stayed. Newer memory may be an ended process's, and the next task must wait for that.
	absorbed := min(others, share.reserve, history.settled())
	for i, used := range snap.used {
		// The kernel's figure can trail the card's, which must not make a process's figure look impossible.
		snap.used[i] = max(onCard, used+share.reserve-absorbed-ram)
	}
	share.Host, share.Absorbed = max(0, others-counted), absorbed+ram
	share.room, share.beyond = min(share.reserve-absorbed, model.TasksRAM(share.reserve)), max(0, share.Host-absorbed)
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

// readRAM sums the RAM of the tenants that can tell.
func (s *sampler) readRAM() (ram size.MiB) {
	for _, on := range s.present() {
		if on.RAM != nil {
			ram += on.RAM()
		}
	}
	return ram
}

// standInList is for a card with no list of its own. It has each process of each tenant, with no figure.
func (s *sampler) standInList() (listed []gpu.Process) {
	owners, _ := s.owners()
	for _, pid := range slices.Sorted(maps.Keys(owners)) {
		listed = append(listed, gpu.Process{PID: pid})
	}
	return listed
}
