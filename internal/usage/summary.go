package usage

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// Summary takes runs one by one, and keeps only their sums. Unlike reports, summaries add up exactly.
// One travels from each node to `usage -cluster` as a gob, so the names of its fields, and of theirs, are a promise.
type Summary struct {
	From, Until time.Time
	By          string
	Groups      map[Group]*sum
	Total       sum
	Tasks       map[taskName]*habit
	// CardIndexes has the cards that the driver has now, by UUID.
	CardIndexes map[string]int

	// Namespace is the only one that counts, or empty for all.
	Namespace string
	// Shortened is true if the window was cut to the node's retention.
	Shortened bool
	// Incomplete is true if the node has lost runs.
	Incomplete bool
	// NoAdvice is true if there were too many tasks to keep each one's habit.
	NoAdvice bool

	// most bounds Groups and Tasks, unless it is 0.
	most int
	// end is Until, or zero for a window that ends now. That one counts all, even after the clock was set back.
	end     time.Time
	tallies map[string]*tally
	// cards and key are reused for each run.
	cards []CardUse
	key   encoder
}

// NewSummary has no runs yet.
func NewSummary(q Query) *Summary {
	s := &Summary{By: q.By, Groups: map[Group]*sum{}, Tasks: map[taskName]*habit{}, CardIndexes: map[string]int{}, tallies: map[string]*tally{}, end: q.Until}
	s.From, s.Until = q.Window(time.Now().Round(0))
	return s
}

// addAll prefers what is in memory to the file. A run that only the file has as going on gets the outcome gone.
func (s *Summary) addAll(f file, inMemory func() map[Key]Record, gone Outcome) error {
	asked := time.Now()
	newer := inMemory()
	err := f.each(s.From, func(stored *Record) {
		if r, found := newer[stored.Key]; found && r.replaces(stored) {
			return
		}
		delete(newer, stored.Key)
		if stored.Outcome == Running && stored.Until.Before(asked) {
			stored.Outcome = gone
		}
		s.add(stored)
	})
	for _, r := range newer {
		s.add(&r)
	}
	s.foldTallies()
	return err
}

// part is what a run had inside the window.
type part struct{ booked, used, waited, held float64 }

func (s *Summary) counts(r *Record) bool {
	return r.Outcome < Withdrawn && (s.Namespace == "" || r.Namespace == s.Namespace) &&
		!r.Until.Before(s.From) && (s.end.IsZero() || r.Key.started().Before(s.end) && s.From.Before(s.end))
}

// inside is how much of a span lies in the window, from 0 to 1.
func (s *Summary) inside(span *Span) float64 {
	from, until := span.From, span.Until
	if from.Before(s.From) {
		from = s.From
	}
	if !s.end.IsZero() {
		until = earlier(until, s.end)
	}
	switch {
	case !until.After(from):
		return 0
	case from.Equal(span.From) && until.Equal(span.Until):
		return 1
	}
	return until.Sub(from).Seconds() / span.Until.Sub(span.From).Seconds()
}

func (s *Summary) add(r *Record) {
	if !s.counts(r) || s.overflows(len(s.Groups)) {
		return
	}
	var p part
	s.cards = s.cards[:0]
	for i := range r.Spans {
		span := &r.Spans[i]
		inside := s.inside(span)
		if inside == 0 {
			continue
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
	run, t := sumOf(r, p), s.tallyOf(r)
	if r.Share > 0 {
		h := habitOf(r, p)
		t.habit.add(&h)
	}
	s.Total.add(&run)
	if s.By != "card" || len(s.cards) == 0 {
		t.row.add(&run)
		return
	}
	for _, c := range s.cards {
		run.Booked, run.Used = c.Booked, c.Used
		entry(s.Groups, Group{Card: c.UUID}).add(&run)
	}
}

// maxTallies bounds the memory that the tallies take.
const maxTallies = 100_000

// tally has the runs of one task and owner, on their way to Groups and Tasks.
// It saves each run a second lookup, and lookups are the slowest part of a summary.
type tally struct {
	row   sum
	habit habit
	names Group
}

func (s *Summary) tallyOf(r *Record) *tally {
	s.key = s.key[:0]
	for _, name := range [...]string{r.Namespace, r.Job, r.Task, r.Owner} {
		s.key.text(name)
	}
	t := s.tallies[string(s.key)]
	if t == nil {
		if len(s.tallies) == maxTallies {
			s.foldTallies()
		}
		t = &tally{names: Group{Namespace: r.Namespace, Job: r.Job, Task: r.Task, Owner: r.Owner}}
		s.tallies[string(s.key)] = t
	}
	return t
}

func (s *Summary) foldTallies() {
	for _, t := range s.tallies {
		if t.row != (sum{}) {
			entry(s.Groups, t.names.by(s.By)).add(&t.row)
		}
		if s.NoAdvice = s.overflows(len(s.Tasks)); !s.NoAdvice && t.habit.Share > 0 {
			entry(s.Tasks, taskName{t.names.Namespace, t.names.Job, t.names.Task}).add(&t.habit)
		}
	}
	clear(s.tallies)
}

func (s *Summary) overflows(entries int) bool { return s.most > 0 && entries > s.most }

func entry[K comparable, V any](m map[K]*V, key K) *V {
	v := m[key]
	if v == nil {
		v = new(V)
		m[key] = v
	}
	return v
}

// by keeps the names that a grouping tells apart.
func (g Group) by(grouping string) Group {
	switch grouping {
	case "job":
		return Group{Namespace: g.Namespace, Job: g.Job}
	case "task":
		return Group{Namespace: g.Namespace, Job: g.Job, Task: g.Task}
	case "owner":
		return Group{Namespace: g.Namespace, Owner: g.Owner}
	case "namespace":
		return Group{Namespace: g.Namespace}
	}
	return Group{}
}

// Merge adds the summary of one node of a cluster.
func (s *Summary) Merge(node string, more *Summary) {
	s.Total.add(&more.Total)
	s.NoAdvice = s.NoAdvice || more.NoAdvice
	for group, sum := range more.Groups {
		if s.By == "node" || group.Card != "" {
			group.Node = node
		}
		entry(s.Groups, group).add(sum)
	}
	for name, h := range more.Tasks {
		entry(s.Tasks, name).add(h)
	}
	maps.Copy(s.CardIndexes, more.CardIndexes)
}

// Report has the figures, and the advice that they bear out.
func (s *Summary) Report() Report {
	r := Report{From: s.From, Until: s.Until, By: s.By, Rows: make([]Row, 0, len(s.Groups)), Total: s.Total.figures(), Notes: []string{}}
	if s.NoAdvice {
		s.Tasks, r.Notes = nil, append(r.Notes, "There is no advice, as a node has too many distinct tasks in this window. Give a shorter one.")
	}
	r.Advice, r.Idle = advise(s.Tasks), idlers(s.Tasks)
	for group, sum := range s.Groups {
		row := Row{Group: group, Figures: sum.figures()}
		if index, present := s.CardIndexes[group.Card]; present {
			row.CardIndex = new(index)
		}
		r.Rows = append(r.Rows, row)
	}
	slices.SortFunc(r.Rows, func(a, b Row) int { return a.after(a.Booked, b.Group, b.Booked) })
	return r
}

// after orders groups by a figure, the largest first, and then by name.
func (g Group) after(figure float64, other Group, otherFigure float64) int {
	if figure != otherFigure {
		return cmp.Compare(otherFigure, figure)
	}
	return slices.Compare(
		[]string{g.Namespace, g.Job, g.Task, g.Owner, g.Node, g.Card},
		[]string{other.Namespace, other.Job, other.Task, other.Owner, other.Node, other.Card})
}
