package enforcer

import (
	"bytes"
	"fmt"
	"os"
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
	if snap.used[0], err = s.cards.Used(s.uuid); err != nil {
		return snap, err
	}
	listed, err := s.cards.Processes(s.uuid)
	if err != nil {
		return snap, err
	}
	if snap.used[1], err = s.cards.Used(s.uuid); err != nil {
		return snap, err
	}

	// Membership comes from the cgroups' side. On v1, /proc/<pid>/cgroup forgets
	// a process whose first thread has exited, while the others run on.
	owners := map[int]*Tenant{}
	for _, on := range s.present() {
		pids, err := on.Pids()
		if err != nil {
			return snap, fmt.Errorf("listing a task's processes: %w", err)
		}
		for _, pid := range pids {
			owners[pid] = on.Tenant
		}
	}
	for _, entry := range listed {
		p := process{Process: entry, tenant: owners[entry.PID]}
		var zombie bool
		if p.name, p.started, zombie = identify(entry.PID); zombie && p.tenant == nil {
			p.started = ""
		}
		snap.processes = append(snap.processes, p)
	}
	return snap, nil
}

// identify returns nothing for a process that is gone.
func identify(pid int) (name, started string, zombie bool) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The name is in brackets, and may itself hold brackets and spaces.
	open, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	fields := bytes.Fields(stat[end+1:])
	const stateField, startField = 0, 19
	if open < 0 || len(fields) <= startField {
		return "", "", false
	}
	return string(stat[open+1 : end]), string(fields[startField]), string(fields[stateField]) == "Z"
}
