package ledger

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// shrinkLimit is the most foreign memory that fractions make way for. A
// desktop takes less; anything more is a program that may well end.
const shrinkLimit = 2 * size.GiB

// Card is a card as the ledger sees it.
type Card struct {
	UUID, Pool string
	Usable     size.MiB
	// Closed cards are unhealthy or gone, and start nothing.
	Closed bool
	// Drained cards take no new task, but a victim that has its booking may rerun.
	Drained bool
	// Exclusive cards allow one CUDA context, and so one task.
	Exclusive bool
}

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
}

type card struct {
	Card
	Pressure
	observed bool
	reserved size.MiB

	holders []*entry
	booked  size.MiB
	// stalledSince is since when the card has been earmarked, by anyone, with no holder coming or leaving.
	stalledSince time.Time
	// earmarkedBy is the waiter that later ones must leave this card to.
	earmarkedBy *entry
}

func (c *card) working() bool { return !c.Closed && c.observed && !c.Unreadable }

func (c *card) open() bool { return c.working() && !c.Drained }

// taken reports whether a holder has the card to itself, whatever room there is.
// A whole card that shrank for a desktop stays whole when the desktop leaves.
func (c *card) taken() bool {
	return len(c.holders) > 0 && (c.Exclusive || c.holders[0].grant.Whole)
}

// spill is the part of some unbooked memory that the reserve does not absorb.
func (c *card) spill(outside size.MiB) size.MiB { return max(0, outside-c.reserved) }

func (c *card) room() size.MiB {
	return c.Usable - c.booked - c.Lingering - c.spill(c.Steady+c.Fresh+c.Excess)
}

// serves reports whether the request may use this card at all.
func (c *card) serves(r *Request) bool {
	if r.Cards != nil {
		return c.Usable > 0 && slices.Contains(r.Cards, c.UUID)
	}
	return c.Usable >= max(1, r.MinCard) && c.Pool == r.Pool
}

// demand is a request's size once the pool's default is filled in.
type demand struct {
	memory   size.MiB
	fraction float64
}

func (l *Ledger) demand(r *Request) demand {
	if r.Memory == 0 && r.Fraction == 0 {
		return demand{fraction: 1 / float64(max(1, l.pools[r.Pool].RunsPerCard))}
	}
	return demand{r.Memory, r.Fraction}
}

// of returns the demand as a part of the given amount.
func (d demand) of(amount size.MiB) size.MiB {
	if d.memory > 0 {
		return d.memory
	}
	return max(1, size.MiB(d.fraction*float64(amount)))
}

// share is what the demand comes to on this card. Fractions are taken of what
// a desktop leaves, so that four quarters still fit beside it.
func (c *card) share(d demand) size.MiB {
	nominal, desktop := d.of(c.Usable), c.spill(c.Steady)
	if desktop == 0 || c.Steady > shrinkLimit {
		return nominal
	}
	share, left := d.of(c.Usable-desktop), c.Usable-c.booked-desktop
	// If the desktop grew after the neighbours were sized, the last one in takes what is left.
	if nominal <= c.Usable-c.booked && left >= d.of(c.Usable-c.spill(shrinkLimit)) {
		return min(share, left)
	}
	return share
}

func (c *card) fits(d demand) bool { return c.share(d) <= c.room() && !c.taken() }

// fitsWhenEmpty reports whether waiting for the holders to leave would be enough.
func (c *card) fitsWhenEmpty(d demand) bool { return c.share(d) <= c.Usable-c.spill(c.Steady) }
