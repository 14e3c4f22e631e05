// Package oomtext notices GPU out-of-memory errors in a task's output.
//
// Programs log some of these texts and carry on, so a match alone proves
// nothing: it is one of the conditions for blaming a neighbour.
package oomtext

import (
	"bytes"
	"regexp"
	"slices"
)

// MaxPattern is the length in bytes of the longest extra pattern that a job
// may give.
const MaxPattern = 256

// piece is how much is searched at a time. It bounds a Scanner's memory, and
// is small enough to stay in the processor's first cache.
const piece = 16 << 10

// TensorFlow prints the same words when host RAM runs out, so its text counts
// only if the line goes on to name a card's allocator.
const tensorFlow = 0

var (
	tensorFlowWords = []byte(texts[tensorFlow].words)
	gpuAllocator    = regexp.MustCompile(`GPU_[0-9]{1,3}_bfc`)
)

const maxAllocator = len("GPU_999_bfc")

// A match is a text that ends at this offset in the window.
type match struct {
	text *text
	end  int
}

// A Scanner follows one stream. It is not safe for concurrent use.
type Scanner struct {
	extra   [][]byte
	longest int     // of all the texts, built in or extra
	window  []byte  // the end of the stream, where a split text or its size may have begun
	found   []match // in the latest piece
	sizes   sizes

	escapes escapeFilter
	plain   []byte // the latest piece that had escapes, without them
	lines   unwrapper

	awaitsAllocator bool // the unfinished line holds TensorFlow's text
}

// extraText stands for any of a job's own texts. They name no size that we can read.
var extraText text

// New returns a Scanner for the built-in texts and the extra ones, which are
// literal and case-sensitive. Empty ones are ignored. All are found through
// colours, and across the lines that Python's rich has wrapped.
func New(extra []string) *Scanner {
	s := &Scanner{}
	for _, text := range texts {
		s.longest = max(s.longest, len(text.words))
	}
	for _, text := range extra {
		if plain := new(escapeFilter).strip(nil, []byte(text)); len(plain) > 0 {
			s.extra = append(s.extra, plain)
			s.longest = max(s.longest, len(plain))
		}
	}
	return s
}

// Scan takes the stream's next bytes and reports whether an out-of-memory text
// ends in them. Each occurrence is thus reported once, however it was split.
func (s *Scanner) Scan(chunk []byte) bool {
	s.sizes.sameChunk = false
	for part := range slices.Chunk(chunk, piece) {
		if s.escapes != inText || bytes.IndexByte(part, escape) >= 0 {
			s.plain = s.escapes.strip(s.plain[:0], part)
			part = s.plain
		}
		lost := max(0, len(s.window)-s.longest-reach)
		var old int
		s.window, old = s.lines.append(append(s.window[:0], s.window[lost:]...), part)
		s.search(old)
		s.sizes.slide(lost, old)
		s.sizes.read(s.window, old, s.found)
	}
	// A text in a later write does not keep the size from a line that only looked
	// wrapped. Rich writes all the lines of a message at once.
	if bytes.HasSuffix(chunk, []byte("\n")) {
		s.sizes.sameLine = false
	}
	return s.sizes.sameChunk
}

// search finds the texts that end after the window's first old bytes.
func (s *Scanner) search(old int) {
	var tensorFlows bool
	s.found, tensorFlows = findTexts(s.found[:0], s.window, max(0, old-s.longest), old)
	if tensorFlows || s.awaitsAllocator {
		s.searchTensorFlow(old)
	}
	for _, text := range s.extra {
		if _, rest, ok := bytes.Cut(s.unseen(old, len(text)), text); ok {
			s.foundBefore(&extraText, rest)
		}
	}
	slices.SortFunc(s.found, func(a, b match) int { return a.end - b.end })
}

// foundBefore notes a text that has only rest after it in the window.
func (s *Scanner) foundBefore(t *text, rest []byte) {
	s.found = append(s.found, match{t, len(s.window) - len(rest)})
}

// searchTensorFlow reads to the window's end even after a match, since the
// last line decides what the next chunk has to look for.
func (s *Scanner) searchTensorFlow(old int) {
	rest := s.unseen(old, len(tensorFlowWords))
	if s.awaitsAllocator {
		rest = s.followLine(s.unseen(old, maxAllocator))
	}
	for {
		_, line, ok := bytes.Cut(rest, tensorFlowWords)
		if !ok {
			return
		}
		rest = s.followLine(line)
	}
}

// followLine looks for an allocator in the first line of output, and returns
// what is left to search.
func (s *Scanner) followLine(output []byte) []byte {
	line, rest, ended := bytes.Cut(output, []byte("\n"))
	s.awaitsAllocator = !ended
	if at := gpuAllocator.FindIndex(line); at != nil {
		s.awaitsAllocator, rest = false, output[at[1]:]
		s.foundBefore(&texts[tensorFlow], rest)
	}
	return rest
}

// unseen returns the part of the window in which a text of the given length
// would end after the first old bytes.
func (s *Scanner) unseen(old, length int) []byte {
	return s.window[max(0, old-length+1):]
}
