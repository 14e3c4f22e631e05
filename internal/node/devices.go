package node

import (
	"slices"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/reservation"
)

// This file counts the devices that Nomad has handed out.

// heldDevice is a reservation of a task that has not ended. It is stranded while max_per_owner keeps that task waiting.
type heldDevice struct {
	fingerprint.Reservation
	stranded bool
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

// heldDevices includes those of tasks that have yet to come. It needs n.mu.
func (n *Node) heldDevices() (held []heldDevice) {
	coming := slices.Clone(n.reserved)
	for _, t := range n.tenants() {
		v := t.view.Load()
		coming = slices.DeleteFunc(coming, v.has)
		for _, d := range t.devicesNow(v) {
			if v.Phase != ended {
				held = append(held, heldDevice{d, n.ledger.AtOwnersLimit(t.key)})
			}
		}
	}
	for _, e := range coming {
		held = append(held, heldDevice{Reservation: deviceOf(e)})
	}
	return held
}

// offer is what the device plugin tells Nomad. Only a pool with max_per_owner can strand devices, so only its tasks change that.
func (n *Node) offer(node fingerprint.Node) fingerprint.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, d := range n.heldDevices() {
		if n.card(d.Card).Pool.MaxPerOwner > 0 {
			node.Held = append(node.Held, d.Instances...)
		}
		if d.stranded {
			node.Stranded = append(node.Stranded, d.Instances...)
		}
	}
	slices.Sort(node.Held)
	slices.Sort(node.Stranded)
	// A task that Nomad has stopped may not have ended when another gets its instances.
	node.Held = slices.Compact(node.Held)
	return node
}

// countDevices is for the status of one of a card's devices.
func countDevices(c model.Card, spare bool, held []heldDevice) control.DeviceCount {
	device := c.Device(spare)
	count := control.DeviceCount{Device: model.DeviceName(device.Type), Devices: device.Count}
	for _, d := range held {
		if d.Card != c.UUID || model.IsSpare(d.Type) != spare {
			continue
		}
		if count.DevicesInUse += d.Count; d.stranded {
			count.Devices, count.ExtraDevices = count.Devices+len(d.Instances), count.ExtraDevices+len(d.Instances)
		}
	}
	return count
}
