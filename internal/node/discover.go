package node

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
)

// rememberCards starts from the cards that the last driver knew. One that does
// not answer now then keeps its pool and its devices, and tasks wait for it.
func (n *Node) rememberCards() {
	last, _ := fingerprint.Published(n.config.StateDir) // a new node has none
	n.mu.Lock()
	defer n.mu.Unlock()
	n.found = gpu.Inventory{DriverVersion: last.DriverVersion, CUDAVersion: last.CUDAVersion, Incomplete: true}
	for _, c := range last.Cards {
		if !n.ignores(c.Card) {
			n.found.Cards = append(n.found.Cards, c.Card)
		}
	}
	n.noCards = errStillLooking
	n.doubtCards()
}

// doubtCards closes every card until a discovery finds it again. The caller holds n.mu.
func (n *Node) doubtCards() {
	for _, c := range n.found.Cards {
		n.unconfirmed[c.UUID] = true
	}
	n.rearrange()
}

func (n *Node) ignores(c gpu.Card) bool {
	return slices.ContainsFunc(n.config.IgnoredGPUs, func(typed string) bool { return fingerprint.Names(typed, c) })
}

func (n *Node) discover() {
	found, err := n.host.Cards.Discover()
	found.Cards = slices.DeleteFunc(slices.Clone(found.Cards), n.ignores)
	answering := slices.Clone(found.Cards)
	var uuids []string
	for i, c := range found.Cards {
		// In report mode nothing may hold a task back.
		found.Cards[i].HardLimit = c.HardLimit && n.host.HasCgroup2 && !n.config.Watchdog.ReportOnly
		uuids = append(uuids, c.UUID)
	}
	// Before a card is offered for the first time, and then as often as this runs.
	n.checkCards(uuids)
	if !n.noteFound(found, err) {
		return
	}
	n.log.Info("looked for cards", "cards", len(answering), "notes", found.Notes, "error", err)
	for _, c := range answering {
		n.watchdog.Add(c.UUID, c.Total-c.Reserve)
	}
	// CUDA needs this node, and only root can make it. If that fails, each task's error says so.
	if _, err := os.Stat("/dev/nvidia-uvm"); err != nil && len(answering) > 0 && n.config.DevRoot == "/dev" {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		_ = exec.CommandContext(ctx, "nvidia-modprobe", "-u", "-c", "0").Run()
	}
}

// noteFound reports whether a discovery brought news. It keeps the cards that may only be slow to answer.
func (n *Node) noteFound(found gpu.Inventory, err error) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	doubted := len(n.unconfirmed)
	for _, c := range found.Cards {
		delete(n.unconfirmed, c.UUID)
	}
	if err != nil {
		found = n.found
		found.Incomplete = errors.Is(err, gpu.ErrTimeout)
		if !found.Incomplete && !errors.Is(err, gpu.ErrReleased) && n.ledger.Empty() {
			// The NVIDIA driver may have been removed, and new tasks should not wait for it.
			found.Cards = slices.DeleteFunc(slices.Clone(found.Cards), func(c gpu.Card) bool { return n.unconfirmed[c.UUID] })
		}
	} else if found.Incomplete {
		for _, known := range n.found.Cards {
			if !slices.ContainsFunc(found.Cards, func(c gpu.Card) bool { return c.UUID == known.UUID || c.Index == known.Index }) {
				found.Cards = append(found.Cards, known)
			}
		}
		slices.SortFunc(found.Cards, func(a, b gpu.Card) int { return a.Index - b.Index })
	}
	if doubted == len(n.unconfirmed) && reflect.DeepEqual(found, n.found) && fmt.Sprint(err) == fmt.Sprint(n.noCards) {
		return false
	}
	n.found, n.noCards = found, err
	n.rearrange()
	return true
}
