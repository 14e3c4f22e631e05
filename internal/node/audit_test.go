package node

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

// noticeWithin is how long the node may take to see a change on a card.
const noticeWithin = time.Second

// These are generous, since cards and drivers fail meanwhile. What they catch lasts for ever.
const wakeWithin, startWithin = 2 * time.Minute, 10 * time.Minute

// audit holds the node to the guarantees in docs/enforcement.md. It goes by the
// machine's truth, never by the ledger or the watchdog. The machine's lock is held.
type audit struct {
	t *testing.T
	m *machine
	// booked are the tasks that the node has recorded as running.
	booked map[*fakeTask]bool
	// kept is by heir.
	kept map[*fakeTask]*keptShare
	// These show that the rules of the queue were put to the test.
	inherited, nearLimit int
	// burstSince is since when a task has had memory that is booked for another.
	burstSince map[*fakeCard]time.Time
	rerunAt    map[*fakeCard]time.Time
	idleSince  time.Time
	endings    map[string]int
	failures   int
	// stoppedUnwatched counts the attempts that were stopped on an unreadable card.
	stoppedUnwatched int
	// yields counts them by cause, and answered counts the services' requests.
	yields      map[string]int
	answered    int
	longestWait time.Duration
}

func (a *audit) require(ok bool, format string, args ...any) {
	if !ok {
		if a.failures++; a.failures <= 5 {
			a.t.Errorf("at %s: %s", time.Now().Format("15:04:05.000"), fmt.Sprintf(format, args...))
		}
	}
}

// recorded sees each record that the node saves, and so each grant as it is taken.
func (a *audit) recorded(f *fakeTask, text []byte) {
	var r struct {
		Phase   phase
		Attempt int
		Grant   ledger.Grant
	}
	a.require(json.Unmarshal(text, &r) == nil, "a record is not JSON")
	if !f.waitingSince.IsZero() && r.Phase != waiting {
		a.longestWait, f.waitingSince = max(a.longestWait, time.Since(f.waitingSince)), time.Time{}
	} else if r.Phase == waiting {
		f.waitingSince = cmp.Or(f.waitingSince, time.Now())
	}
	f.homed = f.homed || r.Phase == asleep
	if r.Phase != running {
		a.require(f.running() == nil, "a share was given up while its process lived")
		if r.Phase == ended && a.booked[f] {
			a.keep(f)
		}
		delete(a.booked, f)
		return
	}
	a.booked[f], f.booking = true, r.Grant
	if r.Attempt == f.granted {
		f.had = r.Grant.Share // a grant that could not be saved is made anew by the next driver
		return
	}
	a.require(r.Grant.Share >= f.had, "a rerun got %s, and had %s", r.Grant.Share, f.had)
	for _, uuid := range r.Grant.Cards {
		a.checkRoom(a.m.card(uuid), r.Attempt > 1)
	}
	a.checkOwnersLimit(f)
	a.noteKeptShares(f)
	f.granted, f.had = r.Attempt, r.Grant.Share
}

func (a *audit) bookedOn(uuid string) (shares size.MiB) {
	for f := range a.booked {
		if slices.Contains(f.booking.Cards, uuid) {
			shares += f.booking.Share
		}
	}
	return shares
}

// checkRoom requires that the shares on a card fit beside all that the node has had time to see.
func (a *audit) checkRoom(c *fakeCard, rerun bool) {
	shares, outside := a.bookedOn(c.UUID), size.MiB(0)
	a.require(shares <= fakeTotal-fakeReserved, "%s is booked on %s", shares, c.UUID)
	if time.Since(c.foreignAt) > noticeWithin {
		outside += c.foreign
	}
	c.used()
	for _, l := range c.lingering {
		if !a.stillBooked(l) {
			outside += min(l.amount, l.share)
		}
	}
	// A rerun overlooks a little of a desktop, and a new driver takes lingering memory for one.
	if rerun {
		a.rerunAt[c] = time.Now()
	}
	// The grants of one instant are recorded in any order, so a rerun's may really have come after this one.
	if a.rerunAt[c].Equal(time.Now()) {
		outside -= min(outside, ledger.Drift)
	}
	for _, running := range c.attempts {
		if time.Since(running.usedAt) > noticeWithin {
			outside += max(0, running.used-running.share)
		}
	}
	// A card that has only just become unreadable is not known to be.
	a.require(shares+outside <= fakeTotal || c.err != nil && time.Since(c.errAt) < noticeWithin,
		"%s is booked on %s, where %s more is in use", shares, c.UUID, outside)
}

// stillBooked reports whether the node has yet to conclude the attempt that left this memory.
func (a *audit) stillBooked(l leftBehind) bool {
	return a.booked[l.task] && l.task.granted == l.attempt
}

func (a *audit) killing(victim *fakeAttempt) {
	a.noteTrouble()
	if victim.killed = true; victim.sharedBlindCard && !victim.task.cancelled && !victim.wentOver {
		a.stoppedUnwatched++
	}
	if victim.recalled = victim.borrowing(); victim.recalled {
		a.yields["recalled"]++
	}
	a.require(victim.task.cancelled || victim.wentOver || victim.recalled || victim.onBrokenCard || victim.sharedBlindCard,
		"task %s was stopped at %s of a %s share", victim.task.id, victim.used, victim.share)
}

// yielding requires that the task has asked for it, and that no loop can come of it.
func (a *audit) yielding(yielder *fakeAttempt) {
	f, cause := yielder.task, ""
	outranked := false
	for _, other := range a.m.tasks {
		// The order may have been on its way while the driver was down, or the waiter may have been stopped since.
		outranked = outranked || other.job.Priority > f.job.Priority && (other.supervised || other.cancelled)
	}
	switch {
	case f.job.Sleep != nil:
		cause = "asleep"
	case yielder.borrowing():
		cause = "for a loan"
	case f.job.Preemptible && outranked:
		cause = "preempted"
	}
	a.require(cause != "", "task %s was told to yield within its guaranteed share", f.id)
	a.yields[cause]++
	loans := 0
	for _, earlier := range f.attempts {
		forItsCard := earlier.onBrokenCard || earlier.sharedBlindCard
		if earlier.borrowing() && (earlier.toldToYield || earlier.recalled && !forItsCard) {
			loans++
		}
	}
	a.require(cause != "for a loan" || loans < 2, "task %s has lost a loan %d times already", f.id, loans)
}

func (a *audit) noteTrouble() {
	for _, c := range a.m.cards {
		// A task is stopped for a card that broke under its booking, even if a dead driver put off its launch.
		for f := range a.booked {
			if (c.err == gpu.ErrLost || c.action != gpu.NoAction) && slices.Contains(f.booking.Cards, c.UUID) { //nolint:errorlint // the fake sets this very value
				f.brokenIn = f.granted
			}
		}
		for _, running := range c.attempts {
			blind := c.err != nil && time.Since(c.errAt) >= simConfig.Watchdog.UnreadableAfter
			running.onBrokenCard = running.task.brokenIn == running.task.granted
			running.sharedBlindCard = running.sharedBlindCard || blind && len(c.attempts) > 1 && running.limit == 0
			running.sawUnreadable = running.sawUnreadable || c.err != nil
		}
	}
}

// step checks what must hold at every moment, whether a driver or the guard is at work.
func (a *audit) step(tasksLeft int) {
	a.noteTrouble()
	a.checkKeptShares()
	watchdog := simConfig.Watchdog
	for _, c := range a.m.cards {
		// A new process starts each clock again.
		since := func(at time.Time) time.Duration { return min(time.Since(at), time.Since(a.m.actor.since)) }
		claimed, offended := c.foreign, false
		for _, running := range c.attempts {
			claimed += max(running.used, running.share)
			over := running.used > running.most+watchdog.Tolerance && c.err == nil
			offended = offended || over || running.borrowing() && c.err == nil
			a.require(!over || min(since(running.usedAt), since(c.errAt)) < watchdog.Grace+noticeWithin,
				"task %s has had %s of %s for %s, past the grace", running.task.id, running.used, c.UUID, time.Since(running.usedAt))
			unwatched := c.err != nil && len(c.attempts) > 1 && running.limit == 0
			a.require(!unwatched || since(c.errAt) < watchdog.UnreadableAfter+noticeWithin, "a task that shares %s is left unwatched", c.UUID)
		}
		if !offended || claimed <= fakeTotal || len(c.attempts) < 2 {
			a.burstSince[c] = time.Now()
		}
		a.require(time.Since(a.burstSince[c]) < time.Second, "a burst has had booked memory on %s for a second", c.UUID)
	}
	for _, f := range a.m.live {
		a.require(f.asked == 0 || f.cancelled || time.Since(f.askedAt) < wakeWithin || !f.homed, "service %s has not woken", f.id)
		a.require(f.waitingSince.IsZero() || f.job.Priority < DefaultPriority || time.Since(f.waitingSince) < startWithin,
			"task %s of owner %s is starving for %+v", f.id, f.job.Owner, f.job.Request)
	}
	if tasksLeft > 0 {
		a.idleSince = time.Now()
	}
	a.require(!a.m.standingBy || time.Since(a.idleSince) < noticeWithin, "a guard is left on a node with no task")
}

// ended checks that a task's owner is told the truth.
func (a *audit) ended(f *fakeTask, exit nomadplugin.Exit) {
	says := func(text string) bool { return strings.HasPrefix(exit.Message, text) }
	ending := ""
	last := &fakeAttempt{}
	if len(f.attempts) > 0 {
		last = f.attempts[len(f.attempts)-1]
	}
	spent := len(f.attempts) >= simRetries+1
	switch {
	case f.cancelled:
		ending = "stopped by Nomad"
	case last.wentOver && says("GPU share exceeded"):
		ending = "stopped for its excess"
	case spent && (says("GPU fault") && last.onBrokenCard || says("GPU unreadable") && last.sharedBlindCard):
		ending = "out of reruns"
	case last.killed && (!last.recalled || exit.Code != 0), last.toldToYield:
	case exit.Code == 0 && exit.Message == "" && len(f.attempts) > 1:
		ending = "finished in a rerun"
	case exit.Code == 0 && exit.Message == "":
		ending = "finished"
	case spent && says("GPU out of memory through a neighbour's fault"):
		ending = "out of reruns"
	case last.sawUnreadable && says("GPU out of memory"):
		ending = "out of memory on an unreadable card"
	case f.behaviour != honest && f.behaviour != borrower && says("GPU out of memory:"):
		ending = "out of memory by its own fault"
	}
	a.require(ending != "", "task %s, of behaviour %d, ended in attempt %d on %v with %+v after the errors %v",
		f.id, f.behaviour, len(f.attempts), f.booking.Cards, exit, last.errors)
	a.endings[ending]++
	for _, earlier := range f.attempts[:max(0, len(f.attempts)-1)] {
		ownFault := earlier.killed || slices.ContainsFunc(earlier.errors, func(e oomtext.Sighting) bool { return e.Asked > earlier.share })
		a.require(!ownFault || earlier.most > earlier.share || earlier.toldToYield && !earlier.killed || earlier.onBrokenCard || earlier.sharedBlindCard, "task %s was rerun for a fault of its own", f.id)
	}
}
