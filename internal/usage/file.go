package usage

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

const (
	// lockWait covers another's transaction.
	lockWait = 10 * time.Second
	// batchSize is how many records one transaction reads or removes, which bounds the pages that are in memory.
	batchSize = 50_000
)

var (
	errDamaged = errors.New("the usage store is damaged")
	runsBucket = []byte("runs")
)

// file is the path of a bbolt database. It is open only for one transaction at
// a time, so it takes no memory in between, and any process can read it.
type file string

// transact turns all signs of damage into errDamaged. bbolt panics at a bad page, and faults at a missing one.
func (f file) transact(write bool, do func(*bbolt.Bucket) error) (err error) {
	var opened *os.File
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			// bbolt's own locks may be held, so only the file can be let go of.
			_, _ = syscall.Flock(int(opened.Fd()), syscall.LOCK_UN), opened.Close()
			err = fmt.Errorf("%w: %v", errDamaged, cause)
		}
	}()
	if info, err := os.Stat(string(f)); err != nil {
		return err
	} else if info.Size() == 0 {
		return fmt.Errorf("%w: the file is empty", errDamaged)
	}
	db, err := bbolt.Open(string(f), 0o600, &bbolt.Options{
		ReadOnly: !write, Timeout: lockWait,
		OpenFile: func(path string, flags int, mode os.FileMode) (_ *os.File, err error) {
			opened, err = os.OpenFile(path, flags&^os.O_CREATE, mode)
			return opened, err
		},
	})
	if _, fromSystem := errors.AsType[syscall.Errno](err); fromSystem || errors.Is(err, bolterrors.ErrTimeout) {
		return err
	} else if err != nil {
		return fmt.Errorf("%w: %w", errDamaged, err)
	}
	run := db.View
	if write {
		run = db.Update
	}
	err = run(func(tx *bbolt.Tx) error {
		if runs := tx.Bucket(runsBucket); runs != nil {
			return do(runs)
		}
		return fmt.Errorf("%w: it has no list of runs", errDamaged)
	})
	return errors.Join(err, db.Close())
}

// create works under another name, so that a full disk leaves no half of a file.
func (f file) create() error {
	draft := string(f) + ".new"
	_ = os.Remove(draft) // a driver may have died here
	defer func() { _ = os.Remove(draft) }()
	db, err := bbolt.Open(draft, 0o600, &bbolt.Options{Timeout: lockWait})
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bbolt.Tx) error { _, err := tx.CreateBucketIfNotExists(runsBucket); return err })
	if err = errors.Join(err, db.Close()); err != nil {
		return err
	}
	return os.Rename(draft, string(f))
}

// put adds or replaces records, which should be in the order of their keys.
func (f file) put(records []Record) error {
	if _, err := os.Stat(string(f)); errors.Is(err, fs.ErrNotExist) {
		if err := f.create(); err != nil {
			return err
		}
	}
	return f.transact(true, func(runs *bbolt.Bucket) error {
		runs.FillPercent = 0.9 // new keys come at the end
		var d decoder
		for i := range records {
			r := &records[i]
			if old, err := d.decode(r.Key[:], runs.Get(r.Key[:])); err == nil && !r.replaces(old) {
				continue
			}
			if err := runs.Put(r.Key[:], r.encode()); err != nil {
				return err
			}
		}
		return nil
	})
}

// each visits once every run that had not ended before from. A file that is not there has none.
func (f file) each(from time.Time, visit func(*Record)) error {
	d := decoder{from: from}
	for next := []byte{}; next != nil; {
		err := f.transact(false, func(runs *bbolt.Bucket) error {
			cursor := runs.Cursor()
			key, value := cursor.Seek(next)
			for range batchSize {
				if key == nil {
					break
				}
				// Keys out of order could send the next batch back to this one.
				if bytes.Compare(key, next) < 0 {
					return fmt.Errorf("%w: its records are out of order", errDamaged)
				}
				r, err := d.decode(key, value)
				if err != nil {
					return err
				}
				if r != nil {
					visit(r)
				}
				key, value = cursor.Next()
			}
			next = bytes.Clone(key)
			return nil
		})
		if err != nil {
			return unlessAbsent(err)
		}
	}
	return nil
}

// prune removes the runs that ended before then.
func (f file) prune(before time.Time) error {
	for more := true; more; {
		err := f.transact(true, func(runs *bbolt.Bucket) error {
			var (
				d   decoder
				old []Key
			)
			cursor := runs.Cursor()
			for key, value := cursor.First(); key != nil && len(old) < batchSize; key, value = cursor.Next() {
				r, err := d.decode(key, value)
				if err != nil {
					return err
				}
				if !r.Key.started().Before(before) {
					break
				}
				if r.Until.Before(before) {
					old = append(old, r.Key)
				}
			}
			more = len(old) == batchSize
			for _, key := range old {
				if err := runs.Delete(key[:]); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return unlessAbsent(err)
		}
	}
	return nil
}

func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
