package node

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/proxy"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const fakeCopyTime = time.Second

// park is a supervisor's part. It goes on whether or not a driver lives.
func (m *machine) park(a *fakeAttempt) {
	if !pause(a.ctx, fakeCopyTime) {
		return
	}
	m.locked(func() {
		for _, c := range a.cards {
			c.attempts = slices.DeleteFunc(c.attempts, func(other *fakeAttempt) bool { return other == a })
		}
		f := a.task
		a.parked, a.toldToYield, a.signalled, a.orderedAt = true, false, false, time.Time{}
		f.status.Parks, f.status.Parked = f.status.Parks+1, true
		f.publish(f.status.Attempt, nil)
	})
}

func (s fakeSupervisor) Restore(attempt, parks int) error {
	return s.call(func(f *fakeTask) {
		a := f.running()
		if a == nil || !a.parked || attempt != f.status.Attempt || parks != f.status.Parks {
			return
		}
		s.audit.require(s.audit.booked[f] && a.free() >= a.used, "%s is restored to a card with %s free; booked: %t", f, a.free(), s.audit.booked[f])
		for _, c := range a.cards {
			c.attempts = append(c.attempts, a)
		}
		a.parked = false
		time.AfterFunc(fakeCopyTime, func() {
			s.locked(func() {
				if f.running() == a {
					f.status.Parked, f.status.Service.Ready = false, time.Now()
					s.serve(a)
					f.publish(f.status.Attempt, nil)
				}
			})
		})
	})
}

func (s fakeSupervisor) makesWay(a *fakeAttempt, y sandbox.Yield) {
	if y.Park != nil {
		go s.park(a)
	} else {
		go s.makeWay(a, y.Timeout)
	}
}

func parks(f *fakeTask) { f.job.Park = true }

func (s scene) awaitRestore(f *fakeTask, parks int) {
	s.t.Helper()
	s.await("the restore of "+f.id, func() bool { return f.status.Parks >= parks && !f.status.Parked && f.phase == running })
	must.Len(s.t, 1, f.attempts)
}

// TestParkingOutlivesADriverThatDiesAtAnyStep has the driver die before each change that it makes, and be away for a moment or for long.
func TestParkingOutlivesADriverThatDiesAtAnyStep(t *testing.T) {
	for name, play := range map[string]func(s scene, begin func()){
		"trainer": func(s scene, begin func()) {
			trainer := s.add("trainer", 16000, withPriority(20, true), parks)
			s.awaitWork(trainer, 1)
			begin()
			urgent := s.add("urgent", 16000, func(f *fakeTask) { f.stays = false })
			s.await("the urgent task's end", func() bool { return urgent.gone })
			s.awaitRestore(trainer, 1)
		},
		"service": func(s scene, begin func()) {
			service := s.add("service", 16000, parks, func(f *fakeTask) {
				f.behaviour, f.job.Sleep = server, &proxy.Config{After: 3 * time.Second, WakeTimeout: time.Minute}
			})
			s.awaitWork(service, 1)
			begin()
			s.await("its sleep", func() bool { return service.phase == asleep })
			s.request(service)
			s.awaitRestore(service, 1)
			must.Zero(s.t, service.asked)
		},
	} {
		for _, downFor := range []time.Duration{0, 3 * fakeCopyTime} {
			died, step := true, 1
			for ; died && !t.Failed(); step++ {
				died = false
				t.Run(fmt.Sprint(name, " ", downFor, " step ", step), func(t *testing.T) {
					playScene(t, 1, func(s scene) {
						first := s.driver.process
						play(s, func() { s.downFor, first.diesAtAct = downFor, first.acts+step })
						died, first.diesAtAct = first.ctx.Err() != nil, 0
					})
				})
			}
			must.Greater(t, 5, step)
		}
	}
}

func TestAParkedTaskWaitsUntilAllItsMemoryIsFreeAndDiesWithItsStop(t *testing.T) {
	playScene(t, 1, func(s scene) {
		trainer := s.add("trainer", 16000, withPriority(20, true), parks)
		s.awaitWork(trainer, 1)
		urgent := s.add("urgent", 16000)
		s.awaitWork(urgent, 1)
		s.cards[0].foreign, s.cards[0].foreignAt = fakeTotal-urgent.running().used, time.Now()
		s.pass(time.Second)
		s.stop(urgent)
		s.await("the urgent task's end", func() bool { return urgent.gone })
		s.cards[0].foreign, s.cards[0].foreignAt = 12000, time.Now()
		s.pass(time.Minute)
		must.True(t, trainer.running().parked)

		s.end(trainer)
		must.Nil(t, trainer.running())
	})
}
