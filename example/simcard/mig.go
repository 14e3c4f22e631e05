package simcard

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

// migProfiles are those of an A100 with 80 GB, by slices.
var migProfiles = map[int]struct {
	name    string
	total   size.MiB
	firstID int
}{1: {"1g.10gb", 9728, 7}, 2: {"2g.20gb", 19968, 3}, 3: {"3g.40gb", 40192, 1}, 4: {"4g.40gb", 40192, 1}, 7: {"7g.80gb", 80896, 0}}

// The NVIDIA driver numbers a capability for every instance that could exist.
const (
	capMajor                = nodeMajor + 1
	mostIDs, mostComputeIDs = 15, 8
)

// capMinor is as in c/holder.c. Compute instance -1 is the GPU instance itself.
func capMinor(gpuMinor, id, compute int) int {
	return 3 + (gpuMinor*mostIDs+id)*(1+mostComputeIDs) + 1 + compute
}

// AddInstance puts the card in MIG mode, and makes a GPU instance of 1, 2, 3, 4 or 7 slices. That has one compute
// instance which fills it, or else several of one slice each. The result stands for the GPU instance, and has the
// UUID of its first compute instance. As on a real card, an instance that is made again has the same UUID.
func (c *Card) AddInstance(sliceCount, computes int) (*Card, error) {
	profile, known := migProfiles[sliceCount]
	taken := sliceCount
	for _, other := range c.instances {
		taken += int(other.state.slices)
	}
	entry := int(c.node.state.count)
	for entry < maxCards && c.node.state.cards[entry].slices > 0 {
		entry++
	}
	if !known || computes < 1 || computes > sliceCount || taken > maxPlaces || entry == maxCards || c.parent != nil {
		return nil, fmt.Errorf("simulated card %d has no room or no profile for %d slices in %d compute instances", c.Index, sliceCount, computes)
	}
	id := profile.firstID
	for slices.ContainsFunc(c.instances, func(other *Card) bool { return other.state.instanceID == int64(id) }) {
		id++
	}
	spec := c.Spec
	spec.Model, spec.Total, spec.Reserve, spec.HardLimits = c.Model+" MIG "+profile.name, profile.total, 0, false
	if computes > 1 {
		spec.Model = c.Model + " MIG 1c." + profile.name
	}
	// The last digit is the compute instance's id.
	uuid := "MIG" + uuidFor(c.UUID, id*maxPlaces+sliceCount)[len("MIG"):len(c.UUID)-1] + "0"
	instance := &Card{Spec: spec, UUID: uuid, Index: c.Index, Minor: c.Minor, node: c.node, entry: entry, parent: c, state: &c.node.state.cards[entry]}
	s := instance.state
	*s = cardState{parent: int64(c.entry), instanceID: int64(id), slices: int64(sliceCount), computes: int64(computes)}
	s.fill(uuid, c.Minor, spec)
	c.Set(MIG)
	s.faults.Store(c.state.faults.Load())
	if err := instance.makeCapNodes(); err != nil {
		return nil, err
	}
	for place, compute := 0, 0; compute < computes; place++ {
		if c.state.places[place].CompareAndSwap(0, int64(entry*maxPlaces+compute)) {
			compute++
		}
	}
	c.instances = append(c.instances, instance)
	return instance, nil
}

// Instances are the card's GPU instances, oldest first.
func (c *Card) Instances() []*Card { return slices.Clone(c.instances) }

// Destroy removes a GPU instance, unless a process has a context on it. NVML gives its handles to the next that is made.
func (c *Card) Destroy() error {
	if users, err := c.users(); err != nil || len(users) > 0 {
		return errors.Join(err, fmt.Errorf("the simulated instance %s is in use by %v", c.UUID, users))
	}
	for i := range c.parent.state.places {
		if place := &c.parent.state.places[i]; place.Load()/maxPlaces == int64(c.entry) {
			place.Store(0)
		}
	}
	c.parent.instances = slices.DeleteFunc(c.parent.instances, func(other *Card) bool { return other == c })
	c.state.slices = 0
	return nil
}

// CapNodes names, under DevRoot, the nodes of a GPU instance and of one of its compute instances.
func (c *Card) CapNodes(compute int) []string {
	name := func(compute int) string {
		return fmt.Sprint("nvidia-caps/nvidia-cap", capMinor(c.Minor, int(c.state.instanceID), compute))
	}
	return []string{name(-1), name(compute)}
}

// ProcDriver stands for /proc/driver, once the node has had an instance.
func (n *Node) ProcDriver() string { return filepath.Join(n.dir, "proc", "driver") }

func (c *Card) makeCapNodes() error {
	var table strings.Builder
	table.WriteString("config 1\nmonitor 2\n")
	for gpu := range 2 * len(c.node.cards) {
		for id := range mostIDs {
			fmt.Fprintf(&table, "gpu%d/gi%d/access %d\n", gpu, id, capMinor(gpu, id, -1))
			for compute := range mostComputeIDs {
				fmt.Fprintf(&table, "gpu%d/gi%d/ci%d/access %d\n", gpu, id, compute, capMinor(gpu, id, compute))
			}
		}
	}
	folder, nodes := filepath.Join(c.node.ProcDriver(), "nvidia-caps"), filepath.Join(c.node.DevRoot(), "nvidia-caps")
	err := errors.Join(os.MkdirAll(folder, 0o755), os.MkdirAll(nodes, 0o755), place(filepath.Join(folder, "mig-minors"), []byte(table.String()), 0o444))
	for compute := -1; err == nil && compute < int(c.state.computes) && os.Geteuid() == 0; compute++ {
		minor := capMinor(c.Minor, int(c.state.instanceID), compute)
		if err = makeNode(filepath.Join(nodes, fmt.Sprint("nvidia-cap", minor)), capMajor, minor); errors.Is(err, os.ErrExist) {
			err = nil
		}
	}
	return err
}
