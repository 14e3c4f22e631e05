package node

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/internal/guest"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nudge"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/statefile"
)

// A guest is a task of another driver that reserved a device. Nomad does not
// say who reserved one, so this file matches reservations to the running tasks.

const (
	// lookEvery is how soon a guest that has not touched its card is booked.
	lookEvery = time.Second
	// lookWithin is how long a sample waits to learn whose a new process is.
	lookWithin = 100 * time.Millisecond
	// lookStuckAfter is when the operator is told of a look that has not ended.
	lookStuckAfter = 5 * time.Second
)

var errLookStuck = errors.New("reading about a process has not returned; look for one in state D with `ps -eo pid,stat,comm`")

// lookout is how others reach the goroutine that looks for guests.
type lookout struct {
	// now asks for a look, and has what to close after it. soon asks for one that nobody waits for.
	now  chan chan struct{}
	soon chan struct{}
	// began is nil between looks.
	began atomic.Pointer[time.Time]
}

func newLookout() *lookout {
	return &lookout{now: make(chan chan struct{}), soon: make(chan struct{}, 1)}
}

func (l *lookout) overdue() bool {
	began := l.began.Load()
	return began != nil && time.Since(*began) >= lookWithin
}

func (n *Node) killsGuests() bool {
	return !n.config.Watchdog.ReportOnly && !n.config.Watchdog.ReportGuests
}

func (n *Node) guestPath(key string) string {
	return filepath.Join(n.config.StateDir, "guests", key+".json")
}

func (n *Node) allGuests() []*Guest {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.guests))
}

// restoreGuests books those that were running. One whose record is lost is found anew.
func (n *Node) restoreGuests() {
	files, _ := os.ReadDir(filepath.Dir(n.guestPath(""))) // a new node has none
	for _, file := range files {
		r, err := statefile.Read[guestRecord](n.guestPath(strings.TrimSuffix(file.Name(), ".json")))
		if err != nil || r.Version != formatVersion || len(r.Reservations) == 0 {
			continue
		}
		g := n.newGuest(r)
		if !n.isGuard && g.PendingEvents != nil {
			for _, what := range g.PendingEvents {
				g.announce(what)
			}
			g.PendingEvents = nil
			g.write()
		}
		if g.running() {
			g.book()
			continue
		}
		n.mu.Lock()
		n.guests[g.key] = g
		n.mu.Unlock()
	}
	n.findReservations()
}

// keepGuests is the only goroutine that adds or forgets one. It is apart from
// the watchdog's, since reading about a process can block for as long as that process is stuck.
func (n *Node) keepGuests() {
	for _, g := range n.allGuests() {
		if g.running() {
			go g.run()
		}
	}
	looks := time.NewTicker(lookEvery)
	defer looks.Stop()
	for {
		select {
		case looked := <-n.lookout.now:
			n.lookForGuests()
			close(looked)
		case <-n.lookout.soon:
			n.lookForGuests()
		case <-looks.C:
			n.lookForGuests()
			n.forgetGuests()
		case <-n.ctx.Done():
			return
		}
	}
}

// meetStranger gives a new process on a card the chance to be a guest's from its first sample.
func (n *Node) meetStranger() {
	if n.lookout.overdue() {
		nudge.Send(n.lookout.soon)
	} else {
		n.awaitLook(lookWithin)
	}
}

func (n *Node) awaitLook(within time.Duration) {
	late, cancel := context.WithTimeout(n.ctx, within)
	defer cancel()
	looked := make(chan struct{})
	select {
	case n.lookout.now <- looked:
	case <-late.Done():
		nudge.Send(n.lookout.soon)
	}
	select {
	case <-looked:
	case <-late.Done():
	}
}

// lookForGuests has a note in the status for as long as it is stuck.
func (n *Node) lookForGuests() {
	const what = "new tasks of other drivers are not being booked"
	n.lookout.began.Store(new(time.Now()))
	noted := make(chan struct{})
	stuck := time.AfterFunc(lookStuckAfter, func() {
		n.inventory.Note(what, errLookStuck)
		close(noted)
	})
	n.findGuests()
	n.lookout.began.Store(nil)
	if !stuck.Stop() {
		<-noted
		n.inventory.Note(what, nil)
	}
}

// findGuests books each task that has a reservation and no booking.
func (n *Node) findGuests() {
	open := n.findReservations()
	if len(open) == 0 {
		return
	}
	for _, task := range n.host.Guests.Find() {
		r := guestRecord{Version: formatVersion, Task: task, Attempt: 1, Since: time.Now()}
		guests := n.allGuests()
		if r.Reservations = reservationsOf(task, open, guests); len(r.Reservations) == 0 {
			continue
		}
		if i := slices.IndexFunc(guests, func(g *Guest) bool { return g.key == keyOf(task.Lineage()) }); i >= 0 {
			if guests[i].running() {
				continue
			}
			r.Attempt, r.PendingEvents = guests[i].Attempt+1, guests[i].PendingEvents
		}
		// A container's cgroup outlasts its processes for a moment.
		if pids, _ := n.host.Guests.Pids(task); len(pids) == 0 {
			continue
		}
		r.Task.Env = nil
		g := n.newGuest(r)
		g.log().Info("booking a task of another driver")
		g.book()
		if n.killsGuests() && g.overbooks() {
			// It cannot wait, and would take memory from tasks that are within their shares.
			g.Yield, g.Job.Keep = &yield{Cause: ledger.Priority}, nil
			g.commit()
		}
		go func() {
			g.save()
			go n.adjustGuard()
			g.run()
		}()
	}
}

// findReservations returns those that no running guest has. It drops those of our own tasks, once those are in the queue.
func (n *Node) findReservations() []reservation.Entry {
	folder, tasks, guests := reservation.In(n.config.StateDir), n.allTasks(), n.allGuests()
	open := slices.DeleteFunc(folder.All(), func(e reservation.Entry) bool {
		if slices.ContainsFunc(tasks, func(t *Task) bool { return t.view.Load().uses(e) }) {
			_ = folder.Remove(e.Token) // the next look tries again
			return true
		}
		return slices.ContainsFunc(guests, func(g *Guest) bool { return g.running() && g.saved.Load().has(e) })
	})
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(open)+len(n.reserved) > 0 {
		n.claimReservations(open)
		n.admit()
	}
	return open
}

// reservationsOf picks those that Nomad made for this task. It may also have
// copied a token: that of a task seen before it, or one made before or after Nomad set it up.
func reservationsOf(task guest.Task, open []reservation.Entry, guests []*Guest) []reservation.Entry {
	return slices.DeleteFunc(slices.Clone(open), func(e reservation.Entry) bool {
		_, named := task.Env[e.Token]
		return !named || !task.CouldReserveAt(e.Made) || slices.ContainsFunc(guests, func(g *Guest) bool {
			return g.saved.Load().has(e) && g.task.Lineage() != task.Lineage()
		})
	})
}

// forgetGuests removes those whose allocations Nomad has deleted, and their reservations first.
func (n *Node) forgetGuests() {
	for _, g := range n.allGuests() {
		if g.running() || len(g.PendingEvents) > 0 {
			continue
		}
		if _, err := os.Stat(g.Task.AllocDir); !errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var err error
		for _, e := range g.reservations {
			err = errors.Join(err, reservation.In(n.config.StateDir).Remove(e.Token))
		}
		if err == nil {
			_ = os.Remove(n.guestPath(g.key)) // the next driver tries again
			n.mu.Lock()
			delete(n.guests, g.key)
			n.mu.Unlock()
		}
	}
}

// awaitGuests returns when none is running.
func (n *Node) awaitGuests() {
	for {
		guests := n.allGuests()
		i := slices.IndexFunc(guests, (*Guest).running)
		if i < 0 {
			return
		}
		select {
		case <-guests[i].done:
		case <-n.ctx.Done():
			return
		}
	}
}
