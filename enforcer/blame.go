package enforcer

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// lookBack allows for notebook runners, which print an error long after it happened.
	lookBack = 20 * time.Second
	// lookAhead allows for the sample that first shows the burst.
	lookAhead = time.Second
	// printDelay is how much sooner a sample may see a death than the relay sees the last words.
	printDelay = 250 * time.Millisecond
	// longestHistory is 25 s of samples that all differ; a steady card needs one entry.
	longestHistory = 512
)

// Culprit is who took the most of the memory that a victim lacked. With neither
// Share nor PID, it was memory that no process owns.
type Culprit struct {
	Card string
	// Task and Share are those of a tenant.
	Task  control.Task
	Share size.MiB
	// PID and Name are those of a foreign process.
	PID  int
	Name string
	Used size.MiB
}

func (c Culprit) excess() size.MiB { return c.Used - c.Share }

// culprit finds the largest use outside any share, other than this tenant's.
func (t tally) culprit(victim *Tenant) Culprit {
	worst := Culprit{Used: t.unowned + t.lingering[nil]}
	consider := func(c Culprit) {
		if c.excess() > worst.excess() {
			worst = c
		}
	}
	for _, owners := range []map[*Tenant]size.MiB{t.live, t.lingering} {
		for other := range owners {
			if other != victim && other != nil {
				consider(Culprit{Task: other.Task, Used: t.of(other), Share: other.Grant.Share})
			}
		}
	}
	for _, f := range t.foreign {
		consider(Culprit{PID: f.PID, Name: f.Name, Used: f.Used})
	}
	return worst
}

// spell is a run of samples that say the same about one tenant.
type spell struct {
	from, until time.Time
	// left is what others' use left of the card.
	left, unowned size.MiB
	// alive: it had a process on the card. over: above share + tolerance.
	alive, over bool
	culprit     Culprit
}

type history []spell

func (h history) with(share size.MiB, s spell) history {
	if len(h) > 0 {
		last := &h[len(h)-1]
		squeezed := s.left < share
		alike := squeezed == (last.left < share) && s.alive == last.alive && s.over == last.over &&
			max(s.unowned-last.unowned, last.unowned-s.unowned) < jitter &&
			(!squeezed || s.culprit == last.culprit)
		if alike {
			last.until, last.left = s.until, min(last.left, s.left)
			return h
		}
	}
	if len(h) == longestHistory {
		h = slices.Delete(h, 0, 1)
	}
	return append(h, s)
}

type finding int

const (
	itself finding = iota
	neighbour
	tooEarly
)

// blame is a pure function of an attempt's samples. Unowned memory that came
// as the attempt died may be its own, allocated since the last sample; that is
// known only once its own would have gone, which settled says.
func (h history) blame(share size.MiB, errorAt time.Time, settled bool) (Culprit, finding) {
	var (
		named, doubted *spell
		surelyOthers   size.MiB
		overAtTheError bool
	)
	for i := range h {
		s := &h[i]
		if s.from.After(errorAt.Add(lookAhead)) {
			break
		}
		overAtTheError = s.over || overAtTheError && s.from.After(errorAt)
		if i == 0 || s.alive || s.from.Before(errorAt.Add(-printDelay)) {
			surelyOthers = s.unowned
		}
		switch {
		case s.left >= share || s.over || s.until.Before(errorAt.Add(-lookBack)):
		case s.left+max(0, s.unowned-surelyOthers) >= share:
			doubted = s
		case named == nil || s.culprit.weight() > named.culprit.weight():
			named = s
		}
	}
	switch {
	case overAtTheError:
		return Culprit{}, itself
	case named != nil:
		return named.culprit, neighbour
	case doubted == nil || h[len(h)-1].left >= share:
		return Culprit{}, itself
	case settled:
		return doubted.culprit, neighbour
	default:
		return Culprit{}, tooEarly
	}
}

// weight prefers a culprit seen at work to the memory that it left behind.
func (c Culprit) weight() size.MiB {
	if c.PID != 0 || c.Share != 0 {
		return 2 * c.excess()
	}
	return c.excess() / 2
}
