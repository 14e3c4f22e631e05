package oomtext

import "encoding/binary"

// Searching all output once for each text would slow the relay, so one pass
// first rules most texts out. It reads the output as 8-byte words. Wherever a
// text lies, one whole word falls within its first minText bytes, so a text
// can only be present if one of its first eight 8-byte runs is such a word.
const (
	word    = 8
	minText = 2*word - 1

	hashBits = 14 // 128 runs in 16,384 slots: under 1% of words need the map
)

// A textSet has one bit for each index into texts.
type textSet uint32

func (s textSet) has(i int) bool { return s&(1<<i) != 0 }

var textsByRun, mayBeRun = indexRuns()

func indexRuns() (map[uint64]textSet, *[1 << hashBits]bool) {
	byRun := map[uint64]textSet{}
	var hashed [1 << hashBits]bool
	for i, text := range texts {
		for start := range word {
			run := binary.LittleEndian.Uint64(text[:minText][start:])
			byRun[run] |= 1 << i
			hashed[hash(run)] = true
		}
	}
	return byRun, &hashed
}

// hash multiplies by 2^64 over the golden ratio and keeps the top bits.
func hash(run uint64) uint64 { return run * 0x9e3779b97f4a7c15 >> (64 - hashBits) }

// sift returns the built-in texts that output may hold.
func sift(output []byte) (suspects textSet) {
	hashed := mayBeRun
	for i := 0; i+word <= len(output); i += word {
		if run := binary.LittleEndian.Uint64(output[i : i+word]); hashed[hash(run)] {
			suspects |= textsByRun[run]
		}
	}
	return suspects
}
