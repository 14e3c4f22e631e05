package node

// This file holds the messages about turns, pools, loans and sleep. They follow the rules in messages.go.

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/plural"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// Refusals at the start.

func errPoolRule(pool model.Pool, rule string, cause error) error {
	return fmt.Errorf("pool %q has the rule `%s`, and %w. The node's operator can change the rule in the agent's config", pool.Name, rule, cause)
}

func errOtherNamespace(namespace string) error {
	return fmt.Errorf("it does not list the namespace %q: use another pool", namespace)
}

func errNeedsDevice(pool model.Pool) error {
	return fmt.Errorf("so takes only what Nomad has counted: ask with device %q in `resources`, and with no size or memory_max in the `gpu` block",
		model.DeviceName(model.Card{Pool: pool}.Device(false).Type))
}

func errAboveOwnersLimit(needs, limit size.MiB) error {
	return fmt.Errorf("the task alone needs %s of the %s that an owner may have: ask for less", needs, limit)
}

func errDevicesOnOneCard(blocks int, pool []model.Card) error {
	const start = "Nomad put two of the task's `device` blocks on one card"
	// A task with several cards can have no MIG instance.
	if pool = slices.DeleteFunc(slices.Clone(pool), model.Card.IsInstance); len(pool) < blocks {
		return fmt.Errorf("%s, as the pool has only %s on this node. Use one block with the sum of their counts, or add this to the job:\n%s",
			start, plural.Count(len(pool), "card"), constraint("${attr.driver.gpushare.healthy_cards}", ">=", blocks))
	}
	var mends []string
	for i, c := range pool[:blocks] {
		mends = append(mends, fmt.Sprintf("# in block %d\n%s", i+1, constraint("${device.attr.index}", "=", c.Index)))
	}
	return fmt.Errorf("%s, and no other card can safely stand in. Add one of these to each block:\n%s", start, strings.Join(mends, "\n"))
}

func constraint(attribute, operator string, value int) string {
	return fmt.Sprintf("constraint {\n  attribute = %q\n  operator  = %q\n  value     = \"%d\"\n}", attribute, operator, value)
}

// Events.

func yieldingTo(y yield, spare bool, namespace string, order sandbox.Yield) string {
	why := map[ledger.Cause]string{
		ledger.Priority:  "has a higher priority",
		ledger.Loan:      "needs the memory that this task had borrowed",
		ledger.Wake:      "is a service that wakes, and this task had its room",
		ledger.Stalemate: "and this task each keep asking for memory that the other has borrowed",
	}[y.Cause]
	if spare && y.Cause == ledger.Priority {
		why = "needs the memory, and this task has only spare devices"
	}
	if y.Park != nil {
		return fmt.Sprintf("Yielding: %s %s. This task is parked in RAM, and goes on where it was when its card has room.", yieldsTo(y, namespace), why)
	}
	return fmt.Sprintf("Yielding: %s %s. This task gets %s and %s to save its work, and runs again in this allocation when there is room.",
		yieldsTo(y, namespace), why, signalName(order), order.Timeout)
}

func loanRecalled(card model.Card, used, share size.MiB) string {
	return fmt.Sprintf("Yielding at once: the task had grown to %s of %s on a share of %s, into memory that is booked for others. "+
		"It runs again in this allocation, with a larger share.", used, cardName(card), share)
}

func loanRefused(share size.MiB) string {
	return fmt.Sprintf("Retrying with a larger share: the task ran out of GPU memory above its guaranteed %s. It runs again in this allocation; nothing needs changing.", share)
}

// Exit messages.

func cannotFit(needs, most size.MiB, beside []occupant, namespace string) string {
	return fmt.Sprintf("GPU out of memory beside tasks that stay: the task needs at least %s, and at most %s can be had on this node%s. "+
		"Use less, or run it where there is more room. To have it wait for them instead, set gpu.memory to what it needs.", needs, most, inBrackets(listOccupants(beside, namespace)))
}

// Parts of messages.

const (
	raisedShare = "It is larger than before, so that the task need not borrow again."
	cutShare    = "No more can be guaranteed beside the other tasks."
)

func yieldsTo(y yield, namespace string) string {
	switch {
	case y.For.Alloc != "":
		return describeTask(y.For, namespace)
	case y.Cause == ledger.Outsider:
		return "a program outside Nomad"
	}
	return "a task for which Nomad has reserved a device"
}

func learnedFrom(runs int) string {
	if runs == 0 {
		return "Its size is the pool's default, as no earlier run is known."
	}
	return fmt.Sprintf("Its size is learned from %s.", plural.Count(runs, "earlier run"))
}

func mayBorrow(limit size.MiB) string { return fmt.Sprintf("It may borrow up to %s in all.", limit) }

var rules = map[ledger.Rule]string{
	ledger.ByArrival:  "that came earlier",
	ledger.BySpare:    "that are not on spare devices",
	ledger.ByClaim:    "that are being rerun, restarted or woken",
	ledger.ByPriority: "of a higher priority",
	ledger.ByLongWait: "whose owners have had no turn for long",
	ledger.ByDevice:   "for which Nomad has reserved a device",
	ledger.ByUse:      "whose owners have used less lately",
}

// whyWaiting names the rule that holds a waiter.
func whyWaiting(w ledger.Waiter) string {
	switch {
	case w.Obstacle == ledger.Behind:
		return "the free memory is kept for tasks " + rules[w.Rule]
	case w.Obstacle == ledger.Full && w.Place > 1 && w.Rule != ledger.ByArrival:
		return "it comes after tasks " + rules[w.Rule] + ", and " + obstacles[w.Obstacle]
	}
	return obstacles[w.Obstacle]
}

func signalName(order sandbox.Yield) string {
	if name := unix.SignalName(order.Signal); name != "" {
		return name
	}
	return order.Signal.String()
}
