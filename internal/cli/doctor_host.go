//go:build linux && cgo

package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/control"
)

func (e *exam) checkRoot() {
	if e.uid != 0 {
		e.fail("root", fmt.Sprintf("running as uid %d, which cannot check everything", e.uid),
			"run this with sudo, and run the Nomad agent as root")
		return
	}
	e.ok("root", "running as root")
}

// controllers returns the cgroup version and the controllers that it offers.
func (e *exam) controllers() (version int, names []string) {
	if list, err := os.ReadFile(filepath.Join(e.cgroupRoot, "cgroup.controllers")); err == nil {
		return 2, strings.Fields(string(list))
	}
	// An unreadable folder offers none, and is reported as such.
	entries, _ := os.ReadDir(e.cgroupRoot)
	for _, entry := range entries {
		if _, err := os.Stat(filepath.Join(e.cgroupRoot, entry.Name(), "cgroup.procs")); err == nil {
			names = append(names, entry.Name())
		}
	}
	return 1, names
}

func (e *exam) checkCgroups() {
	version, offered := e.controllers()
	needed := []string{"cpu", "cpuset", "memory", "pids"}
	if version == 1 {
		needed = append(needed, "devices", "freezer")
	}
	missing := slices.DeleteFunc(needed, func(name string) bool { return slices.Contains(offered, name) })
	if len(missing) > 0 {
		e.fail("cgroups", fmt.Sprintf("%s lacks these controllers: %s", e.cgroupRoot, strings.Join(missing, ", ")),
			"remove any cgroup_disable= from the kernel's command line; in a container, give it the host's cgroups")
		return
	}
	e.ok("cgroups", "version %d, with every controller that tasks need", version)
}

func (e *exam) checkConfig(readErr error) {
	const topic = "agent config"
	// A driver that runs was loaded by some config, though perhaps not this one.
	report := e.fail
	if e.driver != nil {
		report = e.warn
	}
	if readErr != nil {
		report(topic, readErr.Error(), "correct it, or name the agent's config with -config")
		return
	}
	before := len(e.findings)
	driver, hasDriver := e.config.plugins[driverPlugin]
	if !hasDriver {
		report(topic, "it has no block for the driver, so Nomad will not load it", fmt.Sprintf("add plugin %q {}", driverPlugin))
	}
	if !e.config.client {
		e.warn(topic, "it does not enable the client", "add client { enabled = true }, unless the agent runs with -client or -dev")
	}
	if allowed := e.config.options["driver.allowlist"]; allowed != "" && !listsDriver(allowed) {
		report(topic, "the client option driver.allowlist leaves gpushare out", "add gpushare to it")
	}
	if listsDriver(e.config.options["driver.denylist"]) {
		report(topic, "the client option driver.denylist names gpushare", "remove gpushare from it")
	}
	stateDir := func(c pluginConfig) string { return filepath.Clean(cmp.Or(c.StateDir, control.DefaultStateDir)) }
	if device, ok := e.config.plugins[devicePlugin]; ok && stateDir(device) != stateDir(driver) {
		report(topic, fmt.Sprintf("the device plugin reads %s, but the driver writes to %s", stateDir(device), stateDir(driver)),
			"give both blocks the same state_dir")
	}
	if len(e.findings) == before {
		e.ok(topic, "it enables the client and loads the driver")
	}
}

func listsDriver(list string) bool {
	return slices.ContainsFunc(strings.Split(list, ","), func(name string) bool { return strings.TrimSpace(name) == "gpushare" })
}

func (e *exam) checkPlugins() {
	const topic = "plugins"
	if e.setup.PluginDir == "" {
		e.warn(topic, "not checked, as the plugins' folder is unknown", "set plugin_dir or data_dir in the agent's config")
		return
	}
	driverPath, devicePath := filepath.Join(e.setup.PluginDir, driverPlugin), filepath.Join(e.setup.PluginDir, devicePlugin)
	driver, err := os.Stat(driverPath)
	if err != nil {
		e.fail(topic, err.Error(), fmt.Sprintf("copy %s into that folder, or point plugin_dir at its folder", driverPlugin))
		return
	}
	if !driver.Mode().IsRegular() || driver.Mode()&0o111 == 0 {
		e.fail(topic, driverPath+" is not an executable file", "install it again, with mode 755")
		return
	}
	link := fmt.Sprintf("in %s, run `ln -sf %s %s`", e.setup.PluginDir, driverPlugin, devicePlugin)
	_, wanted := e.config.plugins[devicePlugin]
	switch device, err := os.Stat(devicePath); {
	case err != nil && wanted:
		e.fail(topic, "the config has a block for the device plugin, but "+err.Error(), link)
	case errors.Is(err, fs.ErrNotExist):
		e.ok(topic, "the driver is in %s, without the optional device plugin", e.setup.PluginDir)
	case err != nil || !os.SameFile(driver, device):
		e.warn(topic, devicePath+" is not a link to the driver, so an upgrade can miss it", link)
	case !wanted && len(e.config.plugins) > 0:
		e.warn(topic, "the config has no block for the device plugin, so jobs cannot ask for gpushare devices",
			fmt.Sprintf("if they should, add plugin %q {}", devicePlugin))
	default:
		e.ok(topic, "the driver and the device plugin are in %s", e.setup.PluginDir)
	}
}
