// Package usage keeps a lasting record of who used the cards, and sums it up.
package usage

import (
	"encoding/binary"
	"hash/fnv"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// Record is one run: one start of a task that wanted a card, with all its attempts.
type Record struct {
	Key       Key    `json:"key"`
	Namespace string `json:"namespace"`
	// Job is the parent of a dispatched or periodic job.
	Job  string `json:"job"`
	Task string `json:"task"`
	// Owner is a name within the namespace.
	Owner string `json:"owner"`

	// Until is the run's end, or how far it has been counted.
	Until   time.Time `json:"until"`
	Outcome Outcome   `json:"outcome"`
	Spans   []Span    `json:"spans"`

	// Share is that of its last attempt on each card. Devices is how many it reserved for that, or 0 for a `gpu` block.
	Share   size.MiB `json:"share_mib"`
	Devices int      `json:"devices"`
	// Peak is the most on any one card, and Busy is in percent. Each is nil when not measured.
	Peak   *size.MiB `json:"peak_mib"`
	Busy   *int      `json:"busy_percent"`
	Yields int       `json:"yields"`
	// Pause is for how long it has done nothing. It matters only while the run goes on, so it is not stored.
	Pause time.Duration `json:"-"`
}

// held is how long the run had its share.
func (r *Record) held() (sum time.Duration) {
	for _, s := range r.Spans {
		sum += s.Held
	}
	return sum
}

// replaces reports whether r is a later word on the same run. News of a run that goes on may arrive after its end.
func (r *Record) replaces(old *Record) bool { return r.Outcome != Running || old.Outcome == Running }

// Key is the same each time that a run is recorded, so it is counted once. Keys sort by the run's start.
type Key [16]byte

// KeyOf takes any id that tells the run from others that started at that moment.
func KeyOf(id string, started time.Time) (k Key) {
	sum := fnv.New64a()
	_, _ = sum.Write([]byte(id)) // a hash never fails
	binary.BigEndian.PutUint64(k[:8], uint64(started.UnixNano()))
	binary.BigEndian.PutUint64(k[8:], sum.Sum64())
	return k
}

func (k Key) started() time.Time { return time.Unix(0, int64(binary.BigEndian.Uint64(k[:8]))) }

// Outcome is how a run ended.
type Outcome uint8

// The numbers are on disk: add new ones at the end.
const (
	// Running includes waiting.
	Running Outcome = iota
	Succeeded
	Failed
	// Stopped is by Nomad.
	Stopped
	ShareExceeded
	OutOfMemory
	WaitedTooLong
	// Ended is for a task of another driver, whose exit code only that driver sees.
	Ended
	// Lost is a run that is gone, and whose end nobody saw.
	Lost
	// Withdrawn is a start that Nomad never heard back from, and so makes again. It is not counted.
	Withdrawn
)

// Outcomes names those that a report counts, in the order of their numbers.
var Outcomes = [Withdrawn]string{
	"running", "succeeded", "failed", "stopped", "share_exceeded", "out_of_memory", "waited_too_long", "ended", "lost",
}
