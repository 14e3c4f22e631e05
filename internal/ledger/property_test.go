package ledger

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"pgregory.net/rapid"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func init() {
	// A -rapid.seed on the command line is parsed later, and wins.
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "300")
}

// mirror keeps its own record, from the admissions alone.
type mirror struct {
	*node
	asked     map[string]Request
	rerunning map[string]Grant
	arrivals  int
}

func (m *mirror) anyCard(t *rapid.T) *model.Card {
	return &m.list[rapid.IntRange(0, len(m.list)-1).Draw(t, "card")]
}

func (m *mirror) arrive(t *rapid.T) {
	c := m.anyCard(t)
	r := Request{Pool: c.Pool.Name, Count: 1}
	switch rapid.IntRange(0, 4).Draw(t, "kind") {
	case 0:
		r.Fraction = rapid.SampledFrom([]float64{0.1, 0.25, 1.0 / 3, 0.5, 1}).Draw(t, "fraction")
	case 1:
		r.Memory = size.MiB(rapid.Int64Range(1, int64(c.Usable)).Draw(t, "memory"))
	case 2:
		r.Cards, r.Memory = []string{c.UUID}, size.MiB(rapid.Int64Range(1, int64(c.Usable/size.GiB)).Draw(t, "gib"))*size.GiB
	case 3:
		// Two `device` blocks.
		r = Request{Count: 2, Cards: []string{"A", "B"}, Memory: size.MiB(rapid.Int64Range(1, 23).Draw(t, "gib")) * size.GiB}
	}
	if sizes := m.Sizes(r); r.Cards == nil && len(sizes) > 1 && sizes[1] >= r.Memory {
		r.Count = rapid.IntRange(1, 2).Draw(t, "count")
	}
	m.arrivals++
	id := fmt.Sprint(m.arrivals)
	m.asked[id] = r
	m.add(Claim{ID: id, Task: model.Task{Name: id}, Request: r})
}

func (m *mirror) leave(id string) {
	delete(m.asked, id)
	delete(m.rerunning, id)
	delete(m.running, id)
	m.end(id, 0)
}

func pick[V any](t *rapid.T, from map[string]V) string {
	if len(from) == 0 {
		t.Skip()
	}
	return rapid.SampledFrom(slices.Sorted(maps.Keys(from))).Draw(t, "task")
}

func (m *mirror) used(uuid string) (sum size.MiB) {
	for _, g := range m.running {
		if slices.Contains(g.Cards, uuid) {
			sum += g.Share
		}
	}
	return sum
}

// admit checks each grant against the request and against what is on the card.
func (m *mirror) admit(t *rapid.T) {
	m.now = m.now.Add(time.Millisecond)
	m.configure()
	for _, id := range m.Admit(m.now) {
		r, g := m.asked[id], m.Order(id).Grant
		must.MapContainsKey(t, m.asked, id)
		must.MapNotContainsKey(t, m.running, id)
		must.Len(t, r.Count, slices.Compact(slices.Sorted(slices.Values(g.Cards))))
		must.True(t, r.Memory == 0 || g.Share == r.Memory)
		before, isRerun := m.rerunning[id]
		must.GreaterEq(t, before.Share, g.Share, must.Sprint("a rerun gets what it had"))
		keptBooking := isRerun && slices.Equal(before.Cards, g.Cards)
		m.obey(id)
		delete(m.rerunning, id)
		for _, c := range m.list {
			if p := m.pressure[c.UUID]; slices.Contains(g.Cards, c.UUID) {
				must.False(t, c.Problem != "" || p.Unreadable || c.Drained && !keptBooking)
				must.Eq(t, r.Pool, c.Pool.Name)
				must.True(t, r.Cards == nil || slices.Contains(r.Cards, c.UUID))
				if !isRerun && r.Memory == 0 {
					m.checkFraction(t, r, g, c)
				}
				var overlooked size.MiB
				if isRerun {
					overlooked = min(Drift, max(0, p.Steady-reserved))
				}
				must.LessEq(t, c.Usable+overlooked, m.used(c.UUID)+p.Lingering+max(0, p.Steady+p.Fresh+p.Excess-reserved))
			}
		}
	}
	m.checkBooks(t)
	m.checkNoOneIsStranded(t)
}

// checkFraction: a share is never more than was asked, and gives way to no more than a desktop.
func (m *mirror) checkFraction(t *rapid.T, r Request, g Grant, c model.Card) {
	fraction := cmp.Or(r.Fraction, 1/float64(m.pools[r.Pool].RunsPerCard))
	must.LessEq(t, size.MiB(fraction*float64(c.Usable)), g.Share)
	if r.Count == 1 {
		var desktop size.MiB
		if steady := m.pressure[c.UUID].Steady; steady > reserved && steady <= shrinkLimit {
			desktop = shrinkLimit
		}
		must.GreaterEq(t, size.MiB(fraction*float64(c.Usable-desktop)), g.Share)
	}
}

// checkBooks: a running task keeps its share, and a whole or exclusive card has one task.
func (m *mirror) checkBooks(t *rapid.T) {
	for id, g := range m.running {
		for _, c := range m.list {
			if holders := m.Holds(c.UUID); slices.Contains(g.Cards, c.UUID) {
				must.True(t, slices.ContainsFunc(holders, func(h Hold) bool { return h.ID == id && h.Size == g.Share }))
				must.True(t, len(holders) == 1 || !g.Whole && !c.Exclusive)
			}
		}
	}
}

// checkNoOneIsStranded: a waiter that plainly fits runs, unless an earlier one could use its cards.
func (m *mirror) checkNoOneIsStranded(t *rapid.T) {
	if len(m.rerunning) > 0 {
		return
	}
	contested := map[string]bool{}
	for _, w := range m.Queue(all) {
		r, fitting := m.asked[w.ID], 0
		var open []string
		for _, c := range m.list {
			if c.Pool.Name != r.Pool || r.Cards != nil && !slices.Contains(r.Cards, c.UUID) || c.Problem != "" || c.Drained {
				continue
			}
			open = append(open, c.UUID)
			alone := c.Exclusive || slices.ContainsFunc(m.Holds(c.UUID), func(h Hold) bool { return m.running[h.ID].Whole })
			free := m.used(c.UUID) == 0 || !alone
			if free && !contested[c.UUID] && m.pressure[c.UUID] == (Pressure{}) && m.demand(&entry{Claim: Claim{Request: r}}).of(c.Usable) <= c.Usable-m.used(c.UUID) {
				fitting++
			}
		}
		must.Less(t, r.Count, fitting, must.Sprintf("task %s could run", w.ID))
		for _, uuid := range open {
			contested[uuid] = contested[uuid] || len(open) >= r.Count
		}
	}
}

func TestNoHistoryOverbooksACardOrStrandsATask(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &mirror{node: newNode("A", "B", "C", "D:class", "E:class"), asked: map[string]Request{}, rerunning: map[string]Grant{}}
		m.list[2].Usable, m.list[4].Exclusive = 7700, true
		amounts := rapid.SampledFrom([]size.MiB{0, 0, 0, 104, 900, 5000})
		t.Repeat(map[string]func(*rapid.T){
			"":             m.admit,
			"arrive":       m.arrive,
			"arrive again": m.arrive,
			"leave":        func(t *rapid.T) { m.leave(pick(t, m.asked)) },
			"drain":        func(t *rapid.T) { m.anyCard(t).Drained = rapid.Bool().Draw(t, "drained") },
			"fault":        func(t *rapid.T) { m.anyCard(t).Problem = rapid.SampledFrom([]string{"", "lost"}).Draw(t, "problem") },
			"pause":        func(t *rapid.T) { m.now = m.now.Add(time.Duration(rapid.IntRange(1, 200).Draw(t, "s")) * time.Second) },
			"set": func(t *rapid.T) {
				m.pools[m.anyCard(t).Pool.Name] = model.Pool{RunsPerCard: rapid.IntRange(1, 8).Draw(t, "runs"), Placement: rapid.SampledFrom([]string{"spread", "pack"}).Draw(t, "placement")}
			},
			"sample": func(t *rapid.T) {
				m.observe(m.anyCard(t).UUID, Pressure{
					Unreadable: rapid.IntRange(0, 9).Draw(t, "unreadable") == 9,
					Steady:     amounts.Draw(t, "steady"), Excess: amounts.Draw(t, "excess"), Lingering: amounts.Draw(t, "lingering"),
					Fresh: amounts.Draw(t, "fresh"),
				})
			},
			"rerun": func(t *rapid.T) {
				id := pick(t, m.running)
				m.rerunning[id] = m.running[id]
				m.move(id, Rerunning)
			},
		})

		// Once the cards are well again, everyone runs as the holders leave.
		for i := range m.list {
			m.list[i].Problem, m.list[i].Drained = "", false
			m.observe(m.list[i].UUID, Pressure{})
		}
		for m.admit(t); len(m.asked) > 0; m.admit(t) {
			must.MapNotEmpty(t, m.running, must.Sprintf("stranded: %v", m.asked))
			m.leave(pick(t, m.running))
		}
		for _, c := range m.list {
			must.Eq(t, Claims{Room: c.Usable, Open: c.Usable, Lendable: c.Usable}, m.Claims(c.UUID))
		}
	})
}

func TestStreamOfSmallTasksNeverStarvesAWholeCardWaiter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := newNode("A", "B")
		n.arrive(quarter, "0", "1", "2", "3", "4", "5", "6", "7")
		n.arrive(whole, "big")
		// Each task leaves after at most 8 others have, and another arrives at once.
		born := map[string]int{}
		for step := 1; n.on("big") == ""; step++ {
			must.Less(t, 20, step)
			id := pick(t, n.running)
			for _, other := range slices.Sorted(maps.Keys(n.running)) {
				if step-born[other] > 8 && born[other] <= born[id] {
					id = other
				}
			}
			n.exit(id)
			born[fmt.Sprint("late", step)] = step
			n.arrive(quarter, fmt.Sprint("late", step))
		}
	})
}

// Such tasks look like services at first, so the earmark lapses until its period has outgrown them.
func TestStreamOfLongTasksNeverStarvesAWholeCardWaiter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const longest = 60 // minutes, which take six doublings
		n, ends := newNode("A"), map[string]int{}
		n.arrive(quarter, "a", "b", "c", "d")
		n.arrive(whole, "big")
		for minute := 0; n.on("big") == ""; minute++ {
			must.Less(t, 10*longest, minute)
			if len(n.queue) < 5 {
				n.arrive(quarter, fmt.Sprint(minute))
			}
			for _, id := range slices.Sorted(maps.Keys(n.running)) {
				if ends[id] == 0 {
					ends[id] = minute + rapid.IntRange(1, longest).Draw(t, "minutes")
				} else if ends[id] <= minute {
					n.exit(id)
				}
			}
			n.pass(time.Minute)
		}
	})
}
