package driver

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/version"
)

// Status is `gpushare status`, and the source of the metrics.
func (n *node) Status() control.Status {
	s := n.snapshot()
	// Each call has a deadline, so hung cards cost one deadline in all.
	var reading sync.WaitGroup
	for i, c := range s.Cards {
		if c.Readable {
			reading.Go(func() {
				if percent, err := n.nvml.Utilization(c.UUID); err == nil {
					s.Cards[i].Utilization = &percent
				}
			})
		}
	}
	reading.Wait()
	return s
}

func (n *node) snapshot() control.Status {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := control.Status{
		Version: version.Number, Time: time.Now(), DriverVersion: n.layout.DriverVersion, CUDAVersion: n.layout.CUDAVersion,
		HardLimit: n.layout.HardLimit(), ReportOnly: n.config.watchdog.ReportOnly, Reserved: n.config.reserved,
		Setup: control.Setup{
			NVMLLibrary: n.config.nvmlLibrary, DevRoot: n.config.devRoot, CDISpecDirs: n.config.cdiSpecDirs, PluginDir: filepath.Dir(os.Args[0]),
		},
		// Lists are never nil, so that their JSON is never null.
		Notes: append([]string{}, n.allNotes()...), Verdicts: append([]control.Verdict{}, n.verdicts...),
		Cards: []control.Card{}, Queue: []control.Waiter{},
	}
	for _, p := range n.layout.Pools {
		_, overridden := n.settings.Runs[p.Name]
		s.Pools = append(s.Pools, control.Pool{Name: p.Name, RunsPerCard: p.RunsPerCard, Overridden: overridden, Unit: p.Unit, Placement: p.Placement})
	}
	for _, c := range n.layout.Cards {
		s.Cards = append(s.Cards, n.cardStatus(c))
	}
	for _, w := range n.ledger.Queue(s.Time) {
		v := n.tasks[w.ID].view.Load()
		s.Queue = append(s.Queue, control.Waiter{
			Task: v.who(), Pool: w.Request.Pool, Cards: w.Request.Count, Needs: w.Needs, Since: v.Since, Reason: obstacles[w.Obstacle],
		})
	}
	return s
}

// cardStatus needs n.mu.
func (n *node) cardStatus(c fingerprint.Card) control.Card {
	reading, read := n.readings[c.UUID]
	claims := n.ledger.Claims(c.UUID)
	s := control.Card{
		Index: c.Index, UUID: c.UUID, Model: c.Model, Pool: c.Pool.Name, Healthy: c.Problem == "", Problem: c.Problem, Drained: c.Drained,
		Total: c.Total, Usable: c.Usable, Booked: claims.Booked, Room: max(0, claims.Room),
		Readable: read && !reading.Pressure.Unreadable, Used: reading.Used, Unowned: reading.Unowned, Lingering: reading.Pressure.Lingering,
		Device: "gpushare/" + c.DeviceType(), Devices: c.Instances(), Holders: []control.Holder{}, Foreign: []control.Process{},
	}
	for _, f := range reading.Foreign {
		s.Foreign = append(s.Foreign, control.Process(f))
	}
	for _, h := range n.ledger.Holders(c.UUID) {
		v := n.tasks[h.ID].view.Load()
		holder := control.Holder{Task: v.who(), Share: h.Share, Attempt: v.Attempt, Since: v.Since}
		if u := v.usage(c.UUID); u.Measured {
			holder.Used, holder.Peak = &u.Used, &u.Peak
		}
		s.Holders = append(s.Holders, holder)
		for _, d := range v.Job.Devices {
			if d.Card == c.UUID {
				s.DevicesInUse += d.Count
			}
		}
	}
	return s
}

func (v *view) usage(uuid string) enforcer.Usage {
	if v.watch == nil {
		return enforcer.Usage{}
	}
	return v.watch.Usage(uuid)
}

// deviceUsage reports on one instance of each reservation, as Nomad prints a row for each.
func (n *node) deviceUsage() []nomadplugin.DeviceUsage {
	var all []nomadplugin.DeviceUsage
	for _, t := range n.allTasks() {
		v := t.view.Load()
		for _, d := range v.Job.Devices {
			if u := v.usage(d.Card); u.Measured {
				all = append(all, nomadplugin.DeviceUsage{Type: d.Type, Name: d.Card, Instance: d.Instance, Used: u.Used, Peak: u.Peak, Share: v.Grant.Share})
			}
		}
	}
	slices.SortFunc(all, func(a, b nomadplugin.DeviceUsage) int { return cmp.Compare(a.Instance, b.Instance) })
	return all
}

// wait is a task's place in the queue, with the cards that it may use.
type wait struct {
	ledger.Waiter
	cards []control.Card
}

func (n *node) waitOf(key string) (w wait, queued bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	queue := n.ledger.Queue(time.Now())
	i := slices.IndexFunc(queue, func(w ledger.Waiter) bool { return w.ID == key })
	if i < 0 {
		return wait{Waiter: ledger.Waiter{Obstacle: ledger.Settling}}, false
	}
	w.Waiter = queue[i]
	for _, c := range n.layout.Cards {
		if slices.Contains(w.Cards, c.UUID) {
			w.cards = append(w.cards, n.cardStatus(c))
		}
	}
	return w, true
}
