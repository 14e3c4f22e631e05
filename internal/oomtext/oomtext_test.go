package oomtext

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

const tensorLine = "OOM when allocating tensor with shape[64,1024] and type float on " +
	"/job:localhost/replica:0/task:0/device:GPU:0 by allocator "

const cudaWords = ": out of memory"

// literals are the built-in texts that count wherever they stand.
var literals = func() (all []string) {
	for _, text := range texts[tensorFlow+1:] {
		if text.words != cudaWords {
			all = append(all, text.words)
		}
	}
	return all
}()

func TestEveryTextIsReportedOnceAtAnyAlignmentAndSplit(t *testing.T) {
	for _, text := range append(slices.Clone(literals), tensorLine+"GPU_0_bfc", tensorLine+"GPU_12_bfc") {
		for indent := range word {
			output := []byte(strings.Repeat(" ", indent) + text)
			for split := range len(output) {
				s, where := New(nil), must.Sprintf("%q split at %d", output, split)
				must.False(t, s.Scan(output[:split]), where)
				must.True(t, s.Scan(output[split:]), where)
				must.False(t, s.Scan(nil), where)
				must.False(t, s.Scan([]byte(" and more\n")), where)
				must.True(t, s.Scan(output), where)
			}
		}
	}
}

func TestOtherErrorsAreNotReported(t *testing.T) {
	for _, output := range []string{
		"java.lang.OutOfMemoryError: Java heap space",
		"fatal error: runtime: out of memory",
		"DefaultCPUAllocator: can't allocate memory",
		"CUDA out of\nmemory",
		"Out of memory in curl callback",
		"ResourceExhaustedError: Fail to alloc memory of 524288000 size, error code is 12.",
		"RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
		"pycuda._driver.MemoryError: cuMemHostAlloc failed: out of memory",
		"[h264_nvenc @ 0x55d0c8a4e2c0] OpenEncodeSessionEx failed: out of memory (10): (no details)",
		"AssertionError: Error in memory profiling. Initial free memory 14.2 GiB, current free memory 18.6 GiB.",
		"[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaHostAlloc(ptr, n, cudaHostAllocDefault): out of memory (tllmBuffers.h:176)",
		"CUDA runtime error in cudaMallocHost(&ptr, n): out of memory",
		"cudaHostRegister(ptr, size, 0) failed: out of memory",
		"ggml_cuda_host_malloc: failed to allocate 4096.00 MiB of pinned memory: out of memory",
		"CUDA error in kernel 3\nfatal error: runtime: out of memory",
		"loaded cuDNN 9; sqlite3.OperationalError: out of memory",
		"ggml_vulkan: Failed to allocate pinned memory (vk::Device::allocateMemory: ErrorOutOfDeviceMemory)",
		"ggml_vulkan: Failed to allocate pinned memory.\nggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
		"vk::Device::allocateMemory: ErrorOutOfHostMemory, VK_ERROR_OUT_OF_HOST_MEMORY, CL_OUT_OF_HOST_MEMORY",
		"ValueError: Not enough host memory available. Requesting 120.00 GB but only have 60.00 GB free.",
		`level=DEBUG msg="insufficient VRAM to load any model layers"`,
		tensorLine + "cpu",
		tensorLine + "gpu_host_bfc",
		tensorLine + "mklcpu\nAllocator GPU_0_bfc is idle",
		"Allocator GPU_0_bfc is idle\n" + tensorLine + "cpu",
	} {
		must.False(t, New(nil).Scan([]byte(output)), must.Sprint(output))
	}
}

func TestEscapesHideNoText(t *testing.T) {
	for _, output := range []string{
		"\x1b[1;31mCUDA\x1b[0m out of memory",
		"CUDA \x1b]8;;file:///a.py\aout\x1b]8;;\x1b\\ of memory",
		"\x1b]0;a title that never ends\nCUDA out of memory",
		"\x1b[12\nCUDA out of memory",
		"\x1bCUDA out of memory",
		"\x1b[31marena\x1b[0m full",
	} {
		for split := range output {
			s := New([]string{"\x1b[31marena\x1b[0m full"})
			must.False(t, s.Scan([]byte(output[:split])))
			must.True(t, s.Scan([]byte(output[split:])), must.Sprintf("%q split at %d", output, split))
		}
	}
}

func TestExtraPatternsAreLiteral(t *testing.T) {
	s := New([]string{"", "vram.*(gone)"})
	must.False(t, s.Scan([]byte("vram is gone\n")))
	must.True(t, s.Scan([]byte("vram.*(gone)\n")))
	must.True(t, s.Scan([]byte("CUDA out of memory\n")))
}

func TestAnEndlessLineIsFollowedInBoundedMemory(t *testing.T) {
	s := New(nil)
	must.False(t, s.Scan([]byte(tensorLine)))
	must.False(t, s.Scan(make([]byte, 16<<20)))
	must.True(t, s.Scan([]byte("GPU_0_bfc")))
	must.Less(t, 4*piece, cap(s.window))
}

// ends returns where texts end in the whole output, found the slow, plain way.
func ends(output string, literals []string) []int {
	var ends []int
	for _, text := range literals {
		for from := 0; ; from++ {
			at := strings.Index(output[from:], text)
			if at < 0 {
				break
			}
			from += at
			if text != cudaWords || namesCUDA([]byte(output[max(0, from-reach):from])) {
				ends = append(ends, from+len(text))
			}
		}
	}
	for _, at := range plainTensorFlow.FindAllStringIndex(output, -1) {
		ends = append(ends, at[1])
	}
	return ends
}

var plainTensorFlow = regexp.MustCompile(`OOM when allocating tensor.*?GPU_\d{1,3}_bfc`)

func TestAChunkIsReportedExactlyWhenATextEndsInIt(t *testing.T) {
	extra := []string{"!", "abab", "<" + strings.Repeat("x", MaxPattern-1)}
	fragments := append(slices.Concat(literals, extra), "\n", "\n", "\n", "ab", strings.Repeat(".", piece-20))
	for range 4 {
		fragments = append(fragments, tensorLine, "OOM when allocating tensor", "GPU_0_bfc", "GPU_127_bfc")
	}
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		var text strings.Builder
		for range random.IntN(20) {
			fragment := fragments[random.IntN(len(fragments))]
			if random.IntN(3) == 0 {
				fragment = fragment[:random.IntN(len(fragment))]
			}
			text.WriteString(fragment)
		}
		// No line is joined across an empty one.
		output, own := strings.ReplaceAll(text.String(), "\n", "\n\n"), extra[:random.IntN(len(extra)+1)]
		want := ends(output, slices.Concat(literals, own, []string{cudaWords}))

		s, longest := New(own), []int{3, 40, 400, 3 * piece}[random.IntN(4)]
		for from := 0; from < len(output); {
			to := min(len(output), from+random.IntN(longest))
			holdsEnd := slices.ContainsFunc(want, func(end int) bool { return from < end && end <= to })
			if got := s.Scan([]byte(output[from:to])); got != holdsEnd {
				t.Fatalf("seed %d: Scan of bytes %d to %d = %t, but texts end at %v", seed, from, to, got, want)
			}
			from = to
		}
	}
}

func BenchmarkScan(b *testing.B) {
	const training = "12:00:07 INFO epoch 3 step %d loss=%.4f lr=3e-4 grad_norm=0.82 on cuda:0, 412 samples/s\n"
	for _, bc := range []struct {
		name, line string
		extra      []string
	}{
		{"training log", training, nil},
		{"training log, 2 extra patterns", training, []string{"ran out of VRAM", "Device OOM"}},
		{"memory on every line", "step %d loss=%.4f GPU memory allocated 5120 MiB, CUDA memory reserved 5400 MiB\n", nil},
		{"CUDA on every line", "INFO step %d: loss=%.6f error=0.0213, CUDA memory allocated 4312 MiB\n", nil},
		{"short lines", "%d\n%.0f\n", nil},
		{"coloured", "\x1b[32m12:00:07\x1b[0m \x1b[1mINFO\x1b[0m epoch 3 step %d loss=%.4f lr=3e-4 grad_norm=0.82 on cuda:0, 412 samples/s\n", nil},
		{"wrapped", "[12:00:07] INFO     epoch 3 step %5d loss=%.4f lr=3e-4          train.py:12\n" +
			"                    grad_norm=0.82 on cuda:0, 412 samples/s                     \n", nil},
		{"near misses", "%d %.4f CUDA out of time; Failed to allocate; No available memory; OOM when allocating tensor\n", nil},
	} {
		b.Run(bc.name, func(b *testing.B) {
			var chunk []byte
			for step := 0; len(chunk) < 64<<10; step++ {
				chunk = fmt.Appendf(chunk, bc.line, step, 1/float64(step+1))
			}
			s := New(bc.extra)
			b.SetBytes(int64(len(chunk)))
			b.ReportAllocs()
			for b.Loop() {
				if s.Scan(chunk) {
					b.Fatal("reported an error in output that has none")
				}
			}
		})
	}
}
