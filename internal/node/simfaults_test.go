package node

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/size"
)

type faultKind string

const (
	foreignProgram    faultKind = "a foreign program"
	unreadableCard    faultKind = "an unreadable card"
	lostCard          faultKind = "a lost card"
	cardNeedsReset    faultKind = "a card that needs a reset"
	blockedNVML       faultKind = "an NVML that blocks"
	fullDisk          faultKind = "a full disk"
	frozenSupervisors faultKind = "frozen supervisors"
	stoppedAgent      faultKind = "a stopped agent"
	killedAtCall      faultKind = "a driver killed at any call"
	killedAtKill      faultKind = "a driver killed as it stops a task"
)

// longest is how long each kind of fault can last.
var longest = map[faultKind]time.Duration{
	foreignProgram: 8 * time.Second, unreadableCard: 8 * time.Second, lostCard: 3 * time.Second, cardNeedsReset: 5 * time.Second,
	blockedNVML: 25 * time.Second, fullDisk: 5 * time.Second, frozenSupervisors: 15 * time.Second,
	stoppedAgent: 8 * time.Second, killedAtCall: 2 * time.Second, killedAtKill: 2 * time.Second,
}

type plannedFault struct {
	kind         faultKind
	after, lasts time.Duration
	card, call   int
	amount       size.MiB
	// forGood leaves the supervisors of tasks that stay frozen until they are killed.
	forGood bool
}

// drawFaults leaves most episodes with few, so that the audit has no excuse for the node.
func (p *plan) drawFaults() {
	var kinds []faultKind
	if p.fault != "" {
		kinds = append(kinds, p.fault)
	}
	for range oneOf(p, 0, 0, 1, 3) + len(p.tasks)/10 {
		kinds = append(kinds, oneOf(p, foreignProgram, foreignProgram, unreadableCard, lostCard, cardNeedsReset, fullDisk,
			stoppedAgent, stoppedAgent, killedAtCall, killedAtCall, killedAtKill, oneOf(p, blockedNVML, frozenSupervisors)))
	}
	for _, kind := range kinds {
		// The two together leave a new driver no copy of a record, and so no share to book.
		if kind == fullDisk && slices.Contains(kinds, frozenSupervisors) {
			continue
		}
		f := plannedFault{
			kind: kind, after: time.Second + p.upTo(arrivalsLast), lasts: 500*time.Millisecond + p.upTo(longest[kind]),
			card: p.IntN(p.cards), call: 1 + p.IntN(200), amount: oneOf[size.MiB](p, 300, 900, 1900, 15000), forGood: p.oneIn(2),
		}
		if kind == frozenSupervisors && p.oneIn(5) {
			f.lasts += fakeCallTimeout
		}
		p.faults = append(p.faults, f)
	}
}

// strike starts a fault, and returns what ends it. It returns nil if the machine is in no state for the fault.
func (s *simulation) strike(f plannedFault) (undo func()) {
	c := s.cards[f.card]
	fail := func(err error, cards ...*fakeCard) func() {
		for _, c := range cards {
			if c.err != nil || c.action != gpu.NoAction {
				return nil
			}
		}
		set := func(err error) {
			s.audit.noteTrouble()
			for _, c := range cards {
				c.err, c.errAt = err, time.Now()
			}
		}
		set(err)
		return func() { set(nil) }
	}
	switch {
	case f.kind == foreignProgram && c.foreign == 0:
		c.foreign, c.foreignAt = min(f.amount, fakeTotal-c.used()), time.Now()
		s.audit.noteIntrusion(c)
		return func() { c.foreign, c.foreignAt = 0, time.Now() }
	case f.kind == unreadableCard:
		return fail(errUnreadable, c)
	case f.kind == lostCard:
		return fail(gpu.ErrLost, c)
	case f.kind == blockedNVML:
		return fail(gpu.ErrTimeout, s.cards...)
	case f.kind == cardNeedsReset && c.err == nil && c.action == gpu.NoAction:
		c.action = gpu.Reset
		return func() { s.audit.noteTrouble(); c.action = gpu.NoAction }
	case f.kind == fullDisk && !s.diskFull:
		s.diskFull = true
		return func() { s.diskFull = false }
	case f.kind == frozenSupervisors:
		return s.freezeSupervisors(c, f.forGood)
	case s.driver == nil:
		return nil
	case f.kind == stoppedAgent:
		s.driver.process.die()
	case f.kind == killedAtCall:
		s.driver.process.diesAtCall = s.driver.process.calls + f.call
	case f.kind == killedAtKill:
		s.driver.process.diesAfterKill = true
	default:
		return nil
	}
	s.downFor = f.lasts
	return func() {}
}

// freezeSupervisors spares those of services that sleep, whose yield takes as long as their requests.
func (s *simulation) freezeSupervisors(c *fakeCard, forGood bool) (thaw func()) {
	var frozen []*fakeTask
	for _, a := range c.attempts {
		if f := a.task; f.supervised && f.frozen == nil && !f.sleeps() {
			f.freeze()
			frozen = append(frozen, f)
		}
	}
	if frozen == nil {
		return nil
	}
	return func() {
		for _, f := range frozen {
			if !forGood || !f.isService() {
				f.thaw()
			}
		}
	}
}
