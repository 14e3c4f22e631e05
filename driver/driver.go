// Package driver is Nomad's side of the task driver: config in, calls in, and events out.
// The work is done by internal/node.
package driver

import (
	"context"
	"errors"
	"maps"
	"os"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/singleflight"

	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/node"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/report"
)

const (
	// eventQueue holds the events of a few hundred tasks while no agent listens.
	eventQueue = 1024
	// reopenEvery is how often a driver that could not open state_dir tries again.
	reopenEvery = 5 * time.Second
	// flushWithin is less than the two seconds that Nomad gives a plugin to exit.
	flushWithin = time.Second
)

var errNotRoot = errors.New("gpushare needs root to make sandboxes and watch the cards: run the Nomad client as root")

// Serve runs the driver until Nomad ends it. Its tasks run on.
func Serve() {
	hclog.SetDefault(nomadplugin.Logger())
	nomadplugin.ServeDriver(&plugin{log: hclog.Default(), events: make(chan nomadplugin.Event, eventQueue)})
	ctx, cancel := context.WithTimeout(context.Background(), flushWithin)
	defer cancel()
	report.Flush(ctx)
}

// plugin answers Nomad. It opens the node at the first call that needs it.
type plugin struct {
	log    hclog.Logger
	events chan nomadplugin.Event

	opening singleflight.Group
	// questions has each *question by its task's id.
	questions sync.Map

	mu     sync.Mutex
	config node.Config
	host   nomadplugin.Host
	node   *node.Node
}

func (*plugin) Schema() nomadplugin.Schema { return nomadplugin.SchemaOf[agentBlock]() }

func (*plugin) TaskSchema() nomadplugin.Schema {
	return nomadplugin.SchemaOf[jobspec.Block]().Accepting(slices.Collect(maps.Keys(jobspec.RefusedKeys))...)
}

func (p *plugin) Configure(config nomadplugin.Config, host nomadplugin.Host) (err error) {
	var block agentBlock
	if err := config.Decode(&block); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.host = host
	p.config, err = block.read()
	return err
}

func (p *plugin) open() (*node.Node, error) {
	if os.Geteuid() != 0 {
		return nil, errNotRoot
	}
	// Callers share one try, or each would wait for a held state_dir in turn.
	n, err, _ := p.opening.Do("", func() (_ any, err error) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.node == nil {
			p.node, err = node.Open(context.Background(), p.config, node.ThisHost(p.config), p.log, p.events)
			if err == nil {
				p.node.Serve()
			}
		}
		return p.node, err
	})
	return n.(*node.Node), err
}

func (p *plugin) Fingerprint(ctx context.Context, send func(nomadplugin.Fingerprint) error) error {
	var sent nomadplugin.Fingerprint
	for ctx.Err() == nil {
		var (
			next       nomadplugin.Fingerprint
			rearranged <-chan struct{}
		)
		switch n, err := p.open(); {
		case errors.Is(err, errNotRoot):
			next = nomadplugin.Fingerprint{Health: nomadplugin.Undetected, Description: err.Error()}
		case err != nil:
			next = nomadplugin.Fingerprint{Health: nomadplugin.Unhealthy, Description: err.Error()}
		default:
			next, rearranged = n.Fingerprint()
		}
		if !reflect.DeepEqual(next, sent) {
			if err := send(withRemovals(next, sent)); err != nil {
				return err
			}
			sent = next
		}
		select {
		case <-rearranged:
		case <-time.After(reopenEvery):
		case <-ctx.Done():
		}
	}
	return nil
}

// withRemovals empties the attributes that are gone, which Nomad would otherwise keep.
func withRemovals(next, sent nomadplugin.Fingerprint) nomadplugin.Fingerprint {
	attributes := map[string]nomadplugin.Attribute{}
	for key := range sent.Attributes {
		attributes[key] = ""
	}
	maps.Copy(attributes, next.Attributes)
	next.Attributes = attributes
	return next
}

func (p *plugin) Events(ctx context.Context, send func(nomadplugin.Event) error) error {
	for {
		select {
		case event := <-p.events:
			if err := send(event); err != nil {
				return err
			}
		case <-ctx.Done():
			return nil
		}
	}
}
