package driver

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// tendEvery is how soon a library or a card that comes late is found, and how fresh device stats are.
const tendEvery = 2 * time.Second

// tend keeps the cards, and what the device plugin knows of them, up to date.
func (n *node) tend(ctx context.Context) {
	go func() {
		for fault := range n.nvml.Faults(ctx) {
			n.watchdog.Fault(fault)
		}
	}()
	go func() {
		_ = nomadplugin.Every(ctx, tendEvery, func() error { n.discover(); return nil })
	}()

	var published *fingerprint.Node
	usage := []nomadplugin.DeviceUsage{{}} // unlike any real list, so that a stale file is replaced
	for ctx.Err() == nil {
		// A write that fails on a full disk is tried again next time.
		layout, rearranged := n.currentLayout()
		if !reflect.DeepEqual(published, &layout) && layout.Publish(n.config.stateDir) == nil {
			published = &layout
		}
		if now := n.deviceUsage(); !slices.Equal(usage, now) && fingerprint.PublishUsage(n.config.stateDir, now) == nil {
			usage = now
		}
		select {
		case <-rearranged:
		case <-time.After(tendEvery):
		case <-ctx.Done():
		}
	}
}

func (n *node) currentLayout() (fingerprint.Node, <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.layout, n.rearranged
}

func (n *node) discover() {
	found, err := n.nvml.Discover()
	found.Cards = slices.DeleteFunc(slices.Clone(found.Cards), func(c gpu.Card) bool {
		return slices.ContainsFunc(n.config.ignoredGPUs, func(typed string) bool { return fingerprint.Names(typed, c) })
	})
	for i, c := range found.Cards {
		// In report mode nothing may hold a task back.
		found.Cards[i].HardLimit = c.HardLimit && sandbox.HasCgroup2() && !n.config.watchdog.ReportOnly
	}

	n.mu.Lock()
	// Cards that were found once stay, and their samplers tell of their health.
	changed := (err == nil || len(n.found.Cards) == 0) &&
		(n.layout.Pools == nil || !reflect.DeepEqual(found, n.found) || fmt.Sprint(err) != fmt.Sprint(n.noCards))
	if changed {
		n.found, n.noCards = found, err
		n.rearrange()
	}
	n.mu.Unlock()
	if !changed {
		return
	}
	n.log.Info("looked for cards", "cards", len(found.Cards), "notes", found.Notes, "error", err)
	for _, c := range found.Cards {
		n.watchdog.Add(c.UUID, c.Total-c.Reserve)
	}
	// CUDA needs this node, and only root can make it. If that fails, each task's error says so.
	if _, err := os.Stat("/dev/nvidia-uvm"); err != nil && len(found.Cards) > 0 && n.config.devRoot == "/dev" {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		_ = exec.CommandContext(ctx, "nvidia-modprobe", "-u", "-c", "0").Run()
	}
}

// rearrange rebuilds the layout from the cards, their health and the settings. The caller holds n.mu.
func (n *node) rearrange() {
	layout := fingerprint.Node{
		DriverVersion: n.found.DriverVersion, CUDAVersion: n.found.CUDAVersion, Pools: n.settings.applyTo(n.config.pools),
	}
	if n.misfit = nil; len(n.found.Cards) > 0 {
		layout.Cards, n.misfit = fingerprint.Assign(n.found.Cards, layout.Pools, n.config.reserved)
	}
	var cards []ledger.Card
	for i := range layout.Cards {
		c := &layout.Cards[i]
		c.Problem, c.Drained = n.readings[c.UUID].Problem, slices.Contains(n.settings.Drained, c.UUID)
		cards = append(cards, ledger.Card{
			UUID: c.UUID, Pool: c.Pool.Name, Usable: c.Usable, Closed: c.Problem != "", Drained: c.Drained, Exclusive: c.Exclusive,
		})
	}
	pools := map[string]ledger.Pool{}
	for _, p := range layout.Pools {
		pools[p.Name] = ledger.Pool{RunsPerCard: p.RunsPerCard, Pack: p.Placement == "pack"}
	}
	n.ledger.Configure(cards, pools)
	n.layout = layout
	close(n.rearranged)
	n.rearranged = make(chan struct{})
	n.admit()
}

// observe takes each of the watchdog's readings.
func (n *node) observe(r enforcer.Reading) ledger.Claims {
	n.metrics.Sampled(r.UUID, r.Took)
	n.mu.Lock()
	defer n.mu.Unlock()
	before := n.readings[r.UUID]
	n.readings[r.UUID] = r
	n.ledger.Observe(r.UUID, r.Pressure)
	if r.Problem != before.Problem {
		n.log.Warn("card health changed", "card", r.UUID, "healthy", r.Problem == "", "problem", r.Problem)
		n.rearrange()
	} else {
		n.admit()
	}
	return n.ledger.Claims(r.UUID)
}

// card returns at least the UUID, also of a card that has gone since a restart.
func (n *node) card(uuid string) fingerprint.Card {
	layout, _ := n.currentLayout()
	for _, c := range layout.Cards {
		if c.UUID == uuid {
			return c
		}
	}
	return fingerprint.Card{Card: gpu.Card{UUID: uuid}}
}

func (n *node) cards(uuids []string) []fingerprint.Card {
	cards := make([]fingerprint.Card, len(uuids))
	for i, uuid := range uuids {
		cards[i] = n.card(uuid)
	}
	return cards
}

// fingerprint is healthy without a card too, since tasks that need none can run.
func (n *node) fingerprint() (nomadplugin.Fingerprint, <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f := nomadplugin.Fingerprint{
		Health: nomadplugin.Healthy, Attributes: n.layout.Attributes(),
		Description: describeNode(n.layout.Cards, n.allNotes()),
	}
	if n.misfit != nil {
		f.Health, f.Description = nomadplugin.Unhealthy, n.misfit.Error()
	}
	return f, n.rearranged
}

// allNotes says what is missing or skipped. The caller holds n.mu.
func (n *node) allNotes() []string {
	notes := slices.Concat(n.found.Notes, n.notes)
	for _, err := range []error{n.noCards, n.misfit} {
		if err != nil {
			notes = append(notes, err.Error())
		}
	}
	return notes
}
