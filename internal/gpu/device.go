package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/size"
)

// A device is a discovered card. Its methods call NVML with no deadline.
type device struct {
	*session
	card     Card
	memoryV2 bool
	calls    gate
	handle   atomic.Pointer[nvml.Device] // nil until needed, and after an error
}

// attach returns the card's handle, looking it up if there is none.
func (d *device) attach() (nvml.Device, error) {
	if handle := d.handle.Load(); handle != nil {
		return *handle, nil
	}
	handle, ret := d.nvml.DeviceGetHandleByUUID(d.card.UUID)
	if ret == nvml.ERROR_NOT_FOUND {
		ret = nvml.ERROR_GPU_IS_LOST // it was there once
	}
	if ret != nvml.SUCCESS {
		return nil, failure("finding the card", ret)
	}
	d.handle.Store(&handle)
	return handle, nil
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

func (d *device) processes(handle nvml.Device) ([]Process, error) {
	entries, ret := handle.GetComputeRunningProcesses()
	if ret != nvml.SUCCESS {
		return nil, failure("listing compute processes", ret)
	}
	for _, list := range []struct {
		present bool
		doing   string
		read    func() ([]nvml.ProcessInfo, nvml.Return)
	}{
		{d.has.graphicsList, "listing graphics processes", handle.GetGraphicsRunningProcesses},
		{d.has.mpsList, "listing MPS processes", handle.GetMPSComputeRunningProcesses},
	} {
		if !list.present {
			continue
		}
		more, ret := list.read()
		if ret != nvml.SUCCESS && !unsupported(ret) {
			return nil, failure(list.doing, ret)
		}
		entries = append(entries, more...)
	}
	return merge(entries, d.card.Total), nil
}

// merge gives each pid its largest believable figure: a process in two lists
// has the same memory in both.
func merge(entries []nvml.ProcessInfo, total size.MiB) []Process {
	byPID := make(map[uint32]Process, len(entries))
	for _, entry := range entries {
		// These name no process, and kill(2) would take them for process groups.
		if entry.Pid == 0 || entry.Pid > math.MaxInt32 {
			continue
		}
		process := byPID[entry.Pid]
		process.PID = int(entry.Pid)
		// NVML's "unknown" is MaxUint64, so it fails this test too.
		if used := size.FromBytes(entry.UsedGpuMemory); used <= total {
			process.Used, process.Known = max(process.Used, used), true
		}
		byPID[entry.Pid] = process
	}
	return slices.SortedFunc(maps.Values(byPID), func(a, b Process) int { return cmp.Compare(a.PID, b.PID) })
}

func (d *device) utilization(handle nvml.Device) (int, error) {
	if d.has.utilization {
		if rates, ret := handle.GetUtilizationRates(); !unsupported(ret) {
			return int(rates.Gpu), failure("reading utilisation", ret)
		}
	}
	return 0, fmt.Errorf("reading utilisation: %w", errors.ErrUnsupported)
}

func (d *device) setLimit(handle nvml.Device, cgroupDir string, limit size.MiB) error {
	if !d.card.HardLimit {
		return fmt.Errorf("setting a hard limit: %w on this card and NVIDIA driver", errors.ErrUnsupported)
	}
	if limit <= 0 || limit > d.card.Total {
		return fmt.Errorf("a hard limit of %v does not fit a card of %v", limit, d.card.Total)
	}
	const soft = 0
	ret := handle.SetMemoryLimits_v1(cgroupDir, soft, uint64(limit.Bytes()))
	return failure(fmt.Sprintf("setting a hard limit on cgroup %q", cgroupDir), ret)
}
