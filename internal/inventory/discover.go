package inventory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"time"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

const (
	// lookEvery is how soon a library or a card that comes late is found.
	lookEvery = 2 * time.Second
	// driverWithin is how long tasks wait for an NVIDIA driver that is installed, but has no card yet. At a boot it can load after the agent.
	driverWithin = 3 * time.Minute
)

var errStillLooking = errors.New("NVML has not finished starting: if this lasts, check nvidia-smi and the kernel log for a hung card")

// Cards is the inventory's part of NVML, as gpu.Library has it.
type Cards interface {
	Discover() (gpu.Inventory, error)
	Faults(context.Context) <-chan gpu.Fault
	RecoveryAction(uuid string) (gpu.Action, error)
	Release() error
	Resume()
}

// KeepLooking follows the cards and their faults until the context ends. It calls looked after each look.
func (inv *Inventory) KeepLooking(ctx context.Context, looked func()) {
	go inv.listenForFaults(ctx)
	_ = nomadplugin.Every(ctx, lookEvery, func() error {
		inv.discover()
		looked()
		return nil
	})
}

// loadCards returns the cards that the last driver knew. One that does
// not answer now then keeps its pool and its devices, and tasks wait for it.
func (inv *Inventory) loadCards() gpu.Inventory {
	last, _ := fingerprint.Published(inv.StateDir) // a new node has none
	known := gpu.Inventory{DriverVersion: last.DriverVersion, CUDAVersion: last.CUDAVersion, Incomplete: true}
	for _, c := range last.Cards {
		if !inv.ignores(c.Hardware) {
			known.Cards = append(known.Cards, c.Hardware)
		}
	}
	return known
}

// doubtCards closes every card until a discovery finds it again. The caller holds inv.mu.
func (inv *Inventory) doubtCards() {
	for _, c := range inv.found.Cards {
		inv.unconfirmed[c.UUID] = true
	}
}

func (inv *Inventory) ignores(c gpu.Card) bool {
	return slices.ContainsFunc(inv.IgnoredGPUs, func(typed string) bool { return fingerprint.Names(typed, c) })
}

func (inv *Inventory) discover() {
	found, err := inv.Cards.Discover()
	for _, c := range found.Cards {
		if inv.ignores(c) {
			found.Skipped[c.Index] = fmt.Sprintf("this %s is in the agent's ignored_gpu_ids", c.Model)
		}
	}
	found.Cards = slices.DeleteFunc(slices.Clone(found.Cards), inv.ignores)
	answering := slices.Clone(found.Cards)
	var uuids []string
	for i, c := range found.Cards {
		found.Cards[i].HardLimit = c.HardLimit && inv.HardLimit
		uuids = append(uuids, c.UUID)
	}
	// Before a card is offered for the first time, and then as often as this runs.
	inv.CheckCards(uuids)
	if !inv.noteFound(found, err) {
		return
	}
	inv.Log.Info("looked for cards", "cards", len(answering), "notes", found.Notes, "error", err)
	// CUDA needs this node, and only root can make it. If that fails, each task's error says so.
	if _, err := os.Stat("/dev/nvidia-uvm"); err != nil && len(answering) > 0 && inv.DevRoot == "/dev" {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		_ = exec.CommandContext(ctx, "nvidia-modprobe", "-u", "-c", "0").Run()
	}
	// A card admits nobody before its first reading.
	for _, c := range answering {
		inv.Watchdog.Add(c.UUID, c.Total-c.Reserve)
	}
}

// noteFound reports whether a discovery brought news. It keeps the cards that may only be slow to answer.
func (inv *Inventory) noteFound(found gpu.Inventory, err error) bool {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	doubted := len(inv.unconfirmed)
	for _, c := range found.Cards {
		delete(inv.unconfirmed, c.UUID)
	}
	if err != nil {
		found = inv.found
		found.Incomplete = errors.Is(err, gpu.ErrTimeout) || errors.Is(err, gpu.ErrReleased)
		if !found.Incomplete && !errors.Is(err, gpu.ErrLibrary) && time.Since(inv.startedAt) < driverWithin {
			found.Incomplete, err = true, fmt.Errorf("%w (as the NVIDIA driver may still be loading, tasks wait up to %s for a card)", err, driverWithin)
		}
		inUse := slices.ContainsFunc(found.Cards, func(c gpu.Card) bool { return inv.Holders(c.UUID) > 0 })
		if !found.Incomplete && !inUse {
			// The NVIDIA driver may have been removed, and new tasks should not wait for it.
			found.Cards = slices.DeleteFunc(slices.Clone(found.Cards), func(c gpu.Card) bool { return inv.unconfirmed[c.UUID] })
		}
	} else if found.Incomplete {
		for _, known := range inv.found.Cards {
			if !slices.ContainsFunc(found.Cards, func(c gpu.Card) bool { return c.UUID == known.UUID || c.Index == known.Index }) {
				found.Cards = append(found.Cards, known)
			}
		}
		slices.SortFunc(found.Cards, func(a, b gpu.Card) int { return a.Index - b.Index })
	}
	if doubted == len(inv.unconfirmed) && reflect.DeepEqual(found, inv.found) && fmt.Sprint(err) == fmt.Sprint(inv.noCards) {
		return false
	}
	inv.found, inv.noCards = found, err
	inv.publish()
	return true
}
