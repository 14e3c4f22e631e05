package model

import (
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
	Ratings           Ratings
}

// Ratings are for jobs' constraints on nvidia/gpu. They are maximums and never readings, since each change is a write to the cluster.
// Each is zero if NVML does not say.
type Ratings struct {
	BAR1                                       size.MiB
	Watts, CoresMHz, MemoryMHz, PCIMBPerSecond int
	// Display and Persistence are "0" or "1".
	Display, Persistence string
}
