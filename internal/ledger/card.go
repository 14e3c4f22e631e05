package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Drift is how much a desktop can grow without being blamed for an
// out-of-memory error, and without keeping a rerun from the share that it had.
const Drift size.MiB = 128

// Pressure is the memory on a card that no share accounts for.
type Pressure struct {
	// Unreadable cards admit no one: their room is unknown.
	Unreadable bool
	// Steady is foreign processes' memory, and unowned memory that has stayed.
	Steady size.MiB
	// Fresh is unowned memory so new that it may be about to go.
	Fresh size.MiB
	// Excess is what holders use beyond their shares.
	Excess size.MiB
	// Lingering is what ended tasks have not yet given back.
	Lingering size.MiB
	// HostRoom is what the host's programs leave of its reserve, on a card with unified memory. The tenants' RAM has that first.
	HostRoom size.MiB
}

type card struct {
	model.Card
	Pressure
	reserved, used size.MiB
	// excess is the part of Pressure.Excess that the watchdog lets stand, by task.
	excess       map[model.Task]size.MiB
	watchedSince time.Time
	// grewAt is when Steady last rose by more than Drift above steadyLow.
	grewAt    time.Time
	steadyLow size.MiB
	// steps are those rises, of the last trendOver.
	steps []step

	holders []*entry
	holds   []hold
	homes   []home
	// forGood is the shares of the services that yield to nobody. It spares a long queue the sums for a card that they fill.
	forGood size.MiB
	// changedAt is when a holder last came or left. stalledSince is the same while the card is earmarked, but for services that sleep.
	changedAt, stalledSince time.Time
	// earmarkedBy is the waiter that later ones must leave this card to.
	earmarkedBy *entry
}

// Observe records the latest reading of a card: all that is used, and the excess that each task may go on using.
func (l *Ledger) Observe(uuid string, p Pressure, used size.MiB, excess map[model.Task]size.MiB, now time.Time) {
	l.Trace("Observe", uuid, p, used, excess, now)
	c := l.card(uuid)
	if c.watchedSince.IsZero() || p.Steady < c.steadyLow {
		c.steadyLow = p.Steady
	} else if p.Steady > c.steadyLow+Drift {
		c.steps = append(slices.DeleteFunc(c.steps, func(s step) bool { return now.Sub(s.at) > trendOver }), step{now, p.Steady - c.steadyLow})
		c.steadyLow, c.grewAt = p.Steady, now
	}
	c.Pressure, c.used, c.excess, c.watchedSince = p, used, excess, cmp.Or(c.watchedSince, now)
}

type step struct {
	at time.Time
	by size.MiB
}

// trend is what foreign memory will grow by in the next trendOver, if it goes on. One step, however large, is no trend.
func (c *card) trend() size.MiB {
	var sum, largest size.MiB
	for _, s := range c.steps {
		sum, largest = sum+s.by, max(largest, s.by)
	}
	return sum - largest
}

func (c *card) working() bool { return c.Problem == "" && !c.watchedSince.IsZero() && !c.Unreadable }

func (c *card) open() bool { return c.working() && !c.Drained }

// serves reports whether the request may use this card at all.
func (c *card) serves(r *Request) bool {
	if r.Count > 1 && c.IsInstance() {
		return false // CUDA shows a process that has an instance no other device
	}
	if r.Pinned != nil {
		return slices.Contains(r.Pinned, c.UUID)
	}
	if r.Cards != nil {
		return c.Usable > 0 && (slices.Contains(r.Cards, c.UUID) || slices.Contains(r.StandIns, c.UUID))
	}
	return c.Usable >= max(1, r.MinCard) && c.Pool.Name == r.Pool
}

// spill is the part of some unbooked memory that the reserve does not absorb.
func (c *card) spill(outside size.MiB) size.MiB { return max(0, outside-c.reserved) }

// overflow is the part of some tenants' RAM that comes out of the card.
func (c *card) overflow(ram size.MiB) size.MiB {
	if !c.Unified {
		return 0
	}
	return max(0, ram-c.HostRoom)
}

// Sizes lists the usable memory of each card that the request may use, open or not, largest first.
func (l *Ledger) Sizes(r Request) (sizes []size.MiB) {
	for _, c := range l.cards {
		if c.serves(&r) {
			sizes = append(sizes, c.Usable)
		}
	}
	slices.Sort(sizes)
	slices.Reverse(sizes)
	return sizes
}

// Claims is what the bookings on a card mean for a task that is over its share.
type Claims struct {
	Booked size.MiB
	// Room is negative when memory that is booked is not really there. A loan counts only once it is used.
	Room size.MiB
	// Open is what a new task could get now.
	Open size.MiB
	// Lendable is what could be lent, once ended processes' memory is free.
	Lendable size.MiB
	// Loans are those that have been granted, by task.
	Loans map[model.Task]size.MiB
}

// Claims describes one card.
func (l *Ledger) Claims(uuid string) Claims { return l.card(uuid).claims() }

func (c *card) claims() Claims {
	var claims Claims
	var reserved, unusedLoans, ram size.MiB
	for _, h := range c.holders {
		if h.State == Reserved {
			reserved += h.booking.Share
			continue
		}
		ram += h.Request.RAM
		claims.Booked, unusedLoans = claims.Booked+h.booking.Share, unusedLoans+c.beyondShare(h)-c.excess[h.Task]
		if loan := h.loans[c].size; loan > 0 {
			if claims.Loans == nil {
				claims.Loans = map[model.Task]size.MiB{}
			}
			claims.Loans[h.Task] = loan
		}
	}
	left, outside := c.Usable-claims.Booked-c.overflow(ram), c.Steady+c.Fresh+c.Excess
	claims.Room, claims.Open = left-c.Lingering-c.spill(outside), max(0, left-c.Lingering-c.spill(outside+unusedLoans))
	// The reserve is not lent, as it absorbs what holders use within the tolerance.
	claims.Lendable = left - reserved - c.Excess - unusedLoans - c.spill(c.Steady)
	return claims
}
