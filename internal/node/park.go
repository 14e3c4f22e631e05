package node

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/checkpoint"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// A task that parks yields as any other, but its attempt lives on: frozen, with no watch and no booking,
// while the task waits or sleeps. Its next grant restores that attempt in place of launching another.

const (
	// parkingDriver is the first of NVIDIA's whose calls work for a task that sees only some of the cards.
	parkingDriver = 580
	leastCopyTime = 5 * time.Second
	// closedFor is how long a parked service waits for its card to open, before it starts afresh on any.
	closedFor = 5 * time.Second
)

// parking is the part of a record that says how its attempt stands with parking.
type parking struct {
	// MayPark is true of an attempt that will try to. It keeps to its cards from its start, so that its room there is kept.
	MayPark bool `json:"may_park,omitempty"`
	// Parks counts those of the attempt that the driver has seen. Parked is true from then until the next grant.
	Parks  int  `json:"parks,omitempty"`
	Parked bool `json:"parked,omitempty"`
	// ParkedUse is what must be free on each card for the restore.
	ParkedUse size.MiB `json:"parked_use_mib,omitempty"`
}

// chooseParking comes before each launch.
func (t *Task) chooseParking() {
	if !t.Job.Park || t.RestoreFailed {
		return
	}
	version := t.node.layout.Load().DriverVersion
	major, _, _ := strings.Cut(version, ".")
	switch number, _ := strconv.Atoi(major); {
	case !t.node.config.Parking:
		t.tellNotParked(parkingIsOff)
	case anyUnified(t.node.cards(t.Grant.Cards)):
		t.tellNotParked(parkingFreesNothing)
	case number < parkingDriver:
		t.tellNotParked(driverCannotPark(version))
	case t.node.card(t.Grant.Cards[0]).IsInstance():
		t.tellNotParked(onAnInstance)
	case t.borrows() && !t.Limiter:
		t.tellNotParked(mayBorrowUnseen)
	default:
		t.MayPark = true
	}
}

// planPark is nil if this yield must end the attempt.
func (t *Task) planPark(cause ledger.Cause) *sandbox.Park {
	// A task that is stopping may be saving its work. A service that is not ready may be stuck, and has nothing to lose.
	if !t.MayPark || t.stopped.Err() != nil || t.Job.Sleep != nil && !t.isReady() {
		return nil
	}
	library, err := t.node.host.FindCUDA(t.node.machine())
	t.node.mu.Lock()
	hasLoan := slices.ContainsFunc(t.Grant.Cards, func(uuid string) bool { return t.node.ledger.Claims(uuid).Loans[t.who()] > 0 })
	t.node.mu.Unlock()
	switch {
	case err != nil:
		t.tellNotParked(err.Error())
	case cause == ledger.Outsider:
		t.tellNotParked(outsiderCannotWait)
	case hasLoan || cause == ledger.Loan:
		t.tellNotParked(hasALoan)
	default:
		plan := &sandbox.Park{Most: t.Grant.Share * size.MiB(len(t.Grant.Cards))}
		for _, uuid := range t.Grant.Cards {
			used := t.watches[0].Usage(uuid).Used
			if t.status.Parked {
				used = max(used, t.ParkedUse) // its restore is still under way
			}
			plan.Used += used
		}
		plan.Copier = checkpoint.Copier{Library: library, LockWithin: t.copyTime(0) / 2, Within: t.copyTime(plan.Used)}
		plan.Most, t.ParkedUse = max(plan.Most, plan.Used), max(t.Grant.Share, t.watches[0].Usage("").Used)
		return plan
	}
	return nil
}

// copyTime allows a second for each GiB, which is a fifth of a copy's usual speed.
func (t *Task) copyTime(copied size.MiB) time.Duration {
	return max(t.yieldOrder().Timeout, leastCopyTime) + time.Duration(copied/size.GiB)*time.Second
}

func (t *Task) tellNotParked(why string) { t.routineEvent(notParked(why)) }

// hasParked is true until the driver has acted on that.
func (t *Task) hasParked() bool { return t.status.Attempt == t.Attempt && t.status.Parks > t.Parks }

// park leaves the running phase, unless the attempt is stopped or must end after all. It is then restored first, so that it can save its work.
func (t *Task) park() {
	t.Parks = t.status.Parks
	left := t.leftOnCards()
	leaves := left == 0 && t.stopped.Err() == nil
	if leaves {
		// It may have grown since the yield began.
		t.ParkedUse = min(t.ParkedUse, cmp.Or(t.watches[0].Usage("").Peak, t.ParkedUse))
		t.endWatch(t.onNotice)
		t.Peak, t.watches = t.peak(), nil
	} else if left > 0 {
		t.tellNotParked(staysOnCard(left))
	}
	if leaves && t.Order == nil {
		t.Parked = true
		t.resume(time.Now())
		return
	}
	if t.Yield != nil {
		t.Yield = &yield{Cause: t.Yield.Cause, For: t.Yield.For, At: time.Now()}
	}
	t.save()
}

// leftOnCards is memory that the calls cannot move, such as that of graphics, or of a process that started during the copy.
func (t *Task) leftOnCards() size.MiB {
	for began := time.Now(); ; time.Sleep(10 * settleEvery) {
		t.watches[0].Refresh()
		if left := t.watches[0].Usage("").Used; left == 0 || time.Since(began) >= model.LongestLinger {
			return left
		}
	}
}

// askToRestore is repeated by each process that takes the attempt over.
func (t *Task) askToRestore() {
	if attempt, parks := t.Attempt, t.Parks; t.status.Parked && t.Order == nil {
		t.post(func() error { return t.supervisor.Restore(attempt, parks) }) // its death is seen through updates
	}
}

// canRestore goes by the cards' readings. A booking overlooks a little foreign memory, and a restore that lacks any is final.
func (t *Task) canRestore() bool {
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	return !slices.ContainsFunc(t.node.cards(t.Grant.Cards), func(c model.Card) bool { return c.Total-c.Reserve-t.node.readings[c.UUID].Used < t.ParkedUse })
}

// noteParking follows the end of an attempt that may have tried to park. After a failed restore
// the task parks no more, or it might never get the signal at which it saves its work.
func (t *Task) noteParking(exit sandbox.Exit) {
	if t.stopped.Err() != nil {
		return
	}
	if exit.NotParked != "" {
		t.tellNotParked(exit.NotParked)
	}
	if exit.NotRestored != "" {
		t.RestoreFailed = !t.Parked
		t.routineEvent(notRestored(exit.NotRestored))
	}
}

// unpark is for an attempt that has ended while it was parked. The task's next grant starts it afresh.
func (t *Task) unpark() {
	t.noteParking(*t.status.Exit)
	t.FreeAttempts++
	t.forgetAttempt()
	t.save()
}
