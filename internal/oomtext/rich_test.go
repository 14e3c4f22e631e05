package oomtext

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// render returns what real rich prints for each message, in several styles, as
// the message is moved across a line by so many columns at a time.
func render(t *testing.T, step int, messages ...string) (renderings [][]string) {
	t.Helper()
	t.Parallel()
	python := os.Getenv("GPUSHARE_TEST_RICH")
	if python == "" {
		testenv.Missing(t, "GPUSHARE_TEST_RICH, a Python with the packages in scripts/tools/rich.txt")
	}
	input, err := json.Marshal(messages)
	must.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), python, "testdata/render.py", strconv.Itoa(step))
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	output, err := cmd.Output()
	must.NoError(t, err)
	must.NoError(t, json.Unmarshal(output, &renderings))
	must.Len(t, len(messages), renderings)
	return renderings
}

// scanInChunks returns how many chunks were reported, and the size. No chunk
// but the last ends with a line, as that would show the line to be whole.
func scanInChunks(s *Scanner, output string, length int) (reported int, asked size.MiB) {
	for output != "" {
		end := min(length, len(output))
		for end < len(output) && output[end-1] == '\n' {
			end++
		}
		if s.Scan([]byte(output[:end])) {
			reported++
		}
		output = output[end:]
	}
	return reported, s.Asked()
}

func TestEachProgramsReportAndSizeAreReadThroughRich(t *testing.T) {
	var messages []string
	for _, r := range reports {
		messages = append(messages, r.output)
	}
	for i, renderings := range render(t, 7, messages...) {
		for _, output := range renderings {
			for _, length := range []int{1, 37, piece} {
				if reported, asked := scanInChunks(New(nil), output, length); reported == 0 || asked != reports[i].asked {
					t.Errorf("%s in chunks of %d: %d reports of %d MiB, in\n%s", reports[i].program, length, reported, asked, output)
					break
				}
			}
		}
	}
}

func TestAWrappedTextIsReportedOnceWhereverItIsWrappedAndSplit(t *testing.T) {
	const own = "the arena has no room for this batch"
	all := render(t, 1, "CUDA out of memory. Tried to allocate 218.96 GiB. GPU 0 has a total capacity of 23.52 GiB", own)
	hidden := 0
	for i, want := range []size.MiB{224209, 0} {
		for _, output := range all[i] {
			if i == 0 && !strings.Contains(output, "CUDA out of memory. Tried to allocate 218.96 GiB") {
				hidden++
			}
			for split := range len(output) {
				s := New([]string{own})
				first, second := s.Scan([]byte(output[:split])), s.Scan([]byte(output[split:]))
				if first == second || s.Asked() != want {
					t.Fatalf("split at %d: reported %t and %t, with %d MiB, in\n%s", split, first, second, s.Asked(), output)
				}
			}
		}
	}
	must.Greater(t, len(all[0])/2, hidden)
}

func TestErrorsOfHostRAMAreNotReportedThroughRich(t *testing.T) {
	for _, renderings := range render(t, 3,
		tensorLine+"cpu",
		"fatal error: runtime: out of memory",
		"CUDA runtime error in ::cudaHostAlloc(ptr, n, cudaHostAllocDefault): out of memory",
		"ggml_vulkan: Failed to allocate pinned memory (vk::Device::allocateMemory: ErrorOutOfDeviceMemory)",
	) {
		for _, output := range renderings {
			must.False(t, New(nil).Scan([]byte(output)), must.Sprint(output))
		}
	}
}
