package model

import (
	"cmp"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

// NVIDIAType is the type of nomad-device-nvidia's devices.
const NVIDIAType = "gpu"

const spareSuffix = "-spare"

// Device is one way in which a card is offered to Nomad's scheduler.
type Device struct {
	// Group must never change for a card, or Nomad would hand out its instances a second time.
	Vendor, Type, Group string
	// Count is how many instances the card has.
	Count int
}

// DeviceName is what a job writes to ask for a type.
func DeviceName(deviceType string) string {
	if deviceType == NVIDIAType {
		return "nvidia/" + deviceType
	}
	return "gpushare/" + deviceType
}

// IsSpare tells a spare device by its type. No pool's name can confuse it, as every other type ends in a unit.
func IsSpare(deviceType string) bool { return strings.HasSuffix(deviceType, spareSuffix) }

// CountLimits are the device attributes that bound a `device` block's count.
func CountLimits(deviceType string) []string {
	switch {
	case deviceType == NVIDIAType:
		return []string{"healthy_cards"}
	case IsSpare(deviceType):
		return []string{"healthy_count", "card_instances"}
	}
	return []string{"healthy_count"}
}

// Device returns the card's ordinary or spare device. Each card is a group, since Nomad meets a request from one group,
// and a named pool has its own type, so that no job strays into it. Only nvidia/gpu follows nomad-device-nvidia instead.
func (c Card) Device(spare bool) Device {
	d := Device{Vendor: "gpushare", Type: c.Pool.Unit, Group: c.UUID, Count: c.Instances()}
	if c.Pool.Unit == UnitNVIDIA {
		if !spare {
			return Device{Vendor: "nvidia", Type: NVIDIAType, Group: cmp.Or(c.Model, "notAvailable"), Count: d.Count}
		}
		d.Type = UnitShare
	}
	if c.Pool.Name != DefaultPool {
		d.Type = c.Pool.Name + "-" + d.Type
	}
	if spare {
		d.Type, d.Count = d.Type+spareSuffix, int(c.Pool.Spare*float64(d.Count))
	}
	return d
}

// MayOverpromise reports whether Nomad can hand out more of a card's devices than fit on it.
// Nomad counts nvidia/gpu by model, and learns only after seconds that max_per_owner has let a task go.
func (p Pool) MayOverpromise() bool { return p.Unit == UnitNVIDIA || p.MaxPerOwner > 0 }

// Instances is how many devices make up the whole card.
func (c Card) Instances() int {
	switch {
	case c.Pool.Unit == UnitGiB:
		return max(1, int(c.Usable/size.GiB))
	case c.Exclusive:
		return 1
	default:
		return c.Pool.RunsPerCard
	}
}

// InstanceMemory is what one of the card's devices is worth.
func (c Card) InstanceMemory() size.MiB {
	if c.Pool.Unit == UnitGiB {
		return min(size.GiB, c.Usable)
	}
	return c.Usable / size.MiB(c.Instances())
}

// IsLike reports whether one card can stand in for the other: no constraint but one on the index or the UUID tells them apart.
func (c Card) IsLike(other Card) bool {
	return c.Pool.Name == other.Pool.Name && c.Model == other.Model && c.Total == other.Total
}
