// A stand-in for libcudart. It reaches the driver as the real one does: it opens libcuda.so.1 and asks
// cuGetProcAddress_v2 for each call. Devices, contexts and memory go to the driver. idle.c has the rest.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

enum { MAX_CARDS = 16 };

static __typeof__(&cuGetProcAddress) get_proc_address;
static cudaError_t start_error;

static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static CUcontext contexts[MAX_CARDS];

static __thread int current_card;
static __thread cudaError_t last_error;

static void *driver_call(const char *name) {
	void *call = NULL;
	return get_proc_address(name, &call, CUDA_VERSION, CU_GET_PROC_ADDRESS_DEFAULT, NULL) == CUDA_SUCCESS ? call : NULL;
}

// The driver is asked for a call by its name without the _v2 that cuda.h adds. The runtime numbers its errors as the driver does.
#define CALL(text, name, ...) \
	({ \
		__typeof__(&name) call = driver_call(text); \
		call ? (cudaError_t)call(__VA_ARGS__) : cudaErrorCallRequiresNewerDriver; \
	})
#define DRIVER(name, ...) CALL(#name, name, __VA_ARGS__)

// TRY returns an error, and keeps it for cudaGetLastError.
#define TRY(expression) \
	do { \
		cudaError_t tried = (expression); \
		if (tried != cudaSuccess) return last_error = tried; \
	} while (0)

static void open_driver(void) {
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	get_proc_address = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
	start_error = get_proc_address ? DRIVER(cuInit, 0) : cudaErrorInsufficientDriver;
}

static cudaError_t start(void) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, open_driver);
	return start_error;
}

// enter_context gives the thread the primary context of its card, which the process retains once.
static cudaError_t enter_context(void) {
	TRY(start());
	pthread_mutex_lock(&contexts_lock);
	cudaError_t error = contexts[current_card] ? cudaSuccess : DRIVER(cuDevicePrimaryCtxRetain, &contexts[current_card], current_card);
	CUcontext context = contexts[current_card];
	pthread_mutex_unlock(&contexts_lock);
	TRY(error);
	return DRIVER(cuCtxSetCurrent, context);
}

// FORWARD is the body of a call that is one call of the driver, made after `start` or `enter_context`.
#define FORWARD(first, name, ...) \
	{ \
		TRY(first()); \
		TRY(CALL(#name, name, __VA_ARGS__)); \
		return cudaSuccess; \
	}

// Errors

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
	cudaError_t error = last_error;
	last_error = cudaSuccess;
	return error;
}

const char *cudaGetErrorName(cudaError_t error) { return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown"; }

const char *cudaGetErrorString(cudaError_t error) {
	switch (error) {
	case cudaSuccess: return "no error";
	case cudaErrorInvalidValue: return "invalid argument";
	case cudaErrorMemoryAllocation: return "out of memory";
	case cudaErrorInsufficientDriver: return "the stand-in runtime found no driver";
	case cudaErrorCallRequiresNewerDriver: return "the driver lacks a call that the stand-in runtime needs";
	case cudaErrorNoDevice: return "no CUDA-capable device is detected";
	case cudaErrorNotSupported: return "operation not supported";
	default: return "unknown error";
	}
}

// The driver

cudaError_t cudaRuntimeGetVersion(int *version) {
	*version = RUNTIME_VERSION;
	return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) FORWARD(start, cuDriverGetVersion, version)

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **call, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
	TRY(start());
	TRY((cudaError_t)get_proc_address(name, call, version, flags, (CUdriverProcAddressQueryResult *)status));
	return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **call, unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
	return cudaGetDriverEntryPointByVersion(name, call, RUNTIME_VERSION, flags, status);
}

// Cards

cudaError_t cudaGetDeviceCount(int *count) {
	*count = 0;
	FORWARD(start, cuDeviceGetCount, count)
}

cudaError_t cudaGetDevice(int *card) {
	TRY(start());
	*card = current_card;
	return cudaSuccess;
}

// From CUDA 12 on, choosing a card opens its context.
cudaError_t cudaSetDevice(int card) {
	int count;
	TRY(cudaGetDeviceCount(&count));
	TRY(card >= 0 && card < count && card < MAX_CARDS ? cudaSuccess : cudaErrorInvalidDevice);
	current_card = card;
	return RUNTIME_VERSION >= 12000 ? enter_context() : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) FORWARD(enter_context, cuCtxSynchronize)

cudaError_t cudaDeviceReset(void) FORWARD(start, cuDevicePrimaryCtxReset, current_card)

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int card)
	FORWARD(start, cuDeviceGetAttribute, value, (CUdevice_attribute)attribute, card)

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int card) FORWARD(start, cuDeviceGetPCIBusId, id, size, card)

// CUDA 12's header adds _v2 to this name, and CUDA 11's builds ask for it without.
#if RUNTIME_VERSION < 12000
#undef cudaGetDeviceProperties
#endif
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int card) {
	// CUDA 11's struct is the start of CUDA 12's.
	memset(p, 0, RUNTIME_VERSION >= 12000 ? sizeof *p : offsetof(struct cudaDeviceProp, hostRegisterSupported));
	TRY(start());
	TRY(DRIVER(cuDeviceGetName, p->name, sizeof p->name, card));
	TRY(DRIVER(cuDeviceGetUuid, &p->uuid, card));
	TRY(DRIVER(cuDeviceTotalMem, &p->totalGlobalMem, card));
	TRY(cudaDeviceGetAttribute(&p->major, cudaDevAttrComputeCapabilityMajor, card));
	TRY(cudaDeviceGetAttribute(&p->minor, cudaDevAttrComputeCapabilityMinor, card));
	TRY(cudaDeviceGetAttribute(&p->integrated, cudaDevAttrIntegrated, card));
	// Programs shape their launches by these, and divide by some. No size of an allocation that is tested depends on them.
	p->multiProcessorCount = 128;
	p->warpSize = 32;
	p->maxThreadsPerBlock = 1024;
	p->maxThreadsPerMultiProcessor = 1536;
	p->regsPerBlock = p->regsPerMultiprocessor = 65536;
	p->sharedMemPerBlock = 48 << 10;
	p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 99 << 10;
	for (int axis = 0; axis < 3; axis++) {
		p->maxThreadsDim[axis] = 1024;
		p->maxGridSize[axis] = 65535;
	}
	p->unifiedAddressing = p->managedMemory = 1;
	p->pciBusID = card + 1;
	return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) FORWARD(enter_context, cuMemGetInfo, free, total)

cudaError_t cudaMalloc(void **block, size_t size) {
	*block = NULL;
	if (size == 0) return enter_context();
	FORWARD(enter_context, cuMemAlloc, (CUdeviceptr *)block, size)
}

cudaError_t cudaMallocManaged(void **block, size_t size, unsigned flags) FORWARD(enter_context, cuMemAllocManaged, (CUdeviceptr *)block, size, flags)

// Programs free NULL to open a context.
cudaError_t cudaFree(void *block) {
	if (!block) return enter_context();
	FORWARD(enter_context, cuMemFree, (CUdeviceptr)block)
}

// Pools

cudaError_t cudaMallocAsync(void **block, size_t size, cudaStream_t stream) FORWARD(enter_context, cuMemAllocAsync, (CUdeviceptr *)block, size, stream)

cudaError_t cudaFreeAsync(void *block, cudaStream_t stream) FORWARD(enter_context, cuMemFreeAsync, (CUdeviceptr)block, stream)

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int card) FORWARD(start, cuDeviceGetDefaultMemPool, pool, card)

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) FORWARD(start, cuMemPoolTrimTo, pool, keep)

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
	FORWARD(start, cuMemPoolGetAttribute, pool, (CUmemPool_attribute)attribute, value)

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) {
	// The rules for reuse between streams do not matter, as no work is ever queued.
	if (attribute <= cudaMemPoolReuseAllowInternalDependencies) return cudaSuccess;
	FORWARD(start, cuMemPoolSetAttribute, pool, (CUmemPool_attribute)attribute, value)
}

// Streams. No work is ever queued, so each stream is the default one.

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
	*stream = NULL;
	return enter_context();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) FORWARD(enter_context, cuStreamSynchronize, stream)
