// Package reservation keeps what the device plugin has handed out, so that the
// driver can book it for a task of another driver.
package reservation

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/statefile"
)

// Entry is what one `device` block got.
type Entry struct {
	// Token is the name of a variable in the task's environment. A job can
	// replace a variable's value, but cannot remove its name or guess another's.
	Token     string    `json:"token"`
	Card      string    `json:"card"`
	Type      string    `json:"type"`
	Instances []string  `json:"instances"`
	Share     size.MiB  `json:"share_mib"`
	Made      time.Time `json:"made"`
}

// First names the entry in Nomad's device stats.
func (e Entry) First() string { return slices.Min(e.Instances) }

// NewToken returns a variable's name that nobody can guess.
func NewToken(prefix string) string { return prefix + "_" + rand.Text() }

// Folder has a file for each entry. The device plugin adds them, and the driver reads them.
type Folder string

// In returns the folder of a state_dir.
func In(stateDir string) Folder { return Folder(filepath.Join(stateDir, "reservations")) }

func (f Folder) path(token string) string { return filepath.Join(string(f), token+".json") }

// Add voids earlier entries for the same instances. Nomad has no other way to say that it has taken them back.
func (f Folder) Add(e Entry) error {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return err
	}
	var errs []error
	for _, earlier := range f.All() {
		if slices.ContainsFunc(earlier.Instances, func(id string) bool { return slices.Contains(e.Instances, id) }) {
			errs = append(errs, f.Remove(earlier.Token))
		}
	}
	return errors.Join(append(errs, statefile.Write(f.path(e.Token), e))...)
}

// All lists the entries in order of card and instance. It leaves out any that cannot be read, whose task is then foreign.
func (f Folder) All() (all []Entry) {
	files, _ := os.ReadDir(string(f)) // nothing has been reserved yet
	for _, file := range files {
		if token, is := strings.CutSuffix(file.Name(), ".json"); is {
			if e, err := statefile.Read[Entry](f.path(token)); err == nil && e.Token == token && len(e.Instances) > 0 {
				all = append(all, e)
			}
		}
	}
	return all
}

// Remove voids an entry, which may be gone already.
func (f Folder) Remove(token string) error {
	if err := os.Remove(f.path(token)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
