package node

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// refreshEvery is how soon a library or a card that comes late is found, and how fresh device stats are.
const refreshEvery = 2 * time.Second

func (n *Node) keepLooking(looked func()) {
	_ = nomadplugin.Every(n.ctx, refreshEvery, func() error {
		n.discover()
		looked()
		return nil
	})
}

// refresh keeps the device plugin's files up to date, tries again what a full disk refused, and replaces a guard that was killed.
func (n *Node) refresh() {
	var published *fingerprint.Node
	usage := []nomadplugin.DeviceUsage{{}} // unlike any real list, so that a stale file is replaced
	for n.ctx.Err() == nil {
		n.mu.Lock()
		unwritable := n.unwritable != nil
		n.mu.Unlock()
		if unwritable {
			n.checkStateDir()
		}
		n.adjustGuard()
		layout, rearranged := n.currentLayout()
		if !reflect.DeepEqual(published, &layout) && layout.Publish(n.config.StateDir) == nil {
			published = &layout
		}
		if now := n.deviceUsage(); !slices.Equal(usage, now) && fingerprint.PublishUsage(n.config.StateDir, now) == nil {
			usage = now
		}
		select {
		case <-rearranged:
		case <-time.After(refreshEvery):
		case <-n.ctx.Done():
		}
	}
}

func (n *Node) currentLayout() (fingerprint.Node, <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.layout, n.rearranged
}

// rearrange rebuilds the layout from the cards, their health and the settings. The caller holds n.mu.
func (n *Node) rearrange() {
	layout := fingerprint.Node{
		DriverVersion: n.found.DriverVersion, CUDAVersion: n.found.CUDAVersion, Pools: n.settings.applyTo(n.config.Pools),
		ContextAllowance: n.config.ContextAllowance, Limiter: n.config.limiterIsOn() && n.noLimiter == nil,
	}
	if n.misfit, n.missing = nil, nil; len(n.found.Cards) > 0 {
		var present []model.Pool
		present, n.missing = withoutMissingCards(layout.Pools, n.found.Cards)
		layout.Cards, n.misfit = fingerprint.Assign(n.found.Cards, present, n.config.Reserved)
	}
	for i := range layout.Cards {
		c := &layout.Cards[i]
		c.Problem, c.Drained = n.problemOf(c.UUID), slices.Contains(n.settings.Drained, c.UUID)
		c.Unconfirmed = n.unconfirmed[c.UUID] && n.faults[c.UUID].String() == ""
	}
	n.ledger.Configure(layout.Cards, layout.Pools)
	n.layout = layout
	close(n.rearranged)
	n.rearranged = make(chan struct{})
	n.admit()
}

// withoutMissingCards lets the other cards work while one that a pool names is not there, and says so by pool.
func withoutMissingCards(pools []model.Pool, cards []gpu.Card) ([]model.Pool, map[string][]string) {
	pools, missing := slices.Clone(pools), map[string][]string{}
	for i, p := range pools {
		pools[i].Cards = slices.DeleteFunc(slices.Clone(p.Cards), func(typed string) bool {
			absent := !slices.ContainsFunc(cards, func(c gpu.Card) bool { return fingerprint.Names(typed, c) })
			if absent {
				missing[p.Name] = append(missing[p.Name], poolLacksCard(p.Name, typed, cards))
			}
			return absent
		})
	}
	return pools, missing
}

// problemOf says why a card is unhealthy, or "". The caller holds n.mu.
func (n *Node) problemOf(uuid string) string {
	problem := cmp.Or(n.faults[uuid].String(), n.readings[uuid].Problem)
	if problem == "" && n.unconfirmed[uuid] {
		return fmt.Sprint(cmp.Or(n.noCards, errors.New("it has not answered yet")))
	}
	return problem
}

// observe takes each of the watchdog's readings.
func (n *Node) observe(r enforcer.Reading) ledger.Claims {
	n.metrics.Sampled(r.UUID, r.Took)
	n.mu.Lock()
	defer n.mu.Unlock()
	before := n.readings[r.UUID]
	n.readings[r.UUID] = r
	n.ledger.Observe(r.UUID, r.Pressure)
	n.ledger.ObserveExcess(r.UUID, r.Lasting)
	if r.Problem != before.Problem {
		n.log.Warn("card health changed", "card", r.UUID, "healthy", r.Problem == "", "problem", r.Problem)
		n.rearrange()
	} else {
		n.admit()
	}
	claims := n.ledger.Claims(r.UUID)
	if n.isGuard {
		claims.Lendable = 0
	}
	return claims
}

// card returns at least the UUID, also of a card that has gone since a restart.
func (n *Node) card(uuid string) model.Card {
	layout, _ := n.currentLayout()
	for _, c := range layout.Cards {
		if c.UUID == uuid {
			return c
		}
	}
	return model.Card{Card: gpu.Card{UUID: uuid}}
}

func (n *Node) cards(uuids []string) []model.Card {
	cards := make([]model.Card, len(uuids))
	for i, uuid := range uuids {
		cards[i] = n.card(uuid)
	}
	return cards
}

// Fingerprint is healthy without a card too, since tasks that need none can run.
func (n *Node) Fingerprint() (nomadplugin.Fingerprint, <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f := nomadplugin.Fingerprint{
		Health: nomadplugin.Healthy, Attributes: n.layout.Attributes(),
		Description: describeNode(n.layout.Cards, n.faults, n.allNotes()),
	}
	if cause := cmp.Or(n.unfit, n.unwritable, n.misfit); cause != nil {
		f.Health, f.Description = nomadplugin.Unhealthy, cause.Error()
	}
	return f, n.rearranged
}

// allNotes says what is missing or skipped. The caller holds n.mu.
func (n *Node) allNotes() []string {
	notes := slices.Clone(n.found.Notes)
	for _, p := range n.layout.Pools {
		notes = append(notes, n.missing[p.Name]...)
	}
	for _, what := range slices.Sorted(maps.Keys(n.notes)) {
		notes = append(notes, what+": "+n.notes[what])
	}
	if n.noLimiter != nil {
		notes = append(notes, nodeHasNoLimiter(n.noLimiter))
	}
	for _, err := range []error{n.noCards, n.misfit, n.unwritable, n.unfit} {
		if err != nil {
			notes = append(notes, err.Error())
		}
	}
	return notes
}
