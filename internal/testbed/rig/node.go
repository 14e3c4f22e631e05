package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig/devagent"
)

// NodeConfig describes a client that runs the driver.
type NodeConfig struct {
	// Cards are simulated. With none, the driver loads the machine's own NVML, if it has one.
	Cards []simcard.Spec
	// Prepare runs before the agent starts, and may change this config.
	Prepare func(*Node, *NodeConfig) error

	// Plugin is more HCL for the driver's config block, and Client for the agent's client block.
	Plugin, Client string
	HostPaths      []string
	// DevicePlugin also loads the device plugin, with DeviceConfig in its config block.
	DevicePlugin bool
	DeviceConfig string
	// Drivers are Nomad's own that may run too.
	Drivers   []string
	PluginDir string
	// Env and BeforeStart are as in devagent.ClientConfig.
	Env         []string
	BeforeStart func() error
	// NoTelemetry leaves publish_allocation_metrics off, as Nomad does.
	NoTelemetry bool
	// Collects has Nomad remove each allocation as it ends, as it does on a disk that is over 80% full.
	Collects bool
	// Docker is the folder of an unpacked Docker engine. The node gets one of its own, and Nomad's
	// docker driver with DockerPlugin in its config block.
	Docker, DockerPlugin string
}

// Node is a client and its cards.
type Node struct {
	*devagent.Client
	Cluster *Cluster
	// Sim is nil on a node with no simulated cards.
	Sim           *simcard.Node
	Dir, StateDir string
	Control       control.Client
	// Docker is nil unless the config asks for it.
	Docker *devagent.Docker
}

// StartNode returns once the server has the driver's first fingerprint, whatever its health.
func (c *Cluster) StartNode(ctx context.Context, config NodeConfig) (*Node, error) {
	name := c.unique("node")
	n := &Node{Cluster: c, Dir: filepath.Join(c.Dir, name)}
	n.StateDir = filepath.Join(n.Dir, "state")
	n.Control = control.Client{StateDir: n.StateDir}
	if err := n.start(ctx, name, config); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *Node) start(ctx context.Context, name string, config NodeConfig) (err error) {
	if err := os.Mkdir(n.Dir, 0o755); err != nil {
		return err
	}
	if len(config.Cards) > 0 {
		kit, err := n.Cluster.kit()
		if err != nil {
			return err
		}
		if n.Sim, err = kit.NewNode(filepath.Join(n.Dir, "simcard"), config.Cards...); err != nil {
			return err
		}
	}
	if config.Docker != "" {
		if n.Docker, err = devagent.StartDocker(ctx, config.Docker); err != nil {
			return err
		}
		config.Drivers = append(slices.Clone(config.Drivers), "docker")
	}
	if config.Prepare != nil {
		if err := config.Prepare(n, &config); err != nil {
			return err
		}
	}
	n.Client, err = n.Cluster.StartClient(ctx, devagent.ClientConfig{
		Name: name, Dir: filepath.Join(n.Dir, "agent"), PluginDir: cmp.Or(config.PluginDir, n.Cluster.PluginDir),
		Drivers: append([]string{"gpushare"}, config.Drivers...), HCL: n.pluginBlocks(config), ClientHCL: config.Client,
		Docker: n.Docker, DockerHCL: config.DockerPlugin, NoTelemetry: config.NoTelemetry, Collects: config.Collects, Env: config.Env, BeforeStart: config.BeforeStart,
	})
	if err == nil && n.Docker != nil {
		err = n.WaitDriver(ctx, "docker")
	}
	if err != nil {
		return err
	}
	return Poll(ctx, func() error {
		node, err := n.Node(ctx)
		if err == nil && node.Drivers["gpushare"] == nil {
			return errors.New("the node has no gpushare driver")
		}
		return err
	})
}

func (n *Node) pluginBlocks(config NodeConfig) string {
	keys, hostPaths := fmt.Sprintf("state_dir = %q\n", n.StateDir), config.HostPaths
	if n.Sim != nil {
		keys += fmt.Sprintf("nvml_library = %q\ndev_root = %q\n", n.Sim.Library(), n.Sim.DevRoot())
		hostPaths = append([]string{n.Sim.Dir() + ":rw"}, hostPaths...)
	}
	const block = "plugin %q {\nconfig {\n%s\n}\n}\n"
	hcl := fmt.Sprintf(block, "nomad-driver-gpushare", keys+"host_paths = "+List(hostPaths...)+"\n"+config.Plugin)
	if config.DevicePlugin {
		hcl += fmt.Sprintf(block, "nomad-device-gpushare", fmt.Sprintf("state_dir = %q\n%s", n.StateDir, config.DeviceConfig))
	}
	return hcl
}

// WaitDevices waits until the scheduler knows of this many cards.
func (n *Node) WaitDevices(ctx context.Context, cards int) error {
	return Poll(ctx, func() error {
		node, err := n.Node(ctx)
		if err != nil {
			return err
		}
		known := map[string]bool{}
		for _, group := range node.NodeResources.Devices {
			for _, instance := range group.Instances {
				uuid, _, _ := strings.Cut(instance.ID, "/")
				known[uuid] = true
			}
		}
		if len(known) != cards {
			return fmt.Errorf("the node has the devices of %d cards", len(known))
		}
		return nil
	})
}

// Find lists the node's processes with this program name, such as "nomad-driver-gpushare".
func (n *Node) Find(program string) ([]procfs.Proc, error) {
	all, err := n.Processes()
	var found []procfs.Proc
	for _, p := range all {
		// A container's first stage has the supervisor's name for a moment.
		if args, err := p.CmdLine(); err == nil && len(args) > 0 && filepath.Base(args[0]) == program && strings.Join(args[1:], "") != "init" {
			found = append(found, p)
		}
	}
	return found, err
}

// Close purges the node's jobs, stops it, and removes its files.
func (n *Node) Close() error {
	var errs []error
	if n.Client != nil {
		errs = append(errs, n.Client.Close())
	}
	if n.Docker != nil {
		errs = append(errs, n.Docker.Close())
		n.Docker = nil
	}
	if n.Sim != nil {
		errs = append(errs, n.Sim.Close())
		n.Sim = nil
	}
	return errors.Join(append(errs, os.RemoveAll(n.Dir))...)
}
