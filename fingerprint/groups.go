package fingerprint

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// This file turns cards into the groups of devices that Nomad's scheduler counts.

const (
	spareMark = "spare-"
	extraMark = "extra-"
	withdrawn = "not offered now: an extra instance takes the place of one whose task waits for max_per_owner, and only for that long"
)

// owns reports whether an instance is one of the card's.
func owns(c model.Card, id string) bool { return id == c.UUID || strings.HasPrefix(id, c.UUID+"/") }

func isSpare(id string) bool { return strings.Contains(id, "/"+spareMark) }

// IsExtra is true of an instance that is offered only while max_per_owner keeps a task waiting.
func IsExtra(id string) bool { return strings.Contains(id, extraMark) }

// instances lists one device of a card. Just its count are offered: those that tasks hold, and then free ones. An extra
// instance takes the place of each stranded one. Nomad does not count the rest, and so hands none on when its task ends.
// Of the earlier ones, each extra instance stays listed: Nomad fails an allocation whose instance has gone before its task starts.
func (n Node) instances(c model.Card, spare bool, earlier []string) (all []nomadplugin.DeviceInstance) {
	mine := func(ids []string) []string {
		return slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return !owns(c, id) || isSpare(id) != spare })
	}
	prefix, count, problem := c.UUID+"/", c.Device(spare).Count, c.Problem
	if spare {
		prefix += spareMark
	}
	if c.Drained && problem == "" {
		problem = "drained by `gpushare drain`"
	}
	stranded, offered, left := mine(n.Stranded), map[string]bool{}, count
	for _, id := range mine(earlier) {
		if IsExtra(id) {
			offered[id] = false
		}
	}
	offer := func(id string) {
		if offered[id] {
			return
		}
		offered[id] = left > 0 && !slices.Contains(stranded, id)
		if offered[id] {
			left--
		}
	}
	for _, id := range append(mine(n.Held), stranded...) {
		offer(id)
	}
	for i := 0; i < count || left > 0; i++ {
		switch {
		case i >= count:
			offer(fmt.Sprint(prefix, extraMark, i-count))
		case i == 0 && !spare && c.Pool.Unit == model.UnitNVIDIA:
			offer(c.UUID) // as with nomad-device-nvidia, for a job's constraint on ${device.ids}
		default:
			offer(fmt.Sprint(prefix, i))
		}
	}
	for _, id := range slices.Sorted(maps.Keys(offered)) {
		instance := nomadplugin.DeviceInstance{ID: id, Problem: problem, PCIBusID: c.PCIBusID}
		if problem == "" && !offered[id] {
			instance.Problem = withdrawn
		}
		all = append(all, instance)
	}
	return all
}

// groups takes what it returned the last time. A group of several cards has the first card's attributes.
func (n Node) groups(last []nomadplugin.DeviceGroup) (groups []nomadplugin.DeviceGroup) {
	var earlier []string
	for _, g := range last {
		for _, instance := range g.Instances {
			earlier = append(earlier, instance.ID)
		}
	}
	for _, spare := range []bool{false, true} {
		for _, c := range n.Cards {
			d := c.Device(spare)
			if d.Count == 0 {
				continue
			}
			i := slices.IndexFunc(groups, func(g nomadplugin.DeviceGroup) bool { return g.Type == d.Type && g.Name == d.Group })
			if i < 0 {
				i = len(groups)
				groups = append(groups, nomadplugin.DeviceGroup{Vendor: d.Vendor, Type: d.Type, Name: d.Group, Attributes: n.deviceAttributes(c, d)})
			}
			g := &groups[i]
			g.Instances = append(g.Instances, n.instances(c, spare, earlier)...)
			// Nomad retries blocked jobs only when an attribute changes, as this one does on recovery.
			g.Attributes["healthy_count"] = len(slices.DeleteFunc(slices.Clone(g.Instances), func(i nomadplugin.DeviceInstance) bool { return i.Problem != "" }))
			if d.Type == model.NVIDIAType {
				g.Attributes["healthy_cards"] = len(slices.DeleteFunc(slices.Clone(n.Cards), func(o model.Card) bool { return !o.IsLike(c) || o.State() != "healthy" }))
			}
		}
	}
	return groups
}

func (n Node) deviceAttributes(c model.Card, d model.Device) map[string]nomadplugin.Attribute {
	attributes := map[string]nomadplugin.Attribute{
		"model": c.Model, "memory": c.Total, "compute_capability": c.ComputeCapability, "driver_version": n.DriverVersion,
		"instance_memory": c.InstanceMemory(), "card_instances": c.Instances(),
	}
	if d.Type != model.NVIDIAType {
		attributes["index"], attributes["uuid"] = c.Index, c.UUID
		if c.IsInstance() {
			attributes["mig_device"] = c.MIG.Place
		}
		return attributes
	}
	r := c.Ratings
	for name, q := range map[string]nomadplugin.Quantity{
		"bar1": {Value: int(r.BAR1), Unit: "MiB"}, "power": {Value: r.Watts, Unit: "W"}, "pci_bandwidth": {Value: r.PCIMBPerSecond, Unit: "MB/s"},
		"cores_clock": {Value: r.CoresMHz, Unit: "MHz"}, "memory_clock": {Value: r.MemoryMHz, Unit: "MHz"},
	} {
		if q.Value > 0 {
			attributes[name] = q
		}
	}
	for name, text := range map[string]string{"display_state": r.Display, "persistence_mode": r.Persistence} {
		if text != "" {
			attributes[name] = text
		}
	}
	return attributes
}
