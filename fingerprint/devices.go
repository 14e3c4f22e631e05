package fingerprint

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/statefile"
)

// The driver writes these files in state_dir, and the device plugin reads them.
// Both are the same binary, and the driver rewrites them whenever it starts.
const (
	inventoryName = "inventory.json"
	usageName     = "usage.json"
)

// Publish hands the cards to the device plugin.
func (n Node) Publish(stateDir string) error {
	return statefile.Write(filepath.Join(stateDir, inventoryName), n)
}

// PublishUsage hands the tasks' memory to the device plugin.
func PublishUsage(stateDir string, usage []nomadplugin.DeviceUsage) error {
	return statefile.Write(filepath.Join(stateDir, usageName), usage)
}

// DeviceType is what follows "gpushare/" in a job. A named pool has its own, so no job strays into it.
func (c Card) DeviceType() string {
	if c.Pool.Name == DefaultPool {
		return c.Pool.Unit
	}
	return c.Pool.Name + "-" + c.Pool.Unit
}

// Instances is how many devices the card offers.
func (c Card) Instances() int {
	switch {
	case c.Pool.Unit == UnitGiB:
		return max(1, int(c.Usable/size.GiB))
	case c.Exclusive:
		return 1
	default:
		return c.Pool.RunsPerCard
	}
}

func (c Card) instancePrefix() string { return c.UUID + "/" }

// group is one card, since Nomad meets a request from one group. Its name must
// never change: Nomad would hand out the instances a second time.
func (n Node) group(c Card) nomadplugin.DeviceGroup {
	g := nomadplugin.DeviceGroup{Type: c.DeviceType(), Name: c.UUID, Problem: c.Problem, PCIBusID: c.PCIBusID}
	if c.Drained && g.Problem == "" {
		g.Problem = "drained by `gpushare drain`"
	}
	for i := range c.Instances() {
		g.Instances = append(g.Instances, fmt.Sprint(c.instancePrefix(), i))
	}
	healthy := len(g.Instances)
	if g.Problem != "" {
		healthy = 0
	}
	g.Attributes = map[string]nomadplugin.Attribute{
		"model": c.Model, "memory": c.Total, "index": c.Index, "uuid": c.UUID,
		"compute_capability": c.ComputeCapability, "driver_version": n.DriverVersion, "healthy_count": healthy,
	}
	return g
}

// Reservation is what one `device` block got. Its size is fixed when it is made.
type Reservation struct {
	Card string `json:"card"`
	Pool string `json:"pool"`
	Type string `json:"type"`
	// Instance is the first of Count.
	Instance string   `json:"instance"`
	Count    int      `json:"count"`
	Memory   size.MiB `json:"memory_mib,omitempty"`
	Fraction float64  `json:"fraction,omitempty"`
}

// ReservationPrefix starts the names of the variables that carry reservations to the driver.
const ReservationPrefix = "GPUSHARE_DEVICE_"

// reserve returns the environment of a task that holds these instances.
func (n Node) reserve(ids []string) (map[string]string, error) {
	i := slices.IndexFunc(n.Cards, func(c Card) bool {
		return len(ids) > 0 && !slices.ContainsFunc(ids, func(id string) bool { return !strings.HasPrefix(id, c.instancePrefix()) })
	})
	if i < 0 {
		return nil, fmt.Errorf("devices %q are not all on one of this node's cards; run the job again", ids)
	}
	c := n.Cards[i]
	r := Reservation{Card: c.UUID, Pool: c.Pool.Name, Type: c.DeviceType(), Instance: slices.Min(ids), Count: len(ids)}
	if c.Pool.Unit == UnitGiB && r.Count < c.Instances() {
		r.Memory = size.MiB(r.Count) * size.GiB
	} else {
		r.Fraction = min(1, float64(r.Count)/float64(c.Instances()))
	}
	text, err := json.Marshal(r)
	return map[string]string{
		// Each block needs its own name, as equal names overwrite each other.
		ReservationPrefix + strings.NewReplacer("-", "_", "/", "_").Replace(r.Instance): string(text),
		// These two are for tasks of other drivers.
		"NVIDIA_VISIBLE_DEVICES": c.UUID,
		"GPUSHARE_MEMORY_MIB":    fmt.Sprint(int64(r.Memory) + int64(r.Fraction*float64(c.Usable))),
	}, err
}

// Reservations reads a task's device environment, which a job cannot forge.
func Reservations(deviceEnv map[string]string) ([]Reservation, error) {
	var all []Reservation
	for _, name := range slices.Sorted(maps.Keys(deviceEnv)) {
		if strings.HasPrefix(name, ReservationPrefix) {
			var r Reservation
			if err := json.Unmarshal([]byte(deviceEnv[name]), &r); err != nil {
				return nil, fmt.Errorf("reading the device reservation %s: %w", name, err)
			}
			all = append(all, r)
		}
	}
	return all, nil
}
