package node

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/guest"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/usage"
)

// guestEndEvery is how soon a guest's end is seen. Nomad tells only its own driver.
const guestEndEvery = 200 * time.Millisecond

// guestRecord is all that a new driver needs to carry on with a task of another
// driver. It outlasts the task's end, so that no other task can use its reservations.
type guestRecord struct {
	Version      int                 `json:"version"`
	Task         guest.Task          `json:"task"`
	Reservations []reservation.Entry `json:"reservations"`
	// Attempt counts the starts of the task that were seen, and Since is when the last was.
	Attempt int       `json:"attempt"`
	Since   time.Time `json:"since"`
	Ended   bool      `json:"ended"`
	// Order is why the watchdog is killing it. Reported keeps a verdict that stops nothing to one.
	Order    *enforcer.Notice `json:"order"`
	Reported bool             `json:"reported"`
	// Untold are the verdicts of the guard, which the next driver passes on.
	Untold []news `json:"untold"`
	// Meter and Peak are for `gpushare usage`.
	Meter usage.Meter `json:"meter"`
	Peak  *size.MiB   `json:"peak_mib"`
}

func (r guestRecord) key() string { return keyOf(nameOf(r.Task.Task)) }

func (r guestRecord) cards() (uuids []string) {
	for _, grant := range grantsOf(r.Reservations) {
		uuids = append(uuids, grant.Cards...)
	}
	return uuids
}

func (r guestRecord) devicesOn(uuid string) (devices int) {
	for _, e := range r.Reservations {
		if e.Card == uuid {
			devices += len(e.Instances)
		}
	}
	return devices
}

// Guest is one start of another driver's task. Its goroutine, run, owns the record. Others read saved.
type Guest struct {
	guestRecord
	saved atomic.Pointer[guestRecord]
	node  *Node
	// watches has one for each card, as the shares may differ.
	watches []*enforcer.Watch
	report  Report
	// seenAt is when it was last seen to run.
	seenAt time.Time
	// ordered wakes its goroutine to save the watchdog's order.
	ordered chan struct{}
	done    chan struct{}
}

// book puts the guest in the ledger and under watch. It runs already, so it is booked whether or not it fits.
func (g *Guest) book() {
	n, task := g.node, g.Task
	g.report = n.host.OpenReport(report.Subject{AllocDir: task.AllocDir, Task: task.Name, Job: task.Job, Alloc: task.Alloc})
	grants := grantsOf(g.Reservations)
	var shares []report.Card
	for i, c := range n.cards(g.cards()) {
		shares = append(shares, report.Card{Name: cardName(c), Share: grants[i].Share, Total: c.Total})
	}
	g.report.Attempt(g.Attempt, g.Since, shares)
	chartBusy := g.report.Busy
	for i, grant := range grants {
		g.watches = append(g.watches, n.watchdog.Watch(enforcer.Tenant{
			Task: task.Task, Grant: grant, Guest: true, ChartBusy: chartBusy,
			ChartEach: func(_ int, at time.Time, own, others size.MiB) { g.report.Sample(i, at, own, others) },
			Pids:      func() ([]int, error) { return n.host.Guests.Pids(task) }, Kill: g.onOrder,
		}))
		chartBusy = nil // only the first card's is kept
	}
	n.changeLedger(func(l *ledger.Ledger, now time.Time) {
		n.guests[g.key()] = g
		for _, grant := range grants {
			l.Restore(ledger.Ticket{ID: g.key() + "/" + grant.Cards[0], Name: nameOf(task.Task), Alloc: task.Alloc, Task: task.Task, Role: g.key()}, grant, now)
		}
	})
}

// grantsOf adds up the reservations on each card.
func grantsOf(reservations []reservation.Entry) (grants []ledger.Grant) {
	for _, r := range reservations {
		i := slices.IndexFunc(grants, func(g ledger.Grant) bool { return g.Cards[0] == r.Card })
		if i < 0 {
			i, grants = len(grants), append(grants, ledger.Grant{Cards: []string{r.Card}})
		}
		grants[i].Share += r.Share
		grants[i].Limit += r.Share
	}
	return grants
}

// run follows the guest to its end.
func (g *Guest) run() {
	looks := time.NewTicker(guestEndEvery)
	defer looks.Stop()
	for {
		if pids, err := g.node.host.Guests.Pids(g.Task); err == nil && len(pids) == 0 {
			g.end()
			return
		}
		g.seen()
		if g.Order != nil {
			// The last driver may have died between the order and the kill, or a fork may have outrun it.
			g.kill()
		}
		select {
		case <-g.ordered:
		case <-looks.C:
		case <-g.node.ctx.Done():
			return
		}
		g.takeNotices()
	}
}

func (g *Guest) takeNotices() {
	for _, w := range g.watches {
		for len(w.Notices) > 0 {
			g.onNotice(<-w.Notices)
		}
	}
}

func (g *Guest) onNotice(n enforcer.Notice) {
	switch {
	case n.Kind != enforcer.Exceeded:
		return
	case n.Stopped:
		g.Order = cmp.Or(g.Order, &n)
	case !g.Reported:
		g.Reported = true
		g.verdict(control.Reported, n)
	}
	g.save()
}

// onOrder is the watchdog's way to stop the guest, and does not block.
func (g *Guest) onOrder() {
	nudge.Send(g.ordered)
	go g.kill()
}

// kill may be called from any goroutine. It cannot reach a later start of the task.
func (g *Guest) kill() {
	task := g.saved.Load().Task
	awaitRecord(func() bool { return g.saved.Load().Order != nil && g.node.blameIsOnRecord(task.Task) })
	if err := g.node.host.Guests.Kill(task); err != nil {
		g.log().Error("could not kill a task of another driver", "error", err)
	}
}

// end is the one place where a guest ends. Its share is freed last.
func (g *Guest) end() {
	for _, w := range g.watches {
		w.End()
	}
	g.takeNotices()
	code := noExitCode
	if g.Order != nil {
		code = 128 + int(syscall.SIGKILL)
		g.verdict(control.ShareExceeded, *g.Order)
	}
	g.report.Ended(time.Now(), code)
	g.report.Finish(control.Now{State: control.Ended, Time: time.Now()})
	g.Ended = true
	g.save()
	g.node.changeLedger(func(l *ledger.Ledger, now time.Time) {
		for _, w := range g.watches {
			// Nomad may be restarting it, and would not wait for room.
			if id := g.key() + "/" + w.Grant.Cards[0]; g.Order == nil {
				l.Keep(id, now.Add(defaultKeep), now)
			} else {
				l.Remove(id, now)
			}
		}
	})
	close(g.done)
	// Its next start may be running already, and could not be booked until now.
	nudge.Send(g.node.lookout.soon)
	g.node.adjustGuard()
}

// verdict goes to the allocation's files in place of an event, which only the task's own driver can send.
func (g *Guest) verdict(kind control.VerdictKind, n enforcer.Notice) {
	card, share := g.node.card(n.Card), g.watchOn(n.Card).Grant.Share
	what := news{Time: time.Now(), Verdict: kind, Message: guestExceeded(card, n, share)}
	g.report.Verdict(what.Time, kind, what.Message, g.node.ceilingOn([]string{n.Card}).mendForDevices(g.devicesOn(n.Card), share, n.Used))
	g.Untold = append(g.Untold, what)
	g.tellUntold()
}

func (g *Guest) tellUntold() {
	if g.node.isGuard {
		return
	}
	for _, what := range g.Untold {
		g.log().Info("verdict", "kind", what.Verdict, "namespace", g.Task.Namespace, "attempt", g.Attempt,
			"cards", g.cards(), "share_mib", int64(grantsOf(g.Reservations)[0].Share), "reason", what.Message)
		g.node.noteVerdict(g.Task.Task, what)
	}
	g.Untold = nil
}

func (g *Guest) watchOn(card string) *enforcer.Watch {
	return g.watches[slices.IndexFunc(g.watches, func(w *enforcer.Watch) bool { return w.Grant.Cards[0] == card })]
}

// running is true until its share is free.
func (g *Guest) running() bool {
	select {
	case <-g.done:
		return false
	default:
		return true
	}
}

// save may fail: the next driver then finds the task anew.
func (g *Guest) save() {
	g.meter()
	path := g.node.guestPath(g.key())
	_ = os.MkdirAll(filepath.Dir(path), 0o700) // the write fails too
	if err := g.node.host.WriteFile(path, g.guestRecord); err != nil {
		g.log().Warn("could not save the record of another driver's task", "error", err)
	}
	g.saved.Store(new(g.guestRecord))
}

func (g *Guest) log() hclog.Logger {
	return g.node.log.With("alloc_id", g.Task.Alloc, "job", g.Task.Job, "task", g.Task.Name, "task_driver", g.Task.Driver)
}
