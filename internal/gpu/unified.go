package gpu

// #include "loop.h"
import "C"

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/size"
)

// integrated are the compute capabilities that only parts with unified memory have: Xavier, Orin, Thor under CUDA 12
// and 13, and GB10. A GH200 or a GB200 has the capability of an ordinary card, and memory of its own.
var integrated = [][2]int{{7, 2}, {8, 7}, {10, 1}, {11, 0}, {12, 1}}

// newestKnown is compute capability 12.1.
const newestKnown = 121

// isIntegrated is for a part whose NVML does answer. Some drivers give a GB10 the host's total, and some none.
func (d *device) isIntegrated(handle nvml.Device, memory nvml.Memory_v2) bool {
	if d.has.capability {
		if major, minor, ret := handle.GetCudaComputeCapability(); ret == nvml.SUCCESS && 10*major+minor <= newestKnown {
			return slices.Contains(integrated, [2]int{major, minor})
		}
	}
	// The sizes alone do not decide for a known part, as a container's MemTotal can be as round as a card's total.
	total, _, err := HostMemory()
	return err == nil && size.FromBytes(memory.Total) == total
}

// probeHostMemory makes the host's memory the card's, and the host's reserve the card's.
func (d *device) probeHostMemory() error {
	total, _, err := HostMemory()
	d.card.Unified, d.card.Total, d.card.Reserve = true, total, max(1, min(d.kinds.UnifiedReserve, total/4))
	return err
}

// HostMemory returns MemTotal and MemAvailable. Page cache is available, since the kernel drops it for a card's allocation too.
func HostMemory() (total, available size.MiB, _ error) {
	var memory C.struct_memory_v1
	if errno := C.host_memory(nil, &memory); errno != 0 {
		return 0, 0, fmt.Errorf("reading MemTotal and MemAvailable in /proc/meminfo: %w", syscall.Errno(errno))
	}
	return size.FromBytes(uint64(memory.total)), size.FromBytes(uint64(memory.free)), nil
}

func hostMemoryCall() uintptr { return uintptr(C.host_memory) }
