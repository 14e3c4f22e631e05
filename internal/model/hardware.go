package model

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// LongestLinger is how long memory that nobody was seen to leave may still
// be a dead process's. Cards have been measured at 0.5 to 1.5 s.
const LongestLinger = 2 * time.Second

// Kinds is the agent's config for the unusual kinds of card.
type Kinds struct {
	// NoMIG skips the cards that are in MIG mode.
	NoMIG bool `json:"no_mig"`
	// UnifiedReserve is what a part with unified memory leaves to its host.
	UnifiedReserve size.MiB `json:"unified_reserve_mib"`
}

// Hardware describes a card that can be shared, as it was when first discovered.
type Hardware struct {
	UUID              string
	Model             string
	ComputeCapability string // such as "8.9"; empty if NVML does not say
	PCIBusID          string // such as "00000000:01:00.0"; empty if NVML does not say
	Index             int    // as in nvidia-smi; can change at a reboot
	Minor             int    // the device node is nvidia<Minor>
	Total             size.MiB
	Reserve           size.MiB // the part of Total that the NVIDIA driver keeps
	Exclusive         bool     // only one process at a time can use the card
	HardLimit         bool     // the card and its driver offer SetLimit
	Unified           bool     // its memory is the host's
	NoProcessList     bool     // NVML lists no processes; only a card with unified memory is shared even so
	Ratings           Ratings
	// MIG is set for an instance, whose Index, Minor and PCIBusID are its parent's.
	MIG MIG `json:",omitzero"`
}

// MIG says which part of a card an instance is.
type MIG struct {
	// Parent is the card's UUID.
	Parent string
	// Place is the 1 in "0:1", which nvidia-smi calls the MIG device.
	Place                        int
	GPUInstance, ComputeInstance int
	// Caps open the GPU instance and the compute instance to a process.
	Caps [2]Capability
}

// Capability is a line of the NVIDIA driver's mig-minors.
type Capability struct {
	Name  string
	Minor int
}

// Node is the name of its device node.
func (c Capability) Node() string { return fmt.Sprint("nvidia-caps/nvidia-cap", c.Minor) }

// IsInstance is true of a MIG instance.
func (h Hardware) IsInstance() bool { return h.MIG.Parent != "" }

// Whole is the UUID of the card itself, or of an instance's parent.
func (h Hardware) Whole() string { return cmp.Or(h.MIG.Parent, h.UUID) }

// MIGDevice is an instance's place in its parent, and nil for any other card.
func (h Hardware) MIGDevice() *int {
	if h.IsInstance() {
		return &h.MIG.Place
	}
	return nil
}

// Label is the card's number as the operator types it.
func (h Hardware) Label() string { return Label(h.Index, h.MIGDevice()) }

// Label writes a card's number as NVIDIA's tools do: "0", or "0:1" for an instance.
func Label(index int, migDevice *int) string {
	if migDevice != nil {
		return strconv.Itoa(index) + ":" + strconv.Itoa(*migDevice)
	}
	return strconv.Itoa(index)
}

// Ratings are for jobs' constraints on nvidia/gpu. They are maximums and never readings, since each change is a write to the cluster.
// Each is zero if NVML does not say.
type Ratings struct {
	BAR1                                       size.MiB
	Watts, CoresMHz, MemoryMHz, PCIMBPerSecond int
	// Display and Persistence are "0" or "1".
	Display, Persistence string
}
