package usage

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/nudge"
)

const (
	// DefaultRetention is how long a run is kept after its end.
	DefaultRetention = 90 * 24 * time.Hour
	// writeEvery bounds what a power cut loses of the runs that go on.
	writeEvery = 30 * time.Second
	// retryEvery is shorter, as runs that are only in memory go with the driver.
	retryEvery = 2 * time.Second
	pruneEvery = time.Hour
	// maxUnwritten is about 10 MiB of ordinary runs.
	maxUnwritten = 20_000
)

// Options say where a store is, and how it reaches its node.
type Options struct {
	StateDir string
	// Retention is 0 for the default.
	Retention time.Duration
	// Live returns the runs that the node has now, counted up to this moment.
	Live func() []Record
	// CardIndexes returns the cards that the node has now, by UUID. It may be nil.
	CardIndexes func() map[string]int
	// Note tells the operator of a trouble. A nil error takes it back.
	Note func(what string, err error)
}

// Store is one node's runs. One goroutine does all its writing, so nobody else waits for the disk.
type Store struct {
	options Options
	folder  folder
	peaks   peaks
	turns   turns
	// hurry asks that goroutine to write now, and suspect to look for damage.
	hurry, suspect chan struct{}

	mu        sync.Mutex
	unwritten map[Key]Record
	dropped   int
}

// New returns a store that already takes records, and has not touched the disk.
func New(o Options) *Store {
	o.Retention = cmp.Or(o.Retention, DefaultRetention)
	return &Store{
		options: o, folder: folderIn(o.StateDir), unwritten: map[Key]Record{},
		hurry: make(chan struct{}, 1), suspect: make(chan struct{}, 1),
		turns: turns{reading: make(chan struct{}, 1), lines: map[string]*line{}},
	}
}

// Open reads what earlier processes left, and keeps writing until the context ends. What goes wrong is told in notes.
func (s *Store) Open(ctx context.Context) {
	_ = os.MkdirAll(string(s.folder), 0o700) // each write tries again
	for _, path := range s.folder.eachSlip(s.Add) {
		_ = os.Remove(path) // the next driver tries again
	}
	go s.keepWriting(ctx, s.load())
}

// Add records a run that has ended. It touches only memory, may be repeated, and does nothing on a nil Store.
func (s *Store) Add(r Record) {
	if s == nil {
		return
	}
	s.peaks.add(&r)
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.unwritten[r.Key]; known || len(s.unwritten) < maxUnwritten {
		s.unwritten[r.Key] = r
	} else {
		s.dropped++
	}
}

// Hurry has the runs written soon. It is for one whose slip could not be, and does nothing on a nil Store.
func (s *Store) Hurry() {
	if s != nil {
		nudge.Send(s.hurry)
	}
}

// inMemory returns what the file may lack. The node is asked first, as it adds a run before it forgets it.
func (s *Store) inMemory() map[Key]Record {
	all := map[Key]Record{}
	for _, r := range s.options.Live() {
		all[r.Key] = r
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.Copy(all, s.unwritten)
	return all
}

// load reads the whole file, and so also finds any damage.
func (s *Store) load() error { return s.setAsideIf(s.folder.file().each(time.Time{}, s.peaks.add)) }

// setAsideIf makes way for a new file if the error is one of damage, and returns any other.
func (s *Store) setAsideIf(err error) error {
	if !errors.Is(err, errDamaged) {
		return err
	}
	if failure := os.Rename(string(s.folder.file()), s.folder.damaged()); failure != nil {
		return fmt.Errorf("%w, and cannot be set aside: %w", err, failure)
	}
	return nil
}

// keepWriting tries again at each turn whatever has failed. unread is why load did.
func (s *Store) keepWriting(ctx context.Context, unread error) {
	var pruned time.Time
	for ctx.Err() == nil {
		var unpruned error
		// Pruning comes first, as it can make room on a full disk.
		if now := time.Now(); now.Sub(pruned) >= pruneEvery {
			s.peaks.forget(now.Add(-s.options.Retention))
			if unpruned = s.setAsideIf(s.folder.file().prune(now.Add(-s.options.Retention))); unpruned == nil {
				pruned = now
			}
		}
		unwritten, pause, hurry := s.setAsideIf(s.write()), writeEvery, s.hurry
		if unwritten != nil {
			pause, hurry = retryEvery, nil
		}
		s.options.Note("usage waits in memory until its store works again", cmp.Or(unwritten, unpruned, unread))
		s.options.Note("`gpushare usage` is incomplete", s.gaps())
		select {
		case <-hurry:
		case <-time.After(pause):
			if unread != nil {
				unread = s.load()
			}
		case <-s.suspect:
			unread = s.load()
		case <-ctx.Done():
		}
	}
}

// write stores the runs that have ended, and how far the others have come.
func (s *Store) write() error {
	batch := s.inMemory()
	s.mu.Lock()
	maps.DeleteFunc(batch, func(k Key, r Record) bool { _, due := s.unwritten[k]; return !due && r.Outcome != Running })
	s.mu.Unlock()
	if err := os.MkdirAll(string(s.folder), 0o700); err != nil || len(batch) == 0 {
		return err
	}
	records := slices.SortedFunc(maps.Values(batch), func(a, b Record) int { return bytes.Compare(a.Key[:], b.Key[:]) })
	if err := s.folder.file().put(records); err != nil {
		return err
	}
	for _, r := range records {
		if s.markWritten(r) {
			s.folder.removeSlips(r)
		}
	}
	return nil
}

// markWritten is false for a run that goes on, or that has been given another outcome meanwhile.
func (s *Store) markWritten(r Record) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.Outcome == Running || s.unwritten[r.Key].Outcome != r.Outcome {
		return false
	}
	delete(s.unwritten, r.Key)
	return true
}

// gaps says which runs a report lacks.
func (s *Store) gaps() (err error) {
	if _, absent := os.Stat(s.folder.damaged()); absent == nil {
		return fmt.Errorf("its store was damaged, so a new one was begun. Delete %s to clear this note", s.folder.damaged())
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dropped > 0 {
		return fmt.Errorf("runs were dropped, as %d were already waiting to be written", maxUnwritten)
	}
	return nil
}

// fill adds the runs to a summary, including those that go on and those not written yet.
func (s *Store) fill(summary *Summary) error {
	// A window as long as the retention is whole, though it was worked out a moment ago.
	if oldest := time.Now().Add(-s.options.Retention); summary.From.Before(oldest.Add(-time.Minute)) {
		summary.From, summary.Shortened = earlier(oldest.Round(0), summary.Until), true
	}
	if s.options.CardIndexes != nil {
		summary.CardIndexes = s.options.CardIndexes()
	}
	summary.Incomplete = s.gaps() != nil
	err := summary.addAll(s.folder.file(), s.inMemory, Lost)
	if errors.Is(err, errDamaged) {
		nudge.Send(s.suspect)
		err = fmt.Errorf("%w. The driver now sets it aside: run this again for the runs from here on", err)
	}
	return err
}

// Report sums up the runs of all namespaces.
func (s *Store) Report(q Query) (Report, error) {
	summary := NewSummary(q)
	if err := q.Check(); err != nil {
		return Report{}, err
	}
	if err := s.fill(summary); err != nil {
		return Report{}, err
	}
	report := summary.Report()
	if summary.Shortened {
		report.Notes = append(report.Notes, "The window is cut to the agent's usage_retention.")
	}
	if gaps := s.gaps(); gaps != nil {
		report.Notes = append(report.Notes, fmt.Sprintf("This report is incomplete: %v.", gaps))
	}
	return report, nil
}

// Read is Report for a node with no driver. Its error is fs.ErrNotExist if none has ever kept usage there.
func Read(stateDir string, q Query) (Report, error) {
	f := folderIn(stateDir)
	if _, err := os.Stat(string(f)); err != nil {
		return Report{}, err
	}
	summary := NewSummary(q)
	err := summary.addAll(f.file(), func() map[Key]Record {
		slips := map[Key]Record{}
		f.eachSlip(func(r Record) { slips[r.Key] = r })
		return slips
	}, Running)
	if errors.Is(err, errDamaged) {
		err = fmt.Errorf("%w. Start the Nomad agent, whose driver sets it aside", err)
	}
	report := summary.Report()
	report.Notes = append(report.Notes, "No driver is running, so runs that had not ended count only as far as the last one wrote them down.")
	return report, err
}
