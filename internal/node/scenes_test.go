package node

import (
	"cmp"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/proxy"
	"github.com/gpushare/gpushare/internal/size"
)

// These tests play scenes that chance would seldom bring, on the simulation's machine and under its audit.

type scene struct {
	*simulation
	t *testing.T
}

func playScene(t *testing.T, cards int, play func(scene)) {
	t.Helper()
	simulate(t, &plan{cards: cards}, tally{}, func(t *testing.T, s *simulation) {
		sc := scene{s, t}
		sc.await("a driver", s.calm)
		play(sc)
	})
}

func (s scene) await(what string, done func() bool) {
	s.t.Helper()
	must.True(s.t, s.until(settleWithin, done), must.Sprint("waited in vain for ", what, s.audit.describe()))
}

// pass lets fake time go by, in which something must not happen.
func (s scene) pass(d time.Duration) { s.until(d, func() bool { return false }) }

// unlocked is for calls to the driver.
func (s scene) unlocked(call func()) {
	s.mu.Unlock()
	defer s.mu.Lock()
	call()
}

// add returns once the node has the task. It stays, unless an edit says otherwise.
func (s scene) add(id string, share size.MiB, edits ...func(*fakeTask)) *fakeTask {
	f := (&plan{Rand: rand.New(rand.NewPCG(1, 1))}).newTask()
	f.id, f.jobID, f.alloc, f.job.Owner, f.job.Request.Memory, f.stays, f.savesFor = id, id, id, id, share, true, simStep
	for _, edit := range edits {
		edit(f)
	}
	s.place(f)
	s.await("the start of "+id, func() bool { return f.phase != "" })
	return f
}

func (s scene) awaitWork(f *fakeTask, attempt int) {
	s.t.Helper()
	s.await("the work of "+f.id, func() bool {
		return len(f.attempts) == attempt && f.running() != nil && !f.running().workingSince.IsZero()
	})
}

func (s scene) end(f *fakeTask) {
	s.stop(f)
	s.await("the end of "+f.id, func() bool { return f.gone })
}

func (s scene) addSleeper(share size.MiB) *fakeTask {
	f := s.add("sleeper", share, func(f *fakeTask) {
		f.behaviour, f.job.Sleep = server, &proxy.Config{After: time.Second, WakeTimeout: time.Minute}
	})
	s.await("its sleep", func() bool { return f.phase == asleep })
	return f
}

func (s scene) killDriver(downFor time.Duration) {
	s.downFor = downFor
	s.driver.process.die()
}

func withPriority(priority int, preemptible bool) func(*fakeTask) {
	return func(f *fakeTask) { f.job.Priority, f.job.Preemptible = priority, preemptible }
}

func TestARestoredAutoWaiterIsSizedOnlyOnceItsHistoryIsRead(t *testing.T) {
	playScene(t, 1, func(s scene) {
		learns := func(f *fakeTask) { learner(&plan{cards: 1}, f); f.stays = false }
		first := s.add("first", 0, learns)
		s.await("its first run", func() bool { return first.gone })
		learned, _ := learnedShare([]size.MiB{first.wants})
		holder := s.add("holder", fakeUsable, func(f *fakeTask) { f.stays, f.job.Keep = false, new(time.Duration) })
		s.await("its launch", func() bool { return holder.running() != nil })
		waiter := s.add("waiter", 0, learns)
		s.killDriver(time.Minute)
		s.await("the holder's end", func() bool { return holder.phase == ended })
		must.Eq(s.t, waiting, waiter.phase)

		// This driver opens its queue before the store has been read, as one does on a slow disk.
		p := s.newProcess(s.on)
		s.unlocked(func() {
			n := newNode(p.ctx, s.config, p.host(), s.log)
			n.usage = n.newUsageStore()
			_, _ = n.host.Guard.Dismiss()
			must.NoError(s.t, n.takeOver(true))
			go n.inventory.KeepLooking(p.ctx, func() {})
			n.changeLedger(func(*ledger.Ledger, time.Time) { n.admitting = true })
			time.Sleep(2 * historyWithin)
			must.Eq(s.t, 0, n.Task(waiter.id).order().Verb)
			n.readHistory()
			must.Eq(s.t, learned, n.Task(waiter.id).order().Grant.Share)
		})
		p.die()

		s.awaitWork(waiter, 1)
		must.Eq(s.t, learned, waiter.booking.Share)
	})
}

func TestJobTypesThatCannotBeReadAreAskedForEverMoreRarely(t *testing.T) {
	playScene(t, 1, func(s scene) {
		s.hidesTypes = true
		s.add("holder", fakeUsable)
		s.add("waiter", fakeUsable)
		s.await("six tries", func() bool { return len(s.typesAskedAt) == 6 })
		for at := 2; at < 6; at++ {
			must.Greater(s.t, s.typesAskedAt[at-1].Sub(s.typesAskedAt[at-2])*5/4, s.typesAskedAt[at].Sub(s.typesAskedAt[at-1]))
		}
	})
}

func TestAWakeThatCannotBeLaunchedFailsOnlyItsRequests(t *testing.T) {
	playScene(t, 1, func(s scene) {
		sleeper := s.addSleeper(10000)
		s.noPorts = true
		s.request(sleeper)
		s.await("an answer", func() bool { return sleeper.asked == 0 || sleeper.gone })
		must.Eq(s.t, asleep, sleeper.phase, must.Sprint(sleeper.exit))
		must.StrHasPrefix(s.t, "Wake failed", sleeper.wakeFailure)
		must.StrContains(s.t, sleeper.wakeFailure, "finding a port")

		s.noPorts = false
		s.request(sleeper)
		s.awaitWork(sleeper, 2)
	})
}

func TestASlowFirstStartKeepsAWakeWaitingTwiceAsLongEachTime(t *testing.T) {
	playScene(t, 1, func(s scene) {
		wanted := s.addSleeper(16000)
		slow := s.add("slow", 16000, func(f *fakeTask) {
			f.behaviour, f.job.Sleep = mute, &proxy.Config{After: time.Hour, WakeTimeout: time.Hour}
		})
		for i, turn := range []time.Duration{30 * time.Second, time.Minute} {
			s.await("its start", func() bool { return len(slow.attempts) > i })
			attempt := slow.attempts[i]
			s.request(wanted)
			s.await("its yield", func() bool { return attempt.toldToYield })
			must.Between(s.t, turn-time.Second, time.Since(attempt.began), turn+2*time.Second)
		}
	})
}

func TestAnIdleServiceThatIsSlowToExitIsGoneBeforeAGrowingGameNeedsItsMemory(t *testing.T) {
	playScene(t, 1, func(s scene) {
		service := s.add("service", 12000, func(f *fakeTask) {
			f.behaviour, f.savesFor, f.job.Sleep = server, time.Second, &proxy.Config{After: time.Hour, WakeTimeout: time.Minute}
		})
		s.awaitWork(service, 1)
		card := s.cards[0]
		must.Greater(s.t, fakeTotal-20000, card.used())
		for card.foreign < 20000 {
			card.foreign, card.foreignAt = card.foreign+1000, time.Now()
			must.LessEq(s.t, fakeTotal, card.used())
			s.pass(500 * time.Millisecond)
		}
		must.Eq(s.t, asleep, service.phase)
	})
}

func TestAWakeWhoseRequestsHaveGoneMakesNobodyYield(t *testing.T) {
	for name, gone := range map[string]bool{"gone": true, "still there": false} {
		t.Run(name, func(t *testing.T) {
			playScene(t, 1, func(s scene) {
				sleeper := s.addSleeper(16000)
				high, low := s.add("high", 10000, withPriority(60, false)), s.add("low", 10000, withPriority(20, true))
				s.awaitWork(low, 1)
				s.request(sleeper)
				s.await("the wake", func() bool { return sleeper.phase == waiting })
				if gone {
					sleeper.asked, sleeper.status.Service.Wanted = 0, time.Time{}
					sleeper.publish(sleeper.status.Attempt, sleeper.status.Exit)
					s.await("its sleep", func() bool { return sleeper.phase == asleep })
				}
				s.end(high)
				s.pass(startWithin)
				must.Eq(s.t, !gone, low.attempts[0].toldToYield)
			})
		})
	}
}

func TestAGrantThatRacesTheDeadlockBreakerLeavesTheNextWaitAlone(t *testing.T) {
	playScene(t, 2, func(s scene) {
		n := s.driver.Node
		s.unlocked(func() { must.NoError(s.t, n.SetDrained("1", true)) })
		var sidecars []string
		var mains []*fakeTask
		for _, alloc := range []string{"a", "b"} {
			s.add(alloc, 9000, func(f *fakeTask) { f.name = "side" })
			sidecars = append(sidecars, keyOf(alloc))
		}
		for _, alloc := range []string{"a", "b"} {
			mains = append(mains, s.add(alloc+"-main", 12000, withPriority(20, true), func(f *fakeTask) { f.alloc = alloc }))
		}

		// The breaker comes between the grants and the tasks' taking them, and finds the second card closed.
		s.unlocked(func() {
			n.changeLedger(func(l *ledger.Ledger, _ time.Time) {
				layout := n.layout.Load()
				open := slices.Clone(layout.Cards)
				open[1].Drained = false
				l.Configure(open, layout.Pools)
				n.admit()
				l.Configure(layout.Cards, layout.Pools)
				l.BreakDeadlock(sidecars)
			})
			must.NoError(s.t, n.SetDrained("1", false))
		})
		for _, main := range mains {
			s.awaitWork(main, 1)
		}
		urgent := s.add("urgent", fakeUsable)
		s.awaitWork(urgent, 1)
		s.end(urgent)
		for _, main := range mains {
			s.awaitWork(main, 2)
		}
	})
}

func TestAShareIsNotHeldForGoodByASupervisorThatFrozeBeforeARestart(t *testing.T) {
	playScene(t, 1, func(s scene) {
		holder, frozen := s.add("holder", fakeUsable), s.add("frozen", fakeUsable)
		s.awaitWork(holder, 1)
		frozen.freeze()
		s.killDriver(0)
		s.await("a driver", s.calm)
		s.end(holder)
		s.awaitWork(s.add("next", fakeUsable), 1)
		must.StrHasPrefix(s.t, "Supervisor died", frozen.exit.Message)
	})
}

func TestAShareIsNotHeldForGoodAfterACrashUnderAFrozenSupervisor(t *testing.T) {
	playScene(t, 1, func(s scene) {
		frozen := s.add("frozen", fakeUsable)
		s.awaitWork(frozen, 1)
		frozen.freeze()
		frozen.running().end(1)
		s.awaitWork(s.add("next", fakeUsable), 1)
		must.StrHasPrefix(s.t, "Supervisor died", frozen.exit.Message)
	})
}

func TestAYielderThatTheDriverKillsRunsAgainThoughItsSupervisorThaws(t *testing.T) {
	playScene(t, 1, func(s scene) {
		low := s.add("low", fakeUsable, withPriority(20, true))
		s.awaitWork(low, 1)
		low.freeze()
		urgent := s.add("urgent", fakeUsable)
		s.await("the kill", func() bool { return low.running() == nil })
		low.thaw()
		s.end(urgent)
		s.awaitWork(low, 2)
	})
}

func TestABorrowerThatKeepsGrowingIntoAServicesShareFails(t *testing.T) {
	playScene(t, 1, func(s scene) {
		// The service uses little of its share, so the card gives the borrower all that it asks for.
		s.add("service", 12000, func(f *fakeTask) { f.growAfter = time.Hour })
		f := s.add("borrower", 4000, func(f *fakeTask) { f.behaviour, f.job.Request.Max, f.wants = borrower, 20000, 15000 })
		s.await("its end", func() bool { return f.gone })
		must.StrHasPrefix(s.t, "GPU out of memory beside tasks that stay", f.exit.Message)
	})
}

func TestATaskWithARecordThatIsOutOfDateIsHeldToItsShare(t *testing.T) {
	for name, c := range map[string]struct {
		stale   phase
		frozen  time.Duration
		attempt int
	}{
		"it is lost, and its supervisor is frozen": {"", 2 * answerWithin, 2},
		"it was waiting": {stale: waiting},
		"it was waiting, and its supervisor is frozen":     {waiting, 2 * answerWithin, 3},
		"an earlier attempt":                               {stale: running},
		"an earlier attempt, and its supervisor is frozen": {running, 2 * answerWithin, 2},
	} {
		t.Run(name, func(t *testing.T) {
			playScene(t, 1, func(s scene) {
				f, records := s.add("task", 6000, withPriority(20, true)), map[phase][]byte{}
				path := filepath.Join(s.driver.tasksDir, keyOf(f.id), recordName)
				copyRecord := func() {
					text, err := os.ReadFile(path)
					must.NoError(s.t, err)
					records[f.phase] = text
				}
				s.awaitWork(f, 1)
				copyRecord()
				urgent := s.add("urgent", fakeUsable)
				s.awaitWork(urgent, 1)
				copyRecord()
				s.end(urgent)
				s.awaitWork(f, 2)

				s.killDriver(0)
				must.NoError(s.t, os.WriteFile(path, records[c.stale], 0o600))
				if f.misrecorded = true; c.frozen > 0 {
					f.freeze()
					s.after(c.frozen, f.thaw)
				}
				s.await("a driver", s.calm)
				s.awaitWork(f, cmp.Or(c.attempt, 2))
				s.pass(noticeWithin)
				must.Eq(s.t, f.status.Attempt, s.driver.Task(f.id).view.Load().Attempt)
				must.True(s.t, s.take(f.running(), 9000))
				s.await("its end", func() bool { return f.gone })
				must.StrHasPrefix(s.t, "GPU share exceeded", f.exit.Message)
			})
		})
	}
}
