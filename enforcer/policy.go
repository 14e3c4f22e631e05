package enforcer

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

// This file is the policy: who is stopped, and who is rerun. blame.go supplies
// the finding for the second. Both are pure, and read neither a clock nor a card.

// cardState is all that the policy knows of one card.
type cardState struct {
	uuid    string
	health  health
	claims  ledger.Claims
	tenants []tenantState
	// hasHost is true if the card's memory is the host's.
	hasHost bool
}

// tenantState is all that it knows of one tenant on that card.
type tenantState struct {
	*Tenant
	used size.MiB
	// overSince is the first of the samples in a row that showed it above limit + tolerance.
	overSince time.Time
	// confirmed is true if that is more than one sample.
	confirmed bool
	// stopping is true once its kill is ordered. reported is the same under `action = "report"`.
	stopping, reported bool
	// lingering is what its ended processes have left.
	lingering size.MiB
	// grewAt is when its use last rose.
	grewAt time.Time
	// limited is true under a hard limit.
	limited bool
	// health is that of its own list of processes.
	health health
}

func (t tenantState) excess() size.MiB { return max(0, t.used-t.Grant.Limit) }

// beyondShare also counts a borrower's loan.
func (t tenantState) beyondShare() size.MiB { return max(0, t.used-t.Grant.Share) }

// order tells one tenant why it is stopped.
type order struct {
	tenant *Tenant
	Notice
}

// stops decides who is stopped, at the time of the card's latest sample. It asks
// for a confirming sample when that one is all that speaks against a tenant.
func (c Config) stops(card cardState, now time.Time) (orders []order, confirm bool) {
	if card.health.err == nil {
		orders, confirm = c.stopsForExcess(card, now)
	}
	orders = append(orders, c.stopsForTrouble(card, now)...)
	for i, o := range orders {
		orders[i].Card, orders[i].Stopped = card.uuid, !c.ReportOnly && !c.spares(o.tenant)
	}
	return orders, confirm
}

// spares is true of a tenant that is only reported, while others are stopped.
func (c Config) spares(t *Tenant) bool { return t.Guest && c.ReportGuests && !c.ReportOnly }

// stopsForExcess never stops a tenant within its limit and the tolerance. It
// takes the worst first, and no more of them than it must. A guest is stopped
// only for memory that is booked for others, however long its excess lasts.
func (c Config) stopsForExcess(card cardState, now time.Time) (orders []order, confirm bool) {
	worstFirst := slices.SortedFunc(slices.Values(card.tenants), func(a, b tenantState) int {
		return cmp.Or(cmp.Compare(b.excess(), a.excess()), cmp.Compare(a.Task.Alloc, b.Task.Alloc))
	})
	// The memory of a tenant that is being stopped will soon be free, so no second one loses its grace for it.
	var freeSoon size.MiB
	for _, t := range worstFirst {
		if t.stopping || t.reported && !c.spares(t.Tenant) {
			freeSoon += t.beyondShare()
		}
	}
	for _, t := range worstFirst {
		takesBooked := card.claims.Room+freeSoon < 0 && card.claims.Booked > t.Grant.Share
		switch {
		case t.stopping || t.reported || t.excess() <= c.Tolerance:
			continue
		case !takesBooked && (t.Guest || now.Sub(t.overSince) < c.Grace):
			continue
		case !t.confirmed:
			confirm = true
		default:
			orders = append(orders, order{t.Tenant, Notice{Kind: Exceeded, Used: t.used, After: now.Sub(t.overSince)}})
		}
		if !c.spares(t.Tenant) {
			freeSoon += t.beyondShare()
		}
	}
	return append(orders, c.recalls(card, freeSoon)...), confirm
}

// recalls takes loans back when they reach into booked memory, from the borrower that grew last. A borrower has no tolerance there.
// One that has taken more than it was lent goes before any that has not, so that it cannot have those stopped.
func (c Config) recalls(card cardState, freeSoon size.MiB) (orders []order) {
	tookUnasked := func(t tenantState) size.MiB {
		return min(1, max(0, t.beyondShare()-card.claims.Loans[t.Task]-c.Tolerance))
	}
	latestFirst := slices.SortedFunc(slices.Values(card.tenants), func(a, b tenantState) int {
		return cmp.Or(cmp.Compare(tookUnasked(b), tookUnasked(a)), b.grewAt.Compare(a.grewAt), cmp.Compare(b.beyondShare(), a.beyondShare()), cmp.Compare(a.Task.Alloc, b.Task.Alloc))
	})
	for _, t := range card.tenants {
		freeSoon += max(0, t.used+t.lingering-t.Grant.Share) - t.beyondShare()
	}
	for _, t := range latestFirst {
		borrowing := t.Grant.Limit > t.Grant.Share && t.beyondShare() > 0 && t.excess() <= c.Tolerance && !t.stopping
		if borrowing && card.claims.Room+freeSoon < 0 && card.claims.Booked > t.Grant.Share {
			orders, freeSoon = append(orders, order{t.Tenant, Notice{Kind: Recalled, Used: t.used}}), freeSoon+t.beyondShare()
		}
	}
	return orders
}

// stopsForTrouble stops everyone on a broken card. On an unreadable one it stops
// only those that could harm a neighbour or the host unseen. Such a card admits no one, so
// a tenant that is alone on it stays alone. Guests are left to their own drivers.
func (c Config) stopsForTrouble(card cardState, now time.Time) (orders []order) {
	staying := slices.DeleteFunc(slices.Clone(card.tenants), func(t tenantState) bool { return t.stopping })
	for _, t := range staying {
		if t.Guest {
			continue
		}
		for _, h := range []health{card.health, t.health} {
			switch trouble, cause := h.problem(c, now); {
			case trouble == broken:
				orders = append(orders, order{t.Tenant, Notice{Kind: Faulty, Cause: cause}})
			case trouble == blind && (len(staying) > 1 || card.hasHost) && !t.limited:
				orders = append(orders, order{t.Tenant, Notice{Kind: Unreadable, Cause: cause}})
			}
		}
	}
	return orders
}

// Ending is all that the policy knows of an attempt whose processes are gone.
type Ending struct {
	// Stop is the watchdog's order, if it gave one.
	Stop    *Notice
	Finding Finding
	// Succeeded is true for exit code 0.
	Succeeded bool
	// RetriesLeft is how many of gpu.retries remain.
	RetriesLeft int
	// Cancelled is true if Nomad has asked for the task's end.
	Cancelled bool
	// Pinned is true if Nomad chose the card.
	Pinned bool
	// Yielded is true if it ended after it was told to make way.
	Yielded bool
	// LackedLoan is true if it may borrow, and failed of an out-of-memory error.
	LackedLoan bool
}

// Outcome is what becomes of a task when an attempt ends.
type Outcome int

// The outcomes.
const (
	// Ends with the attempt's own result.
	Ends Outcome = iota
	// EndsStopped ends with the reason for the watchdog's order.
	EndsStopped
	RerunAfterBurst
	RerunAfterCardTrouble
	// Resumes and ResumesLarger cost no retry. The second is for a borrower that its loan has failed.
	Resumes
	ResumesLarger
)

// Outcome decides who is rerun.
func (e Ending) Outcome() Outcome {
	mayRerun := e.RetriesLeft > 0 && !e.Cancelled
	switch recalled := e.Stop != nil && e.Stop.Kind == Recalled; {
	case e.Stop != nil && e.Stop.Kind == Exceeded:
		return EndsStopped
	case recalled && (e.Cancelled || e.Succeeded && !e.Yielded):
		return Ends
	case recalled:
		return ResumesLarger
	// It may have saved its work and exited cleanly.
	case e.Yielded && !e.Cancelled:
		return Resumes
	// Nobody pays for another's loan, not even with a retry.
	case e.Stop == nil && e.Finding.Victim && (mayRerun || e.Finding.Culprit.Borrowed && !e.Cancelled):
		return RerunAfterBurst
	case e.Stop == nil && e.LackedLoan && !e.Finding.Victim && !e.Cancelled:
		return ResumesLarger
	case e.Stop == nil:
		return Ends
	// A card's trouble does not undo a success.
	case e.Succeeded:
		return Ends
	// Only a pinned task's failure lets Nomad choose another card.
	case mayRerun && !e.Pinned:
		return RerunAfterCardTrouble
	default:
		return EndsStopped
	}
}
