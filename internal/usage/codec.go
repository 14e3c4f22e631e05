package usage

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// A stored record is a checksum and then its fields, as varints and counted
// strings. JSON would take many seconds for a million. Add fields only at the
// end: an earlier release ignores them, and reading past the end gives zero.

// bbolt checks only its own first pages.
var checksums = crc32.MakeTable(crc32.Castagnoli)

const checksumSize = 4

type encoder []byte

func (e *encoder) number(n int64)  { *e = binary.AppendVarint(*e, n) }
func (e *encoder) float(f float64) { e.number(int64(math.Float32bits(float32(f)))) }

func (e *encoder) text(s string) {
	e.number(int64(len(s)))
	*e = append(*e, s...)
}

// orNone is -1 for a figure that was not measured.
func orNone[T int | size.MiB](figure *T) int64 {
	if figure == nil {
		return -1
	}
	return int64(*figure)
}

func (r *Record) encode() []byte {
	e := make(encoder, checksumSize, 160)
	started := r.Key.started()
	e.number(int64(r.Until.Sub(started)))
	for _, name := range []string{r.Namespace, r.Job, r.Task, r.Owner} {
		e.text(name)
	}
	for _, n := range []int64{int64(r.Outcome), int64(r.Share), int64(r.Devices), orNone(r.Peak), orNone(r.Busy), int64(r.Yields), int64(len(r.Spans))} {
		e.number(n)
	}
	for _, s := range r.Spans {
		for _, d := range []time.Duration{s.From.Sub(started), s.Until.Sub(s.From), s.Waited, s.Held} {
			e.number(int64(d))
		}
		e.number(int64(len(s.Cards)))
		for _, c := range s.Cards {
			e.text(c.UUID)
			e.float(c.Booked)
			e.float(c.Used)
		}
	}
	binary.BigEndian.PutUint32(e, crc32.Checksum(e[checksumSize:], checksums))
	return e
}

// decoder reuses its memory: a record is good until the next, except for its strings.
type decoder struct {
	// from is for skipping the runs that ended before it: they decode to nil.
	from time.Time

	record Record
	peak   size.MiB
	busy   int

	// rest is what is left to read, and the end of copied. All of a record's strings are parts of that one copy.
	rest   []byte
	copied string
}

func (d *decoder) number() int64 {
	n, length := binary.Varint(d.rest)
	d.rest = d.rest[length:]
	return n
}

func (d *decoder) duration() time.Duration { return time.Duration(d.number()) }
func (d *decoder) float() float64          { return float64(math.Float32frombits(uint32(d.number()))) }

func (d *decoder) text() string {
	length := d.number()
	text := d.copied[len(d.copied)-len(d.rest):][:length]
	d.rest = d.rest[length:]
	return text
}

func resized[T any](list []T, length int64) []T { return slices.Grow(list[:0], int(length))[:length] }

func (d *decoder) decode(key, value []byte) (*Record, error) {
	if len(key) != len(Key{}) || len(value) < checksumSize || binary.BigEndian.Uint32(value) != crc32.Checksum(value[checksumSize:], checksums) {
		return nil, fmt.Errorf("%w: a record does not match its checksum", errDamaged)
	}
	d.rest = value[checksumSize:]
	r := &d.record
	r.Key = Key(key)
	started := r.Key.started()
	if r.Until = started.Add(d.duration()); r.Until.Before(d.from) {
		return nil, nil
	}
	d.copied = string(d.rest)
	r.Namespace, r.Job, r.Task, r.Owner = d.text(), d.text(), d.text(), d.text()
	r.Outcome, r.Share, r.Devices = Outcome(d.number()), size.MiB(d.number()), int(d.number())
	r.Peak, r.Busy = nil, nil
	if d.peak = size.MiB(d.number()); d.peak >= 0 {
		r.Peak = &d.peak
	}
	if d.busy = int(d.number()); d.busy >= 0 {
		r.Busy = &d.busy
	}
	r.Yields = int(d.number())
	r.Spans = resized(r.Spans, d.number())
	for i := range r.Spans {
		s := &r.Spans[i]
		s.From = started.Add(d.duration())
		s.Until, s.Waited, s.Held = s.From.Add(d.duration()), d.duration(), d.duration()
		s.Cards = resized(s.Cards, d.number())
		for j := range s.Cards {
			s.Cards[j] = CardUse{d.text(), d.float(), d.float()}
		}
	}
	return r, nil
}
