package oomtext

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	torchLine = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of " +
		"79.11 GiB of which 1.06 GiB is free. Including non-PyTorch memory, this process has 78.04 GiB memory in use."
	torchAsked = 20474
	bareLine   = "RuntimeError: CUDA error: out of memory"
	onnxLine   = "/onnxruntime_src/onnxruntime/core/framework/bfc_arena.cc:376 void* onnxruntime::BFCArena::AllocateRawInternal(size_t, " +
		"bool, onnxruntime::Stream*, bool, onnxruntime::WaitNotificationFn) Failed to allocate memory for requested buffer of size "
)

// reports are what programs print, with the least that each can have asked for.
var reports = []struct {
	program, output string
	asked           size.MiB
}{
	{"PyTorch", torchLine, torchAsked},
	{"PyTorch 1", "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 10.76 GiB total capacity; 9.77 GiB already allocated)", 19},
	{"PyTorch, absurd", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.", absurd},
	{"PyTorch, context", bareLine, 0},
	{"PyTorch, driver", "RuntimeError: CUDA driver error: out of memory", 0},
	{"ComfyUI", "2024-12-16 17:10:56,767 - root - ERROR - !!! Exception during processing !!! Allocation on device ", 0},
	{"ComfyUI, in full", "torch.cuda.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)\n" +
		"Currently allocated     : 14.81 GiB\nRequested               : 320.00 MiB\nDevice limit            : 15.92 GiB", 319},
	{"ComfyUI, unloading", "Got an OOM, unloading all loaded models.", 0},
	{"JAX", "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1610612736 bytes.", 1536},
	{"JAX, rounded", "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 19.59GiB.", 20055},
	{"JAX, platform allocator", "RESOURCE_EXHAUSTED: Failed to allocate request for 16.50GiB (17716740096B) on device ordinal 0", 16890},
	{"TensorFlow", "ResourceExhaustedError: " + tensorLine + "GPU_2_bfc", 0},
	{"TensorFlow, copying", "tensorflow.python.framework.errors_impl.InternalError: Dst tensor is not initialized.", 0},
	{"CuPy", "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes (allocated so far: 16,000,000,000 bytes).", 7629},
	{"CatBoost", "(NCudaLib::TOutOfMemoryError) catboost/cuda/cuda_lib/memory_pool/stack_like_memory_pool.h:303: " +
		"Error: Out of memory. Requested 4577.636719 MB; Free 2929.0625 MB", 4577},
	{"XGBoost", "Memory allocation error on worker 0: std::bad_alloc: cudaErrorMemoryAllocation: out of memory\n" +
		"- Free memory: 2.6059GB\n- Requested memory: 4.93503GB", 5053},
	{"XGBoost 1", "Memory allocation error on worker 0: Caching allocator\n- Free memory: 9437184\n- Requested memory: 496000000", 473},
	{"RMM", "MemoryError: std::bad_alloc: out_of_memory: CUDA error (failed to allocate 4051249884 bytes) at: " +
		"/__w/rmm/rmm/cpp/src/mr/cuda_async_view_memory_resource.cpp:43: cudaErrorMemoryAllocation out of memory", 3863},
	{"llama.cpp", "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 16929.88 MiB on device 0: cudaMalloc failed: out of memory", 16929},
	{"Ollama", "Error: llama runner process has terminated: cudaMalloc failed: out of memory", 0},
	{"vLLM, start", "ValueError: Free memory on device (5.1/23.52 GiB) on startup is less than desired GPU memory utilization (0.9, 21.17 GiB).", 0},
	{"vLLM, cache", "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`", 0},
	{"CTranslate2", "RuntimeError: CUDA failed with error out of memory", 0},
	{"ONNX Runtime", onnxLine + "2830172160", 2699},
	{"ONNX Runtime, absurd", onnxLine + "4585490524328388608", absurd},
	{"TensorRT", "[E] 1: [defaultAllocator.cpp::allocate::19] Error Code 1: Cuda Runtime (out of memory)", 0},
	{"TensorRT, loading", "[E] 2: [safeDeserialize.cpp::load::269] Error Code 2: OutOfMemory (no further information)", 0},
	{"TensorRT, size", "[W] Requested amount of GPU memory (1180463648 bytes) could not be allocated.", 1125},
	{"TensorRT 7", "../rtSafe/safeRuntime.cpp (25) - Cuda Error in allocate: 2 (out of memory)", 0},
	{"Paddle", "ResourceExhaustedError: \n\nOut of memory error on GPU 0. Cannot allocate 3.621826GB memory on GPU 0, " +
		"21.184814GB memory has been allocated and available memory is only 2.814575GB.", 3708},
	{"CUDA.jl", "ERROR: LoadError: Out of GPU memory trying to allocate 11.921 GiB\nEffective GPU memory usage: 99.85% (15.758 GiB/15.782 GiB)", 12206},
	{"CUDA.jl, context", "ERROR: Out of GPU memory\nEffective GPU memory usage: 99.85% (15.758 GiB/15.782 GiB)", 0},
	{"Triton", "RuntimeError: Triton Error [CUDA]: out of memory", 0},
	{"NCCL", "ng30903:3063028:3066152 [3] include/alloc.h:178 NCCL WARN Cuda failure 'out of memory'", 0},
	{"NCCL, with a code", "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'", 0},
	{"NCCL, size", "ng30903:3063028:3066152 [3] include/alloc.h:185 NCCL WARN Failed to CUDA calloc 6291456 bytes", 6},
	{"Warp", "RuntimeError: Graph launch error: Warp CUDA error 2: out of memory", 0},
	{"cuDNN 9", "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", 0},
	{"PyCUDA", "MemoryError: cuMemAlloc failed: out of memory", 0},
	{"ffmpeg", "[h264_nvenc @ 0x55d0c8a4e2c0] CreateBitstreamBuffer failed: out of memory (10)", 0},
	{"Blender", "RuntimeError: Error: System is out of GPU memory", 0},
	{"Blender, host too", "Error: System is out of GPU and shared host memory", 0},
	{"Blender, a call", "Error: Out of memory in cuMemAlloc(&device_pointer, size)", 0},
	{"TensorFlow, context", "InternalError: cudaSetDevice() on GPU:0 failed. Status: out of memory", 0},
	{"ONNX Runtime, context", "onnxruntime::CudaCall CUDA failure 2: out of memory ; GPU=0 ; expr=cudaSetDevice(info_.device_id);", 0},
	{"Paddle, context", "OSError: (External) CUDA error(2), out of memory.", 0},
	{"PyCUDA, context", "pycuda._driver.MemoryError: cuCtxCreate failed: out of memory", 0},
	{"PyCUDA, primary context", "pycuda._driver.MemoryError: cuDevicePrimaryCtxRetain failed: out of memory", 0},
	{"Blender, a copy", "Error: Out of memory in cuMemcpyHtoD(mem.device_pointer, mem.host_pointer, size)", 0},
	{"Blender, zeroing", "Error: Out of memory in cuMemsetD8(mem.device_pointer, 0, size)", 0},
	{"Blender, a texture", "Error: Out of memory in cuTexObjectCreate(&texobject, &resDesc, &texDesc, NULL)", 0},
	{"TensorRT-LLM", "[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaMallocAsync(ptr, n, mMemPool->getPool(), mCudaStream->get()): " +
		"out of memory (/app/tensorrt_llm/cpp/tensorrt_llm/runtime/tllmBuffers.h:125)", 0},
	{"TensorRT-LLM, no call", "RuntimeError: [TensorRT-LLM][ERROR] CUDA runtime error in error: out of memory (ipcUtils.cpp:48)", 0},
	{"LMDeploy", "[TM][ERROR] CUDA runtime error: out of memory /opt/lmdeploy/src/turbomind/core/allocator.cc:49", 0},
	{"CatBoost, context", "_catboost.CatBoostError: catboost/cuda/cuda_lib/cuda_base.h:281: CUDA error 2: out of memory", 0},
	{"PyTorch 0.4", "RuntimeError: cuda runtime error (2) : out of memory at /pytorch/aten/src/THC/THCGeneral.cpp:663", 0},
	{"TVM", "Check failed: (e == cudaSuccess || e == cudaErrorCudartUnloading) is false: CUDA: out of memory", 0},
	{"any call of the runtime", "cudaMallocPitch(&ptr, &pitch, width, height) failed: out of memory", 0},
	{"any call of the driver", "pycuda._driver.MemoryError: cuModuleLoadDataEx failed: out of memory", 0},
	{"bitsandbytes", "Error out of memory at line 380 in file /src/csrc/pythonInterface.cpp", 0},
	{"cuFFT", "cupy.cuda.cufft.CuFFTError: CUFFT_ALLOC_FAILED", 0},
	{"cuSOLVER", "RuntimeError: cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`", 0},
	{"Vulkan", "what(): vk::Device::allocateMemory: ErrorOutOfDeviceMemory", 0},
	{"Vulkan, in C", "vkAllocateMemory failed: VK_ERROR_OUT_OF_DEVICE_MEMORY", 0},
	{"llama.cpp on Vulkan", "ggml_vulkan: Device memory allocation of size 17368219904 failed.", 16563},
	{"OpenCL", "OpenCL error CL_MEM_OBJECT_ALLOCATION_FAILURE (-4) during call: clEnqueueReadBuffer", 0},
	{"SGLang", "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", 0},
	{"SGLang, later", "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.9.", 0},
	{"ExLlama", "RuntimeError: Insufficient VRAM in split for model and cache", 0},
	{"vLLM, one request", "ValueError: To serve at least one request with the model's max seq len (40960), (5.62 GiB KV cache is needed, " +
		"which is larger than the available KV cache memory (2.86 GiB).", 5749},
	{"vLLM, older", "ValueError: The model's max seq len (30000) is larger than the maximum number of tokens that can be stored in KV cache (19632).", 0},
	{"Transformers", "ValueError: Some modules are dispatched on the CPU or the disk. Make sure you have enough GPU RAM", 0},
	{"Faiss", "StandardGpuResources: alloc fail type TemporaryMemoryOverflow dev 0 space Device stream 0x7effcc5f47a0 " +
		"size 4513349632 bytes (cudaMalloc error out of memory [2])", 4304},
	{"LightGBM", "lightgbm.basic.LightGBMError: [CUDA] out of memory", 0},
	{"Caffe", "syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)  out of memory", 0},
	{"gpuErrchk", "GPUassert: out of memory kernel.cu 91", 0},
	{"Blender, a kernel", "Error: Out of memory in CUDA queue enqueue (integrator_shade_surface)", 0},
}

func TestEachProgramsReportAndSizeAreReadHoweverTheyAreSplit(t *testing.T) {
	for _, r := range reports {
		t.Run(r.program, func(t *testing.T) {
			output := []byte(r.output + "\n")
			for split := range output {
				// The first piece ends at the split, as does the first chunk.
				for _, padding := range []int{0, piece - split} {
					s := New(nil)
					first := s.Scan(append(make([]byte, padding), output[:split]...))
					must.LessEq(t, r.asked, s.Asked(), must.Sprint("after ", split, " bytes"))
					must.True(t, s.Scan(output[split:]) || first)
					must.Eq(t, r.asked, s.Asked(), must.Sprint("split at ", split))
				}
				s := New(nil)
				must.True(t, s.Scan(append(make([]byte, piece-split), output...)))
				must.Eq(t, r.asked, s.Asked(), must.Sprint("across pieces at ", split))
			}
		})
	}
}

func TestAskedFollowsTheLatestText(t *testing.T) {
	const small = "CUDA out of memory. Tried to allocate 2.00 GiB."
	filler := strings.Repeat("loss 0.1\n", piece)
	for name, tc := range map[string]struct {
		chunks []string
		want   size.MiB
	}{
		"other output keeps it":            {[]string{torchLine + "\n", filler}, torchAsked},
		"a later size replaces it":         {[]string{torchLine + "\n", small}, 2042},
		"in one chunk too":                 {[]string{torchLine + "\n" + small + "\n" + bareLine}, 2042},
		"a later text resets it":           {[]string{torchLine + "\n", bareLine}, 0},
		"after a line's late end":          {[]string{torchLine, "\n" + bareLine}, 0},
		"after a line that looks wrapped":  {[]string{torchLine + " \n", bareLine}, 0},
		"as does TensorFlow's":             {[]string{torchLine + "\n", tensorLine, "GPU_0_bfc"}, 0},
		"and the job's own":                {[]string{torchLine + "\n", "arena full"}, 0},
		"for good":                         {[]string{torchLine + "\n", bareLine, "\n"}, 0},
		"but not one about host RAM":       {[]string{torchLine + "\n", tensorLine + "cpu\n"}, torchAsked},
		"nor one in the same line":         {[]string{torchLine, " From: ", bareLine}, torchAsked},
		"nor one in the same chunk":        {[]string{torchLine + "\n" + filler + bareLine}, torchAsked},
		"nor many":                         {[]string{torchLine + strings.Repeat("\n"+bareLine, 100)}, torchAsked},
		"a size with no text is none":      {[]string{"Tried to allocate 20.00 GiB\n"}, 0},
		"another line's size is not its":   {[]string{"allocating 9000 MiB on device 0:\ncudaMalloc failed\nTried to allocate 20.00 GiB"}, 0},
		"a card's number is no size":       {[]string{"Out of memory error on GPU 9999999999."}, 0},
		"rounding never makes it negative": {[]string{"CUDA out of memory. Tried to allocate 0 GiB"}, 0},
		"endless digits do not overflow":   {[]string{onnxLine + strings.Repeat("9", 2*reach)}, absurd},
	} {
		s := New([]string{"arena full"})
		for _, chunk := range tc.chunks {
			s.Scan([]byte(chunk))
		}
		must.Eq(t, tc.want, s.Asked(), must.Sprint(name))
	}
}

func TestALongStreamOfReportsInSmallChunksGivesEachSize(t *testing.T) {
	random, s := rand.New(rand.NewPCG(1, 1)), New(nil)
	for range 2000 {
		r := reports[random.IntN(len(reports))]
		output := strings.Repeat(".", random.IntN(reach)) + r.output + "\n\n"
		for chunk := range slices.Chunk([]byte(output), 1+random.IntN(40)) {
			s.Scan(chunk)
		}
		must.Eq(t, r.asked, s.Asked(), must.Sprint(r.program))
	}
}
