package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Obstacle is a kind of hold, and so what a waiter waits for.
type Obstacle int

// The obstacles. Their numbers are in tasks' records.
const (
	none Obstacle = -1
	// Closed: too few of its cards are healthy and undrained.
	Closed Obstacle = 0
	// Foreign is the memory of programs outside Nomad.
	Foreign Obstacle = 1
	// Excluded: it fits only beside a task that it ran out of memory.
	Excluded Obstacle = 2
	// Behind: it fits, but only on cards that earlier waiters have earmarked.
	Behind Obstacle = 3
	// Settling is memory that is about to be free.
	Settling Obstacle = 4
	// Full is the shares of running tasks.
	Full Obstacle = 5
	// BehindWaiters: the shares are those of allocations that are waiting too.
	BehindWaiters Obstacle = 6
	// OwnerLimit: its owner would pass max_per_owner.
	OwnerLimit Obstacle = 7
	// Yielders is the memory of tasks that are making way.
	Yielders Obstacle = 8
	// KeptShare is a share that is kept for a task's rerun, restart or replacement.
	KeptShare Obstacle = 9
	// Sleepers: with it on the card, a sleeping service could not wake.
	Sleepers Obstacle = 10
	// Excess is what running tasks use beyond their shares, such as loans.
	Excess Obstacle = 11
	// Reservation is a Reserved claim. It holds only against loans, spare tasks, shares that the ledger chooses and, if it is a Guest's, other devices.
	Reservation Obstacle = 12
)

// firmestFirst orders the obstacles of one card. A waiter is told of the first that alone, or with those before it, keeps it out.
var firmestFirst = [...]Obstacle{Closed, Foreign, Sleepers, Full, KeptShare, Reservation, Excess, Yielders, Settling, Excluded, Behind, none}

func (o Obstacle) softness() int { return slices.Index(firmestFirst[:], o) }

// hold is memory on a card that a waiter cannot simply have. givesWay says to whom it does.
type hold struct {
	// entry is whose it is, and nil for memory that is no tenant's.
	*entry
	kind Obstacle
	size size.MiB
	// outside is true of memory that no share covers, of which the card's reserve absorbs some.
	outside bool
}

// isShare is true of a share that is not on its way out.
func (h *hold) isShare() bool { return h.kind == Full || h.kind == KeptShare }

// Hold is a hold as others see it.
type Hold struct {
	// ID, Task, State and Since are those of its claim, and zero for memory that is no tenant's.
	ID    string
	Task  model.Task
	State State
	Since time.Time
	Card  string
	Kind  Obstacle
	Size  size.MiB
}

// IsTenants is true of a share whose task runs or is about to.
func (h Hold) IsTenants() bool { return h.Kind != Sleepers && h.State != Kept && h.State != Reserved }

func (c *card) show(h hold) Hold {
	if h.entry == nil {
		return Hold{Card: c.UUID, Kind: h.kind, Size: h.size}
	}
	if !h.outside && h.booking.Share > 0 {
		h.size = h.booking.Share // a share that fills the card holds more than it is
	}
	return Hold{h.ID, h.Task, h.State, h.Since, c.UUID, h.kind, h.size}
}

// survey works out each card's holds anew.
func (l *Ledger) survey() {
	for _, c := range l.cards {
		c.holds, c.homes = append(c.holds[:0], hold{kind: Foreign, size: c.Steady, outside: true}), c.homes[:0]
		c.forGood = 0
		settling := c.Fresh + c.Excess
		for _, e := range c.holders {
			share, excess := hold{e, Full, c.fills(e.booking), false}, hold{e, Excess, c.yieldsFor(e, l.now), true}
			switch {
			case e.State == Reserved:
				share.kind = Reservation
			case e.State == Kept || e.waits():
				share.kind = KeptShare
			case e.yielding():
				share.kind, excess.kind = Yielders, Yielders
			case e.Lifespan == Stays && !e.Preemptible && !e.Sleeps:
				c.forGood += share.size
			}
			if c.holds = append(c.holds, share); excess.size > 0 {
				c.holds = append(c.holds, excess)
			}
			settling += c.beyondShare(e) - c.excess[e.Task] - excess.size
		}
		c.holds = append(c.holds, hold{kind: Settling, size: c.Lingering}, hold{kind: Settling, size: max(0, settling), outside: true})
	}
	l.findHomes()
}

// fills is how much of the card a booking holds. A whole card that shrank for a desktop stays whole when the desktop leaves.
func (c *card) fills(g Grant) size.MiB {
	if g.Whole || c.Exclusive {
		return max(g.Share, c.Usable)
	}
	return g.Share
}

// ram is the RAM that goes with a share.
func (h *hold) ram() size.MiB {
	if h.entry == nil || h.outside {
		return 0
	}
	return h.Request.RAM
}

// room is what the card would have left if only these holds stayed.
func (c *card) room(stays func(*hold) bool) size.MiB { return c.roomFor(0, stays) }

// roomFor is room, for a newcomer that brings this much RAM.
func (c *card) roomFor(ram size.MiB, stays func(*hold) bool) size.MiB {
	var inside, outside size.MiB
	for i := range c.holds {
		switch h := &c.holds[i]; {
		case !stays(h):
		case h.outside:
			outside += h.size
		default:
			inside, ram = inside+h.size, ram+h.ram()
		}
	}
	return c.Usable - inside - c.spill(outside) - c.overflow(ram)
}

// roomBeside is room, beside foreign memory and the shares of these tenants.
func (c *card) roomBeside(stays func(*entry) bool) size.MiB {
	return c.room(func(h *hold) bool { return h.kind == Foreign || h.isShare() && stays(h.entry) })
}

func anyTenant(*entry) bool     { return true }
func neverSleeps(e *entry) bool { return !e.Sleeps }

// home is a sleeper's hold on a card where it could wake.
type home struct {
	hold
	// leaves is the most that a further task may have of the card. slack counts the other cards that the sleeper could wake on.
	leaves size.MiB
	slack  int
}

// binds reports whether e must leave the sleeper its room. Any other task gives way to a wake, or the wake waits for it.
func (e *entry) binds(sleeper *entry) bool {
	return !e.Sleeps && !e.Preemptible && e.rank() <= sleeper.rank()
}

// findHomes gives each service that has run the roomiest cards on which it could wake, so that sleepers share as few cards as they can.
func (l *Ledger) findHomes() {
	for _, s := range l.sleepers {
		if s.booking.Share > 0 {
			l.findHome(s, s.booking)
		} else if s.Grant.Share > 0 {
			l.findHome(s, s.Grant)
		}
	}
}

func (l *Ledger) findHome(s *entry, had Grant) {
	stays := func(e *entry) bool { return !e.Sleeps && (!e.Preemptible || e.rank() > s.rank()) }
	cards := make([]*card, 0, 16)
	for _, c := range l.cards {
		if c.open() && c.serves(&s.Request) && c.roomBeside(stays)-c.overflow(s.Request.RAM) >= had.Share {
			cards = append(cards, c)
		}
	}
	slack := len(cards) - len(had.Cards)
	if slack < 0 {
		// It can wake nowhere now. Its last cards stay its own, for when the tasks that do not bind have gone.
		cards, stays = cards[:0], func(e *entry) bool { return e.binds(s) }
		for _, uuid := range had.Cards {
			cards = append(cards, l.card(uuid))
		}
	}
	// A task that needs each of these cards is the likeliest to fit beside it on the roomiest.
	slices.SortStableFunc(cards, func(a, b *card) int { return cmp.Compare(b.roomBeside(stays), a.roomBeside(stays)) })
	for _, c := range cards[:len(had.Cards)] {
		needs := c.fills(Grant{Share: had.Share}) + c.overflow(s.Request.RAM)
		c.homes = append(c.homes, home{hold{entry: s, kind: Sleepers, size: needs}, c.roomBeside(stays) - needs, slack})
	}
}

// Holds lists the shares on a card, oldest first, and then the services that sleep there.
func (l *Ledger) Holds(uuid string) (holds []Hold) {
	c := l.card(uuid)
	l.survey()
	for _, h := range c.holds {
		if h.entry != nil && !h.outside {
			holds = append(holds, c.show(h))
		}
	}
	for _, h := range c.homes {
		if h.booking.Cards == nil && !h.isKept() {
			holds = append(holds, c.show(h.hold))
		}
	}
	return holds
}
