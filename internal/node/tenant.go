package node

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/report"
)

// tenant is what a task and a guest have in common: a claim, a watch, a way to be killed, a meter and verdicts.
// Its goroutine owns the state. Others read its views.
type tenant struct {
	state
	node *Node
	key  string
	// driver is empty unless the tenant is a guest.
	driver string
	// saved is the last view that a new driver would find. The ledger goes by that one.
	view, saved atomic.Pointer[state]
	// lifespan is what Nomad's database says. The node's lock guards it.
	lifespan ledger.Lifespan
	// ordered has a value when the ledger or the watchdog may have a new order.
	ordered chan struct{}
	done    chan struct{}
	// endedBy is the verdict that ends it, if one does.
	endedBy control.VerdictKind

	// killProcesses may be called from any goroutine. No kill is for an attempt before killFrom.
	killProcesses func()
	killing       sync.Mutex
	killFrom      int
}

// state is a record, and what a new driver works out anew.
type state struct {
	record
	// watches has the running attempt's. A guest has one for each card, as its shares may differ.
	watches []*enforcer.Watch
	report  Report
	signs
}

// signs are the parts of a claim that change while its record does not.
type signs struct {
	service ledger.Service
	// wanted is true while a request waits for the service.
	wanted bool
	// unreaped is true if the last attempt was killed, and its supervisor has yet to say that it has ended.
	unreaped bool
	// pulledAt is when its pull last got data.
	pulledAt     time.Time
	starvedUntil time.Time
}

func (t *tenant) init(n *Node, key string) {
	t.node, t.key, t.ordered, t.done = n, key, make(chan struct{}, 1), make(chan struct{})
	t.lifespan = ledger.Unasked
}

func (t *tenant) publish() *state {
	v := new(t.state)
	t.view.Store(v)
	return v
}

// commit ends each save.
func (t *tenant) commit() {
	t.saved.Store(t.publish())
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	if t.node.claim(t) {
		t.node.admit()
	}
}

// show tells the ledger of new signs.
func (t *tenant) show(change func(*signs)) {
	before := t.signs
	if change(&t.signs); t.signs != before {
		t.commit()
	}
}

// grants are its shares, each the same on its cards.
func (v *state) grants() (grants []ledger.Grant) {
	if len(v.watches) < 2 {
		return []ledger.Grant{v.Grant}
	}
	for _, w := range v.watches {
		grants = append(grants, w.Grant)
	}
	return grants
}

// usage is for one card.
func (v *state) usage(uuid string) (u enforcer.Usage, share ledger.Grant) {
	for _, w := range v.watches {
		if slices.Contains(w.Grant.Cards, uuid) {
			return w.Usage(uuid), w.Grant
		}
	}
	return u, v.Grant
}

// openAttempt starts an attempt's part of the report.
func (t *tenant) openAttempt(grants ...ledger.Grant) {
	var shares []report.Card
	for _, g := range grants {
		for _, c := range t.node.cards(g.Cards) {
			shares = append(shares, report.Card{Name: cardName(c), Share: g.Share, Total: c.Total})
		}
	}
	t.recorder().Attempt(t.Attempt, t.Since, shares)
}

// recorder opens the report only for tenants that ask for a card.
func (t *tenant) recorder() Report {
	if t.report == nil {
		subject := report.Subject{AllocDir: t.Task.AllocDir, Task: t.Task.Name, Job: t.Task.Job, Alloc: t.Task.AllocID}
		if t.driver == "" {
			subject.Started = t.Started
		}
		t.report = t.node.host.OpenReport(subject)
	}
	return t.report
}

func (t *tenant) log() hclog.Logger {
	task := &t.view.Load().Task
	log := t.node.log.With("alloc_id", task.AllocID, "job", task.Job, "task", task.Name)
	if t.driver != "" {
		return log.With("task_driver", t.driver)
	}
	return log
}

// tenants needs n.mu.
func (n *Node) tenants() (all []*tenant) {
	for _, t := range n.tasks {
		all = append(all, &t.tenant)
	}
	for _, g := range n.guests {
		all = append(all, &g.tenant)
	}
	return all
}

// tenant finds whose a claim is. It needs n.mu.
func (n *Node) tenant(id string) *tenant {
	if key, _, isGuest := strings.Cut(id, "/"); isGuest {
		return &n.guests[key].tenant
	}
	return &n.tasks[id].tenant
}

func (n *Node) allTenants() []*tenant {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.tenants()
}

func (n *Node) allTasks() []*Task {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.tasks))
}
