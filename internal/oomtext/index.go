package oomtext

import (
	"encoding/binary"
	"regexp"
)

// Searching the output once for each text would slow the relay, so one pass
// finds them all. It reads the output as 8-byte words. Wherever a text lies,
// one whole word falls within any minText bytes of it, so it is enough to look
// each word up among eight consecutive 8-byte runs of every text.
const (
	word    = 8
	minText = 2*word - 1

	hashBits = 16 // about 650 runs in 65,536 slots: about 1% of other words collide
)

// A run is the 8 bytes at start in texts[text].
type run struct {
	bytes       uint64
	text, start int
}

// slots maps a word's hash to a bucket of runs. Bucket 0 is empty. A slot is one
// byte, to keep the table in the cache, so some hashes share a bucket.
var slots, buckets = indexRuns()

func indexRuns() (*[1 << hashBits]uint8, *[256][]run) {
	var slots [1 << hashBits]uint8
	var buckets [256][]run
	var used uint8
	for i, text := range texts {
		first := rarePart(text.words)
		for start := first; start < first+word; start++ {
			r := run{binary.LittleEndian.Uint64([]byte(text.words[start : start+word])), i, start}
			slot := &slots[hash(r.bytes)]
			if *slot == 0 {
				used = used%255 + 1
				*slot = used
			}
			buckets[*slot] = append(buckets[*slot], r)
		}
	}
	return &slots, &buckets
}

// everyday matches the words that healthy programs print too.
var everyday = regexp.MustCompile(`memo|mory|alloc|ocat`)

// rarePart returns where minText bytes of a text start that have no everyday
// word, or else 0. Each run that turns up in ordinary output slows the scan.
func rarePart(words string) int {
	for start := 0; start+minText <= len(words); start++ {
		if !everyday.MatchString(words[start : start+minText]) {
			return start
		}
	}
	return 0
}

// hash multiplies by 2^64 over the golden ratio and keeps the top bits.
func hash(w uint64) uint64 { return w * 0x9e3779b97f4a7c15 >> (64 - hashBits) }

// findTexts reads output from the given offset, and adds to found the built-in
// texts that end after its first old bytes. TensorFlow's is only reported.
func findTexts(found []match, output []byte, offset, old int) (_ []match, tensorFlows bool) {
	for at := skip(output, offset); at+word <= len(output); at = skip(output, at+word) {
		w := binary.LittleEndian.Uint64(output[at:])
		for _, r := range buckets[slots[hash(w)]] {
			if r.bytes != w {
				continue
			}
			text, from := &texts[r.text], at-r.start
			end := from + len(text.words)
			switch {
			case from < 0 || end <= old || end > len(output) || string(output[from:end]) != text.words:
			case text.counts != nil && !text.counts(output[max(0, from-reach):from]):
			case r.text == tensorFlow:
				tensorFlows = true
			default:
				found = append(found, match{text, end})
			}
		}
	}
	return found, tensorFlows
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
