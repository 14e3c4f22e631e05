package driver

// This file holds what a task's owner reads in Nomad. Each message starts with
// fixed words that people search for, gives figures, and says what to do.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
)

// Refusals at the start.

var (
	errNotRoot     = errors.New("gpushare needs root to make sandboxes and watch the cards: run the Nomad client as root")
	errHostNetwork = errors.New(`this node keeps tasks off the host's network: set network = "none" in the task's config, ` +
		`or give the group a network block with mode = "bridge"`)
	errDeviceGone = errors.New("the card that Nomad reserved for this task is no longer on the node: stop the allocation to have it placed again")
	errImageGone  = errors.New("its image has gone from the node's cache; restart the task to pull it again")
)

func errCardGone(uuid string) error {
	return fmt.Errorf("card %s is no longer on the node; restart the task", uuid)
}

func errNoCards(notes []string) error {
	return fmt.Errorf("the task asks for a GPU, but this node has none that can be shared (%s). "+
		"To keep the job off such nodes, add a constraint that ${attr.driver.gpushare.healthy_cards} > 0",
		cmp.Or(strings.Join(notes, "; "), "no NVIDIA card was found"))
}

func errNoSuchPool(name string, pools []fingerprint.Pool) error {
	return fmt.Errorf("this node has no pool %q; its pools are %s", name, poolNames(pools))
}

func errEmptyPool(name string, pools []fingerprint.Pool) error {
	return fmt.Errorf("pool %q has no cards on this node: set gpu.pool to one of %s", name, poolNames(pools[1:]))
}

// shortfall says what was asked, and the most there is.
func shortfall(asked, most ledger.Request) string {
	var parts []string
	if asked.Count > most.Count {
		parts = append(parts, fmt.Sprintf("gpu.count = %d, but pool %q has %s on this node", asked.Count, asked.Pool, count(most.Count, "card")))
	}
	if asked.Memory > most.Memory {
		parts = append(parts, fmt.Sprintf("gpu.memory is %s, but the most that pool %q can give on this node is %s", asked.Memory, asked.Pool, most.Memory))
	}
	return strings.Join(parts, ", and ")
}

func errTooMuch(asked, most ledger.Request) error {
	return fmt.Errorf("%s: ask for less, or set gpu.clamp = true to take the most there is", shortfall(asked, most))
}

func clampedTo(asked, most ledger.Request) string { return "Clamped: " + shortfall(asked, most) + "." }

func errUserNotAllowed(name string, allowed []string) error {
	return fmt.Errorf("user = %q is not in this node's allowed_users %q: remove `user` from the task, or ask the operator to allow it", name, allowed)
}

func errNoSuchUser(name string, cause error) error {
	return fmt.Errorf("user = %q has no account on this node (%w): create it, or remove `user` from the task", name, cause)
}

func errNoSuchSignal(name string) error {
	return fmt.Errorf(`%q is not a signal: write a name such as "SIGTERM"`, name)
}

// Events.

const noCDISpec = "No NVIDIA libraries in the image: this node has no CDI spec for the card, so CUDA will not find it. " +
	"On the node, run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."

var obstacles = map[ledger.Obstacle]string{
	ledger.Closed:   "too few cards are healthy and undrained",
	ledger.Foreign:  "programs outside Nomad leave too little memory",
	ledger.Barred:   "a task that it ran out of memory is being rerun first",
	ledger.Behind:   "the free memory is kept for tasks that came earlier",
	ledger.Settling: "memory that no share covers has yet to be freed",
	ledger.Full:     "other tasks hold the memory",
}

func waitingFor(w wait, namespace string) string {
	needs := w.Needs.String()
	if w.Request.Count > 1 {
		needs += fmt.Sprintf(" on each of %d cards", w.Request.Count)
	}
	return fmt.Sprintf("Waiting for GPU: needs %s and is number %d in the queue; it starts by itself when there is room. For now, %s%s.",
		needs, w.Place, obstacles[w.Obstacle], occupants(w.cards, namespace))
}

// occupants names the few that matter most: closed cards, then the largest users.
func occupants(cards []control.Card, namespace string) string {
	type occupant struct {
		text   string
		weight size.MiB
	}
	var all []occupant
	for _, c := range cards {
		if c.Drained || !c.Healthy {
			all = append(all, occupant{fmt.Sprintf("card %d is closed: %s", c.Index, cmp.Or(c.Problem, "drained")), c.Total})
			continue
		}
		for _, h := range c.Holders {
			all = append(all, occupant{fmt.Sprintf("%s has %s of card %d", taskName(h.Task, namespace), h.Share, c.Index), h.Share})
		}
		for _, f := range c.Foreign {
			all = append(all, occupant{fmt.Sprintf("%s uses %s of card %d", processName(f.Name, f.PID), f.Used, c.Index), f.Used})
		}
	}
	if len(all) == 0 {
		return ""
	}
	slices.SortStableFunc(all, func(a, b occupant) int { return cmp.Compare(b.weight, a.weight) })
	var texts []string
	for _, o := range all[:min(3, len(all))] {
		texts = append(texts, o.text)
	}
	if more := len(all) - len(texts); more > 0 {
		texts = append(texts, fmt.Sprintf("and %d more", more))
	}
	return " (" + strings.Join(texts, "; ") + ")"
}

func pullingImage(ref string, done, total size.MiB) string {
	if done == 0 {
		return fmt.Sprintf("Pulling image %q (%s). No GPU share is booked until it is here.", ref, max(1, total))
	}
	return fmt.Sprintf("Pulling image %q: %s of %s.", ref, done, total)
}

func shareGranted(share size.MiB, cards []fingerprint.Card, waited time.Duration, remarks []string) string {
	on, when := "on", "with no wait"
	if len(cards) > 1 {
		on = "on each of"
	}
	if waited >= quietWait {
		when = "after waiting " + waited.Round(100*time.Millisecond).String()
	}
	granted := fmt.Sprintf("GPU share granted: %s %s %s, %s.", share, on, strings.Join(cardNames(cards), ", "), when)
	return strings.Join(append([]string{granted}, remarks...), " ")
}

func noHardLimit(cause error) string {
	return fmt.Sprintf("No hard limit: the NVIDIA driver did not set it (%v). Framework caps and the watchdog hold the task to its share instead.", cause)
}

func nearShare(used, share size.MiB) string {
	return fmt.Sprintf("Near GPU share: using %s of %s. A task that outgrows its share is stopped; if this one needs more, raise the share in the job.", used, share)
}

func retrying(blame string, attempt, attempts int) string {
	return fmt.Sprintf("Retrying after a neighbour's burst: %s, and this task ran out of GPU memory within its own share. "+
		"Attempt %d of %d starts when the memory is free; nothing needs changing.", blame, attempt, attempts)
}

func gpuPeak(peak *size.MiB, share size.MiB) string {
	if peak == nil {
		return fmt.Sprintf("GPU peak: not measured, as no reading of the card gave a figure for this task. Its share was %s.", share)
	}
	return fmt.Sprintf("GPU peak: %s of a %s share (%d%%). For a chart, open gpu-reports in the allocation's Files tab (not the task's).", *peak, share, *peak*100/share)
}

func unknownKillSignal(cause error) string {
	return fmt.Sprintf("Unknown kill_signal: %v. Stopping with the default signal.", cause)
}

// Exit messages.

func shareExceeded(card fingerprint.Card, n enforcer.Notice, share size.MiB, j job) string {
	message := fmt.Sprintf("GPU share exceeded: the task used %s of %s, and its share is %s.", n.Used, cardName(card), share)
	if n.Kind == enforcer.Crowding {
		message += " So small an excess is allowed only until it keeps another task from running."
	}
	fitting := (n.Used + size.GiB - 1) / size.GiB
	switch {
	case n.Used > card.Usable:
		message += fmt.Sprintf(" The most this card can give is %s: use less, or a larger card.", card.Usable)
	case len(j.Devices) > 0:
		message += fmt.Sprintf(" Use less, or raise the count in the `device` block to cover at least %d GiB.", fitting)
	case fitting*size.GiB > card.Usable:
		message += " Use less, or ask for the whole card with gpu.fraction = 1."
	default:
		message += fmt.Sprintf(" Use less, or set gpu.memory to at least %dGiB.", fitting)
	}
	return message + onlyReported(n)
}

func onlyReported(n enforcer.Notice) string {
	if n.Stopped {
		return ""
	}
	return " This node only reports, so the task runs on."
}

func cardUnreadable(card fingerprint.Card, n enforcer.Notice) string {
	return fmt.Sprintf("GPU unreadable: %s gave %s, so its shares cannot be enforced. The task is not to blame: run it again, and tell the node's operator.%s",
		cardName(card), n.Cause, onlyReported(n))
}

func cardFault(card fingerprint.Card, n enforcer.Notice) string {
	return fmt.Sprintf("GPU fault on %s: %s. The task is not to blame: run it again, and tell the node's operator.%s", cardName(card), n.Cause, onlyReported(n))
}

func shareTooSmall(g ledger.Grant, peak *size.MiB, j job) string {
	seen, mend := "", "raise gpu.memory or gpu.fraction"
	if peak != nil {
		seen = fmt.Sprintf(" (it had reached %s)", *peak)
	}
	if len(j.Devices) > 0 {
		mend = "raise the count in the `device` block"
	}
	if g.Fraction == 1 {
		mend = "use a larger card"
	}
	return fmt.Sprintf("GPU out of memory: the task needed more than its own share of %s%s. No neighbour was to blame, so it is not rerun. "+
		"Use less, such as a smaller batch, or %s.", g.Share, seen, mend)
}

func outOfRetries(blame string, retries int) string {
	return fmt.Sprintf("GPU out of memory through a neighbour's fault: %s, while this task was within its share. "+
		"It has no reruns left (gpu.retries = %d): run it again, or raise gpu.retries.", blame, retries)
}

func outOfMemoryUnwatched(share size.MiB) string {
	return fmt.Sprintf("GPU out of memory while the node's agent was down, so whose fault it was is unknown. "+
		"Run it again; if it fails again, it needs more than its share of %s.", share)
}

func outOfRAM(limit size.MiB) string {
	cause := "the node ran out"
	if limit > 0 {
		cause = "its limit is " + limit.String()
	}
	return fmt.Sprintf("Out of host RAM, not GPU memory: the kernel killed a process of the task; %s. Raise `memory` in the task's `resources` block.", cause)
}

// crashed also knows the codes with which a shell passes on its child's death.
func crashed(code int) string {
	signal := syscall.Signal(code - 128)
	if !slices.Contains([]syscall.Signal{syscall.SIGSEGV, syscall.SIGBUS, syscall.SIGILL, syscall.SIGFPE, syscall.SIGABRT}, signal) {
		return ""
	}
	return fmt.Sprintf("Crashed: %s (%s, exit code %d). gpushare did not stop it, and it showed no GPU out-of-memory error: look in the task's stderr.",
		signal, unix.SignalName(signal), code)
}

func timeLimit(limit time.Duration) string {
	return fmt.Sprintf("Time limit: the task was killed after running for %s. Make it faster, or raise time_limit.", limit)
}

func waitedTooLong(limit time.Duration, w wait, namespace string) string {
	return fmt.Sprintf("Waited too long: no GPU share within %s, because %s%s. Ask for less, or raise gpu.max_wait.",
		limit, obstacles[w.Obstacle], occupants(w.cards, namespace))
}

func stoppedUnstarted(attempts int) string {
	if attempts > 0 {
		return "Stopped before its rerun began."
	}
	return "Stopped before it began: the command never ran."
}

func couldNotStart(cause string) string { return "Could not start: " + printable(cause) }

func supervisorDied(lastWords string) string {
	return fmt.Sprintf("Supervisor died: the process that looks after this task on the node ended (%s), and the task with it, so there is no exit code. "+
		"The task is not to blame: run it again.", cmp.Or(printable(lastWords), "it was killed"))
}

const notRunningYet = "The task is not running: it is waiting for its GPU share or its image, or has ended."

// Parts of messages.

func blame(c enforcer.Culprit, card fingerprint.Card, namespace string) string {
	switch {
	case c.Share > 0:
		return fmt.Sprintf("%s used %s of %s on a share of %s", taskName(c.Task, namespace), c.Used, cardName(card), c.Share)
	case c.PID != 0:
		return fmt.Sprintf("%s used %s of %s", processName(c.Name, c.PID), c.Used, cardName(card))
	default:
		return fmt.Sprintf("memory that no running process owns, such as CUDA managed memory, took %s of %s", c.Used, cardName(card))
	}
}

// taskName keeps other namespaces' names from a reader who may not be allowed to see them.
func taskName(t control.Task, readerNamespace string) string {
	if t.Namespace != readerNamespace {
		return "another task"
	}
	return fmt.Sprintf("task %s of job %s", quoted(t.Name), quoted(t.Job))
}

func processName(name string, pid int) string {
	return fmt.Sprintf("program %s (pid %d, outside gpushare)", quoted(name), pid)
}

func cardName(c fingerprint.Card) string {
	if c.Model == "" {
		return "card " + c.UUID
	}
	return fmt.Sprintf("card %d (%s)", c.Index, c.Model)
}

func cardNames(cards []fingerprint.Card) []string {
	names := make([]string, len(cards))
	for i, c := range cards {
		names[i] = cardName(c)
	}
	return names
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// quoted spells out control characters. Nomad shows a double quote in an exit message with a backslash.
func quoted(name string) string {
	text := strconv.Quote(name)
	return "'" + text[1:len(text)-1] + "'"
}

// printable keeps control characters in a job's text away from terminals.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

// describeNode is the driver's line on the node's page.
func describeNode(cards []fingerprint.Card, notes []string) string {
	parts := []string{"Sharing " + count(len(cards), "card")}
	if len(cards) == 0 {
		parts[0] = "No NVIDIA card to share, so only tasks that need none can run"
	}
	for _, c := range cards {
		if c.Problem != "" {
			parts = append(parts, fmt.Sprintf("%s is unhealthy: %s", cardName(c), c.Problem))
		}
	}
	return strings.Join(append(parts, notes...), "; ")
}
