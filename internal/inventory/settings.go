package inventory

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/statefile"
)

// MaxRunsPerCard is far past the point where CUDA contexts alone fill a card.
const MaxRunsPerCard = 256

const settingsVersion = 1

// settings are the operator's live changes. They outlast restarts and reboots.
type settings struct {
	Version int `json:"version"`
	// Runs is by pool.
	Runs    map[string]override `json:"runs_per_card"`
	Drained []string            `json:"drained"`
}

// override holds only while the agent's config has the value that it replaced.
type override struct {
	Value    int `json:"value"`
	Replaces int `json:"replaces"`
}

func settingsPath(stateDir string) string { return filepath.Join(stateDir, "settings.json") }

// loadSettings returns usable settings even with an error.
func loadSettings(stateDir string, pools []model.Pool) (settings, error) {
	s, err := statefile.Read[settings](settingsPath(stateDir))
	if errors.Is(err, fs.ErrNotExist) {
		return settings{}, nil
	} else if err != nil {
		return settings{}, err
	}
	before := len(s.Runs)
	maps.DeleteFunc(s.Runs, func(name string, o override) bool {
		return !slices.ContainsFunc(pools, func(p model.Pool) bool { return p.Name == name && p.RunsPerCard == o.Replaces })
	})
	if len(s.Runs) < before {
		_ = s.save(stateDir) // or the next driver drops them again
	}
	return s, nil
}

func (s settings) save(stateDir string) error {
	s.Version = settingsVersion
	text, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return renameio.WriteFile(settingsPath(stateDir), text, 0o600, renameio.WithTempDir(stateDir))
}

func (s settings) applyTo(pools []model.Pool) []model.Pool {
	pools = slices.Clone(pools)
	for i, p := range pools {
		if o, set := s.Runs[p.Name]; set {
			pools[i].RunsPerCard = o.Value
		}
	}
	return pools
}

// SetRunsPerCard overrides the pool's configured value; 0 removes the override.
func (inv *Inventory) SetRunsPerCard(pool string, runs int) error {
	configured, err := model.FindPool(inv.Pools, pool)
	if err != nil {
		return err
	}
	if runs < 0 || runs > MaxRunsPerCard {
		return fmt.Errorf("runs-per-card must be from 1 to %d, not %d", MaxRunsPerCard, runs)
	}
	return inv.changeSettings(func(s *settings) {
		s.Runs[pool] = override{Value: runs, Replaces: configured.RunsPerCard}
		if runs == 0 {
			delete(s.Runs, pool)
		}
	})
}

// drains is true of a card that was drained, and of each instance that a drained parent has now or later.
func (s settings) drains(c gpu.Card) bool {
	return slices.Contains(s.Drained, c.UUID) || slices.Contains(s.Drained, c.Whole())
}

// SetDrained closes or opens a card, given by index or UUID, to new tasks.
func (inv *Inventory) SetDrained(card string, drained bool) error {
	named, err := inv.findCards(card)
	if err != nil {
		return err
	}
	first := named[0]
	uuids, whole := []string{first.UUID}, fingerprint.NamesWhole(card, first)
	if whole {
		uuids[0] = first.Whole()
	}
	if drained {
		return inv.changeSettings(func(s *settings) { s.Drained = append(without(s.Drained, uuids), uuids[0]) })
	}
	inv.mu.Lock()
	parentIsDrained := !whole && slices.Contains(inv.settings.Drained, first.Whole())
	inv.mu.Unlock()
	if parentIsDrained {
		return fmt.Errorf("all of card %d is drained: run `gpushare undrain %[1]d`, and then drain the instances that must stay closed", first.Index)
	}
	for _, c := range named {
		uuids = append(uuids, c.UUID)
	}
	for _, uuid := range slices.Compact(slices.Clone(uuids)) {
		inv.reopen(uuid)
	}
	return inv.changeSettings(func(s *settings) { s.Drained = without(s.Drained, uuids) })
}

func without(list, unwanted []string) []string {
	return slices.DeleteFunc(list, func(item string) bool { return slices.Contains(unwanted, item) })
}

// findCards returns the card that the operator named, or each instance of a parent. A parent that has none stands for itself.
func (inv *Inventory) findCards(typed string) ([]gpu.Card, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for _, cards := range [][]gpu.Card{inv.found.Cards, inv.found.Parents} {
		if named := slices.DeleteFunc(slices.Clone(cards), func(c gpu.Card) bool { return !fingerprint.Names(typed, c) }); len(named) > 0 {
			return named, nil
		}
	}
	return nil, fmt.Errorf("this node has no card %q; its cards are %s", typed, fingerprint.List(inv.found.Cards))
}

// changeSettings applies an edit only once it is on disk.
func (inv *Inventory) changeSettings(edit func(*settings)) error {
	inv.saving.Lock()
	defer inv.saving.Unlock()
	next := settings{Runs: map[string]override{}, Drained: slices.Clone(inv.settings.Drained)}
	maps.Copy(next.Runs, inv.settings.Runs)
	edit(&next)
	if err := next.save(inv.StateDir); err != nil {
		return fmt.Errorf("nothing was changed, as the setting could not be saved: %w", err)
	}
	inv.Log.Info("settings changed", "runs_per_card", next.Runs, "drained", next.Drained)
	inv.change(func() { inv.settings = next })
	return nil
}
