package oomtext

import (
	"bytes"
	"regexp"
)

// A text is what a program prints when a card has no memory for it.
type text struct {
	words string // no shorter than minText

	// Where the program names the size that it asked for, if it does.
	sizeAfter, sizeBefore *regexp.Regexp

	// counts judges the output before words that may also be about host RAM. It is nil for the rest.
	counts func(before []byte) bool
}

// texts leaves out what looks like a shortage on the card but need not be one:
//
//   - Paddle's ResourceExhaustedError and cuDNN's HOST_ALLOCATION_FAILED, for host RAM.
//   - NVENC's "OpenEncodeSessionEx failed: out of memory", for GeForce's limit on sessions.
//   - accelerate's "You are trying to offload the whole model to the disk", for host RAM too.
//   - ExLlama's "Insufficient space in device allocation", for a split that the job chose.
//   - vLLM's "Error in memory profiling", for a neighbour that freed memory.
var texts = [...]text{
	tensorFlow: {words: "OOM when allocating tensor"},
	{words: "Dst tensor is not initialized"},

	// PyTorch
	{words: "CUDA out of memory", sizeAfter: after(`\. Tried to allocate (?:more than )?`)},
	{words: "CUDA error: out of memory"},
	{words: "CUDA driver error: out of memory"},
	// ComfyUI, and any PyTorch with the cudaMallocAsync allocator
	{words: "Allocation on device", sizeAfter: after(withinThreeLines + `Requested +: `)},
	{words: "Got an OOM, unloading all loaded models"},
	// JAX
	{words: "RESOURCE_EXHAUSTED: Out of memory", sizeAfter: after(` while trying to allocate `)},
	{words: "Failed to allocate request", sizeAfter: after(` for `)},
	// vLLM
	{words: "less than desired GPU memory utilization"},
	{words: "No available memory for the cache blocks"},
	{words: "larger than the available KV cache memory", sizeBefore: regexp.MustCompile(amount + ` KV cache is needed, which is $`)},
	{words: "tokens that can be stored in KV cache"},
	// SGLang
	{words: "Not enough memory. Please try to increase"},
	{words: "leave no GPU memory for the KV cache"},
	// llama.cpp and Ollama
	{words: "cudaMalloc failed", sizeBefore: regexp.MustCompile(`allocating ` + amount + ` on device \d+: $`)},
	// Vulkan, by llama.cpp's words and by the error's names in C++ and in C
	{words: "Device memory allocation of size", sizeAfter: after(` `)},
	{words: "ErrorOutOfDeviceMemory", counts: notForPinnedMemory},
	{words: "ERROR_OUT_OF_DEVICE_MEMORY", counts: notForPinnedMemory},
	// Faiss
	{words: "cudaMalloc error out of memory", sizeBefore: regexp.MustCompile(`size ` + amount + `bytes \($`)},
	// TensorRT
	{words: "Cuda Runtime (out of memory)"},
	{words: "Error Code 2: OutOfMemory"},
	{words: "allocate: 2 (out of memory)"},
	{words: "Requested amount of GPU memory", sizeAfter: after(` \(`)},
	// NCCL
	{words: "Cuda failure 'out of memory'"},
	{words: "Cuda failure 2 'out of memory'"},
	{words: "Failed to CUDA calloc", sizeAfter: after(` (?:async )?`)},
	// Blender names the call that failed. A bare "in cu" would match "in curl" too.
	{words: "System is out of GPU"},
	{words: "Out of memory in cuMemAlloc"},
	{words: "Out of memory in cuMemcpy"},
	{words: "Out of memory in cuMemset"},
	{words: "Out of memory in cuTex"},
	{words: "Out of memory in cuArray"},
	{words: "Out of memory in cuCtx"},
	{words: "Out of memory in cuDevice"},
	{words: "Out of memory in cuLaunch"},
	{words: "Out of memory in cuModule"},
	{words: "Out of memory in cuStream"},
	{words: "Out of memory in CUDA"},

	{words: "TOutOfMemoryError", sizeAfter: after(`.*?Out of memory\. Requested `)},                         // CatBoost
	{words: "Out of memory allocating", sizeAfter: after(` `)},                                              // CuPy
	{words: "Memory allocation error on worker", sizeAfter: after(withinThreeLines + `Requested memory: `)}, // XGBoost
	{words: "out_of_memory: ", sizeAfter: after(`.*?\(failed to allocate `)},                                // RMM
	{words: "Out of memory error on GPU", sizeAfter: after(` \d+\. Cannot allocate `)},                      // Paddle
	{words: "Out of GPU memory", sizeAfter: after(` trying to allocate `)},                                  // CUDA.jl
	// ONNX Runtime says the same of host RAM, and nothing in the line tells the two apart.
	{words: "Failed to allocate memory for requested buffer of size", sizeAfter: after(` `)},

	{words: "CUDA failed with error out of memory"},        // CTranslate2
	{words: "Triton Error [CUDA]: out of memory"},          // Triton
	{words: "cuMemAlloc failed: out of memory"},            // PyCUDA
	{words: "CreateBitstreamBuffer failed: out of memory"}, // ffmpeg's NVENC
	{words: "Error out of memory at line"},                 // bitsandbytes
	{words: "Insufficient VRAM"},                           // ExLlama
	{words: "Some modules are dispatched on the CPU"},      // Transformers
	{words: "[CUDA] out of memory"},                        // LightGBM
	{words: "cudaSuccess (2 vs. 0)"},                       // Caffe
	{words: "GPUassert: out of memory"},                    // a macro that many programs have copied

	// CUDA's own words for error 2, as TensorRT-LLM, LMDeploy, CatBoost, Warp, TVM and others pass them on.
	{words: ": out of memory", counts: namesCUDA},

	// On a full card a program often fails sooner, as it opens its context, and in other words.
	{words: "failed. Status: out of memory"},                  // TensorFlow
	{words: "CUDA failure 2: out of memory"},                  // ONNX Runtime
	{words: "CUDA error(2), out of memory"},                   // Paddle
	{words: "cuCtxCreate failed: out of memory"},              // PyCUDA
	{words: "cuDevicePrimaryCtxRetain failed: out of memory"}, // PyCUDA

	// NVIDIA's own names for the error
	{words: "CUDA_ERROR_OUT_OF_MEMORY"},
	{words: "cudaErrorMemoryAllocation"},
	{words: "CUBLAS_STATUS_ALLOC_FAILED"},
	{words: "CUFFT_ALLOC_FAILED"},
	{words: "CUSOLVER_STATUS_ALLOC_FAILED"},
	{words: "CUSPARSE_STATUS_ALLOC_FAILED"},
	{words: "CURAND_STATUS_ALLOCATION_FAILED"},
	{words: "CL_MEM_OBJECT_ALLOCATION_FAILURE"}, // OpenCL
	{words: "CUDNN_STATUS_ALLOC_FAILED"},
	{words: "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"},
}

// withinThreeLines also matches where rich's margin has made one line of them.
const withinThreeLines = `(?:.*?\n){0,2}?.*?`

var (
	// cudaFailure matches the end of a line that has named CUDA's error or one of its calls.
	cudaFailure = regexp.MustCompile(`(?:(?i:cuda(?: runtime| driver)? (?:error|failure))(?: \(?2\)? ?| in .*)?|CUDA|\bcu(?:da)?[A-Z]\w+(?:\(.*\))?(?: failed)?)$`)
	hostCall    = regexp.MustCompile(`Host(?:Alloc|Register)|[Aa]llocHost`)
)

// namesCUDA is false for the calls that pin host RAM, which fail with the same error.
func namesCUDA(before []byte) bool {
	line := before[bytes.LastIndexByte(before, '\n')+1:]
	if !bytes.Contains(line, []byte("cu")) && !bytes.Contains(line, []byte("CUDA")) && !bytes.Contains(line, []byte("Cuda")) {
		return false // far sooner than the expression would say so
	}
	failure := cudaFailure.Find(line)
	return failure != nil && !hostCall.Match(failure)
}

// notForPinnedMemory is false after llama.cpp's warning about host RAM, which
// gives Vulkan's error in the same line or, in older versions, in the next.
func notForPinnedMemory(before []byte) bool {
	const warning = "Failed to allocate pinned memory"
	at := bytes.LastIndex(before, []byte(warning))
	if at < 0 {
		return true
	}
	since, _ := bytes.CutPrefix(before[at+len(warning):], []byte(".\n"))
	return bytes.IndexByte(since, '\n') >= 0
}

// after matches a size that lead separates from the end of a text.
func after(lead string) *regexp.Regexp { return regexp.MustCompile(`^` + lead + amount) }
