package node

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// This file checks that every wait ends, or is for something that a task really holds and may hold.

const (
	// startWithin covers a task's 10 s before its turn among wakes, and that turn.
	startWithin = 25 * time.Second
	// outwaitWithin is for a node that must first see that holders stay: an earmark lapses after a minute, and the next after two.
	outwaitWithin = 3*time.Minute + startWithin
	// settleWithin is for tasks that start again and again, and never finish.
	settleWithin = 15 * time.Minute
	// firstStartTurn is how long a new service that is not ready may keep a wake waiting. It doubles with each try.
	firstStartTurn = 30 * time.Second
	// stalledPullKeeps is how long a share is kept for a pull that gets no data.
	stalledPullKeeps = 15 * time.Second
	// reservationLasts is how long loans stay away for a guest that the node has not seen.
	reservationLasts = 2 * time.Minute
	// idleWithin is the gap between two requests in which the node is sure to find a service idle.
	idleWithin = 1250 * time.Millisecond
)

// waits is true of a task in the queue, and of a sleeper that has a request.
func (f *fakeTask) waits() bool {
	return !f.cancelled && !f.gone && (f.phase == waiting || f.phase == rerunning || f.phase == asleep && f.asked > 0)
}

// takesTurns is true of a service that may start again and again for good: one that sleeps, and one that has a sleeper's room.
func (f *fakeTask) takesTurns() bool {
	return f.sleeps() || f.besideWakes && (f.wants > f.booking.Share || f.job.Preemptible) && len(f.attempts) > 5
}

// askedWithin is true of a service whose requests never pause for that long.
func (f *fakeTask) askedWithin(gap time.Duration) bool { return f.requests < 0 && f.askEvery < gap }

// passing is true of a task whose present state will end by itself.
func (f *fakeTask) passing() bool {
	switch {
	case f.gone:
		return false
	case f.cancelled || f.phase == "" || f.phase == ended:
		return true
	case f.phase == pulling:
		return !f.pullStalls
	case f.running() != nil && time.Since(f.running().began) < noticeWithin && (len(f.attempts) == 1 || !f.takesTurns()):
		return true // waiters have yet to be told of it
	case f.phase != running || f.takesTurns():
		return false
	}
	a := f.running()
	return !f.stays || a == nil || a.workingSince.IsZero()
}

// seenNeed is the most that a borrower has used or was refused, or that a run which it learns from has used.
func (a *audit) seenNeed(w *fakeTask) (need size.MiB) {
	for _, f := range a.m.arrived {
		if w.job.Request.Max > 0 && (f == w || w.job.Auto && f.jobID == w.jobID) {
			for _, attempt := range f.attempts {
				need = max(need, attempt.used)
				if f == w && len(attempt.errors) > 0 {
					need = max(need, min(f.wants, attempt.most))
				}
			}
		}
	}
	return need
}

func preempts(waiter, holder *fakeTask) bool {
	return holder.job.Preemptible && (holder.rank() < waiter.rank() || waiter.sleeps() && holder.rank() == waiter.rank())
}

// outlook is the machine as one waiter meets it.
type outlook struct {
	*audit
	waiter *fakeTask
	// forGood leaves out what will lapse.
	forGood bool
}

// keeps reports whether a task that has ended may still have its share kept.
func (o outlook) keeps(f *fakeTask) bool {
	until := f.keptUntil
	if f.isGuest && !f.seen && (o.waiter.job.Request.Max > 0 || o.waiter.isSpare()) {
		until = f.reservedAt.Add(reservationLasts)
	}
	if f.isGuest && f.seen && o.waiter.isSpare() {
		until = f.endedAt.Add(restartWithin + noticeWithin)
	}
	if heir := f.heir; heir != nil && heir.phase == pulling {
		until = until.Add(stalledPullKeeps)
	} else if heir != nil && heir.granted > 0 {
		return false
	}
	return !o.forGood && time.Now().Before(until)
}

// mayKeepOut reports whether the rules let a task's share keep this waiter waiting.
func (o outlook) mayKeepOut(holder, waiter *fakeTask, c *fakeCard) bool {
	switch a := holder.running(); {
	case !holder.sleeps():
		// A task of its own priority does not yield to a service that could take turns with other services beside it.
		return !preempts(waiter, holder) ||
			holder.rank() == waiter.rank() && o.left(c, func(f *fakeTask) bool { return !f.sleeps() }) >= waiter.ownSize()
	case waiter.isSpare() && !holder.isSpare():
		return true // no service takes turns with a spare task
	case holder.isSpare() && !waiter.isSpare():
		return false
	case holder.behaviour == mute && a != nil:
		return !waiter.sleeps() || waiter.asked == 0 || !o.forGood && time.Since(a.began) < firstStartTurn<<(len(holder.attempts)-1)
	case a != nil && !waiter.sleeps() && holder.askedWithin(idleWithin) && time.Since(a.began) > startWithin/2:
		return true // it is never idle, and takes no turns
	default:
		// A service that is in use does not sleep for a task that it would push out again.
		return preempts(holder, waiter)
	}
}

// left is what the shares of the tasks that count leave of a card.
func (o outlook) left(c *fakeCard, counts func(*fakeTask) bool) size.MiB {
	left := fakeUsable
	for _, f := range o.m.arrived {
		if (f.holds(c) || o.keeps(f) && slices.Contains(f.booking.Cards, c.UUID)) && counts(f) {
			if left -= f.booking.Share; f.booking.Whole {
				left = min(left, 0)
			}
		}
	}
	return left
}

func (o outlook) roomFor(f *fakeTask, c *fakeCard) size.MiB {
	return o.left(c, func(holder *fakeTask) bool { return o.mayKeepOut(holder, f, c) })
}

// sleepersShutOut lists the services that could wake on no card if the waiter took this one.
func (o outlook) sleepersShutOut(taken *fakeCard) (sleepers []*fakeTask) {
	w := o.waiter
	for _, f := range o.m.arrived {
		if w.sleeps() || w.job.Preemptible || !f.sleeps() || f.rank() < w.rank() || f.granted == 0 || f.phase == ended && !o.keeps(f) {
			continue
		}
		canWake := slices.ContainsFunc(o.m.cards, func(c *fakeCard) bool {
			room := o.left(c, func(holder *fakeTask) bool { return !holder.sleeps() && !preempts(f, holder) })
			// A waiter for several cards may need this one too.
			if c == taken || w.job.Request.Count > 1 {
				room -= w.ownSize()
			}
			return room >= f.ownSize()
		})
		if !canWake {
			sleepers = append(sleepers, f)
		}
	}
	return sleepers
}

// fitsOn counts neither a loan nor a size that gpushare has chosen against the waiter.
func (o outlook) fitsOn(c *fakeCard) bool {
	w := o.waiter
	return o.roomFor(w, c) >= w.ownSize() && o.sleepersShutOut(c) == nil && o.hasSeenNeed(c)
}

// hasSeenNeed is true if a borrower could have all that it has used before. Nobody makes way for that.
func (o outlook) hasSeenNeed(c *fakeCard) bool {
	need := o.seenNeed(o.waiter)
	return need <= o.waiter.ownSize() || o.left(c, func(f *fakeTask) bool { return !f.sleeps() || !o.leavesItsRoom(f) })-o.loansBefore(c) >= need
}

// loansBefore are those that need not make way for the waiter's loan: both tasks stay, and the other came first.
func (o outlook) loansBefore(c *fakeCard) (loans size.MiB) {
	for _, a := range c.attempts {
		if a.borrowing() && (o.waiter.stays || o.m.hidesTypes) && a.task.arrivesAfter < o.waiter.arrivesAfter {
			loans += a.used - a.share
		}
	}
	return loans
}

// leavesItsRoom is true of a service that will sleep, and for long enough that its memory is free while no other service wakes.
func (o outlook) leavesItsRoom(f *fakeTask) bool {
	another := slices.ContainsFunc(o.m.live(), func(other *fakeTask) bool { return other != f && other.requests < 0 })
	return f.behaviour == server && !f.askedWithin(f.job.Sleep.After+simYieldTimeout+3*noticeWithin) && (f.requests >= 0 || !another)
}

func (o outlook) atOwnersLimit() bool {
	w := o.waiter
	held := w.ownSize() * size.MiB(w.job.Request.Count)
	for _, c := range o.m.cards {
		held += fakeUsable - o.left(c, func(f *fakeTask) bool { return f.sharesLimitWith(w) })
	}
	return held > simOwnerLimit
}

// tooFew reports whether fewer cards pass the test than the waiter needs.
func (o outlook) tooFew(test func(*fakeCard) bool) bool {
	return len(slices.DeleteFunc(slices.Clone(o.m.cards), func(c *fakeCard) bool { return !test(c) })) < o.waiter.job.Request.Count
}

func (o outlook) keptOut() bool { return o.tooFew(o.fitsOn) || o.atOwnersLimit() }

// wakeMayWait is true beside a guest or a task of a higher priority. Any other task had to leave room for the wake.
func (o outlook) wakeMayWait() bool {
	return slices.ContainsFunc(o.m.arrived, func(f *fakeTask) bool {
		return (f.phase == running || o.keeps(f)) && (f.isGuest || f.rank() > o.waiter.rank() || f.behaviour == mute)
	})
}

// inDeadlock is true if the waiter does not fit beside the sidecars that wait for their own main tasks, nor any of those.
func (a *audit) inDeadlock(w *fakeTask) bool {
	stuck := func(f *fakeTask) bool { return f.main != nil && f.main.waits() }
	return w.sidecar != nil && w.sidecar.phase == running && !slices.ContainsFunc(a.m.cards, func(c *fakeCard) bool {
		return outlook{a, w, true}.left(c, stuck) >= w.ownSize() && c.err == nil
	})
}

// noteDeadEnds marks the tasks that the node may now fail.
func (a *audit) noteDeadEnds() {
	wakes := slices.ContainsFunc(a.m.arrived, func(f *fakeTask) bool { return !f.gone && f.requests < 0 })
	for _, f := range a.m.arrived {
		if f.gone {
			continue
		}
		f.besideWakes = wakes
		f.deadlocked = f.deadlocked || f.waits() && a.inDeadlock(f)
		if f.wants > f.ownSize() && slices.ContainsFunc(f.attempts, func(attempt *fakeAttempt) bool { return len(attempt.errors) > 0 || attempt.recalled }) {
			o := outlook{a, f, true}
			f.cramped = f.cramped || o.tooFew(func(c *fakeCard) bool {
				return o.left(c, func(other *fakeTask) bool {
					// A node that cannot read job types takes a task that has run for a minute for a service.
					return other != f && (other.stays || a.m.hidesTypes && time.Since(other.grantedAt) >= time.Minute)
				})-c.foreign >= f.wants
			})
		}
	}
}

// isOutrankedByAWake is true of a preemptible task that is told so, if some of the services fit together without it and not with it.
func (a *audit) isOutrankedByAWake(w *fakeTask) bool {
	o := outlook{a, w, true}
	if !earmarked.MatchString(w.reason) || !slices.ContainsFunc(o.named(), func(f *fakeTask) bool {
		return f.waits() && f.asked > 0 && w.job.Preemptible && w.rank() < f.rank()
	}) {
		return false
	}
	sums := []size.MiB{0}
	for _, f := range a.m.live() {
		for _, sum := range sums {
			if f.sleeps() {
				sums = append(sums, sum+f.ownSize())
			}
		}
	}
	return slices.ContainsFunc(a.m.cards, func(c *fakeCard) bool {
		room := o.left(c, func(f *fakeTask) bool { return !f.sleeps() })
		return slices.ContainsFunc(sums, func(sum size.MiB) bool { return sum <= room && sum+w.ownSize() > room })
	})
}

// complaint says what is wrong with a wait on a node at rest. lapses is true if the wait is right, but only for now.
func (a *audit) complaint(w *fakeTask) (text string, lapses bool) {
	now, forGood := outlook{a, w, false}, outlook{a, w, true}
	switch {
	case w.frozen != nil && w.reason == awaitsSupervisor:
		return "", false
	case a.isOutrankedByAWake(w):
		return "", false
	case !now.keptOut():
		return "nothing that may keep it out does", false
	case w.sleeps() && w.granted > 0 && w.behaviour != mute && !now.wakeMayWait() && !w.isSpare():
		return "its room to wake was given away", false
	case a.inDeadlock(w):
		return "it is in a deadlock of sidecars", false
	case !forGood.keptOut(), strings.Contains(w.reason, "Nomad has reserved") && slices.ContainsFunc(a.m.arrived, func(f *fakeTask) bool { return f.isGuest && now.keeps(f) }):
		return "", true
	}
	return forGood.untruth(), false
}

// mustOutwait is true while the node may have to see first that holders stay.
func (a *audit) mustOutwait(w *fakeTask) bool {
	inQueue := func(f *fakeTask) bool { return f != w && f.waits() && (!f.sleeps() || outlook{a, f, false}.keptOut()) }
	behind := earmarked.MatchString(w.reason) && slices.ContainsFunc(a.m.arrived, inQueue)
	return behind || a.inDeadlock(w) || a.m.hidesTypes && w.job.Request.Max > 0
}

// settle runs until arrivals and faults have stopped, and every task has ended, stays, or waits as it must.
func (s *simulation) settle() (settled bool) {
	a, stranded := s.audit, false
	complainedAt, excusedAt := map[*fakeTask]time.Time{}, map[*fakeTask]time.Time{}
	restingSince := time.Now()
	inTime := s.until(settleWithin, func() bool {
		if !s.calm() || slices.ContainsFunc(s.arrived, (*fakeTask).passing) {
			clear(complainedAt)
			restingSince = time.Now()
			return false
		}
		maps.DeleteFunc(complainedAt, func(f *fakeTask, _ time.Time) bool { return !f.waits() })
		settled = time.Since(restingSince) > noticeWithin
		for _, w := range s.arrived {
			if !w.waits() {
				continue
			}
			text, lapses := a.complaint(w)
			_, known := complainedAt[w]
			if !known || a.mustOutwait(w) {
				excusedAt[w] = time.Now()
			}
			if text == "" {
				delete(complainedAt, w)
			} else if !known {
				complainedAt[w] = time.Now()
			} else if waited := time.Since(complainedAt[w]); waited > outwaitWithin || time.Since(excusedAt[w]) > startWithin {
				a.require(false, "%s has waited for %s, and %s. It is told: %s. The node has: %s", w, waited, text, w.reason, a.describe())
				stranded = true
			}
			// Services may take turns for ever. Each must have had one.
			tookItsTurn := w.takesTurns() && len(w.attempts) > 0 && w.attempts[len(w.attempts)-1].began.After(restingSince)
			settled = settled && (text == "" && !lapses || tookItsTurn)
		}
		return settled || stranded
	})
	a.require(inTime, "the node has not come to rest in %s. It has: %s", settleWithin, a.describe())
	return inTime && !stranded
}

func (a *audit) describe() (text string) {
	for _, f := range a.m.arrived {
		switch running := f.running(); {
		case running != nil:
			text += fmt.Sprintf("\n  %s uses %s with %s of %v, in attempt %d", f, running.used, running.share, f.booking.Cards, len(f.attempts))
			if f.frozen != nil {
				text += ", under a frozen supervisor"
			}
		case !f.gone:
			text += fmt.Sprintf("\n  %s is %s, after %d attempts", f, f.phase, len(f.attempts))
		case f.job.Keep != nil && f.granted > 0:
			text += fmt.Sprintf("\n  %s has ended, with keep = %s", f, f.job.Keep)
		}
	}
	return text
}
