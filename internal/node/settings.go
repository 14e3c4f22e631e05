package node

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
func loadSettings(c Config) (settings, error) {
	s, err := statefile.Read[settings](settingsPath(c.StateDir))
	if errors.Is(err, fs.ErrNotExist) {
		return settings{}, nil
	} else if err != nil {
		return settings{}, err
	}
	before := len(s.Runs)
	maps.DeleteFunc(s.Runs, func(name string, o override) bool {
		return !slices.ContainsFunc(c.Pools, func(p model.Pool) bool { return p.Name == name && p.RunsPerCard == o.Replaces })
	})
	if len(s.Runs) < before {
		_ = s.save(c.StateDir) // or the next driver drops them again
	}
	return s, nil
}

func (s settings) save(stateDir string) error {
	s.Version = formatVersion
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

// SetRunsPerCard is `gpushare set` and, with 0, `gpushare unset`.
func (n *Node) SetRunsPerCard(pool string, runs int) error {
	configured, found := poolNamed(n.config.Pools, pool)
	if !found {
		return errNoSuchPool(pool, n.config.Pools)
	}
	if runs < 0 || runs > MaxRunsPerCard {
		return fmt.Errorf("runs-per-card must be from 1 to %d, not %d", MaxRunsPerCard, runs)
	}
	return n.change(func(s *settings) {
		s.Runs[pool] = override{Value: runs, Replaces: configured.RunsPerCard}
		if runs == 0 {
			delete(s.Runs, pool)
		}
	})
}

// SetDrained is `gpushare drain` and `gpushare undrain`.
func (n *Node) SetDrained(card string, drained bool) error {
	uuid, err := n.findCard(card)
	if err != nil {
		return err
	}
	if !drained {
		n.reopen(uuid)
	}
	return n.change(func(s *settings) {
		if s.Drained = slices.DeleteFunc(s.Drained, func(other string) bool { return other == uuid }); drained {
			s.Drained = append(s.Drained, uuid)
		}
	})
}

// findCard returns the UUID of the card that the operator named.
func (n *Node) findCard(typed string) (string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	i := slices.IndexFunc(n.found.Cards, func(c gpu.Card) bool { return fingerprint.Names(typed, c) })
	if i < 0 {
		return "", fmt.Errorf("this node has no card %q; its cards are %s", typed, fingerprint.List(n.found.Cards))
	}
	return n.found.Cards[i].UUID, nil
}

// change applies an edit only once it is on disk. It writes without n.mu, which the watchdog needs.
func (n *Node) change(edit func(*settings)) error {
	n.changing.Lock()
	defer n.changing.Unlock()
	next := settings{Runs: map[string]override{}, Drained: slices.Clone(n.settings.Drained)}
	maps.Copy(next.Runs, n.settings.Runs)
	edit(&next)
	if err := next.save(n.config.StateDir); err != nil {
		return fmt.Errorf("nothing was changed, as the setting could not be saved: %w", err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.settings = next
	n.log.Info("settings changed", "runs_per_card", next.Runs, "drained", next.Drained)
	n.rearrange()
	return nil
}
