package enforcer

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// lookBack allows for notebook runners, which print an error long after it happened.
	lookBack = 20 * time.Second
	// lookAhead allows for the sample that first shows the burst.
	lookAhead = time.Second
	// oneTraceback is how long a size holds for later texts: a traceback gives it once, and the error several times.
	oneTraceback = time.Second
	// printDelay is how much sooner a sample may see a death than the relay sees the last words.
	printDelay = 250 * time.Millisecond
)

// Culprit is who took the most of the memory that a victim lacked. With neither
// Share nor PID, it was memory that no process owns.
type Culprit struct {
	Card string `json:"card"`
	// Task and Share are those of a tenant.
	Task  model.Task `json:"task"`
	Share size.MiB   `json:"share_mib"`
	// PID and Name are those of a foreign process.
	PID  int      `json:"pid"`
	Name string   `json:"name"`
	Used size.MiB `json:"used_mib"`
	// Overbooked is true for a guest that kept to its share, for which the card had no room.
	Overbooked bool `json:"overbooked,omitempty"`
	// Borrowed is true for a tenant that kept within its limit, but not its share.
	Borrowed bool `json:"borrowed,omitempty"`
}

func (c Culprit) excess() size.MiB { return c.Used - c.Share }

// culprit finds the largest use outside any share, other than this tenant's. A foreign
// process counts only for what it has taken since before, when the tenant's share was sized around it.
func (t breakdown) culprit(victim *Tenant, before []Foreign) Culprit {
	worst := Culprit{Used: t.unowned + t.lingering[nil]}
	most := worst.Used
	consider := func(c Culprit) {
		taken := c.excess()
		if i := slices.IndexFunc(before, func(f Foreign) bool { return f.PID == c.PID }); i >= 0 {
			taken -= before[i].Used
		}
		if taken > most {
			worst, most = c, taken
		}
	}
	for _, other := range t.neighbours(victim) {
		consider(Culprit{Task: other.Task, Used: t.of(other), Share: other.Grant.Share, Borrowed: t.of(other) <= other.Grant.Limit})
	}
	for _, f := range t.foreign {
		consider(Culprit{PID: f.PID, Name: f.Name, Used: f.Used})
	}
	return worst
}

// overbooker is the largest guest, if what the neighbours use within their
// shares is more than there is room for. Only guests are booked without room.
func (t breakdown) overbooker(neighbours []*Tenant, room size.MiB) (c Culprit, found bool) {
	for _, other := range neighbours {
		if room -= min(t.of(other), other.Grant.Share); other.Guest && t.of(other) > c.Used {
			c = Culprit{Task: other.Task, Used: t.of(other), Share: other.Grant.Share, Overbooked: true}
		}
	}
	return c, room < 0 && c.Overbooked
}

// judge is a pure function of an attempt's samples and errors. It was a victim
// if a neighbour caused any error, unless a later one was plainly its own.
func (h history) judge(share size.MiB, errors []oomtext.Sighting, settled bool) (f Finding, tooEarly bool) {
	var blamed, sized oomtext.Sighting
	for _, e := range errors {
		if sized.Source == oomtext.Refusal && e.Source == oomtext.Text && e.At.Sub(sized.At) < lookBack {
			continue // the refusal's own text
		} else if e.Asked > 0 {
			sized = e
		} else if e.At.Sub(sized.At) < oneTraceback {
			e.Asked = sized.Asked
		}
		found := h.blame(share, e, settled)
		switch {
		case found.cause == neighbour:
			blamed, f.Offenders = e, union(f.Offenders, found.offenders)
			if !f.Victim || found.culprit.weight() > f.Culprit.weight() {
				f.Victim, f.Culprit = true, found.culprit
			}
		case found.cause == notYetKnown:
			tooEarly = true
		case found.cause == nobody:
			f.Unwatched = f.Unwatched || !h.covers(e.At)
		// The same size again is a summary of the same error, whatever the task holds by now.
		case e.Asked == 0 || e.Asked != blamed.Asked || e.Source == oomtext.Refusal:
			f, tooEarly = Finding{}, false
		}
		f.Held = found.held
	}
	return f, tooEarly
}

type cause int

const (
	// nobody took its memory, as far as the samples show.
	nobody cause = iota
	// itself: it was over its share, or asked for more than that.
	itself
	neighbour
	notYetKnown
)

type blame struct {
	cause     cause
	culprit   Culprit
	offenders []model.Task
	held      size.MiB
}

// blame finds the cause of one error. Unowned memory that came as the attempt
// died may be its own, allocated since the last sample; that is known only once
// its own would have gone, which settled says.
func (h history) blame(share size.MiB, e oomtext.Sighting, settled bool) blame {
	var (
		named, doubted *period
		offenders      []model.Task
		surelyOthers   size.MiB
		held           size.MiB
		overAtTheError bool
	)
	for i := range h {
		p := &h[i]
		if p.from.After(e.At.Add(lookAhead)) {
			break
		}
		overAtTheError = p.over || overAtTheError && p.from.After(e.At)
		// The lower of before and after, as PyTorch empties its cache before it gives up.
		if p.alive && (p.own < held || held == 0 || !p.from.After(e.At)) {
			held = p.own
		}
		if i == 0 || p.alive || p.from.Before(e.At.Add(-printDelay)) {
			surelyOthers = p.unowned
		}
		switch {
		case p.shortage == nil || p.over || p.until.Before(e.At.Add(-lookBack)):
		case p.left+max(0, p.unowned-surelyOthers) >= share:
			doubted = p
		default:
			offenders = union(offenders, p.shortage.offenders)
			if named == nil || p.shortage.culprit.weight() > named.shortage.culprit.weight() {
				named = p
			}
		}
	}
	switch {
	case overAtTheError || e.Source == oomtext.Refusal || e.Source == oomtext.Text && e.Asked > 0 && held+e.Asked > share:
		return blame{cause: itself, held: held}
	case named != nil:
		return blame{neighbour, named.shortage.culprit, offenders, held}
	case doubted == nil || h[len(h)-1].shortage == nil:
		return blame{cause: nobody, held: held}
	case settled:
		return blame{neighbour, doubted.shortage.culprit, doubted.shortage.offenders, held}
	default:
		return blame{cause: notYetKnown}
	}
}

func union(tasks, more []model.Task) []model.Task {
	for _, t := range more {
		if !slices.Contains(tasks, t) {
			tasks = append(tasks, t)
		}
	}
	return tasks
}

// weight prefers a culprit seen at work to the memory that it left behind.
func (c Culprit) weight() size.MiB {
	switch {
	case c.Overbooked:
		return c.Used
	case c.PID != 0 || c.Share != 0:
		return 2 * c.excess()
	default:
		return c.excess() / 2
	}
}
