package usage

import (
	"encoding/hex"
	"os"
	"path/filepath"

	"github.com/gpushare/gpushare/internal/statefile"
)

// folder is the store's part of state_dir.
type folder string

func folderIn(stateDir string) folder { return folder(filepath.Join(stateDir, "usage")) }

func (f folder) file() file      { return file(filepath.Join(string(f), "runs.db")) }
func (f folder) damaged() string { return string(f.file()) + ".damaged" }

// slip gives a withdrawal a file of its own, or it could be removed in place
// of the slip that it corrects. Its name sorts after that one, so it is read last.
func (f folder) slip(r Record) string {
	name := hex.EncodeToString(r.Key[:])
	if r.Outcome == Withdrawn {
		name += ".withdrawn"
	}
	return filepath.Join(string(f), name+".json")
}

// removeSlips is for a run that is in the store. A slip that stays is written again, to the same key.
func (f folder) removeSlips(r Record) {
	_ = os.Remove(f.slip(Record{Key: r.Key}))
	if r.Outcome == Withdrawn {
		_ = os.Remove(f.slip(r))
	}
}

// SlipPath is where to leave a run that has ended, as JSON. The slip stays until the
// run is in the store, which covers a driver that dies first, and the guard, which has no store.
func SlipPath(stateDir string, r Record) string { return folderIn(stateDir).slip(r) }

// eachSlip passes over any that a power cut left unreadable.
func (f folder) eachSlip(visit func(Record)) (unreadable []string) {
	entries, _ := os.ReadDir(string(f)) // a new node has none
	for _, entry := range entries {
		path := filepath.Join(string(f), entry.Name())
		if filepath.Ext(path) != ".json" {
			continue
		}
		if r, err := statefile.Read[Record](path); err == nil && f.slip(r) == path {
			visit(r)
		} else {
			unreadable = append(unreadable, path)
		}
	}
	return unreadable
}
