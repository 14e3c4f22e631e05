package node

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/version"
)

// Status is `gpushare status`, and the source of the metrics.
func (n *Node) Status() control.Status {
	s := n.snapshot()
	// Each call has a deadline, so hung cards cost one deadline in all.
	var reading sync.WaitGroup
	for i, c := range s.Cards {
		if c.Readable {
			reading.Go(func() {
				if percent, err := n.host.Cards.Utilization(c.UUID); err == nil {
					s.Cards[i].Utilization = &percent
				}
			})
		}
	}
	reading.Wait()
	return s
}

func (n *Node) snapshot() control.Status {
	n.mu.Lock()
	defer n.mu.Unlock()
	layout := n.layout.Load()
	s := control.Status{
		Version: version.Number, Time: time.Now(), DriverVersion: layout.DriverVersion, CUDAVersion: layout.CUDAVersion,
		HardLimit: layout.HardLimit(), Limit: layout.Limit(), Limiter: layout.LimiterState, ReportOnly: n.config.Watchdog.ReportOnly, Reserved: n.config.Reserved,
		Setup: control.Setup{
			NVMLLibrary: n.config.NVMLLibrary, DevRoot: n.config.DevRoot, CDISpecDirs: n.config.CDISpecDirs, PluginDir: filepath.Dir(os.Args[0]),
			HostPaths: []string{},
		},
		// Lists are never nil, so that their JSON is never null.
		Notes: append([]string{}, layout.Notes...), Verdicts: append([]control.Verdict{}, n.verdicts...),
		Cards: []control.Card{}, Queue: []control.Waiter{},
	}
	if n.unfit != nil {
		s.Notes = append(s.Notes, n.unfit.Error())
	}
	if lacking := n.tasksLackingLimiter(); lacking > 0 && layout.LimiterState != control.LimiterFailed {
		s.Notes = append(s.Notes, tasksUnderCaps(lacking))
	}
	for _, m := range n.config.HostPaths {
		typed := m.Source
		if !m.ReadOnly {
			typed += ":rw"
		}
		s.Setup.HostPaths = append(s.Setup.HostPaths, typed)
	}
	for _, p := range layout.Pools {
		s.Pools = append(s.Pools, control.Pool{Name: p.Name, RunsPerCard: p.RunsPerCard, Overridden: layout.Overridden(p.Name), Unit: p.Unit, Placement: p.Placement})
	}
	for _, c := range layout.Cards {
		s.Cards = append(s.Cards, n.cardStatus(c))
	}
	for _, w := range n.ledger.Queue(s.Time) {
		v := n.tasks[w.ID].view.Load()
		s.Queue = append(s.Queue, control.Waiter{
			Task: v.who(), Pool: w.Request.Pool, Cards: w.Request.Count, Needs: w.Needs, Since: v.Since, Reason: whyWaiting(w),
			Priority: w.Priority, Owner: w.Owner.Name,
		})
	}
	return s
}

// cardStatus needs n.mu.
func (n *Node) cardStatus(c model.Card) control.Card {
	reading, read := n.readings[c.UUID]
	claims := n.ledger.Claims(c.UUID)
	s := control.Card{
		Index: c.Index, UUID: c.UUID, Model: c.Model, Pool: c.Pool.Name, Healthy: c.Problem == "", Problem: c.Problem, Drained: c.Drained,
		Total: c.Total, Usable: c.Usable, Booked: claims.Booked, Room: claims.Open,
		Readable: read && !reading.Pressure.Unreadable, Used: reading.Used, Unowned: reading.Unowned, Lingering: reading.Pressure.Lingering,
		Device: "gpushare/" + c.DeviceType(), Devices: c.Instances(), Holders: []control.Holder{}, Foreign: []control.Process{},
		Kept: []control.Absent{}, Asleep: []control.Absent{},
	}
	for _, f := range reading.Foreign {
		s.Foreign = append(s.Foreign, control.Process(f))
	}
	for _, h := range n.ledger.Holders(c.UUID) {
		holder, used, devices := n.holderOf(h.ID, c.UUID)
		if holder.Share, holder.Busy = h.Share, used.Busy; used.Measured {
			holder.Peak = &used.Peak
		}
		if used.Current {
			holder.Used = &used.Used
		}
		if holder.Limit = max(holder.Limit, h.Share); holder.Limit > h.Share {
			holder.Loan = max(0, used.Used-h.Share)
		}
		s.Holders, s.DevicesInUse = append(s.Holders, holder), s.DevicesInUse+devices
	}
	for _, k := range n.ledger.AllKept() {
		if !k.Asleep && slices.Contains(k.Grant.Cards, c.UUID) {
			s.Kept = append(s.Kept, control.Absent{Task: k.Ticket.Task, Share: k.Grant.Share, Since: k.Ticket.Arrived})
		}
	}
	for _, h := range n.ledger.Sleepers(c.UUID) {
		v := n.tasks[h.ID].view.Load()
		s.Asleep = append(s.Asleep, control.Absent{Task: v.who(), Share: h.Share, Since: v.Since})
	}
	return s
}

// holderOf describes a booking on a card, which is a task's or a guest's. It needs n.mu.
func (n *Node) holderOf(id, uuid string) (holder control.Holder, used enforcer.Usage, devices int) {
	if key, _, isGuest := strings.Cut(id, "/"); isGuest {
		g := n.guests[key]
		r := g.saved.Load()
		return control.Holder{Task: r.Task.Task, Driver: r.Task.Driver, Attempt: r.Attempt, Since: r.Since}, g.watchOn(uuid).Usage(uuid), r.devicesOn(uuid)
	}
	v := n.tasks[id].view.Load()
	for _, d := range v.Job.Devices {
		if d.Card == uuid {
			devices += d.Count
		}
	}
	return control.Holder{Task: v.who(), Attempt: v.Attempt, Restart: v.Restart, Since: v.Since, Limit: v.Grant.Limit, Yielding: v.Yield != nil}, v.usage(uuid), devices
}

func (v *view) usage(uuid string) enforcer.Usage {
	if v.watch == nil {
		return enforcer.Usage{}
	}
	return v.watch.Usage(uuid)
}

// deviceUsage reports on one instance of each reservation, as Nomad prints a row for each.
func (n *Node) deviceUsage() []nomadplugin.DeviceUsage {
	var all []nomadplugin.DeviceUsage
	for _, t := range n.allTasks() {
		v := t.view.Load()
		for _, d := range v.Job.Devices {
			if u := v.usage(d.Card); u.Current {
				all = append(all, nomadplugin.DeviceUsage{Type: d.Type, Name: d.Card, Instance: d.Instance, Used: u.Used, Peak: u.Peak, Share: v.Grant.Share})
			}
		}
	}
	for _, g := range n.allGuests() {
		if !g.running() {
			continue
		}
		for _, e := range g.saved.Load().Reservations {
			w := g.watchOn(e.Card)
			if u := w.Usage(e.Card); u.Current {
				all = append(all, nomadplugin.DeviceUsage{Type: e.Type, Name: e.Card, Instance: slices.Min(e.Instances), Used: u.Used, Peak: u.Peak, Share: w.Grant.Share})
			}
		}
	}
	slices.SortFunc(all, func(a, b nomadplugin.DeviceUsage) int { return cmp.Compare(a.Instance, b.Instance) })
	return all
}
