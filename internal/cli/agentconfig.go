package cli

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"github.com/hashicorp/hcl"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	defaultConfig = "/etc/nomad.d"
	driverPlugin  = "nomad-driver-gpushare"
	devicePlugin  = "nomad-device-gpushare"
)

// agentConfig is what the doctor needs of a Nomad agent's config files, merged.
type agentConfig struct {
	dataDir, pluginDir string
	client             bool
	// memory is the client's memory_total_mb, and reservedMemory its reserved { memory }. Each is 0 if it is not set.
	memory, reservedMemory size.MiB
	options                map[string]string
	plugins                map[string]pluginConfig
}

type pluginConfig struct {
	StateDir       string           `hcl:"state_dir"`
	NVMLLibrary    string           `hcl:"nvml_library"`
	DevRoot        string           `hcl:"dev_root"`
	Reserved       string           `hcl:"reserved_memory"`
	Ignored        []string         `hcl:"ignored_gpu_ids"`
	CDISpecDirs    []string         `hcl:"cdi_spec_dirs"`
	HostPaths      []string         `hcl:"host_paths"`
	HostDevices    []string         `hcl:"host_devices"`
	MIG            *bool            `hcl:"mig"`
	UnifiedReserve string           `hcl:"unified_reserve"`
	Unit           string           `hcl:"unit"`
	Pools          []map[string]any `hcl:"pool"`
	// Enabled is nomad-device-nvidia's.
	Enabled *bool `hcl:"enabled"`
}

// readAgentConfig reads files, and the .hcl and .json files in folders, in order.
func readAgentConfig(paths []string) (agentConfig, error) {
	c := agentConfig{options: map[string]string{}, plugins: map[string]pluginConfig{}}
	for _, path := range paths {
		files, err := configFiles(path)
		if err != nil {
			return agentConfig{}, err
		}
		for _, file := range files {
			if err := c.merge(file); err != nil {
				return agentConfig{}, err
			}
		}
	}
	if c.pluginDir == "" && c.dataDir != "" {
		c.pluginDir = filepath.Join(c.dataDir, "plugins")
	}
	return c, nil
}

func configFiles(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	var files []string
	for _, entry := range entries {
		name := entry.Name()
		// A name that starts with ".#" is an editor's lock.
		if ext := filepath.Ext(name); (ext == ".hcl" || ext == ".json") && !entry.IsDir() && !strings.HasPrefix(name, ".#") {
			files = append(files, filepath.Join(path, name))
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("%s has no .hcl or .json file", path)
	}
	return files, nil
}

func (c *agentConfig) merge(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var file struct {
		DataDir   string `hcl:"data_dir"`
		PluginDir string `hcl:"plugin_dir"`
		Client    struct {
			Enabled  bool              `hcl:"enabled"`
			Options  map[string]string `hcl:"options"`
			Memory   int               `hcl:"memory_total_mb"`
			Reserved struct {
				Memory int `hcl:"memory"`
			} `hcl:"reserved"`
		} `hcl:"client"`
		Plugins []struct {
			Name   string        `hcl:",key"`
			Config *pluginConfig `hcl:"config"`
		} `hcl:"plugin"`
	}
	if err := hcl.Decode(&file, string(text)); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	c.dataDir, c.pluginDir = cmp.Or(file.DataDir, c.dataDir), cmp.Or(file.PluginDir, c.pluginDir)
	c.client = c.client || file.Client.Enabled
	c.memory, c.reservedMemory = cmp.Or(size.MiB(file.Client.Memory), c.memory), cmp.Or(size.MiB(file.Client.Reserved.Memory), c.reservedMemory)
	maps.Copy(c.options, file.Client.Options)
	for _, plugin := range file.Plugins {
		config := c.plugins[plugin.Name]
		if plugin.Config != nil {
			config = *plugin.Config
		}
		c.plugins[plugin.Name] = config
	}
	return nil
}
