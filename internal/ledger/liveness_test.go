package ledger

import (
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

// This file checks that every wait ends, or is for something that may keep the waiter out. It judges by the claims and grants alone.

// world is a node whose tasks act: they borrow, yield, sleep and end.
type world struct {
	*node
	// needs is what each borrower uses, and endsAfter how many more steps a task or a reservation lasts.
	needs     map[string]size.MiB
	endsAfter map[string]int
	arrivals  int
}

func (w *world) ids() []string { return slices.Sorted(maps.Keys(w.claims)) }

func (w *world) waiters() []string {
	return slices.DeleteFunc(w.ids(), func(id string) bool { return w.claims[id].State != Waiting })
}

func (w *world) arrive(t *rapid.T) {
	w.arrivals++
	id := fmt.Sprint(rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "job"), w.arrivals)
	r, sizes := Request{Count: 1}, rapid.SampledFrom([]size.MiB{2000, 6000, 10000, 12000, 16000, usable})
	edits := []func(*Claim){priority(rapid.SampledFrom([]int{20, 50, 50, 50, 80}).Draw(t, "priority"))}
	kind := rapid.SampledFrom([]string{"sized", "sized", "sleeper", "borrower", "learned"}).Draw(t, "kind")
	switch amount := sizes.Draw(t, "size"); kind {
	case "borrower":
		r, w.needs[id] = borrowing(4000, usable), amount
	case "learned":
		r, w.needs[id], edits = borrowing(0, usable), amount, append(edits, learned(sizes.Draw(t, "usual")))
	default:
		r.Memory = amount
	}
	if kind == "sleeper" {
		edits = append(edits, sleeps)
	} else if w.endsAfter[id], edits = rapid.IntRange(1, 8).Draw(t, "steps"), append(edits, ends); rapid.Bool().Draw(t, "stays") {
		delete(w.endsAfter, id)
		edits = append(edits, stays)
	}
	if kind != "sleeper" && rapid.IntRange(0, 2).Draw(t, "preemptible") == 0 {
		edits = append(edits, preemptible)
	}
	w.join(id, r, edits...)
}

func (w *world) reserve(t *rapid.T) {
	w.arrivals++
	id, card := fmt.Sprint("device", w.arrivals), rapid.SampledFrom(w.list).Draw(t, "card").UUID
	w.endsAfter[id] = rapid.IntRange(1, 20).Draw(t, "steps")
	w.add(Claim{ID: id, State: Reserved, Grant: Grant{Cards: []string{card}, Share: 12000}})
}

func (w *world) remove(id string, keep time.Duration) {
	delete(w.endsAfter, id)
	w.end(id, keep)
}

// left is what the shares of the running tasks that count leave of a card.
func (w *world) left(card string, counts func(Claim) bool) size.MiB {
	left := size.MiB(usable)
	for id, g := range w.running {
		if g.Cards[0] == card && counts(w.claims[id]) {
			left -= g.Share
		}
	}
	return left
}

func (w *world) loansOn(card string) (loans size.MiB) {
	for id, used := range w.using {
		loans += (used - w.running[id].Share) * size.MiB(one(w.on(id) == card))
	}
	return loans
}

func anyClaim(Claim) bool { return true }

func outranks(waiter, holder Claim) bool {
	return holder.Preemptible && (holder.Priority < waiter.Priority || waiter.Sleeps && holder.Priority == waiter.Priority)
}

// step lets each task act once.
func (w *world) step(t *rapid.T, d time.Duration) {
	w.pass(d)
	for _, card := range w.list {
		must.NonNegative(t, w.left(card.UUID, anyClaim))
	}
	for _, id := range w.ids() {
		c, o := w.claims[id], w.Order(id)
		switch {
		case o.Verb == CannotFit:
			w.remove(id, 0)
		case o.Verb == Yield && w.using[id] > 0:
			w.raise(id, w.needs[id], false)
		case o.Verb == Yield && c.Preemptible:
			w.move(id, Waiting)
		case o.Verb == Yield:
			must.True(t, c.Sleeps, must.Sprint(id, " is to yield within its guaranteed share"))
			w.sleep(id)
		case c.State == Running || c.State == Reserved:
			w.work(c)
		}
	}
}

// checkCannotFit sees each such order as it is given.
func (w *world) checkCannotFit(t *rapid.T, c Claim, o Order) {
	must.True(t, c.Refused)
	for _, card := range w.list {
		left := size.MiB(usable)
		for _, h := range o.Beside {
			holder := w.claims[h.ID]
			must.True(t, holder.Lifespan == Stays && !holder.Sleeps && !outranks(c, holder))
			left -= h.Size * size.MiB(one(h.Card == card.UUID))
		}
		must.Less(t, c.Needs, left)
	}
}

func (w *world) work(c Claim) {
	switch loan := w.needs[c.ID] - c.Grant.Share; {
	case c.Sleeps && c.Service.IdleSince.IsZero():
		w.edit(c.ID, func(c *Claim) { c.Service = Service{IdleSince: w.now, TurnEnds: w.now.Add(2 * time.Second)} })
	case c.Sleeps && w.now.Sub(c.Service.IdleSince) > 5*time.Second:
		w.sleep(c.ID)
	case loan > 0 && w.using[c.ID] == 0:
		if lent, _ := w.Lend(c.ID, c.Grant.Cards[0], loan, loan, w.now); lent > 0 {
			w.uses(c.ID, w.needs[c.ID])
		} else if c.Refused && c.Needs >= c.Grant.Limit {
			w.remove(c.ID, 0) // the driver fails it
		} else {
			// The driver asks for a little more after each refusal.
			w.raise(c.ID, max(w.needs[c.ID], min(c.Needs+128, usable)*size.MiB(one(c.Refused))), true)
		}
	case w.endsAfter[c.ID] == 1:
		w.remove(c.ID, 0)
	case w.endsAfter[c.ID] > 1:
		w.endsAfter[c.ID]--
	}
}

// settle outlasts every kept share and earmark. No task may still be starting and yielding by then.
func (w *world) settle(t *rapid.T) {
	for steps, still := 0, 0; still < 15; steps++ {
		if steps == 1000 {
			t.Fatalf("the node does not come to rest: %s", w.describe())
		}
		serial, ending := w.serial, fmt.Sprint(w.endsAfter)
		w.step(t, time.Second<<still)
		if still++; w.serial != serial || fmt.Sprint(w.endsAfter) != ending {
			still = 0
		}
	}
}

func (w *world) describe() (text string) {
	for _, id := range w.ids() {
		text += fmt.Sprintf("\n%+v", w.claims[id])
	}
	return text
}

// mayKeepOut reports whether the rules let the card's tenants, or the sleepers, keep the waiter off it.
func (w *world) mayKeepOut(card string, waiter Claim) bool {
	share := max(waiter.Request.Memory, leastChosen)
	if w.left(card, func(h Claim) bool { return !outranks(waiter, h) }) < share || w.left(card, anyClaim)-w.loansOn(card) < waiter.Needs {
		return true
	}
	return slices.ContainsFunc(w.ids(), func(id string) bool {
		sleeper := w.claims[id]
		binds := !waiter.Sleeps && !waiter.Preemptible && waiter.Priority <= sleeper.Priority
		return sleeper.Sleeps && sleeper.Attempt > 0 && binds && !w.canWake(sleeper, card, share)
	})
}

// canWake reports whether a sleeper would have room if a further task had this share of this card.
func (w *world) canWake(sleeper Claim, card string, share size.MiB) bool {
	return slices.ContainsFunc(w.list, func(home model.Card) bool {
		return w.left(home.UUID, func(h Claim) bool { return !outranks(sleeper, h) })-share*size.MiB(one(home.UUID == card)) >= sleeper.Request.Memory
	})
}

func TestEveryWaitEndsOrNamesWhatKeepsItOut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := &world{node: newNode([]string{"A", "B"}[:rapid.IntRange(1, 2).Draw(t, "cards")]...), needs: map[string]size.MiB{}, endsAfter: map[string]int{}}
		w.Trace = func(_ string, args ...any) {
			o, is := args[len(args)-1].(Order)
			if is {
				t.Logf("%s: %s gets %+v", w.now.Format(time.TimeOnly), args[0], o)
			}
			if o.Verb == CannotFit {
				w.checkCannotFit(t, w.claims[fmt.Sprint(args[0])], o)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"":             func(t *rapid.T) { w.step(t, time.Second) },
			"arrive":       w.arrive,
			"arrive again": w.arrive,
			"reserve":      w.reserve,
			"stop": func(t *rapid.T) {
				w.remove(pick(t, w.running), rapid.SampledFrom([]time.Duration{0, 3 * time.Second, 720 * time.Hour}).Draw(t, "keep"))
			},
			"request": func(t *rapid.T) {
				if id := pick(t, w.claims); w.claims[id].State == Asleep {
					w.wake(id)
				}
			},
		})
		w.settle(t)
		t.Logf("at rest: %s", w.describe())
		for _, id := range w.waiters() {
			told := w.waiter(id)
			for _, card := range w.list {
				must.True(t, w.mayKeepOut(card.UUID, w.claims[id]), must.Sprintf("%s could start on %s, and is told %d of %v", id, card.UUID, told.Obstacle, named(told)))
			}
			must.SliceContains(t, []Obstacle{Full, Sleepers, Excess}, told.Obstacle)
			must.SliceNotEmpty(t, told.Holds)
			for _, h := range told.Holds {
				must.True(t, w.runs(h.ID) || w.claims[h.ID].Sleeps, must.Sprintf("%s is told of %+v", id, h))
			}
		}
		if waiters := w.waiters(); len(waiters) > 0 {
			w.probe(t, rapid.SampledFrom(waiters).Draw(t, "waiter"))
		}
	})
}

// probe removes what a waiter is told of. It must then start, if no other waiter takes the room, and no sleeper that has none to wake in.
func (w *world) probe(t *rapid.T, id string) {
	told, attempt := named(w.waiter(id)), w.claims[id].Attempt
	homeless := slices.DeleteFunc(w.ids(), func(id string) bool { return w.claims[id].State != Asleep || w.canWake(w.claims[id], "", 0) })
	for _, other := range slices.Concat(told, w.waiters(), homeless) {
		if other != id {
			w.remove(other, 0)
		}
	}
	delete(w.endsAfter, id)
	for steps := 0; w.claims[id].Attempt == attempt; steps++ {
		must.Less(t, 20, steps, must.Sprintf("%s was told of %v, and now of %v", id, told, named(w.waiter(id))))
		w.step(t, time.Second)
	}
}
