package enforcer

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
)

// This file is the part of the policy that says who yields to a waiter. Only a task that asked for it ever does.

// idleAfter keeps the gap between two requests of one client from counting as idleness.
const idleAfter = time.Second

// offer is a holder that may be asked to yield.
type offer struct {
	*ledger.Holder
	cause ledger.Cause
	// givesShare is false for a borrower whose share is guaranteed: its going helps only against its loan.
	givesShare bool
}

func preempts(waiter, holder *ledger.Ticket) bool {
	return holder.Preemptible && holder.Priority < waiter.Priority
}

func (c Config) offerOf(h *ledger.Holder, waiter *ledger.Ticket, now time.Time) (offer, bool) {
	switch preempted := preempts(waiter, h.Ticket); {
	// A service that could push the waiter out again would take turns with it for ever.
	case h.Sleeps && !h.IdleSince.IsZero() && now.Sub(h.IdleSince) >= idleAfter && (waiter.Sleeps || !preempts(h.Ticket, waiter)):
		return offer{h, ledger.Idle, true}, true
	case h.Borrows && h.Excess > c.Tolerance:
		return offer{h, ledger.Loan, preempted}, true
	case preempted:
		return offer{h, ledger.Priority, true}, true
	case h.Sleeps && waiter.Sleeps && !h.TurnEnds.IsZero() && !now.Before(h.TurnEnds):
		return offer{h, ledger.Turn, true}, true
	}
	return offer{}, false
}

// sooner orders offers: idle services, longest idle first; the largest loans; the lowest priority, youngest first; busy services.
func sooner(a, b offer) int {
	if a.cause != b.cause {
		return cmp.Compare(a.cause, b.cause)
	}
	switch a.cause {
	case ledger.Idle:
		return a.IdleSince.Compare(b.IdleSince)
	case ledger.Loan:
		return cmp.Compare(b.Excess, a.Excess)
	case ledger.Priority:
		return cmp.Or(cmp.Compare(a.Priority, b.Priority), b.Since.Compare(a.Since))
	default:
		return a.TurnEnds.Compare(b.TurnEnds)
	}
}

func meets(lack ledger.Lack, offers []offer) bool {
	for _, o := range offers {
		lack.Used -= o.Share + o.Excess
		if o.givesShare {
			lack.Booked -= o.Share
		}
		if o.givesShare && o.Fixed {
			lack.Fixed -= o.Share
		}
	}
	return lack.Met()
}

// WhoYields is a ledger.Policy. It picks no more holders than it takes, and none unless that lets the waiter start.
func (c Config) WhoYields(waiter *ledger.Ticket, lack ledger.Lack, holders []ledger.Holder, now time.Time) (yields []ledger.Yield) {
	offers := make([]offer, 0, 16)
	for i := range holders {
		if o, may := c.offerOf(&holders[i], waiter, now); may {
			offers = append(offers, o)
		}
	}
	if !meets(lack, offers) {
		return nil
	}
	slices.SortStableFunc(offers, sooner)
	// Spare each, from the last to be asked to the first, if the rest are enough.
	for i := len(offers) - 1; i >= 0; i-- {
		if rest := slices.Concat(offers[:i], offers[i+1:]); meets(lack, rest) {
			offers = rest
		}
	}
	for _, o := range offers {
		yields = append(yields, ledger.Yield{ID: o.ID, Cause: o.cause})
	}
	return yields
}
