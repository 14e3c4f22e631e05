package fingerprint

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/statefile"
)

// inventoryPoll is short beside the seconds that Nomad takes to pass a change on.
const inventoryPoll = 250 * time.Millisecond

type pluginConfig struct {
	StateDir string `json:"state_dir"`
	// FrameworkCaps is off unless asked for, since a reservation's variables replace a job's own.
	FrameworkCaps bool `json:"framework_caps"`
}

// devicePlugin relays what the driver writes to state_dir. It never loads NVML.
type devicePlugin struct{ config pluginConfig }

// NewDevicePlugin returns the plugin that lets Nomad's scheduler count shares.
func NewDevicePlugin() nomadplugin.DevicePlugin {
	return &devicePlugin{pluginConfig{StateDir: control.DefaultStateDir}}
}

func (*devicePlugin) Schema() nomadplugin.Schema { return nomadplugin.SchemaOf[pluginConfig]() }

func (p *devicePlugin) Configure(config nomadplugin.Config, _ nomadplugin.Host) error {
	if err := config.Decode(&p.config); err != nil {
		return err
	}
	if !filepath.IsAbs(p.config.StateDir) {
		return fmt.Errorf("state_dir = %q must be an absolute path, the same as the driver's", p.config.StateDir)
	}
	return nil
}

func (p *devicePlugin) node() (Node, error) { return Published(p.config.StateDir) }

func (p *devicePlugin) Fingerprint(ctx context.Context, send func([]nomadplugin.DeviceGroup) error) error {
	var sent *Node
	return nomadplugin.Every(ctx, inventoryPoll, func() error {
		// Until the driver has written an inventory, the list is empty.
		node, err := p.node()
		if sent != nil && (err != nil || reflect.DeepEqual(*sent, node)) {
			return nil
		}
		sent = &node
		var groups []nomadplugin.DeviceGroup
		for _, c := range node.Cards {
			groups = append(groups, node.group(c))
		}
		return send(groups)
	})
}

func (p *devicePlugin) Reserve(ids []string) (map[string]string, error) {
	node, err := p.node()
	if err != nil {
		return nil, err
	}
	env, entry, err := node.reserve(ids)
	if err != nil {
		return nil, err
	}
	maps.Copy(env, node.capsOf(entry, p.config.FrameworkCaps))
	if err := reservation.In(p.config.StateDir).Add(entry); err != nil {
		// An error would fail the allocation, and our own tasks need no entry.
		hclog.Default().Warn("a task of another driver will not be booked", "error", err)
	}
	// Nomad starts the task when this returns. With no driver, the guard takes loans back as the task needs them.
	_ = control.Client{StateDir: p.config.StateDir}.MakeRoom(entry.Token)
	return env, nil
}

func (p *devicePlugin) Stats(ctx context.Context, interval time.Duration, send func([]nomadplugin.DeviceUsage) error) error {
	return nomadplugin.Every(ctx, interval, func() error {
		usage, _ := statefile.Read[[]nomadplugin.DeviceUsage](filepath.Join(p.config.StateDir, usageName)) // none yet
		return send(usage)
	})
}
