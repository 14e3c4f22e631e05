package gpu

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/size"
)

// memorySource is how a card's total is read.
type memorySource struct {
	memoryV2 bool
}

func (d *device) probeMemory(handle nvml.Device) error {
	d.memoryV2 = d.has.memoryV2
	memory, ret := d.memory(handle)
	// A library can be newer than the driver behind it.
	if d.memoryV2 && (unsupported(ret) || ret == nvml.ERROR_ARGUMENT_VERSION_MISMATCH) {
		d.memoryV2 = false
		memory, ret = d.memory(handle)
	}
	if d.parent != nil && unsupported(ret) {
		return unfit("it gives no figure for its memory")
	}
	if unsupported(ret) || ret == nvml.SUCCESS && d.parent == nil && d.isIntegrated(handle, memory) {
		return d.probeHostMemory()
	}
	// The reserve rounds up, so that what is left is never overstated.
	d.card.Total, d.card.Reserve = size.FromBytes(memory.Total), size.FromBytes(memory.Reserved+1<<20-1)
	return failure("reading its memory", ret)
}

// memory is in bytes. Version 1 of the call counts the reserve as used.
func (d *device) memory(handle nvml.Device) (nvml.Memory_v2, nvml.Return) {
	if d.memoryV2 {
		return handle.GetMemoryInfo_v2()
	}
	v1, ret := handle.GetMemoryInfo()
	return nvml.Memory_v2{Total: v1.Total, Used: v1.Used}, ret
}

func (d *device) used(handle nvml.Device) (size.MiB, error) {
	if d.card.Unified {
		total, available, err := HostMemory()
		return total - available - d.card.Reserve, err
	}
	memory, ret := d.memory(handle)
	if ret != nvml.SUCCESS {
		return 0, failure("reading memory", ret)
	}
	used := size.FromBytes(memory.Used)
	if used > d.card.Total {
		return 0, fmt.Errorf("reading memory: NVML reports %v used on a card of %v", used, d.card.Total)
	}
	return used, nil
}
