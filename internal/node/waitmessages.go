package node

// This file holds the messages about a task that has no process now. They follow the rules in messages.go.

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Events.

func waitingFor(w wait, t model.Task) string {
	text := "Waiting for GPU: " + w.describe(t)
	// A driver is not told the job's type, but a task that is sure to end is no service.
	if w.Lifespan != ledger.Ends && !w.Sleeps {
		text += " Nomad counts it as running, so if it is a service, a deployment takes it for healthy: give its `service` a `check`."
	}
	return text
}

func stillWaiting(w wait, t model.Task) string { return "Still waiting for GPU: " + w.describe(t) }

// Parts of messages.

var obstacles = map[ledger.Obstacle]string{
	ledger.Closed:        "too few cards are healthy and undrained",
	ledger.Foreign:       "programs outside Nomad leave too little memory",
	ledger.Excluded:      "a task whose memory it took is being rerun first, or may need to be",
	ledger.OwnerLimit:    "its owner has, or already waits for, all that the pool's max_per_owner allows",
	ledger.Yielders:      "other tasks are making way for it",
	ledger.KeptShare:     "the memory is kept for a task's restart, as gpu.keep says",
	ledger.Sleepers:      "the memory is kept so that sleeping services can wake; a task gets it with gpu.preemptible = true, or with a higher gpu.priority than theirs",
	ledger.Settling:      "memory that no share covers has yet to be freed",
	ledger.BehindWaiters: "the memory is held by allocations that have tasks waiting too, which is a deadlock if the holders are sidecars",
	ledger.Excess:        "other tasks use more than their shares",
	ledger.Reservation:   "Nomad has reserved the memory for a task that is about to start",
	ledger.Full:          "other tasks hold the memory",
}

func (w wait) describe(t model.Task) string {
	needs := "a share"
	if w.Share > 0 {
		needs = w.Share.String()
	}
	if w.Request.Count > 1 {
		needs += fmt.Sprintf(" on each of %d cards", w.Request.Count)
	}
	return fmt.Sprintf("needs %s and is number %d in the queue; it starts by itself when there is room. For now, %s. Its present place is in %s.",
		needs, w.Place, w.reason(), textReport(t))
}

func (w wait) reason() string { return whyWaiting(w.Waiter) + inBrackets(w.inTheWay()) }

func (w wait) inTheWay() string {
	return cmp.Or(strings.Join(w.notes, "; "), listOccupants(w.occupants, w.Task.Namespace))
}

func inBrackets(text string) string {
	if text == "" {
		return ""
	}
	return " (" + text + ")"
}

// holdings are by kind of hold. Each takes a task, a size and a card's label.
var holdings = map[ledger.Obstacle]string{
	ledger.Full:        "%s has %s of card %s",
	ledger.Yielders:    "%s is giving up %s of card %s",
	ledger.KeptShare:   "%s keeps %s of card %s",
	ledger.Sleepers:    "%s wakes on %s of card %s",
	ledger.Excess:      "%s uses %s of card %s beyond its share",
	ledger.Reservation: "%s gets %s of card %s",
	ledger.Excluded:    "%[1]s is on card %[3]s",
	ledger.Behind:      "%[1]s waits for card %[3]s",
}

// listOccupants names the first few.
func listOccupants(all []occupant, namespace string) string {
	var texts []string
	for _, o := range all[:min(3, len(all))] {
		if o.text == "" {
			o.text = fmt.Sprintf(holdings[o.Kind], describeTask(o.Task, namespace), o.Size, o.card)
		}
		texts = append(texts, o.text)
	}
	if more := len(all) - len(texts); more > 0 {
		texts = append(texts, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(texts, "; ")
}

func cardIsClosed(c model.Card) string {
	return fmt.Sprintf("card %s is closed: %s", c.Label(), cmp.Or(c.Problem, "drained"))
}

func programUses(f enforcer.Foreign, card string) string {
	return fmt.Sprintf("%s uses %s of card %s", processName(f.Name, f.PID), f.Used, card)
}

// The reasons in a task's report.
const (
	aboutToStart     = "it is about to start"
	awaitsRerun      = "it runs again as soon as its share is free"
	awaitsSupervisor = "its supervisor does not answer, so it cannot queue again: tell the node's operator"
)

func whyPulling(ref string, pulled *[2]size.MiB) string {
	if pulled == nil {
		return fmt.Sprintf("its image %q is not here yet", ref)
	}
	return fmt.Sprintf("%s of %s of its image %q are here", pulled[0], max(1, pulled[1]), ref)
}

func whyYielding(y yield, namespace string) string {
	if y.For.Alloc == "" && y.Cause == ledger.Idle {
		return "it has had no request for long, and is going to sleep"
	}
	if y.Cause == ledger.Asked {
		return "the node's operator has asked it to sleep"
	}
	return "it is making way for " + yieldsTo(y, namespace)
}

// notRunning answers an exec.
func notRunning(now control.Now) string {
	switch {
	case now.State == control.Ended:
		return "The task is not running: it has ended."
	case now.Position != nil:
		return fmt.Sprintf("The task is not running: it is number %d in the queue for a GPU share. For now, %s.", *now.Position, *now.Reason)
	case now.Reason != nil:
		return fmt.Sprintf("The task is not running: %s.", *now.Reason)
	}
	return "The task is not running: it is just starting or ending. Try again."
}
