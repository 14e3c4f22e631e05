// Package rig runs gpushare under real Nomad agents, on simulated or real
// cards. The tests, the demo, the benchmarks and the real-card check stand on it.
package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig/devagent"
)

// Config describes a cluster.
type Config struct {
	// Nomad and PluginDir default to $GPUSHARE_NOMAD and $GPUSHARE_PLUGIN_DIR, which make sets.
	Nomad, PluginDir string
	// KitDir holds a simulated card that is already compiled, for a machine with no compiler.
	KitDir        string
	PreferredPort int
	// ACL, TLS and DownAfter are as in devagent.ServerConfig.
	ACL, TLS  bool
	DownAfter time.Duration
}

// Cluster is one server. Its nodes come and go.
type Cluster struct {
	*devagent.Server
	Config
	// Dir holds everything, and is removed by Close.
	Dir string

	kit    func() (*simcard.Kit, error)
	serial atomic.Int64
}

// Start returns once the server can take nodes.
func Start(ctx context.Context, config Config) (*Cluster, error) {
	config.Nomad = cmp.Or(config.Nomad, os.Getenv("GPUSHARE_NOMAD"))
	config.PluginDir = cmp.Or(config.PluginDir, os.Getenv("GPUSHARE_PLUGIN_DIR"))
	if config.Nomad == "" || config.PluginDir == "" {
		return nil, errors.New("GPUSHARE_NOMAD and GPUSHARE_PLUGIN_DIR are not set: run this through make")
	}
	// The name is short, as Nomad gives a task no api.sock if its path would pass 107 bytes.
	dir, err := os.MkdirTemp("", "gs-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{Config: config, Dir: dir}
	c.kit = sync.OnceValues(func() (*simcard.Kit, error) {
		if config.KitDir != "" {
			return simcard.OpenKit(config.KitDir)
		}
		return simcard.Build(filepath.Join(dir, "kit"))
	})
	// Tasks of other drivers reach the simulated card by this path, as unprivileged users.
	if err = os.Chmod(dir, 0o755); err == nil {
		c.Server, err = devagent.StartServer(ctx, devagent.ServerConfig{
			Nomad: config.Nomad, Dir: filepath.Join(dir, "server"), PreferredPort: config.PreferredPort,
			ACL: config.ACL, TLS: config.TLS, DownAfter: config.DownAfter,
		})
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return c, nil
}

// Close stops the server. Close the nodes first.
func (c *Cluster) Close() error { return errors.Join(c.Server.Close(), os.RemoveAll(c.Dir)) }

// unique numbers a name, as jobs and nodes share one server.
func (c *Cluster) unique(name string) string { return fmt.Sprint(name, "-", c.serial.Add(1)) }

// Poll calls check until it returns nil. If the context ends first, the error is check's last.
func Poll(ctx context.Context, check func() error) error {
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return errors.Join(ctx.Err(), err)
		case <-time.After(pause):
		}
	}
}
