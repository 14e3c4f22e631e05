package node

import (
	"cmp"
	"slices"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/size"
)

// This file counts the devices that Nomad has handed out.

// heldDevice is a reservation of a task that has not ended. It is stranded while max_per_owner keeps that task waiting.
type heldDevice struct {
	fingerprint.Reservation
	// task is zero if it has yet to come.
	task            model.Task
	waits, stranded bool
}

func deviceOf(e reservation.Entry) fingerprint.Reservation {
	return fingerprint.Reservation{Card: e.Card, Type: e.Type, Instance: e.First(), Count: len(e.Instances), Instances: e.Instances}
}

// devicesNow puts each nvidia/gpu on the card that the task runs on, as the queue may have moved it.
func (t *tenant) devicesNow(v *state) []fingerprint.Reservation {
	devices := slices.Clone(v.Job.Devices)
	for i, d := range devices {
		if d.Type == model.NVIDIAType && t.driver == "" && v.Phase == running {
			devices[i].Card = v.Grant.Cards[i]
		}
	}
	return devices
}

// heldDevices includes those of tasks that have yet to come. It leaves out those that Nomad has handed on,
// as it does before a purged job's task has ended. It needs n.mu.
func (n *Node) heldDevices() (held []heldDevice) {
	coming := slices.Clone(n.reserved)
	oldestFirst := func(a, b *tenant) int {
		return cmp.Or(a.view.Load().Started.Compare(b.view.Load().Started), cmp.Compare(a.key, b.key))
	}
	for _, t := range slices.SortedFunc(slices.Values(n.tenants()), oldestFirst) {
		v := t.view.Load()
		coming = slices.DeleteFunc(coming, v.has)
		for _, d := range t.devicesNow(v) {
			if v.Phase != ended {
				held = append(held, heldDevice{d, v.who(), v.Phase == waiting, n.ledger.AtOwnersLimit(t.key)})
			}
		}
	}
	for _, e := range coming {
		held = append(held, heldDevice{Reservation: deviceOf(e)})
	}
	last := map[string]string{}
	for _, d := range held {
		for _, id := range d.Instances {
			last[id] = d.task.Alloc
		}
	}
	return slices.DeleteFunc(held, func(d heldDevice) bool {
		return slices.ContainsFunc(d.Instances, func(id string) bool { return last[id] != d.task.Alloc })
	})
}

// offer is what the device plugin tells Nomad. Only a pool with max_per_owner can strand devices, so only its tasks change that.
func (n *Node) offer(node fingerprint.Node) fingerprint.Node {
	node.Nodes = map[string][]nomadplugin.Device{}
	for _, c := range node.Cards {
		for _, d := range n.machine().CardDevices([]model.Hardware{c.Hardware}) {
			node.Nodes[c.UUID] = append(node.Nodes[c.UUID], nomadplugin.Device{TaskPath: d.Target, HostPath: d.Source, Permissions: d.Permissions})
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, d := range n.heldDevices() {
		switch c := n.card(d.Card); {
		case c.Pool.MaxPerOwner == 0 || d.Type != c.Device(model.IsSpare(d.Type)).Type: // the unit may have changed
		case d.stranded:
			node.Stranded = append(node.Stranded, d.Instances...)
		case d.waits:
			// A waiter's stay on offer, so that those which Nomad does not hand on are of tasks that will free room.
			node.Held = slices.Concat(d.Instances, node.Held)
		default:
			node.Held = append(node.Held, d.Instances...)
		}
	}
	return node
}

// overbooks reports whether the tasks with ordinary devices are more than one of the guest's cards can hold.
func (g *Guest) overbooks() bool {
	n := g.node
	n.mu.Lock()
	defer n.mu.Unlock()
	held := n.heldDevices()
	return slices.ContainsFunc(g.reservations, func(e reservation.Entry) bool {
		c, booked := n.card(e.Card), size.MiB(0)
		for _, h := range n.ledger.Holds(e.Card) {
			if h.Kind == ledger.Full && slices.ContainsFunc(held, func(d heldDevice) bool { return d.task == h.Task && !model.IsSpare(d.Type) }) {
				booked += h.Size
			}
		}
		return booked > c.Usable && c.Pool.MayOverpromise()
	})
}

// countDevices is for the status of one of a card's devices.
func countDevices(c model.Card, spare bool, held []heldDevice) control.DeviceCount {
	device := c.Device(spare)
	count := control.DeviceCount{Device: model.DeviceName(device.Type), Devices: device.Count}
	for _, d := range held {
		if d.Card != c.UUID || d.Type != device.Type {
			continue
		}
		if count.DevicesInUse += d.Count; d.stranded {
			count.Devices, count.ExtraDevices = count.Devices+len(d.Instances), count.ExtraDevices+len(d.Instances)
		}
	}
	return count
}
