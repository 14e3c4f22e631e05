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

// SetDrained closes or opens a card, given by index or UUID, to new tasks.
func (inv *Inventory) SetDrained(card string, drained bool) error {
	uuid, err := inv.findCard(card)
	if err != nil {
		return err
	}
	if !drained {
		inv.reopen(uuid)
	}
	return inv.changeSettings(func(s *settings) {
		if s.Drained = slices.DeleteFunc(s.Drained, func(other string) bool { return other == uuid }); drained {
			s.Drained = append(s.Drained, uuid)
		}
	})
}

// findCard returns the UUID of the card that the operator named.
func (inv *Inventory) findCard(typed string) (string, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	i := slices.IndexFunc(inv.found.Cards, func(c gpu.Card) bool { return fingerprint.Names(typed, c) })
	if i < 0 {
		return "", fmt.Errorf("this node has no card %q; its cards are %s", typed, fingerprint.List(inv.found.Cards))
	}
	return inv.found.Cards[i].UUID, nil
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
