package oomtext

import "regexp"

// A text is what a program prints when a card has no memory for it.
type text struct {
	words string // no shorter than minText

	// Where the program names the size that it asked for, if it does.
	sizeAfter, sizeBefore *regexp.Regexp
}

// texts leaves out what looks like a shortage on the card but need not be one:
//
//   - Paddle's ResourceExhaustedError and cuDNN's HOST_ALLOCATION_FAILED, for host RAM.
//   - NVENC's "OpenEncodeSessionEx failed: out of memory", for GeForce's limit on sessions.
//   - vLLM's "Error in memory profiling", for a neighbour that freed memory.
var texts = [...]text{
	tensorFlow: {words: "OOM when allocating tensor"},
	{words: "Dst tensor is not initialized"},

	// PyTorch
	{words: "CUDA out of memory", sizeAfter: after(`\. Tried to allocate (?:more than )?`)},
	{words: "CUDA error: out of memory"},
	{words: "CUDA driver error: out of memory"},
	// ComfyUI, and any PyTorch with the cudaMallocAsync allocator
	{words: "Allocation on device", sizeAfter: after(`.*\n.*\n.*Requested +: `)},
	{words: "Got an OOM, unloading all loaded models"},
	// JAX
	{words: "RESOURCE_EXHAUSTED: Out of memory", sizeAfter: after(` while trying to allocate `)},
	{words: "Failed to allocate request", sizeAfter: after(` for `)},
	// vLLM
	{words: "less than desired GPU memory utilization"},
	{words: "No available memory for the cache blocks"},
	// llama.cpp and Ollama
	{words: "cudaMalloc failed", sizeBefore: regexp.MustCompile(`allocating ` + amount + ` on device \d+: $`)},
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

	{words: "TOutOfMemoryError", sizeAfter: after(`.*?Out of memory\. Requested `)},                // CatBoost
	{words: "Out of memory allocating", sizeAfter: after(` `)},                                     // CuPy
	{words: "Memory allocation error on worker", sizeAfter: after(`.*\n.*\n.*Requested memory: `)}, // XGBoost
	{words: "out_of_memory: ", sizeAfter: after(`.*?\(failed to allocate `)},                       // RMM
	{words: "Out of memory error on GPU", sizeAfter: after(` \d+\. Cannot allocate `)},             // Paddle
	{words: "Out of GPU memory", sizeAfter: after(` trying to allocate `)},                         // CUDA.jl
	// ONNX Runtime says the same of host RAM, and nothing in the line tells the two apart.
	{words: "Failed to allocate memory for requested buffer of size", sizeAfter: after(` `)},

	{words: "CUDA failed with error out of memory"},        // CTranslate2
	{words: "Triton Error [CUDA]: out of memory"},          // Triton
	{words: "Warp CUDA error 2: out of memory"},            // Warp
	{words: "cuMemAlloc failed: out of memory"},            // PyCUDA
	{words: "CreateBitstreamBuffer failed: out of memory"}, // ffmpeg's NVENC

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
	{words: "CUDNN_STATUS_ALLOC_FAILED"},
	{words: "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"},
}

// after matches a size that lead separates from the end of a text.
func after(lead string) *regexp.Regexp { return regexp.MustCompile(`^` + lead + amount) }
