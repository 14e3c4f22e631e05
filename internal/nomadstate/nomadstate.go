// Package nomadstate reads two facts that Nomad keeps from plugins: whether a task's job
// is of a kind that ends, and which task a device is reserved for.
// The client's database is no interface of Nomad's, so nothing may depend on an answer.
package nomadstate

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"

	"github.com/vmihailenco/msgpack/v5"
	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

// maxSize bounds the copy. A client with a thousand allocations has a tenth of it.
const maxSize = 512 << 20

// Path is where the client's database is, given an allocation's folder, unless the agent moves either.
func Path(allocDir string) string { return filepath.Join(allocDir, "..", "..", "client", "state.db") }

// Batches says of each of these allocations that the database has whether it is a batch job's.
func Batches(path string, allocs []string) (map[string]bool, error) {
	batch := map[string]bool{}
	return batch, view(path, func(all *bbolt.Bucket) {
		for _, id := range allocs {
			var entry struct {
				Alloc struct{ Job struct{ Type string } }
			}
			if own := all.Bucket([]byte(id)); own != nil && msgpack.Unmarshal(own.Get([]byte("alloc")), &entry) == nil && entry.Alloc.Job.Type != "" {
				batch[id] = entry.Alloc.Job.Type == "batch" || entry.Alloc.Job.Type == "sysbatch"
			}
		}
	})
}

// view calls read with the bucket that has a bucket for each allocation.
func view(path string, read func(all *bbolt.Bucket)) (err error) {
	// The agent holds a lock on the file, so this reads a copy, which a write may have torn.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if torn := recover(); torn != nil {
			err = fmt.Errorf("%s changed while it was read: %v", path, torn)
		}
	}()
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, OpenFile: copyInMemory})
	if err != nil {
		return err
	}
	defer func() { _ = db.Close() }()
	return db.View(func(tx *bbolt.Tx) error {
		all := tx.Bucket([]byte("allocations"))
		if all == nil {
			return errors.New("it lists no allocations")
		}
		read(all)
		return nil
	})
}

func copyInMemory(path string, _ int, _ os.FileMode) (*os.File, error) {
	original, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = original.Close() }()
	fd, err := unix.MemfdCreate("nomad-state", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	copied := os.NewFile(uintptr(fd), path)
	if n, err := io.Copy(copied, io.LimitReader(original, maxSize)); err != nil || n == maxSize {
		return nil, errors.Join(fmt.Errorf("%s could not be copied", path), err, copied.Close())
	}
	return copied, nil
}
