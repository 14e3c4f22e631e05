// Package model holds the few values that all parts of a node speak of: cards, pools and tasks.
package model

import (
	"fmt"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

// DefaultPool has every card that no other pool names.
const DefaultPool = "default"

// The units in which a pool offers its cards to the scheduler.
const (
	UnitGiB   = "gib"
	UnitShare = "share"
	// UnitNVIDIA offers default shares as nvidia/gpu.
	UnitNVIDIA = "nvidia"
)

// Limit is what holds a task to its share, beside the watchdog.
type Limit string

// The limits, strongest first.
const (
	// ByDriver is the NVIDIA driver's hard limit.
	ByDriver  Limit = "driver"
	ByLimiter Limit = "limiter"
	ByCaps    Limit = "caps"
)

// Pool is a set of cards with one way of sharing.
type Pool struct {
	Name string
	// Cards are indexes or UUIDs.
	Cards       []string
	RunsPerCard int
	Unit        string
	// Spare is how many spare devices a card has, as a multiple of its ordinary ones.
	Spare float64
	// Placement is "spread", or "pack" to fill one card before the next.
	Placement string

	// Namespaces is nil where all may use the pool.
	Namespaces  []string
	DevicesOnly bool
	// MaxPerOwner is 0 for no limit.
	MaxPerOwner size.MiB
	NoLending   bool
}

// FindPool returns the pool of that name.
func FindPool(pools []Pool, name string) (Pool, error) {
	for _, p := range pools {
		if p.Name == name {
			return p, nil
		}
	}
	return Pool{}, fmt.Errorf("this node has no pool %q; its pools are %s", name, PoolNames(pools))
}

// PoolNames lists the pools for a message.
func PoolNames(pools []Pool) string {
	names := make([]string, len(pools))
	for i, p := range pools {
		names[i] = `"` + p.Name + `"`
	}
	return strings.Join(names, ", ")
}

// Card is what NVML says of a card, and what the node has made of it. The
// ledger, the attributes, the devices and the status all read this one type.
type Card struct {
	Hardware
	Pool   Pool
	Usable size.MiB
	// Problem says why the card is unhealthy. Nothing starts on it then.
	Problem string
	// Unconfirmed is true of a card with no known fault that has not answered since NVML was last started.
	Unconfirmed bool `json:"-"`
	// Drained cards take no new task, but a victim that has its booking may rerun.
	Drained bool
}

// State is "healthy", "drained" or "unhealthy". A fault matters more than a drain.
func (c Card) State() string {
	switch {
	case c.Problem != "":
		return "unhealthy"
	case c.Drained:
		return "drained"
	}
	return "healthy"
}

// Task names a Nomad task, and stays the same when Nomad restarts it. Every field but Alloc is text that a user chose.
type Task struct {
	Namespace string `json:"namespace"`
	Job       string `json:"job"`
	Name      string `json:"task"`
	Alloc     string `json:"alloc_id"`
}

// Lineage names a task by only what is certain of it: its allocation and its name there.
func (t Task) Lineage() string { return t.Alloc + "/" + t.Name }
