package enforcer

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// forgetLingerAfter is how long memory is put on the ended process that was seen to leave it.
	forgetLingerAfter = 30 * time.Second
	// leastLingering is the least that counts as left by an ended process. Less is likely the
	// card's own overhead, which would be put on each process that ends, and keep a share empty.
	leastLingering size.MiB = 256
)

// breakdown says whose each MiB of a card is.
type breakdown struct {
	at   time.Time
	used size.MiB
	// exact is true if the total stood still while the lists were read, and covers all that they show.
	exact bool
	// inUse and lingering are by tenant. What foreign processes left lingers under nil.
	inUse, lingering map[*Tenant]size.MiB
	foreign          []Foreign
	unowned          size.MiB
	// unknown has the tenants that lack a figure for a process on the card. It is true if they have a figure for none.
	unknown map[*Tenant]bool
	// presumed is the most that is taken to be a tenant's, where NVML gives no figure for it.
	presumed map[*Tenant]size.MiB
	// steady and fresh split foreign and unowned memory, as in ledger.Pressure.
	steady, fresh size.MiB
	host          hostShare
}

func (t breakdown) of(tenant *Tenant) size.MiB { return t.inUse[tenant] + t.lingering[tenant] }

// settling reports whether memory is expected to come free by itself.
func (t breakdown) settling() bool { return len(t.lingering) > 0 || t.fresh >= jitter }

// attribution turns snapshots into breakdowns. It reads no clock and does no I/O.
type attribution struct {
	// counted are the processes in the last breakdown. stale ones were listed, but had ended.
	counted, stale map[int]process
	leftover       []leftover
	unowned        levels
}

// leftover is memory that an ended process may still have on the card.
type leftover struct {
	tenant *Tenant
	amount size.MiB
	since  time.Time
}

type level struct {
	at     time.Time
	amount size.MiB
}

func (b *attribution) attribute(snap snapshot) breakdown {
	t := breakdown{at: snap.at, inUse: map[*Tenant]size.MiB{}, lingering: map[*Tenant]size.MiB{}, presumed: map[*Tenant]size.MiB{}}
	counted, stale := map[int]process{}, map[int]process{}
	var owned size.MiB
	for _, p := range snap.processes {
		switch {
		case b.outlivedItsProcess(p):
			stale[p.PID] = p
			continue
		case !p.Known || p.Used > max(snap.used[0], snap.used[1]):
			// Nobody is stopped for a figure that cannot be true.
			p.Used = 0
			if p.tenant != nil {
				t.presumed[p.tenant] = 0
			}
		case p.tenant == nil:
			t.foreign, t.steady = append(t.foreign, Foreign{p.PID, p.name, p.Used}), t.steady+p.Used
		default:
			t.inUse[p.tenant] += p.Used
		}
		counted[p.PID], owned = p, owned+p.Used
	}
	t.unknown = map[*Tenant]bool{}
	for tenant := range t.presumed {
		_, known := t.inUse[tenant]
		t.unknown[tenant] = !known
	}
	for pid, was := range b.counted {
		if now, stays := counted[pid]; !stays || now.started != was.started {
			b.leftover = append(b.leftover, leftover{was.tenant, was.Used, snap.at})
		}
	}
	b.counted, b.stale = counted, stale

	// If the total moved during the read, the lists may match either end. Blame goes by the
	// lower, which invents no unowned memory, and admission by the higher, which hides none.
	low, high := snap.bounds()
	t.exact = low == high && low >= owned
	high = max(high, owned)
	explained := owned + b.linger(&t, high-owned)
	t.used = max(low, explained)
	explained += b.presume(&t, t.used-explained)
	t.unowned = t.used - explained
	if t.exact {
		b.unowned.note(level{snap.at, t.unowned})
	}
	settled := min(b.unowned.settled(), high-explained)
	t.steady, t.fresh = t.steady+settled, high-explained-settled
	return t
}

// knows reports whether the pid was in the last snapshot.
func (b *attribution) knows(pid int) bool {
	_, counted := b.counted[pid]
	_, stale := b.stale[pid]
	return counted || stale
}

// outlivedItsProcess is true of a list entry whose process has ended. The pid may since
// have gone to another process, even a task's.
func (b *attribution) outlivedItsProcess(p process) bool {
	if p.started == "" {
		return true
	}
	if entry, was := b.stale[p.PID]; was && entry.Used == p.Used {
		// The very same process, back in its cgroup, was only missed.
		return entry.started != p.started || entry.tenant != nil || p.tenant == nil
	}
	before, seen := b.counted[p.PID]
	if before.started == p.started {
		return before.tenant != nil && p.tenant == nil // on its way out of the cgroup
	}
	return seen && before.Used == p.Used
}

// linger shares out what is newly nobody's among the processes that ended,
// and returns the sum. The latest come first, as the earliest are freed first.
func (b *attribution) linger(t *breakdown, nobodys size.MiB) (sum size.MiB) {
	nobodys = b.growth(nobodys)
	for i, r := range slices.Backward(b.leftover) {
		least := max(1, min(r.amount, leastLingering))
		if r.amount = min(r.amount, nobodys-sum); r.amount < least || t.at.Sub(r.since) > forgetLingerAfter {
			b.leftover = slices.Delete(b.leftover, i, i+1)
			continue
		}
		b.leftover[i] = r
		t.lingering[r.tenant] += r.amount
		sum += r.amount
	}
	return sum
}

// growth is how much of the memory that has no owner is new since the last exact sample.
func (b *attribution) growth(nobodys size.MiB) size.MiB {
	if len(b.unowned) == 0 {
		return nobodys
	}
	return max(0, nobodys-b.unowned[len(b.unowned)-1].amount)
}

// presume takes new memory with no owner for that of the tenants that have no
// figure, up to their shares, and returns the sum. It is booked already, and
// must not count against the card's room a second time.
func (b *attribution) presume(t *breakdown, nobodys size.MiB) size.MiB {
	var shares size.MiB
	grown := b.growth(nobodys)
	for tenant := range t.presumed {
		unused := max(0, tenant.Grant.Share-t.inUse[tenant])
		t.presumed[tenant], shares = min(unused, grown), shares+unused
	}
	if grown >= shares+jitter {
		// Someone is over, and the others may be using nothing.
		clear(t.presumed)
	}
	return min(grown, shares)
}

// levels are the readings of an amount over the last model.LongestLinger.
type levels []level

func (ls *levels) note(now level) {
	*ls = append(*ls, now)
	for len(*ls) > 1 && now.at.Sub((*ls)[1].at) >= model.LongestLinger {
		*ls = (*ls)[1:]
	}
}

// settled is the amount that has been there all that time.
func (ls *levels) settled() (least size.MiB) {
	for i, l := range *ls {
		if i == 0 || l.amount < least {
			least = l.amount
		}
	}
	return least
}
