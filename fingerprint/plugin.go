package fingerprint

import (
	"context"
	"fmt"
	"path/filepath"
	"reflect"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/statefile"
)

// inventoryPoll is short beside the seconds that Nomad takes to pass a change on.
const inventoryPoll = 250 * time.Millisecond

type pluginConfig struct {
	StateDir string `json:"state_dir"`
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

func (p *devicePlugin) node() (Node, error) {
	return statefile.Read[Node](filepath.Join(p.config.StateDir, inventoryName))
}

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
	return node.reserve(ids)
}

func (p *devicePlugin) Stats(ctx context.Context, interval time.Duration, send func([]nomadplugin.DeviceUsage) error) error {
	return nomadplugin.Every(ctx, interval, func() error {
		usage, _ := statefile.Read[[]nomadplugin.DeviceUsage](filepath.Join(p.config.StateDir, usageName)) // none yet
		return send(usage)
	})
}
