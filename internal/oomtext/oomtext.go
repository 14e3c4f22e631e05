// Package oomtext notices GPU out-of-memory errors in a task's output.
//
// Programs log some of these texts and carry on, so a match alone proves
// nothing: it is one of the conditions for blaming a neighbour.
package oomtext

import (
	"bytes"
	"regexp"
)

// MaxPattern is the length in bytes of the longest extra pattern that a job
// may give.
const MaxPattern = 256

// piece is how much is searched at a time. It bounds a Scanner's memory, and
// is small enough to stay in the processor's first cache.
const piece = 16 << 10

// texts holds what the frameworks print. None may be shorter than minText.
var texts = [...][]byte{
	tensorFlow: []byte("OOM when allocating tensor"),

	[]byte("CUDA out of memory"),                       // PyTorch
	[]byte("CUDA error: out of memory"),                // PyTorch
	[]byte("TOutOfMemoryError"),                        // CatBoost
	[]byte("RESOURCE_EXHAUSTED: Out of memory"),        // JAX
	[]byte("Failed to allocate request"),               // JAX
	[]byte("Out of memory allocating"),                 // CuPy
	[]byte("less than desired GPU memory utilization"), // vLLM
	[]byte("No available memory for the cache blocks"), // vLLM
	[]byte("Memory allocation error on worker"),        // XGBoost
	[]byte("out_of_memory: "),                          // RMM
	[]byte("cudaMalloc failed"),                        // llama.cpp, Ollama
	[]byte("CUDA_ERROR_OUT_OF_MEMORY"),
	[]byte("cudaErrorMemoryAllocation"),
	[]byte("CUBLAS_STATUS_ALLOC_FAILED"),
	[]byte("CUDNN_STATUS_ALLOC_FAILED"),
}

// TensorFlow prints the same words when host RAM runs out, so its text counts
// only if the line goes on to name a card's allocator.
const tensorFlow = 0

var gpuAllocator = regexp.MustCompile(`GPU_[0-9]{1,3}_bfc`)

const maxAllocator = len("GPU_999_bfc")

// A Scanner follows one stream. It is not safe for concurrent use.
type Scanner struct {
	extra   [][]byte
	longest int    // of all the texts, built in or extra
	window  []byte // the end of the stream, where a split text may have begun

	awaitsAllocator bool // the unfinished line holds TensorFlow's text
}

// New returns a Scanner for the built-in texts and the extra ones, which are
// literal and case-sensitive. Empty ones are ignored.
func New(extra []string) *Scanner {
	s := &Scanner{}
	for _, text := range texts {
		s.longest = max(s.longest, len(text))
	}
	for _, text := range extra {
		if text != "" {
			s.extra = append(s.extra, []byte(text))
			s.longest = max(s.longest, len(text))
		}
	}
	return s
}

// Scan takes the stream's next bytes and reports whether an out-of-memory text
// ends in them. Each occurrence is thus reported once, however it was split.
func (s *Scanner) Scan(chunk []byte) bool {
	found := false
	for len(chunk) > 0 {
		n := min(len(chunk), piece)
		kept := s.window[max(0, len(s.window)-s.longest):]
		s.window = append(append(s.window[:0], kept...), chunk[:n]...)
		found = s.search(len(kept)) || found
		chunk = chunk[n:]
	}
	return found
}

// search looks for a text that ends after the window's first old bytes.
func (s *Scanner) search(old int) bool {
	tensorFlows, found := findTexts(s.window, old)
	if tensorFlows || s.awaitsAllocator {
		found = s.searchTensorFlow(old) || found
	}
	for _, text := range s.extra {
		found = found || bytes.Contains(s.unseen(old, len(text)), text)
	}
	return found
}

// searchTensorFlow reads to the window's end even after a match, since the
// last line decides what the next chunk has to look for.
func (s *Scanner) searchTensorFlow(old int) bool {
	found := false
	rest := s.unseen(old, len(texts[tensorFlow]))
	if s.awaitsAllocator {
		found, rest = s.followLine(s.unseen(old, maxAllocator))
	}
	for {
		_, line, ok := bytes.Cut(rest, texts[tensorFlow])
		if !ok {
			return found
		}
		var named bool
		named, rest = s.followLine(line)
		found = found || named
	}
}

// followLine looks for an allocator in the first line of text, and returns
// what is left to search.
func (s *Scanner) followLine(text []byte) (named bool, rest []byte) {
	line, rest, ended := bytes.Cut(text, []byte("\n"))
	if at := gpuAllocator.FindIndex(line); at != nil {
		s.awaitsAllocator = false
		return true, text[at[1]:]
	}
	s.awaitsAllocator = !ended
	return false, rest
}

// unseen returns the part of the window in which a text of the given length
// would end after the first old bytes.
func (s *Scanner) unseen(old, length int) []byte {
	return s.window[max(0, old-length+1):]
}
