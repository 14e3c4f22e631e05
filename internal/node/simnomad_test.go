package node

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// This file is Nomad's side of the simulation.

const simKillTimeout = time.Second

// ask puts a call to each driver in turn, as Nomad does, until one has answered it.
func (s *simulation) ask(call func(context.Context, *Node) error) {
	for s.on.Err() == nil {
		s.mu.Lock()
		d, next := s.driver, s.next
		s.mu.Unlock()
		var err error
		if d != nil && within(func() { err = call(d.process.ctx, d.Node) }) && d.process.ctx.Err() == nil {
			if err != nil {
				s.log.Error("a call failed", "error", err)
			}
			return
		}
		select {
		case <-next:
		case <-s.on.Done():
		}
	}
}

func (s *simulation) askTask(f *fakeTask, call func(context.Context, *Task) error) {
	s.ask(func(ctx context.Context, n *Node) error {
		if t := n.Task(f.id); t != nil {
			return call(ctx, t)
		}
		return nil
	})
}

// place gives the node a task. It needs the machine's lock.
func (s *simulation) place(f *fakeTask) {
	if s.closing || f.sidecar != nil && f.sidecar.cancelled || f.isGuest && !s.hasDevicesFor(f) {
		return
	}
	s.log.Info("placed", "task", f)
	s.tasks[keyOf(f.id)], s.arrived, f.allocDir = f, append(s.arrived, f), filepath.Join(s.allocsDir, f.alloc)
	err := os.MkdirAll(filepath.Join(f.allocDir, f.name), 0o700)
	s.audit.require(err == nil, "making a task's folder: %v", err)
	if f.isGuest {
		go s.followGuest(f)
	} else {
		go s.follow(f)
	}
}

// follow takes one of this driver's tasks from its start to its end.
func (s *simulation) follow(f *fakeTask) {
	task := nomadplugin.Task{ID: f.id, AllocID: f.alloc, AllocDir: f.allocDir, Job: f.jobID, Name: f.name}
	s.ask(func(_ context.Context, n *Node) error { return n.Start(task, f.job) })
	s.locked(func() { s.started(f) })
	exit := nomadplugin.Exit{Message: "the node lost the task"}
	s.askTask(f, func(ctx context.Context, t *Task) (err error) {
		exit, err = t.Wait(ctx)
		return err
	})
	s.askTask(f, func(ctx context.Context, t *Task) error { return t.Destroy(ctx) })
	time.Sleep(time.Nanosecond) // until all the orders of that instant have been taken
	s.locked(func() {
		s.audit.noteDeadEnds()
		if f.gone, f.exit = true, exit; s.on.Err() != nil {
			return
		}
		s.log.Info("ended", "task", f, "exit", exit)
		s.audit.ended(f, exit)
		if f.sidecar != nil {
			s.stop(f.sidecar)
		}
		if f.heir != nil {
			s.after(f.heir.arrivesAfter, func() { s.place(f.heir) })
		}
	})
}

// started plans all that follows a task's start.
func (s *simulation) started(f *fakeTask) {
	// Nomad now lists the service.
	s.audit.require(f.job.Sleep == nil || f.portOpen || f.froze || !f.supervised, "%s has started, and its port is closed", f)
	if f.stopAfter > 0 {
		s.after(f.stopAfter, func() { s.stop(f) })
	}
	if f.main != nil {
		s.after(f.main.arrivesAfter, func() { s.place(f.main) })
	}
	request := func() {
		if f.supervised && !f.cancelled {
			s.request(f)
		}
	}
	for i := range f.requests {
		s.after(time.Duration(1+i)*f.askEvery, request)
	}
	if f.requests < 0 {
		go func() {
			for pause(s.on, f.askEvery) {
				s.locked(request)
			}
		}()
	}
}

// stop needs the machine's lock.
func (s *simulation) stop(f *fakeTask) {
	if f.cancelled || f.gone {
		return
	}
	s.log.Info("stopping", "task", f)
	if f.cancelled, f.cancelledAt = true, time.Now(); !f.isGuest {
		go s.askTask(f, func(ctx context.Context, t *Task) error { return t.Stop(ctx, "", simKillTimeout) })
	} else if a := f.running(); a != nil {
		a.end(0)
	}
}

// hasDevicesFor counts the other guests alone for one that crowds in, since Nomad does not see `gpu` blocks.
func (s *simulation) hasDevicesFor(guest *fakeTask) bool {
	left := fakeUsable
	for _, f := range s.live() {
		if f.isSpare() != guest.isSpare() && (f.isSpare() || guest.crowdsIn) {
			continue // Nomad counts the two kinds apart
		}
		if f.isGuest && f.card == guest.card || !guest.crowdsIn && f.holds(s.cards[guest.card]) {
			left -= max(f.ownSize(), f.booking.Share)
		}
	}
	return guest.ownSize() <= left && s.driver != nil
}

// followGuest plays the device plugin, and then the task's own driver.
func (s *simulation) followGuest(f *fakeTask) {
	c, share := s.cards[f.card], f.ownSize()
	kind := model.Card{Pool: simConfig.Pools[0]}.Device(f.isSpare()).Type
	err := reservation.In(s.config.StateDir).Add(reservation.Entry{
		Token: f.token(), Card: c.UUID, Type: kind, Instances: []string{f.id}, Share: share, Made: time.Now(),
	})
	var d *liveDriver
	s.locked(func() {
		s.audit.require(err == nil, "reserving a device: %v", err)
		f.reservedAt = time.Now()
		d, f.phase, f.booking = s.driver, running, ledger.Grant{Cards: []string{c.UUID}, Share: share, Limit: share}
	})
	answered := d != nil && within(func() { d.MakeRoom(f.token()) }) && d.process.ctx.Err() == nil
	s.mu.Lock()
	defer s.mu.Unlock()
	if !answered {
		s.audit.noteIntrusion(c)
	} else {
		s.audit.checkSparesHaveGone(f, c)
	}
	if f.changed = make(chan struct{}); !f.cancelled {
		s.launch(f, sandbox.Launch{Attempt: 1})
		s.mu.Unlock()
		<-f.attempts[0].ctx.Done()
		s.mu.Lock()
		s.audit.guestEnded(f)
	}
	f.phase, f.gone, f.endedAt = ended, true, time.Now()
}
