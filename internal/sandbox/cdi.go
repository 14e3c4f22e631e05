package sandbox

import (
	"fmt"
	"os"
	"path/filepath"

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

// inject adds the specs' libraries, variables and hooks.
func (c CDI) inject(spec *specs.Spec) error {
	if len(c.Devices) == 0 {
		return nil
	}
	edits, err := c.edits()
	if err == nil {
		err = edits.Apply(spec)
	}
	if err != nil {
		return fmt.Errorf("the node's CDI spec is out of date (%w): on the node, run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`", err)
	}
	return nil
}

func (c CDI) edits() (*cdi.ContainerEdits, error) {
	cache, err := loadCDI(c.SpecDirs)
	if err != nil {
		return nil, err
	}
	var edits *cdi.ContainerEdits
	seen := map[*cdi.Spec]bool{}
	for _, name := range c.Devices {
		device := cache.GetDevice(name)
		if device == nil {
			return nil, fmt.Errorf("it lacks %s", name)
		}
		if common := device.GetSpec(); !seen[common] {
			seen[common] = true
			edits = edits.Append(&cdi.ContainerEdits{ContainerEdits: &common.ContainerEdits})
		}
		edits = edits.Append(&cdi.ContainerEdits{ContainerEdits: &device.ContainerEdits})
	}
	// The driver grants device nodes itself, by the minor numbers of this boot.
	edits.DeviceNodes = nil
	for _, m := range edits.Mounts {
		// Libraries have the NVIDIA driver's version in their names, so an upgrade removes them.
		if _, err := os.Stat(m.HostPath); err != nil && filepath.IsAbs(m.HostPath) {
			return nil, err
		}
	}
	for _, hook := range edits.Hooks {
		// Hooks run as root, and one with no variables of its own would get the task's PATH.
		hook.Env = append([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}, hook.Env...)
	}
	return edits, nil
}
