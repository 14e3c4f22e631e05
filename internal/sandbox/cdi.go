package sandbox

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
)

func loadCDI(dirs []string) (*cdi.Cache, error) {
	return cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
}

// FindCDI returns the CDI devices of these cards. It looks them up by UUID
// only: an index in a stale spec could stand for a neighbour's card.
func FindCDI(specDirs, uuids []string) (CDI, bool) {
	cache, err := loadCDI(specDirs)
	if err != nil {
		return CDI{}, false
	}
	found := CDI{SpecDirs: specDirs}
	for _, uuid := range uuids {
		name := "nvidia.com/gpu=" + uuid
		if cache.GetDevice(name) == nil {
			return CDI{}, false
		}
		found.Devices = append(found.Devices, name)
	}
	return found, true
}

// inject adds the specs' libraries and hooks. Their device nodes are left out:
// the driver grants those by the minor numbers of this boot.
func (c CDI) inject(spec *specs.Spec) error {
	if len(c.Devices) == 0 {
		return nil
	}
	cache, err := loadCDI(c.SpecDirs)
	if err != nil {
		return err
	}
	devices, rules := slices.Clone(spec.Linux.Devices), slices.Clone(spec.Linux.Resources.Devices)
	if _, err := cache.InjectDevices(spec, c.Devices...); err != nil {
		return fmt.Errorf("applying the node's CDI spec, which may be out of date: %w", err)
	}
	spec.Linux.Devices, spec.Linux.Resources.Devices = devices, rules
	return nil
}
