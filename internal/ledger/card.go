package ledger

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// shrinkLimit is the most foreign memory that fractions make way for. A
// desktop takes less; anything more is a program that may well end.
const shrinkLimit = 2 * size.GiB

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
}

type card struct {
	model.Card
	Pressure
	observed     bool
	watchedSince time.Time
	reserved     size.MiB

	holders []*entry
	booked  size.MiB
	// sleepers have their home here, asleep or not.
	sleepers []*entry
	excess   map[model.Task]size.MiB
	// unusedLoans is what borrowers have been lent beyond their excess.
	unusedLoans size.MiB
	outlook     outlook
	// stalledSince is since when the card has been earmarked, by anyone, with no holder coming or leaving.
	stalledSince time.Time
	// earmarkedBy is the waiter that later ones must leave this card to.
	earmarkedBy *entry
}

func (c *card) working() bool { return c.Problem == "" && c.observed && !c.Unreadable }

func (c *card) open() bool { return c.working() && !c.Drained }

// taken reports whether a holder has the card to itself, whatever room there is.
// A whole card that shrank for a desktop stays whole when the desktop leaves.
func (c *card) taken() bool {
	return len(c.holders) > 0 && (c.Exclusive || c.holders[0].grant.Whole)
}

// spill is the part of some unbooked memory that the reserve does not absorb.
func (c *card) spill(outside size.MiB) size.MiB { return max(0, outside-c.reserved) }

func (c *card) room() size.MiB { return c.roomBeside(c.unusedLoans) }

// roomBeside is the room that the last reading leaves, if this much more is promised outside the shares.
func (c *card) roomBeside(promised size.MiB) size.MiB {
	return c.Usable - c.booked - c.Lingering - c.spill(c.Steady+c.Fresh+c.Excess+promised)
}

// serves reports whether the request may use this card at all.
func (c *card) serves(r *Request) bool {
	if r.Cards != nil {
		return c.Usable > 0 && (slices.Contains(r.Cards, c.UUID) || slices.Contains(r.Spares, c.UUID))
	}
	return c.Usable >= max(1, r.MinCard) && c.Pool.Name == r.Pool
}

// demand is a request's size once the pool's default is filled in.
type demand struct {
	memory   size.MiB
	fraction float64
	// least is what a victim had, and 0 for any other task.
	least size.MiB
}

func (l *Ledger) demand(e *entry) demand {
	d := demand{e.Request.Memory, e.Request.Fraction, e.had}
	if d.memory == 0 && d.fraction == 0 {
		d.fraction = 1 / float64(max(1, l.pools[e.Request.Pool].RunsPerCard))
	}
	return d
}

// of returns the demand as a part of the given amount.
func (d demand) of(amount size.MiB) size.MiB {
	if d.memory > 0 {
		return d.memory
	}
	return max(1, size.MiB(d.fraction*float64(amount)))
}

// share is what the demand comes to on this card.
func (c *card) share(d demand) size.MiB { return max(d.least, c.shrunk(d)) }

// shrunk takes fractions of what a desktop leaves, so that four quarters still fit beside it.
func (c *card) shrunk(d demand) size.MiB {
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

// drift is the memory outside the shares that a rerun overlooks. It waits for a neighbour's excess to go.
func (c *card) drift() size.MiB {
	if c.Excess > 0 {
		return 0
	}
	return min(Drift, c.spill(c.Steady))
}

// needs is how much room the demand must find.
func (c *card) needs(d demand) size.MiB {
	return max(c.shrunk(d), d.least-c.drift())
}

func (c *card) fits(d demand) bool { return c.needs(d) <= c.room() && !c.taken() }

// fitsBeside reports whether the demand would fit if only this much stayed booked.
func (c *card) fitsBeside(d demand, booked size.MiB) bool {
	return c.needs(d) <= c.Usable-booked-c.spill(c.Steady) && (booked == 0 || !c.taken())
}

// fitsWhenEmpty reports whether waiting for the holders to leave would be enough.
func (c *card) fitsWhenEmpty(d demand) bool { return c.fitsBeside(d, 0) }
