package simcard

import (
	"fmt"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// A Spec describes a card. Copy a preset to change it.
type Spec struct {
	Model      string
	Capability [2]int // compute capability: major, minor

	Total   size.MiB
	Reserve size.MiB // the NVIDIA driver's part of Total
	Context size.MiB // the least that a process holds
	Unowned size.MiB // always used, and in no list

	Linger        time.Duration // how long a dead process's memory stays used
	ListLatency   time.Duration
	MemoryLatency time.Duration

	HardLimits bool
}

// The GeForce presets have no reserve, so that shares follow from the total alone.
var (
	RTX4090 = preset("NVIDIA GeForce RTX 4090", [2]int{8, 9}, 24564, 0)
	RTX4060 = preset("NVIDIA GeForce RTX 4060", [2]int{8, 9}, 8188, 0)
	T4      = preset("Tesla T4", [2]int{7, 5}, 15360, 450)
	A100    = preset("NVIDIA A100-SXM4-80GB", [2]int{8, 0}, 81920, 690)
)

func preset(model string, capability [2]int, total, reserve size.MiB) Spec {
	return Spec{
		Model: model, Capability: capability,
		Total: total, Reserve: reserve, Context: 256, Unowned: 8,
		Linger: 500 * time.Millisecond, ListLatency: 4500 * time.Microsecond, MemoryLatency: 12 * time.Microsecond,
	}
}

func (s Spec) validate() error {
	switch {
	case len(s.Model) >= modelBytes:
		return fmt.Errorf("its model must be shorter than %d bytes", modelBytes)
	case s.Context < 1 || s.Reserve < 0 || s.Unowned < 0:
		return fmt.Errorf("its context (%v) must be above zero, and its reserve (%v) and unowned memory (%v) not below", s.Context, s.Reserve, s.Unowned)
	case s.Total < s.Reserve+s.Unowned+s.Context || s.Total > maxTotal:
		return fmt.Errorf("its total (%v) must be from %v to %v", s.Total, s.Reserve+s.Unowned+s.Context, maxTotal)
	}
	return nil
}
