// Package launch gives a sandbox its cards, and tries in one whether CUDA and the limiter work there.
package launch

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/driverlibs"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// Machine is what every sandbox on a node gets its cards from.
type Machine struct {
	NVMLLibrary, DevRoot string
	// DriverVersion is that of the NVIDIA driver which the kernel has loaded.
	DriverVersion string
	HostPaths     []sandbox.Mount
	// HostDevices are patterns for more device nodes.
	HostDevices []string
}

// FindCUDA gives the path of the libcuda beside NVML.
func (m Machine) FindCUDA() (string, error) {
	files, err := driverlibs.Find(m.NVMLLibrary, m.DriverVersion)
	return files.CUDA(), cmp.Or(err, files.Missing())
}

// HostPath is the mount for an entry of the agent's host_paths.
func HostPath(typed string) sandbox.Mount {
	path, writable := strings.CutSuffix(strings.TrimSuffix(typed, ":ro"), ":rw")
	path = filepath.Clean(path)
	return sandbox.Mount{Source: path, Target: path, ReadOnly: !writable}
}

// Devices are the nodes of a sandbox with these cards.
func (m Machine) Devices(cards []gpu.Card) []sandbox.Device {
	if len(cards) == 0 {
		return nil
	}
	devices := m.CardDevices(cards)
	for _, pattern := range m.HostDevices {
		// The config was checked as the agent started. `doctor` names a match that has come since, and is left out.
		matches, _ := m.MatchHostDevices(pattern)
		for _, d := range matches {
			if !slices.ContainsFunc(devices, func(given sandbox.Device) bool { return given.Target == d.Target }) {
				devices = append(devices, d)
			}
		}
	}
	return devices
}

// CardDevices are NVIDIA's nodes for these cards.
func (m Machine) CardDevices(cards []gpu.Card) (devices []sandbox.Device) {
	names := DeviceNodes(cards)
	// Profilers want this one, where there is one.
	if _, err := os.Stat(filepath.Join(m.DevRoot, "nvidia-uvm-tools")); err == nil {
		names = append(names, "nvidia-uvm-tools")
	}
	for _, name := range names {
		devices = append(devices, sandbox.Device{Source: filepath.Join(m.DevRoot, name), Target: "/dev/" + name, Permissions: "rw"})
	}
	return devices
}
