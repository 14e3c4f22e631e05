package enforcer

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	// longestLinger is how long memory that nobody was seen to leave may still
	// be a dead process's. Cards have been measured at 0.5 to 1.5 s.
	longestLinger = 2 * time.Second
	// forgetLingerAfter ends the claim of a process that was seen to leave memory behind.
	forgetLingerAfter = 30 * time.Second
	// crumb is too little to be the rest of a process's memory. Kept as a claim, it would pass
	// from each process that ends to the next, and keep a card's last share empty.
	crumb size.MiB = 256
)

// tally says whose each MiB of a card is.
type tally struct {
	at   time.Time
	used size.MiB
	// live and lingering are by tenant; nil lingers for foreign processes.
	live, lingering map[*Tenant]size.MiB
	foreign         []Foreign
	unowned         size.MiB
	// steady and fresh split foreign and unowned memory, as in ledger.Pressure.
	steady, fresh size.MiB
}

func (t tally) of(tenant *Tenant) size.MiB { return t.live[tenant] + t.lingering[tenant] }

// settling reports whether memory is expected to come free by itself.
func (t tally) settling() bool { return len(t.lingering) > 0 || t.fresh >= jitter }

// books turns snapshots into tallies. It reads no clock and does no I/O.
type books struct {
	// counted are the processes in the last tally. Ghosts were listed but had ended.
	counted, ghosts map[int]process
	remains         []remains
	unowned         []level
}

// remains is memory that an ended process may still have on the card.
type remains struct {
	tenant *Tenant
	amount size.MiB
	since  time.Time
}

type level struct {
	at     time.Time
	amount size.MiB
}

func (b *books) settle(snap snapshot) tally {
	t := tally{at: snap.at, live: map[*Tenant]size.MiB{}, lingering: map[*Tenant]size.MiB{}}
	counted, ghosts := map[int]process{}, map[int]process{}
	var owned size.MiB
	for _, p := range snap.processes {
		switch {
		case b.isGhost(p):
			ghosts[p.PID] = p
			continue
		case !p.Known || p.Used > max(snap.used[0], snap.used[1]):
			// A figure that cannot be true leaves the memory unowned, and nobody blamed.
			p.Used = 0
		case p.tenant == nil:
			t.foreign, t.steady = append(t.foreign, Foreign{p.PID, p.name, p.Used}), t.steady+p.Used
		default:
			t.live[p.tenant] += p.Used
		}
		counted[p.PID], owned = p, owned+p.Used
	}
	for pid, was := range b.counted {
		if now, stays := counted[pid]; !stays || now.started != was.started {
			b.remains = append(b.remains, remains{was.tenant, was.Used, snap.at})
		}
	}
	b.counted, b.ghosts = counted, ghosts

	// If the total moved during the read, the lists may match either end. Blame goes by the
	// lower, which invents no unowned memory, and admission by the higher, which hides none.
	low, high := snap.bounds()
	exact := low == high && low >= owned
	high = max(high, owned)
	explained := owned + b.linger(&t, high-owned)
	t.used = max(low, explained)
	t.unowned = t.used - explained
	if exact {
		b.noteUnowned(level{snap.at, t.unowned})
	}
	settled := min(b.settledUnowned(), high-explained)
	t.steady, t.fresh = t.steady+settled, high-explained-settled
	return t
}

// isGhost reports whether an entry outlived its process. The pid may since
// have gone to another process, even a task's.
func (b *books) isGhost(p process) bool {
	if p.started == "" {
		return true
	}
	if ghost, was := b.ghosts[p.PID]; was && ghost.Used == p.Used {
		// The very same process, back in its cgroup, was only missed.
		return ghost.started != p.started || ghost.tenant != nil || p.tenant == nil
	}
	before, seen := b.counted[p.PID]
	if before.started == p.started {
		return before.tenant != nil && p.tenant == nil // on its way out of the cgroup
	}
	return seen && before.Used == p.Used
}

// linger shares out what is newly nobody's among the processes that ended,
// and returns the sum. The latest come first, as the earliest are freed first.
func (b *books) linger(t *tally, nobodys size.MiB) (sum size.MiB) {
	if len(b.unowned) > 0 {
		nobodys = max(0, nobodys-b.unowned[len(b.unowned)-1].amount)
	}
	for i, r := range slices.Backward(b.remains) {
		least := max(1, min(r.amount, crumb))
		if r.amount = min(r.amount, nobodys-sum); r.amount < least || t.at.Sub(r.since) > forgetLingerAfter {
			b.remains = slices.Delete(b.remains, i, i+1)
			continue
		}
		b.remains[i] = r
		t.lingering[r.tenant] += r.amount
		sum += r.amount
	}
	return sum
}

func (b *books) noteUnowned(now level) {
	b.unowned = append(b.unowned, now)
	for len(b.unowned) > 1 && now.at.Sub(b.unowned[1].at) >= longestLinger {
		b.unowned = b.unowned[1:]
	}
}

// settledUnowned is the unowned memory that has been there for longestLinger.
func (b *books) settledUnowned() (least size.MiB) {
	for i, l := range b.unowned {
		if i == 0 || l.amount < least {
			least = l.amount
		}
	}
	return least
}
