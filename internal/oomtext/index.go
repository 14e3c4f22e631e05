package oomtext

import (
	"bytes"
	"encoding/binary"
)

// Searching the output once for each text would slow the relay, so one pass
// finds them all. It reads the output as 8-byte words. Wherever a text lies,
// one whole word falls within its first minText bytes, so it is enough to look
// each word up among the first eight 8-byte runs of every text.
const (
	word    = 8
	minText = 2*word - 1

	hashBits = 14 // 128 runs in 16,384 slots: under 1% of other words collide
)

// A run is the 8 bytes at start in texts[text].
type run struct {
	bytes       uint64
	text, start int
}

// slots maps a word's hash to a bucket of runs. Bucket 0 is empty.
var slots, buckets = indexRuns()

func indexRuns() (*[1 << hashBits]uint8, *[256][]run) {
	var slots [1 << hashBits]uint8
	var buckets [256][]run
	var used uint8
	for i, text := range texts {
		for start := range word {
			r := run{binary.LittleEndian.Uint64(text[start:minText]), i, start}
			slot := &slots[hash(r.bytes)]
			if *slot == 0 {
				used++
				*slot = used
			}
			buckets[*slot] = append(buckets[*slot], r)
		}
	}
	return &slots, &buckets
}

// hash multiplies by 2^64 over the golden ratio and keeps the top bits.
func hash(w uint64) uint64 { return w * 0x9e3779b97f4a7c15 >> (64 - hashBits) }

// findTexts reports which built-in texts end after output's first old bytes.
func findTexts(output []byte, old int) (tensorFlows, others bool) {
	for at := skip(output, 0); at+word <= len(output); at = skip(output, at+word) {
		w := binary.LittleEndian.Uint64(output[at:])
		for _, r := range buckets[slots[hash(w)]] {
			text, from := texts[r.text], at-r.start
			if r.bytes == w && from >= 0 && from+len(text) > old && bytes.HasPrefix(output[from:], text) {
				tensorFlows = tensorFlows || r.text == tensorFlow
				others = others || r.text != tensorFlow
			}
		}
	}
	return tensorFlows, others
}

// skip passes over the words that are in no bucket. Nearly all output goes
// through here alone, so it takes four words to a branch while it can.
func skip(output []byte, at int) int {
	slots := slots
	bucket := func(b []byte) uint8 { return slots[hash(binary.LittleEndian.Uint64(b))] }
	for ; at+4*word <= len(output); at += 4 * word {
		b := (*[4 * word]byte)(output[at : at+4*word])
		if bucket(b[:])|bucket(b[word:])|bucket(b[2*word:])|bucket(b[3*word:]) != 0 {
			break
		}
	}
	for at+word <= len(output) && bucket(output[at:at+word]) == 0 {
		at += word
	}
	return at
}
