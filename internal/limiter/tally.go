package limiter

// #include "layout.h"
import "C"

import (
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/size"
)

// This file reads the tally. Any figure in it may be forged, so each is bounded.

// largest is far above any card, and small enough for any sum.
const largest = 1 << 48

// Reading is what the watchdog has seen of the attempt on one card.
type Reading struct {
	// Card is a place in Terms.Cards.
	Card int `json:"card"`
	// At is when the reading began.
	At time.Time `json:"at"`
	// Processes has the use of each that the card gave a figure for, by the host's pid.
	Processes map[int]size.MiB `json:"processes_mib"`
	Lingering size.MiB         `json:"lingering_mib"`
	// Settled is true if the card has no memory that an ended process of the attempt could have left.
	Settled bool `json:"settled"`
	// Offer is its share, and all that it could borrow.
	Offer size.MiB `json:"offer_mib"`
	// CalmAt is when others last stopped leaving it less than its share.
	CalmAt time.Time `json:"calm_at,omitzero"`
}

// readTally fills values from that place in the tally. What the task has cut off reads as zero.
func readTally[T any](l *Limiter, offset uintptr, values []T) []T {
	if len(values) > 0 {
		_, _ = l.tallyFile.ReadAt(unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), uintptr(len(values))*unsafe.Sizeof(values[0])), int64(offset))
	}
	return values
}

var layout *C.struct_tally // only for its offsets

func (l *Limiter) readWord(offset uintptr) int64 { return readTally(l, offset, make([]int64, 1))[0] }

// process is one that has a slot. Its pid is 0 once it has ended.
type process struct {
	holding   C.struct_holding
	slot, pid int
	ticket    uint64
}

func (p process) amount(kind int) int64 { return min(max(0, int64(p.holding.count[kind])), largest) }

func (p process) contexts() int64 { return min(p.amount(C.CONTEXTS), C.MAX_CONTEXTS) }

// overheadWord is the form in which the terms have its overhead.
func (p process) overheadWord(contexts int64, overhead size.MiB) uint64 {
	return p.ticket<<C.TICKET_SHIFT | uint64(contexts)<<C.CONTEXTS_SHIFT | uint64(overhead)
}

// slots is how many have ever been in use.
func (l *Limiter) slots() int64 {
	return min(max(0, l.readWord(unsafe.Offsetof(layout.slots))), C.MAX_SLOTS)
}

// holderOf gives the pid of a slot's process as the host knows it, or 0 if that has ended.
func (l *Limiter) holderOf(slot int) (pid int, _ error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(slot), Len: 1}
	err := unix.FcntlFlock(l.tallyFile.Fd(), unix.F_GETLK, &lock)
	return int(lock.Pid), err
}

// processes lists them with what they hold on the card.
func (l *Limiter) processes(card int) (all []process) {
	slots := l.slots()
	tickets := readTally(l, unsafe.Offsetof(layout.ticket), make([]uint64, slots))
	holdings := readTally(l, unsafe.Offsetof(layout.holding)+uintptr(card)*unsafe.Sizeof(layout.holding[0]), make([]C.struct_holding, slots))
	for slot, ticket := range tickets {
		if ticket == 0 {
			continue
		}
		if pid, err := l.holderOf(slot); err == nil {
			all = append(all, process{holdings[slot], slot, pid, ticket})
		}
	}
	return all
}

// IgnoreUntil is for parking, in which the card shows less than the processes hold. The Limiter may be nil.
func (l *Limiter) IgnoreUntil(at time.Time) {
	if l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.ignoredUntil = at
	}
}

// Observe works out each process's overhead, which is what the card shows beyond its allocations.
func (l *Limiter) Observe(r Reading) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.terms == nil || r.Card < 0 || r.Card >= len(l.cards) || r.At.Before(l.ignoredUntil) {
		return
	}
	c, terms := &l.cards[r.Card], &l.terms.card[r.Card]
	counted, unmeasured := map[int]bool{}, false
	for _, p := range l.processes(r.Card) {
		counted[p.pid] = true
		used, listed := r.Processes[p.pid]
		word, contexts := (*uint64)(&terms.overhead[p.slot]), p.contexts()
		unmeasured = unmeasured || p.pid != 0 && contexts > 0 && !listed
		// The reading and the count agree only if no call came between them.
		changed := int64(p.holding.changed_at) >= r.At.UnixNano()
		if p.pid == 0 && r.Settled && !changed {
			atomic.StoreUint64(word, p.overheadWord(C.GONE, 0))
		}
		if p.pid == 0 || changed || p.holding.calls != 0 || !listed && contexts > 0 {
			continue
		}
		overhead := size.FromBytes(uint64(max(0, used.Bytes()-p.amount(C.PLAIN))))
		atomic.StoreUint64(word, p.overheadWord(contexts, overhead))
		if contexts > 0 && overhead > 0 {
			c.largestContext = max(c.largestContext, overhead/size.MiB(contexts))
			store(&terms.stand_in, min(c.largestContext, l.Allowance-l.margin()).Bytes())
		}
	}
	var uncounted size.MiB
	for pid, used := range r.Processes {
		switch {
		case counted[pid]:
		case c.counted[pid]: // it has ended since the reading
			counted[pid], r.Lingering = true, r.Lingering+used
		default:
			uncounted += used
		}
	}
	store(&terms.uncounted, uncounted.Bytes())
	store(&terms.lingering, r.Lingering.Bytes())
	if !r.CalmAt.IsZero() {
		store(&terms.calm_at, r.CalmAt.UnixNano())
	}
	c.counted, c.offer = counted, r.Offer
	l.setLoan(r.Card, c.loan)
	store(&terms.read_at, r.At.UnixNano())
	if time.Since(c.lentAt) >= keepUnusedLoan {
		l.repay(r.Card)
	}
	if unmeasured && l.driver != nil {
		l.driver.send(word{Counted: &Count{r.Card, l.use(r.Card)}})
	}
}

// use is at least what the fronts count on the card, for processes that are alive. It needs l.mu.
func (l *Limiter) use(card int) size.MiB {
	terms := &l.terms.card[card]
	bytes := int64(terms.uncounted + terms.lingering)
	for _, p := range l.processes(card) {
		if p.pid == 0 {
			continue
		}
		word := uint64(terms.overhead[p.slot])
		if word>>C.TICKET_SHIFT != p.ticket {
			word = 0
		}
		unmeasured := max(0, p.contexts()-int64(uint8(word>>C.CONTEXTS_SHIFT)))
		bytes += p.amount(C.PLAIN) + p.amount(C.MANAGED) + size.MiB(word%(1<<C.CONTEXTS_SHIFT)).Bytes() + unmeasured*int64(terms.stand_in)
	}
	return roundUp(bytes)
}

func roundUp(bytes int64) size.MiB {
	return size.FromBytes(uint64(max(0, min(bytes, largest))) + 1<<20 - 1)
}

// Refusal is an allocation that failed, and after which its process was granted nothing.
type Refusal struct {
	At          time.Time
	Asked, Held size.MiB
	// Shortage is true if it was within the share, and the card lacked the memory.
	Shortage bool
}

// Report is what an attempt was refused.
type Report struct {
	// Refusals are oldest first.
	Refusals []Refusal
	// HandledAt is when a process that had been refused was last granted something.
	HandledAt time.Time
}

// report needs l.mu.
func (l *Limiter) report() (report Report) {
	during := func(nanoseconds int64) (time.Time, bool) {
		at := time.Unix(0, nanoseconds)
		return at, !at.Before(l.opened) && !at.After(time.Now())
	}
	if at, valid := during(l.readWord(unsafe.Offsetof(layout.handled_at))); valid {
		report.HandledAt = at
	}
	for _, r := range readTally(l, unsafe.Offsetof(layout.refusal), make([]C.struct_refusal, C.MAX_REFUSALS)) {
		if at, valid := during(int64(r.at)); valid && r.ticket != 0 {
			report.Refusals = append(report.Refusals, Refusal{at, roundUp(int64(r.asked)), min(roundUp(int64(r.held)), l.Limit), r.shortage != 0})
		}
	}
	slices.SortFunc(report.Refusals, func(a, b Refusal) int { return a.At.Compare(b.At) })
	return report
}
