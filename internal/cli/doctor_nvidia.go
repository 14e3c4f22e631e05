//go:build linux && cgo

package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/model"
)

const nvidiaPlugin = "nomad-device-nvidia"

// checkNVIDIAPlugin looks for a second plugin that hands out cards. Nomad before 1.10 loads one that has no block too.
func (e *exam) checkNVIDIAPlugin() {
	const topic = "nvidia/gpu"
	ours := e.config.plugins[driverPlugin]
	units := []string{ours.Unit}
	for _, p := range ours.Pools {
		units = append(units, fmt.Sprint(p["unit"]))
	}
	if e.driver != nil {
		for _, p := range e.driver.Pools {
			units = append(units, p.Unit)
		}
	}
	offered := slices.ContainsFunc(units, func(unit string) bool { return strings.EqualFold(unit, model.UnitNVIDIA) })
	_, hasDevices := e.config.plugins[devicePlugin]
	other, hasBlock := e.config.plugins[nvidiaPlugin]
	_, missing := os.Stat(filepath.Join(e.setup.PluginDir, nvidiaPlugin))
	switch loaded := (hasBlock || missing == nil) && (other.Enabled == nil || *other.Enabled); {
	case loaded && offered:
		e.fail(topic, `unit = "nvidia" clashes with `+nvidiaPlugin+": both offer nvidia/gpu, and Nomad cannot tell their devices apart",
			"remove "+nvidiaPlugin+" from the agent's config and from plugin_dir, and restart the agent")
	case loaded && len(other.Ignored)+len(ours.Ignored) == 0:
		e.warn(topic, nvidiaPlugin+" hands out whole the cards that gpushare shares, and its tasks have no booking",
			`remove it and set unit = "nvidia", or divide the cards with ignored_gpu_ids in both plugins`)
	case offered && !hasDevices && len(e.config.plugins) > 0:
		e.fail(topic, `unit = "nvidia" offers nothing without the device plugin`, `add plugin "`+devicePlugin+`" {}`)
	case offered:
		e.ok(topic, "only gpushare offers it")
	}
}
