package fingerprint

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/caps"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/reservation"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/statefile"
)

// The driver writes these files in state_dir, and the device plugin reads them.
// Both are the same binary. A new driver reads the last one's inventory, and rewrites both.
const (
	inventoryName = "inventory.json"
	usageName     = "usage.json"
)

// Publish hands the cards to the device plugin.
func (n Node) Publish(stateDir string) error {
	return statefile.Write(filepath.Join(stateDir, inventoryName), n)
}

// Published returns what was last handed to the device plugin.
func Published(stateDir string) (Node, error) {
	return statefile.Read[Node](filepath.Join(stateDir, inventoryName))
}

// PublishUsage hands the tasks' memory to the device plugin.
func PublishUsage(stateDir string, usage []nomadplugin.DeviceUsage) error {
	return statefile.Write(filepath.Join(stateDir, usageName), usage)
}

func instancePrefix(c model.Card) string { return c.UUID + "/" }

// group is one card, since Nomad meets a request from one group. Its name must
// never change: Nomad would hand out the instances a second time.
func (n Node) group(c model.Card) nomadplugin.DeviceGroup {
	g := nomadplugin.DeviceGroup{Type: c.DeviceType(), Name: c.UUID, Problem: c.Problem, PCIBusID: c.PCIBusID}
	if c.Drained && g.Problem == "" {
		g.Problem = "drained by `gpushare drain`"
	}
	for i := range c.Instances() {
		g.Instances = append(g.Instances, fmt.Sprint(instancePrefix(c), i))
	}
	healthy := len(g.Instances)
	if g.Problem != "" {
		healthy = 0
	}
	g.Attributes = map[string]nomadplugin.Attribute{
		"model": c.Model, "memory": c.Total, "index": c.Index, "uuid": c.UUID,
		"compute_capability": c.ComputeCapability, "driver_version": n.DriverVersion, "healthy_count": healthy,
		"instance_memory": c.InstanceMemory(),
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

// reserve returns the environment of a task that holds these instances, and the entry that its token stands for.
func (n Node) reserve(ids []string) (map[string]string, reservation.Entry, error) {
	i := slices.IndexFunc(n.Cards, func(c model.Card) bool {
		return len(ids) > 0 && !slices.ContainsFunc(ids, func(id string) bool { return !strings.HasPrefix(id, instancePrefix(c)) })
	})
	if i < 0 {
		return nil, reservation.Entry{}, fmt.Errorf("devices %q are not all on one of this node's cards; run the job again", ids)
	}
	c := n.Cards[i]
	r := Reservation{Card: c.UUID, Pool: c.Pool.Name, Type: c.DeviceType(), Instance: slices.Min(ids), Count: len(ids)}
	if c.Pool.Unit == model.UnitGiB && r.Count < c.Instances() {
		r.Memory = size.MiB(r.Count) * size.GiB
	} else {
		r.Fraction = min(1, float64(r.Count)/float64(c.Instances()))
	}
	entry := reservation.Entry{
		// Each block needs its own name, as equal names overwrite each other.
		Token: reservation.NewToken(ReservationPrefix + strings.NewReplacer("-", "_", "/", "_").Replace(r.Instance)),
		Card:  c.UUID, Type: r.Type, Instances: ids, Share: r.Memory + size.MiB(r.Fraction*float64(c.Usable)), Made: time.Now(),
	}
	text, err := json.Marshal(r)
	// All but the token are for tasks of other drivers.
	env := map[string]string{entry.Token: string(text), "NVIDIA_VISIBLE_DEVICES": c.UUID, "GPUSHARE_MEMORY_MIB": fmt.Sprint(int64(entry.Share))}
	return env, entry, err
}

// capsOf gives the frameworks' variables for a reservation. The Python hook cannot
// go with them: Nomad puts a reservation's mounts in place of the task's volumes.
func (n Node) capsOf(e reservation.Entry, figures bool) map[string]string {
	c := n.Cards[slices.IndexFunc(n.Cards, func(c model.Card) bool { return c.UUID == e.Card })]
	return caps.Variables(caps.Share{
		Size: e.Share, CardTotal: c.Total - c.Reserve, Allowance: caps.Allowance(n.ContextAllowance, []model.Card{c}, e.Share), FrameworkCaps: figures,
	})
}

// OwnEnv is the environment of one of our own tasks, less what its reservations hold for other drivers' tasks.
func OwnEnv(t nomadplugin.Task) map[string]string {
	env := maps.Clone(t.Env)
	maps.DeleteFunc(env, func(name, value string) bool {
		return strings.HasPrefix(name, ReservationPrefix) || value != "" && t.DeviceEnv[name] == value && caps.IsCap(name)
	})
	return env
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
