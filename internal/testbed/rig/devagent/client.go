package devagent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"
)

// purgeTimeout covers Nomad's longest kill_timeout, 30 s, on a slow machine.
const purgeTimeout = 2 * time.Minute

// ClientConfig describes a client.
type ClientConfig struct {
	// Name is the node's name and its datacenter, unique on the server.
	Name      string
	Dir       string   // for the config, log and data; the caller removes it after Close
	PluginDir string   // its nomad-* files are the external plugins; may be empty
	Drivers   []string // the only drivers allowed; listing raw_exec also enables it
	HCL       string   // more top-level config, such as plugin blocks
	ClientHCL string   // more lines for the client block
	Env       []string // more KEY=value for the agent and its plugins

	// BeforeStart runs before each start, on the thread whose namespaces the agent inherits.
	BeforeStart func() error

	NoTelemetry bool // leaves publish_allocation_metrics off
	Collects    bool // removes each allocation as it ends, as on a disk that is over 80% full; otherwise none is removed

	Docker    *Docker // the engine for Nomad's docker driver; without one, the driver reaches none
	DockerHCL string  // more lines for that driver's config block
}

// Client is a node. It needs root. Start, Stop and Close must not overlap.
type Client struct {
	*agent
	Name    string
	NodeID  string
	Address string // of the client's own HTTP API

	server  *Server
	api     *api.Client
	env     []string
	before  func() error
	family  *family
	cgroups *cgroupLease
}

// StartClient returns once the node is ready; its drivers may be in any state,
// so see WaitDriver. The context bounds only the start.
func (s *Server) StartClient(ctx context.Context, config ClientConfig) (*Client, error) {
	// Nomad reads an empty allowlist as "all", Docker included.
	if config.Name == "" || len(config.Drivers) == 0 {
		return nil, errors.New("a client needs a Name and at least one of Drivers")
	}
	if os.Geteuid() != 0 {
		return nil, errors.New("a Nomad client needs root")
	}
	a, err := newAgent(s.nomad, config.Dir)
	if err != nil {
		return nil, err
	}
	if config.Docker != nil {
		a.dockerEndpoint, a.dockerHCL = config.Docker.Endpoint(), config.DockerHCL
	}
	c := &Client{agent: a, Name: config.Name, server: s, env: config.Env, before: config.BeforeStart, family: new(family)}
	if err = c.configure(config); err == nil {
		err = c.Start(ctx)
	}
	if err != nil {
		// It has no tasks to end in order, and trying that on a stuck agent would hold the error back for minutes.
		c.NodeID = ""
		return nil, errors.Join(fmt.Errorf("client %s: %w", c.Name, err), c.stop(syscall.SIGKILL), c.Close())
	}
	return c, nil
}

func (c *Client) configure(config ClientConfig) error {
	p, err := freePorts()
	if err != nil {
		return err
	}
	c.Address = c.server.certificates.address(p.http)
	if c.api, err = api.NewClient(&api.Config{Address: c.Address, SecretID: c.server.Token, TLSConfig: c.server.certificates.api()}); err != nil {
		return err
	}
	if c.cgroups, err = leaseCgroups(); err != nil {
		return err
	}
	plugins := filepath.Join(c.DataDir(), "plugins")
	if config.PluginDir != "" {
		if err := linkPlugins(config.PluginDir, plugins); err != nil {
			return err
		}
	}
	first, last := taskPorts()
	fullAt := 100.0
	if config.Collects {
		fullAt = 0.001
	}
	role := fmt.Sprintf(clientHCL, c.Name, plugins, !config.NoTelemetry, c.server.rpc, first, last, fullAt, strings.Join(config.Drivers, ","), config.ClientHCL)
	if slices.Contains(config.Drivers, "raw_exec") {
		role += rawExecHCL
	}
	return c.writeConfig(c.Name, p, role, fmt.Sprintf(aclHCL, c.server.Token != ""), c.server.certificates.hcl("client"), config.HCL)
}

// linkPlugins leaves out the command line's link: before 1.10, Nomad starts
// every program in its plugin folder.
func linkPlugins(from, to string) error {
	from, err := filepath.Abs(from)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(to), os.MkdirAll(to, 0o755)); err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, "nomad-") {
			err = errors.Join(err, os.Symlink(filepath.Join(from, name), filepath.Join(to, name)))
		}
	}
	return err
}

// Start brings back a stopped client, with the same data and ports.
func (c *Client) Start(ctx context.Context) error {
	prepare := c.family.join
	if c.before != nil {
		prepare = func() error { return errors.Join(c.family.join(), c.before()) }
	}
	earlier := c.startsLogged()
	if err := c.launch(c.env, prepare); err != nil {
		return err
	}
	return c.await(ctx, func() error {
		if c.startsLogged() == earlier {
			return errors.New("the agent has not logged its start")
		}
		// The server's view may date from before a restart, so ask the agent first.
		var self api.AgentSelf
		if _, err := c.api.Raw().Query("/v1/agent/self", &self, query(ctx)); err != nil {
			return err
		}
		if c.NodeID == "" {
			c.NodeID = self.Stats["client"]["node_id"]
		}
		node, err := c.Node(ctx)
		if err == nil && node.Status != api.NodeStatusReady {
			return fmt.Errorf("the node is %s", node.Status)
		}
		return err
	})
}

// Stop signals the agent and waits for its end. Its tasks live on.
func (c *Client) Stop(signal syscall.Signal) error { return c.stop(signal) }

// Node is the server's view of the client.
func (c *Client) Node(ctx context.Context) (*api.Node, error) {
	node, _, err := c.server.API.Nodes().Info(c.NodeID, query(ctx))
	return node, err
}

// WaitNode polls the server's view until check returns nil.
func (c *Client) WaitNode(ctx context.Context, check func(*api.Node) error) error {
	return c.await(ctx, func() error {
		node, err := c.Node(ctx)
		if err != nil {
			return err
		}
		return check(node)
	})
}

// WaitDriver waits until the server sees the driver as healthy.
func (c *Client) WaitDriver(ctx context.Context, name string) error {
	return c.WaitNode(ctx, func(node *api.Node) error {
		switch driver := node.Drivers[name]; {
		case driver == nil:
			return fmt.Errorf("the node has no driver %q", name)
		case !driver.Healthy:
			return fmt.Errorf("driver %q is not healthy: %s", name, driver.HealthDescription)
		}
		return nil
	})
}

// Run submits a job that can be placed only on this client.
func (c *Client) Run(ctx context.Context, job *api.Job) error {
	job.Datacenters = []string{c.Name}
	return c.server.Run(ctx, job)
}

// AllocDir is the allocation's folder on the host.
func (c *Client) AllocDir(allocID string) string {
	return filepath.Join(c.DataDir(), "alloc", allocID)
}

// Close purges the client's jobs, stops it, and removes the processes, mounts
// and cgroups that are left. A stopped client is started first, so that its
// drivers end their own tasks. Closing twice is harmless.
func (c *Client) Close() error {
	var errs []error
	if c.NodeID != "" && c.cgroups != nil {
		errs = append(errs, c.retire())
	}
	errs = append(errs, c.stop(syscall.SIGTERM), c.family.kill(), unmountUnder(c.dir), os.RemoveAll(c.tmp))
	if c.cgroups != nil {
		errs = append(errs, c.cgroups.release())
		c.cgroups = nil
	}
	if c.api != nil {
		c.api.Close()
	}
	return errors.Join(errs...)
}

func (c *Client) retire() error {
	ctx, cancel := context.WithTimeout(context.Background(), purgeTimeout)
	defer cancel()
	if !c.running() {
		if err := c.Start(ctx); err != nil {
			return err
		}
	}
	// The server keeps the node as ready for the whole heartbeat grace.
	if _, err := c.server.API.Nodes().ToggleEligibility(c.NodeID, false, write(ctx)); err != nil {
		return err
	}
	return c.Purge(ctx)
}
