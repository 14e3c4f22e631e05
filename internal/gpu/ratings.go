package gpu

import (
	"strconv"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/size"
)

// laneMBPerSecond is by PCIe generation. The figures are nomad-device-nvidia's, since jobs compare with those.
var laneMBPerSecond = map[int]int{3: 1024, 4: 2048, 5: 3072, 6: 4096}

// probeRatings leaves out what the card does not tell, as it can be shared without it.
func (d *device) probeRatings(handle nvml.Device) error {
	if !d.has.ratings {
		return nil
	}
	r := &d.card.Ratings
	if bar1, ret := handle.GetBAR1MemoryInfo(); ret == nvml.SUCCESS {
		r.BAR1 = size.FromBytes(bar1.Bar1Total)
	}
	r.Watts = orZero(handle.GetPowerManagementLimit()) / 1000
	r.CoresMHz, r.MemoryMHz = orZero(handle.GetMaxClockInfo(nvml.CLOCK_GRAPHICS)), orZero(handle.GetMaxClockInfo(nvml.CLOCK_MEM))
	r.PCIMBPerSecond = orZero(handle.GetMaxPcieLinkWidth()) * laneMBPerSecond[orZero(handle.GetMaxPcieLinkGeneration())]
	r.Display, r.Persistence = orEmpty(handle.GetDisplayMode()), orEmpty(handle.GetPersistenceMode())
	return nil
}

func orZero[T int | uint32](value T, ret nvml.Return) int {
	if ret != nvml.SUCCESS {
		return 0
	}
	return int(value)
}

func orEmpty(state nvml.EnableState, ret nvml.Return) string {
	if ret != nvml.SUCCESS {
		return ""
	}
	return strconv.Itoa(int(state))
}
