package cluster

import (
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// This file reads Nomad's device groups. A group of gpushare's is one card's ordinary or spare devices.
// A group of nvidia/gpu is all cards of one model, from gpushare or from nomad-device-nvidia.

func isGPU(vendor, deviceType string) bool {
	return vendor == driverName || vendor+"/"+deviceType == model.DeviceName(model.NVIDIAType)
}

// requestsOf lists the task's `device` blocks for GPUs, which may leave the vendor out.
func requestsOf(t *api.Task) []*api.RequestedDevice {
	if t.Resources == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(t.Resources.Devices), func(d *api.RequestedDevice) bool {
		if parts := strings.Split(d.Name, "/"); len(parts) > 1 {
			return !isGPU(parts[0], parts[1])
		}
		name := strings.TrimSuffix(d.Name, "-spare")
		unit := name[strings.LastIndex(name, "-")+1:]
		return unit != model.UnitGiB && unit != model.UnitShare && d.Name != model.NVIDIAType
	})
}

// devicesOf also has other vendors' GPUs, on which a request for "gpu" can be placed.
func devicesOf(stub *api.NodeListStub) []*api.NodeDeviceResource {
	if stub.NodeResources == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(stub.NodeResources.Devices), func(d *api.NodeDeviceResource) bool {
		return d.Vendor != driverName && d.Type != model.NVIDIAType
	})
}

// cardOf gives the UUID that starts an instance's id.
func cardOf(id string) string {
	uuid, _, _ := strings.Cut(id, "/")
	return uuid
}

func byCard(group *api.NodeDeviceResource) map[string][]*api.NodeDevice {
	cards := map[string][]*api.NodeDevice{}
	for _, i := range group.Instances {
		cards[cardOf(i.ID)] = append(cards[cardOf(i.ID)], i)
	}
	return cards
}

func isHealthy(i *api.NodeDevice) bool { return i.Healthy }

// only returns the group with some of its instances.
func only(group api.NodeDeviceResource, keep func(*api.NodeDevice) bool) *api.NodeDeviceResource {
	group.Instances = slices.DeleteFunc(slices.Clone(group.Instances), func(i *api.NodeDevice) bool { return !keep(i) })
	return &group
}

// mostOf is the largest count that one request can have of a group. Nomad would place more, and the task would then fail.
func mostOf(group *api.NodeDeviceResource) int {
	if group.Type == model.NVIDIAType {
		return len(byCard(group))
	}
	if a := group.Attributes["card_instances"]; a != nil && a.IntVal != nil {
		return min(len(group.Instances), int(*a.IntVal))
	}
	return len(group.Instances)
}

// addDevices counts a group's instances on their cards.
func (n *Node) addDevices(group *api.NodeDeviceResource) {
	for uuid, instances := range byCard(group) {
		c := n.card(uuid)
		// Only gpushare's groups have this attribute.
		if group.Vendor != driverName && group.Attributes["instance_memory"] == nil {
			c.Whole = &DeviceCount{}
			n.describeWhole(c, group, instances[0].Healthy)
		}
		count, open := c.countOf(group.Type), slices.ContainsFunc(instances, isHealthy)
		for _, i := range instances {
			// A card that takes tasks has withdrawn its unhealthy instances.
			if i.Healthy || !open && !fingerprint.IsExtra(i.ID) {
				count.Devices++
			} else {
				n.withdrawn[i.ID] = true
			}
		}
		if c.State == "unhealthy" && c.Problem == "" {
			c.Problem = instances[0].HealthDescription
		}
	}
}

// describeWhole fills in a card that only nomad-device-nvidia has told of.
func (n *Node) describeWhole(c *Card, group *api.NodeDeviceResource, healthy bool) {
	if c.Index != nil {
		return
	}
	c.Model = group.Name
	if memory := cardOperand(group, "${device.attr.memory}"); memory.kind == amount {
		c.Total = new(size.FromBytes(uint64(memory.value)))
	}
	if n.reachable() {
		c.State = map[bool]string{true: "healthy", false: "unhealthy"}[healthy]
	}
}

// countOf returns the card's count of a type of device.
func (c *Card) countOf(deviceType string) *DeviceCount {
	count := &c.DeviceCount
	switch {
	case model.IsSpare(deviceType):
		if c.Spare == nil {
			c.Spare = &DeviceCount{}
		}
		count = c.Spare
	case deviceType == model.NVIDIAType && c.Whole != nil:
		count = c.Whole
	}
	count.Device = model.DeviceName(deviceType)
	return count
}
