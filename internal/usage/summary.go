package usage

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// summary takes runs one by one, and keeps only their sums.
type summary struct {
	from, until time.Time
	by          string
	groups      map[Group]*sum
	total       sum
	tasks       map[taskName]*habit
	// cards is reused for each run.
	cards []CardUse
}

// summarize prefers what is in memory to the file. A run that only the file has as going on gets the outcome gone.
func summarize(q Query, f file, inMemory func() map[Key]Record, gone Outcome) (Report, error) {
	if err := q.Check(); err != nil {
		return Report{}, err
	}
	asked := time.Now()
	newer := inMemory()
	now := time.Now().Round(0)
	s := summary{from: now.Add(-q.Since), until: now, by: q.By, groups: map[Group]*sum{}, tasks: map[taskName]*habit{}}
	err := f.each(func(stored *Record) {
		if r, found := newer[stored.Key]; found && r.replaces(stored) {
			return
		}
		delete(newer, stored.Key)
		if stored.Outcome == Running && stored.Until.Before(asked) {
			stored.Outcome = gone
		}
		s.add(stored)
	})
	if err != nil {
		return Report{}, err
	}
	for _, r := range newer {
		s.add(&r)
	}
	return s.report(), nil
}

// part is what a run had inside the window.
type part struct{ booked, used, waited, held float64 }

func (s *summary) add(r *Record) {
	if r.Outcome >= Withdrawn || r.Until.Before(s.from) {
		return
	}
	var p part
	s.cards = s.cards[:0]
	for i := range r.Spans {
		span, inside := &r.Spans[i], 1.0
		if !span.Until.After(s.from) {
			continue
		} else if span.From.Before(s.from) {
			inside = span.Until.Sub(s.from).Seconds() / span.Until.Sub(span.From).Seconds()
		}
		p.waited += span.Waited.Seconds() * inside
		p.held += span.Held.Seconds() * inside
		for _, use := range span.Cards {
			s.cards = addUse(s.cards, use, inside)
		}
	}
	for _, c := range s.cards {
		p.booked, p.used = p.booked+c.Booked, p.used+c.Used
	}
	s.total.add(r, p)
	entry(s.tasks, taskName{r.Namespace, r.Job, r.Task}).add(r, p)
	if s.by != "card" || len(s.cards) == 0 {
		entry(s.groups, s.groupOf(r)).add(r, p)
		return
	}
	for _, c := range s.cards {
		p.booked, p.used = c.Booked, c.Used
		entry(s.groups, Group{Card: c.UUID}).add(r, p)
	}
}

func entry[K comparable, V any](m map[K]*V, key K) *V {
	v := m[key]
	if v == nil {
		v = new(V)
		m[key] = v
	}
	return v
}

func (s *summary) groupOf(r *Record) Group {
	switch s.by {
	case "job":
		return Group{Namespace: r.Namespace, Job: r.Job}
	case "task":
		return Group{Namespace: r.Namespace, Job: r.Job, Task: r.Task}
	case "owner":
		return Group{Namespace: r.Namespace, Owner: r.Owner}
	case "namespace":
		return Group{Namespace: r.Namespace}
	}
	return Group{}
}

func (s *summary) report() Report {
	r := Report{From: s.from, Until: s.until, By: s.by, Rows: make([]Row, 0, len(s.groups)), Total: s.total.figures(), Advice: advise(s.tasks), Idle: idlers(s.tasks), Notes: []string{}}
	for group, sum := range s.groups {
		r.Rows = append(r.Rows, Row{Group: group, Figures: sum.figures()})
	}
	slices.SortFunc(r.Rows, func(a, b Row) int { return cmp.Or(cmp.Compare(b.Booked, a.Booked), a.compare(b.Group)) })
	return r
}

func (g Group) compare(other Group) int {
	return slices.Compare([]string{g.Namespace, g.Job, g.Task, g.Owner, g.Card}, []string{other.Namespace, other.Job, other.Task, other.Owner, other.Card})
}

// sum is Figures in the making.
type sum struct {
	part
	need
	yields   int
	outcomes [len(Outcomes)]int
	// busy is the time that the runs were busy, of the time watched for it.
	busy, watched float64
}

func (s *sum) add(r *Record, p part) {
	s.booked, s.used, s.waited, s.yields = s.booked+p.booked, s.used+p.used, s.waited+p.waited, s.yields+r.Yields
	s.outcomes[r.Outcome]++
	s.need.add(r)
	if r.Busy != nil {
		s.busy, s.watched = s.busy+p.held*float64(*r.Busy)/100, s.watched+p.held
	}
}

func (s *sum) figures() Figures {
	f := Figures{Booked: s.booked, Waited: s.waited, Yields: s.yields, Outcomes: map[string]int{}}
	for outcome, runs := range s.outcomes {
		if f.Runs += runs; runs > 0 {
			f.Outcomes[Outcomes[outcome]] = runs
		}
	}
	if s.measured {
		f.Used, f.Peak = new(s.used), new(s.peak)
	}
	if s.known() {
		f.Enough = new(s.enough)
	}
	if s.watched > 0 {
		f.Busy = new(int(math.Round(100 * s.busy / s.watched)))
	}
	return f
}

const (
	// headroom is for framework caps, which keep more back for the CUDA context than it takes.
	headroom size.MiB = 512
	// shareStep keeps advice to round figures.
	shareStep size.MiB = 256
)

// need is what some runs show of the share that they take.
type need struct {
	measured bool
	// tooLittle is the most that a run had when it ran short, which says only that it needs more.
	peak, enough, tooLittle size.MiB
}

func (n *need) add(r *Record) {
	var peak size.MiB
	if r.Peak != nil {
		peak, n.peak, n.measured = *r.Peak, max(n.peak, *r.Peak), true
	}
	if r.Outcome == ShareExceeded || r.Outcome == OutOfMemory {
		n.tooLittle = max(n.tooLittle, peak, r.Share)
	} else if r.Peak != nil {
		enough := (peak + peak/10 + headroom).RoundUp(shareStep)
		if peak <= r.Share {
			enough = min(enough, r.Share) // it did do
		}
		n.enough = max(n.enough, enough)
	}
}

func (n *need) known() bool { return n.enough > n.tooLittle }
