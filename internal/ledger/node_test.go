package ledger

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	reserved   = 256
	usable     = 24000
	excludeFor = 10 * time.Minute
)

var (
	quarter = Request{Count: 1}
	whole   = Request{Count: 1, Fraction: 1}
)

func fixed(m size.MiB) Request { return Request{Count: 1, Memory: m} }

func borrowing(share, most size.MiB) Request { return Request{Count: 1, Memory: share, Max: most} }

func all(string) bool { return true }

func pulling(c *Claim)     { c.State = Pulling }
func preemptible(c *Claim) { c.Preemptible = true }
func stays(c *Claim)       { c.Lifespan = Stays }
func ends(c *Claim)        { c.Lifespan = Ends }
func sleeps(c *Claim)      { c.Sleeps, c.Lifespan = true, Stays }

func priority(p int) func(*Claim) { return func(c *Claim) { c.Priority = p } }

// node is a ledger with a clock. It admits after every step, and its tasks take their grants at once.
type node struct {
	*Ledger
	now      time.Time
	list     []model.Card
	pools    map[string]model.Pool
	claims   map[string]Claim
	running  map[string]Grant
	pressure map[string]Pressure
	// using is what each task uses, where that is above its share.
	using map[string]size.MiB
}

func blankNode(list []model.Card, pools map[string]model.Pool) *node {
	return &node{
		Ledger: New(reserved), now: time.Unix(1e9, 0), list: list, pools: pools,
		claims: map[string]Claim{}, running: map[string]Grant{}, pressure: map[string]Pressure{}, using: map[string]size.MiB{},
	}
}

// newNode takes cards as "A" or "A:pool".
func newNode(cards ...string) *node {
	n := blankNode(nil, map[string]model.Pool{"": {RunsPerCard: 4}, "class": {RunsPerCard: 1}})
	for _, c := range cards {
		uuid, pool, _ := strings.Cut(c, ":")
		n.list = append(n.list, model.Card{Hardware: model.Hardware{UUID: uuid}, Pool: model.Pool{Name: pool}, Usable: usable})
		n.observe(uuid, Pressure{})
	}
	n.pass(0)
	return n
}

func (n *node) configure() {
	var pools []model.Pool
	for name, p := range n.pools {
		p.Name = name
		pools = append(pools, p)
	}
	n.Configure(n.list, pools)
}

func (n *node) pass(d time.Duration) {
	n.now = n.now.Add(d)
	n.configure()
	for ordered := n.Admit(n.now); len(ordered) > 0; ordered = n.Admit(n.now) {
		for _, id := range ordered {
			n.obey(id)
		}
	}
}

func (n *node) obey(id string) {
	if o := n.Order(id); o.Verb == Start {
		n.running[id] = o.Grant
		n.edit(id, func(c *Claim) {
			c.State, c.Attempt, c.Since, c.Grant, c.Wakes, c.MadeWayFor = Running, c.Attempt+1, n.now, o.Grant, false, model.Task{}
		})
	}
}

func (n *node) edit(id string, edits ...func(*Claim)) {
	c := n.claims[id]
	for _, edit := range edits {
		edit(&c)
	}
	n.claims[id] = c
	n.Set(c, n.now)
}

func (n *node) add(c Claim, edits ...func(*Claim)) {
	c.Arrived, c.Since = n.now, n.now
	n.claims[c.ID] = c
	n.edit(c.ID, edits...)
}

// arrive adds tasks of one owner. An id is "allocation/task", and a ' marks a restart.
func (n *node) arrive(r Request, ids ...string) {
	for _, id := range ids {
		alloc, name, _ := strings.Cut(strings.TrimRight(id, "'"), "/")
		n.add(Claim{ID: id, Task: model.Task{Alloc: alloc, Name: name}, Request: r})
		n.pass(time.Millisecond)
	}
}

// join adds a task whose owner and role are the letters of its id.
func (n *node) join(id string, r Request, edits ...func(*Claim)) {
	name := strings.TrimRight(id, "0123456789")
	n.add(Claim{ID: id, Task: model.Task{Alloc: id}, Role: name, Owner: Owner{Name: name}, Request: r, Priority: 50}, edits...)
	n.pass(time.Millisecond)
}

// move gives a task that has no process now its next state.
func (n *node) move(id string, to State, edits ...func(*Claim)) {
	n.free(id)
	n.edit(id, append(edits, func(c *Claim) { c.State, c.Since, c.Service, c.StarvedUntil = to, n.now, Service{}, time.Time{} })...)
}

func (n *node) free(id string) {
	cards := n.running[id].Cards
	delete(n.running, id)
	delete(n.using, id)
	for _, uuid := range cards {
		n.observe(uuid, n.pressure[uuid])
	}
}

func (n *node) end(id string, keep time.Duration) {
	n.free(id)
	delete(n.claims, id)
	n.End(id, keep, n.now)
}

// stop ends a task, and keeps its share for 3 s.
func (n *node) stop(id string) { n.end(id, 3*time.Second) }

func (n *node) exit(ids ...string) {
	for _, id := range ids {
		n.end(id, 0)
		n.pass(time.Millisecond)
	}
}

func (n *node) sleep(id string) {
	n.move(id, Asleep)
	n.pass(time.Millisecond)
}

func (n *node) wake(id string) {
	n.move(id, Waiting, func(c *Claim) { c.Wakes, c.Arrived = true, n.now })
	n.pass(time.Millisecond)
}

func (n *node) idle(id string) {
	n.edit(id, func(c *Claim) { c.Service = Service{IdleSince: n.now} })
	n.pass(IdleAfter)
}

func (n *node) exclude(offenders ...string) (exclusions []Exclusion) {
	for _, offender := range offenders {
		exclusions = append(exclusions, Exclusion{model.Task{Alloc: offender}.Lineage(), n.now.Add(excludeFor)})
	}
	return exclusions
}

func (n *node) rerun(id string, offenders ...string) {
	n.move(id, Rerunning, func(c *Claim) { c.Exclusions = n.exclude(offenders...) })
	n.pass(time.Millisecond)
}

// addVictim adds one that has lost its booking.
func (n *node) addVictim(had size.MiB) {
	n.add(Claim{ID: "victim", Role: "victim", State: Rerunning, Request: fixed(had), Grant: Grant{Cards: []string{"gone"}, Share: had}})
}

func (n *node) observe(uuid string, p Pressure) {
	n.pressure[uuid] = p
	excess, used := map[model.Task]size.MiB{}, p.Steady+p.Fresh+p.Lingering
	for id, g := range n.running {
		if slices.Contains(g.Cards, uuid) {
			if used += cmp.Or(n.using[id], g.Share); n.using[id] > g.Share {
				excess[n.claims[id].Task] = n.using[id] - g.Share
				p.Excess += n.using[id] - g.Share
			}
		}
	}
	n.Observe(uuid, p, used, excess, n.now)
}

func (n *node) see(uuid string, p Pressure) {
	n.observe(uuid, p)
	n.pass(time.Millisecond)
}

func (n *node) uses(id string, amount size.MiB) {
	n.using[id] = amount
	for _, uuid := range n.running[id].Cards {
		n.see(uuid, n.pressure[uuid])
	}
}

func (n *node) on(id string) string { return strings.Join(n.running[id].Cards, "") }

func (n *node) runs(id string) bool { return n.on(id) != "" }

func (n *node) waiter(id string) Waiter {
	for _, w := range n.Queue(func(other string) bool { return other == id }) {
		return w
	}
	return Waiter{Obstacle: none}
}

func (n *node) obstacle(id string) Obstacle { return n.waiter(id).Obstacle }

func (n *node) orderedTo(verb Verb) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(n.claims)), func(id string) bool { return n.Order(id).Verb != verb })
}

func (n *node) yielders() []string { return n.orderedTo(Yield) }

func (n *node) deadlocked(isSidecar func(id string) bool) []string {
	n.BreakDeadlock(slices.DeleteFunc(slices.Sorted(maps.Keys(n.running)), func(id string) bool { return !isSidecar(id) }))
	n.pass(0)
	return n.orderedTo(BreakDeadlock)
}
