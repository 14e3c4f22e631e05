// The calls of the stand-in libcudart that take no memory on a card. Kernels and copies do nothing.
// This file includes no header of CUDA's, so that a call can leave out the parameters that it ignores.
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, DEVICE_TO_HOST = 2 };

#define NOTHING(name) \
	int name(void) { return SUCCESS; }

// ANSWER is a call that writes one value through its first parameter, and SECOND through its second.
#define ANSWER(name, type, value) \
	int name(type *answer) { \
		*answer = value; \
		return SUCCESS; \
	}
#define SECOND(name, type, value) \
	int name(void *first __attribute__((unused)), type *answer) { \
		*answer = value; \
		return SUCCESS; \
	}

static void *any_handle;

// Kernels

void **__cudaRegisterFatBinary(void) { return &any_handle; }
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaUnregisterFatBinary)
NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaPushCallConfiguration)
NOTHING(__cudaPopCallConfiguration)
NOTHING(__cudaGetKernel)
NOTHING(__cudaLaunchKernel)
NOTHING(cudaLaunchKernel)
NOTHING(cudaLaunchKernelExC)
NOTHING(cudaFuncSetAttribute)
NOTHING(cudaSetDeviceFlags)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
ANSWER(cudaDeviceCanAccessPeer, int, 0)

// Copies. The card keeps no data, so what is read from it is zero.

int cudaMemcpy(void *to, const void *from __attribute__((unused)), size_t size, int kind) {
	if (kind == DEVICE_TO_HOST) memset(to, 0, size);
	return SUCCESS;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }
NOTHING(cudaMemcpy2DAsync)
NOTHING(cudaMemset)
NOTHING(cudaMemsetAsync)

// Pinned memory is plain RAM.

int cudaMallocHost(void **block, size_t size) { return posix_memalign(block, 4096, size) ? OUT_OF_MEMORY : SUCCESS; }
int cudaHostAlloc(void **block, size_t size) { return cudaMallocHost(block, size); }
int cudaFreeHost(void *block) {
	free(block);
	return SUCCESS;
}
NOTHING(cudaHostRegister)
NOTHING(cudaHostUnregister)

// Streams and events. All work is already done.

int cudaStreamCreate(void **stream);
int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
	*least = 0;
	*greatest = -1;
	return SUCCESS;
}
NOTHING(cudaStreamDestroy)
NOTHING(cudaStreamQuery)
NOTHING(cudaStreamWaitEvent)
NOTHING(cudaThreadExchangeStreamCaptureMode)
SECOND(cudaStreamIsCapturing, int, 0)
SECOND(cudaStreamGetCaptureInfo_v2, int, 0)
ANSWER(cudaEventCreate, void *, &any_handle)
ANSWER(cudaEventCreateWithFlags, void *, &any_handle)
NOTHING(cudaEventRecord)
NOTHING(cudaEventRecordWithFlags)
NOTHING(cudaEventQuery)
NOTHING(cudaEventSynchronize)
NOTHING(cudaEventDestroy)

// Graphs of kernels, as Ollama and llama.cpp capture them. They hold no memory, so the driver does not see them.

NOTHING(cudaStreamBeginCapture)
SECOND(cudaStreamEndCapture, void *, &any_handle)
ANSWER(cudaGraphInstantiate, void *, &any_handle)
NOTHING(cudaGraphExecUpdate)
NOTHING(cudaGraphLaunch)
NOTHING(cudaGraphExecDestroy)
NOTHING(cudaGraphDestroy)
