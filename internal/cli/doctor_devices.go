//go:build linux && cgo

package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/launch"
)

// checkOtherDevices covers what tasks use beside CUDA.
func (e *exam) checkOtherDevices(driverVersion string) {
	for _, pattern := range e.setup.HostDevices {
		e.checkHostDevices(pattern)
	}
	e.checkVideoEngines(driverVersion)
}

func (e *exam) checkHostDevices(pattern string) {
	const topic, everyone = "host_devices", 0o006
	devices, err := launch.Machine{DevRoot: e.setup.DevRoot}.MatchHostDevices(pattern)
	var targets []string
	for _, d := range devices {
		targets = append(targets, d.Target)
		if strings.Contains(d.Target, "imex-channels/") {
			e.warn(topic, "all tasks share "+d.Source+", so it does not keep their memory apart", "keep it only on a node whose jobs trust each other")
		} else if info, err := os.Stat(d.Source); err == nil && info.Mode()&everyone != everyone {
			e.warn(topic, "the host keeps "+d.Source+" from ordinary users, but every task with a card can open it", "narrow the pattern, unless that is meant")
		}
	}
	switch {
	case err != nil:
		e.fail(topic, err.Error(), "correct it now: the driver will refuse this config at its next start")
	case len(devices) == 0:
		e.warn(topic, fmt.Sprintf("%q matches nothing", pattern), "load the device's kernel module, such as ib_uverbs or rdma_ucm, or correct the pattern")
	default:
		e.ok(topic, "every task with a card gets %s", strings.Join(targets, ", "))
	}
}

// checkVideoEngines goes by NVIDIA/nvidia-container-toolkit#1249, and tries nothing. It counts ignored cards too, as the libraries do.
func (e *exam) checkVideoEngines(driverVersion string) {
	branch, _, _ := strings.Cut(driverVersion, ".")
	cards, _ := filepath.Glob(filepath.Join(e.setup.DevRoot, "nvidia[0-9]*"))
	if number, _ := strconv.Atoi(branch); number >= 570 && number < 590 && len(cards) > 1 {
		e.warn("NVENC", fmt.Sprintf("with drivers 570 to 580, NVENC and NVDEC are reported to fail on all but one card in a task that sees only some cards; "+
			"this node has driver %s and %d cards. CUDA is not affected", driverVersion, len(cards)),
			"if tasks encode or decode video, use driver 550, or give such a task a share of every card")
	}
}
