package gpu

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// A device is a discovered card. Its methods call NVML with no deadline.
type device struct {
	*session
	card  Card
	kinds model.Kinds
	// parent is set for a MIG instance. divided is true of that parent, which is asked only about faults.
	parent  *device
	divided bool
	memorySource
	calls  gate
	handle atomic.Pointer[nvml.Device] // nil until needed, and after an error

	lister lister
	// stuckInLoop is true while a loop that was given up is still reading it. The lock of totals guards it.
	stuckInLoop bool

	// activityCalls admits one call, so that one that hangs takes no place from a read of memory.
	// It also guards newestSample, which is in microseconds since 1970.
	activityCalls gate
	newestSample  uint64
}

// attach returns the card's handle, looking it up if there is none.
func (d *device) attach() (nvml.Device, error) {
	if handle := d.handle.Load(); handle != nil && d.parent == nil {
		return *handle, nil
	} else if handle != nil {
		// NVML gives a destroyed instance's handle to another.
		if uuid, _ := (*handle).GetUUID(); uuid == d.card.UUID {
			return *handle, nil
		}
		d.handle.Store(nil)
	}
	handle, ret := d.nvml.DeviceGetHandleByUUID(d.card.UUID)
	if ret == nvml.ERROR_NOT_FOUND && d.parent != nil {
		return nil, ErrDestroyed
	} else if ret == nvml.ERROR_NOT_FOUND {
		ret = nvml.ERROR_GPU_IS_LOST // it was there once
	}
	if ret != nvml.SUCCESS {
		return nil, failure("finding the card", ret)
	}
	d.handle.Store(&handle)
	return handle, nil
}

func (d *device) utilization(handle nvml.Device) (int, error) {
	if d.has.utilization && d.parent == nil {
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
