package limiter

// #include "layout.h"
import "C"

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file passes the driver's turns to the fronts, and tells the driver when the attempt is at work.

const (
	// TurnLasts is how long a turn, or word that an attempt is at work, holds unless it is repeated. So nothing is left held, whatever dies.
	TurnLasts = 3 * time.Second
	// quietAfter bridges the pauses within one request.
	quietAfter time.Duration = C.QUIET_AFTER

	futexWait = 0
)

// Turn is how an attempt shares one card's time. The zero Turn asks nothing of it.
type Turn struct {
	// Card is a place in Terms.Cards.
	Card int `json:"card"`
	// Paced keeps the attempt's queue of launches short, so that a hold acts at once.
	Paced bool `json:"paced,omitempty"`
	// Idle keeps the queue shorter still, for an attempt that only fills gaps.
	Idle bool `json:"idle,omitempty"`
	// Held is the part of the time in which its launches wait, from 0 to 1.
	Held float64 `json:"held,omitempty"`
	// Watched asks it to say when it is at work.
	Watched bool `json:"watched,omitempty"`
}

// steadyNow is the fronts' steady clock.
func steadyNow() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // every kernel has this clock
	return time.Duration(now.Nano())
}

func (l *Limiter) takeTurn(turn Turn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setTurn(turn)
}

// StopHolding lets the attempt's launches run for good, so that it can save its work. The Limiter may be nil.
func (l *Limiter) StopHolding() {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unheld = true
	for i, c := range l.cards {
		l.setTurn(Turn{Card: i, Watched: c.turn.Watched})
	}
}

// setTurn needs l.mu.
func (l *Limiter) setTurn(turn Turn) {
	if l.terms == nil || turn.Card < 0 || turn.Card >= len(l.cards) {
		return
	}
	l.cards[turn.Card].turn = turn
	var until time.Duration
	if turn.Paced && !l.unheld {
		until = steadyNow() + TurnLasts
	}
	store(&l.terms.card[turn.Card].held_for, int64(turn.Held*C.CYCLE))
	store(&l.terms.card[turn.Card].idle, flag(turn.Idle))
	store(&l.terms.card[turn.Card].paced_until, int64(until))

	watched := slices.ContainsFunc(l.cards, func(c card) bool { return c.turn.Watched })
	store(&l.terms.watched, flag(watched))
	if !watched && l.stopReports != nil {
		l.stopReports()
		l.stopReports = nil
	} else if watched && l.stopReports == nil && l.driver != nil {
		l.startReports()
	}
}

// startReports needs l.mu.
func (l *Limiter) startReports() {
	// Only the kernel reads this mapping, so a tally that is cut short gives an error and no signal.
	page, err := unix.Mmap(int(l.tallyFile.Fd()), 0, int(unsafe.Offsetof(layout.ticket)), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return // the card's own readings still show the work
	}
	var ctx context.Context
	ctx, l.stopReports = context.WithCancel(context.Background())
	go l.reportWork(ctx, l.driver, page)
}

// endTurns is for when the driver that gave them has gone. It needs l.mu.
func (l *Limiter) endTurns() {
	for i := range l.cards {
		l.setTurn(Turn{Card: i})
	}
}

// reportWork tells the driver when each spell of work begins and ends, and once a second that it goes on.
func (l *Limiter) reportWork(ctx context.Context, driver *link, page []byte) {
	defer func() { _ = unix.Munmap(page) }()
	bell, timeout := unsafe.Offsetof(layout.bell), unix.NsecToTimespec(int64(time.Second))
	for ctx.Err() == nil {
		rings, began := uint32(l.readWord(bell)), time.Now()
		if !l.isAtWork() {
			_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&page[bell])), futexWait, uintptr(rings), uintptr(unsafe.Pointer(&timeout)), 0, 0)
			// A task that rings without working must cost its supervisor little.
			if !l.isAtWork() {
				time.Sleep(time.Until(began.Add(quietAfter)))
			}
			continue
		}
		var toldAt time.Time
		for pause := quietAfter; ctx.Err() == nil && (toldAt.IsZero() || l.isAtWork()); pause = max(time.Millisecond, min(time.Since(began)/16, 50*time.Millisecond)) {
			if time.Since(toldAt) >= TurnLasts/3 {
				toldAt = time.Now()
				driver.send(word{AtWork: new(true)})
			}
			time.Sleep(pause)
		}
		driver.send(word{AtWork: new(false)})
	}
}

// isAtWork is true while a thread of the attempt waits for a card, and for quietAfter more.
func (l *Limiter) isAtWork() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	// A front notes the time before it lowers its count, so the counts are read first.
	for slot, threads := range readTally(l, unsafe.Offsetof(layout.waiting), make([]int32, l.slots())) {
		if threads <= 0 {
			continue
		}
		if pid, _ := l.holderOf(slot); pid != 0 && !isStopped(pid) {
			return true
		}
	}
	workedAt := time.Duration(l.readWord(unsafe.Offsetof(layout.worked_at)))
	since := steadyNow() - workedAt
	return since >= 0 && since < quietAfter
}

// isStopped is true of a process that a signal or a debugger holds.
func isStopped(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)) // it may have ended
	state := stat[bytes.LastIndexByte(stat, ')')+1:]
	return bytes.HasPrefix(bytes.ToUpper(state), []byte(" T"))
}
