package sandbox

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispec "tags.cncf.io/container-device-interface/specs-go"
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
	return outOfDate(err)
}

// Check is an error if the specs name a library or a hook that is gone.
func (c CDI) Check() error {
	_, err := c.edits()
	return outOfDate(err)
}

func outOfDate(cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("the node's CDI spec is out of date (%w): on the node, run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`", cause)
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
	if edits.Mounts, err = onlyToRead(edits.Mounts); err != nil {
		return nil, err
	}
	for _, hook := range edits.Hooks {
		// Only this kind of hook is a program in the image.
		if _, err := os.Stat(hook.Path); err != nil && hook.HookName != cdi.StartContainerHook {
			return nil, err
		}
		// Hooks run as root, and one with no variables of its own would get the task's PATH.
		hook.Env = append([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}, hook.Env...)
	}
	return edits, nil
}

// onlyToRead keeps the mounts of libraries, programs and data. The rest are
// sockets and pipes, by which a task could command NVIDIA's daemons, which run
// as root, or meet its neighbours. A read-only mount would not close those.
func onlyToRead(mounts []*cdispec.Mount) (kept []*cdispec.Mount, _ error) {
	for _, m := range mounts {
		if !filepath.IsAbs(m.HostPath) { // such as a tmpfs, which is the task's own
			kept = append(kept, m)
			continue
		}
		// NVIDIA's toolkit marks its sockets and folders of pipes so. Older versions add "ro".
		channel := slices.Contains(m.Options, "noexec")
		switch info, err := os.Stat(m.HostPath); {
		case err != nil && channel: // its daemon is not running
		case err != nil:
			// Libraries have the NVIDIA driver's version in their names, so an upgrade removes them.
			return nil, err
		case info.Mode().IsRegular(), info.IsDir() && !channel && slices.Contains(m.Options, "ro"):
			m.Options = append(m.Options, "rro")
			kept = append(kept, m)
		}
	}
	return kept, nil
}
