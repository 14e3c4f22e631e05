package node

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// This file checks what a waiter is told against the machine's truth.

var namedTask = regexp.MustCompile(`task '([^']*)' of job '([^']*)'`)

// earmarked matches the reasons that blame another waiter.
var earmarked = regexp.MustCompile(`kept for tasks|already waits for|waits for card`)

// lastingReasons are those that can be true of a waiter that is kept out for good, with the test of each.
var lastingReasons = map[string]func(outlook) bool{
	"other tasks hold the memory":                     outlook.cardsAreHeld,
	"held by allocations that have tasks waiting too": outlook.cardsAreHeld,
	"use more than their shares": func(o outlook) bool {
		return slices.ContainsFunc(o.m.cards, func(c *fakeCard) bool { return o.loansBefore(c) > 0 && !o.hasSeenNeed(c) })
	},
	"max_per_owner": outlook.atOwnersLimit,
	"sleeping service": func(o outlook) bool {
		return slices.ContainsFunc(o.m.cards, func(c *fakeCard) bool { return o.sleepersShutOut(c) != nil })
	},
}

func (o outlook) cardsAreHeld() bool {
	held := func(c *fakeCard) bool {
		return o.left(c, func(*fakeTask) bool { return true }) < max(o.waiter.ownSize(), o.seenNeed(o.waiter))
	}
	return slices.ContainsFunc(o.m.cards, held) && o.tooFew(func(c *fakeCard) bool { return !held(c) && o.sleepersShutOut(c) == nil })
}

// named lists the tasks that the waiter is told of. The runs of one job have one name.
func (o outlook) named() (tasks []*fakeTask) {
	for _, name := range namedTask.FindAllStringSubmatch(o.waiter.reason, -1) {
		for _, f := range o.m.live() {
			if f.name == name[1] && f.jobID == name[2] && (f.phase == running || f.sleeps()) && f != o.waiter && !slices.Contains(tasks, f) {
				tasks = append(tasks, f)
			}
		}
	}
	return tasks
}

func (o outlook) inTheWay(f *fakeTask) bool {
	return slices.ContainsFunc(o.m.cards, func(c *fakeCard) bool {
		return slices.Contains(o.sleepersShutOut(c), f) || f.waits() && preempts(f, o.waiter) ||
			f.holds(c) && (o.mayKeepOut(f, o.waiter, c) || !o.hasSeenNeed(c) || o.atOwnersLimit() && f.sharesLimitWith(o.waiter))
	})
}

// untruth is empty if the reason is true, and names tasks, none of which is a bystander.
func (o outlook) untruth() string {
	holds := false
	for words, test := range lastingReasons {
		holds = holds || strings.Contains(o.waiter.reason, words) && test(o)
	}
	named := o.named()
	bystander := slices.IndexFunc(named, func(f *fakeTask) bool { return !o.inTheWay(f) && !outlook{o.audit, o.waiter, false}.inTheWay(f) })
	switch {
	case !holds:
		return "the reason that it is given is not true"
	case len(named) == 0:
		return "the reason that it is given names nobody"
	case bystander >= 0:
		return fmt.Sprintf("the reason that it is given names a bystander, %s", named[bystander])
	}
	return ""
}

// probeReasons stops the tasks that a waiter is told of. That must admit it, unless another waiter takes the room.
func (s *simulation) probeReasons() {
	for range 2 {
		waiters := slices.DeleteFunc(s.live(), func(f *fakeTask) bool { return !f.waits() || f.frozen != nil || !outlook{s.audit, f, true}.keptOut() })
		if len(waiters) == 0 {
			return
		}
		// A report is up to a second old.
		w, toldAt := waiters[0], time.Now().Add(-showEvery)
		startedSince := func(f *fakeTask) bool { return f.grantedAt.After(toldAt) }
		// A service that wakes goes before a task that it would push out.
		rivals := slices.DeleteFunc(s.live(), func(f *fakeTask) bool { return !slices.Contains(waiters, f) && !preempts(f, w) })
		told := w.reason
		for _, f := range (outlook{s.audit, w, true}).named() {
			s.stop(f)
		}
		if !s.settle() {
			return
		}
		s.audit.tally.countIf(startedSince(w), "a waiter started once what it named had gone")
		// So does one that wakes or first starts in the room. One that slept there all along should have been named.
		for _, f := range (outlook{s.audit, w, true}).named() {
			if f.granted == 1 || !strings.Contains(w.reason, "sleeping service") {
				rivals = append(rivals, f)
			}
		}
		moved := !w.waits() || slices.ContainsFunc(rivals, startedSince)
		s.audit.require(moved || strings.Contains(told, " more"), "%s was told: %s. Those tasks have gone, and now it is told: %s", w, told, w.reason)
	}
}
