// cuGetProcAddress, which finds a function by its base name and the caller's version of CUDA.
#include "model.h"

#include <string.h>

// Each function with its suffix and the version of CUDA that brought it, oldest first.
// A STREAMED one also has a _ptsz form, for which stream 0 is the thread's own.
#define FUNCTIONS(PLAIN, STREAMED) \
	PLAIN(cuInit, , 2000) \
	PLAIN(cuDriverGetVersion, , 2020) \
	PLAIN(cuDeviceGetCount, , 2000) \
	PLAIN(cuDeviceGet, , 2000) \
	PLAIN(cuDeviceGetName, , 2000) \
	PLAIN(cuDeviceGetUuid, , 9020) PLAIN(cuDeviceGetUuid, _v2, 11040) \
	PLAIN(cuDeviceGetPCIBusId, , 4010) \
	PLAIN(cuDeviceGetAttribute, , 2000) \
	PLAIN(cuDeviceTotalMem, , 2000) PLAIN(cuDeviceTotalMem, _v2, 3020) \
	PLAIN(cuMemGetInfo, , 2000) PLAIN(cuMemGetInfo, _v2, 3020) \
	PLAIN(cuGetErrorName, , 6000) \
	PLAIN(cuGetErrorString, , 6000) \
	PLAIN(cuDevicePrimaryCtxRetain, , 7000) \
	PLAIN(cuDevicePrimaryCtxRelease, , 7000) PLAIN(cuDevicePrimaryCtxRelease, _v2, 11000) \
	PLAIN(cuDevicePrimaryCtxReset, , 7000) PLAIN(cuDevicePrimaryCtxReset, _v2, 11000) \
	PLAIN(cuDevicePrimaryCtxGetState, , 7000) \
	PLAIN(cuCtxCreate, , 2000) PLAIN(cuCtxCreate, _v2, 3020) PLAIN(cuCtxCreate, _v3, 11040) PLAIN(cuCtxCreate, _v4, 12050) \
	PLAIN(cuCtxDestroy, , 2000) PLAIN(cuCtxDestroy, _v2, 4000) \
	PLAIN(cuCtxDetach, , 2000) \
	PLAIN(cuCtxGetCurrent, , 4000) \
	PLAIN(cuCtxSetCurrent, , 4000) \
	PLAIN(cuCtxPushCurrent, , 2000) PLAIN(cuCtxPushCurrent, _v2, 4000) \
	PLAIN(cuCtxPopCurrent, , 2000) PLAIN(cuCtxPopCurrent, _v2, 4000) \
	PLAIN(cuCtxGetDevice, , 2000) PLAIN(cuCtxGetDevice, _v2, 13000) \
	PLAIN(cuCtxSynchronize, , 2000) PLAIN(cuCtxSynchronize, _v2, 13000) \
	PLAIN(cuCtxSetLimit, , 3010) \
	PLAIN(cuCtxGetLimit, , 3010) \
	PLAIN(cuMemAlloc, _v2, 3020) \
	PLAIN(cuMemAllocManaged, , 6000) \
	PLAIN(cuMemAllocPitch, _v2, 3020) \
	PLAIN(cuMemFree, _v2, 3020) \
	PLAIN(cuArrayCreate, _v2, 3020) \
	PLAIN(cuArray3DCreate, _v2, 3020) \
	PLAIN(cuMipmappedArrayCreate, , 5000) \
	PLAIN(cuArrayDestroy, , 2000) \
	PLAIN(cuMipmappedArrayDestroy, , 5000) \
	PLAIN(cuMemGetAllocationGranularity, , 10020) \
	PLAIN(cuMemAddressReserve, , 10020) \
	PLAIN(cuMemAddressFree, , 10020) \
	PLAIN(cuMemCreate, , 10020) \
	PLAIN(cuMemRelease, , 10020) \
	PLAIN(cuMemMap, , 10020) \
	PLAIN(cuMemUnmap, , 10020) \
	PLAIN(cuMemSetAccess, , 10020) \
	PLAIN(cuMemRetainAllocationHandle, , 11000) \
	PLAIN(cuMemExportToShareableHandle, , 10020) \
	PLAIN(cuMemImportFromShareableHandle, , 10020) \
	PLAIN(cuStreamCreate, , 2000) \
	PLAIN(cuStreamDestroy, , 2000) PLAIN(cuStreamDestroy, _v2, 4000) \
	STREAMED(cuStreamGetCtx, , 9020) STREAMED(cuStreamGetCtx, _v2, 12050) \
	STREAMED(cuStreamSynchronize, , 2000) \
	STREAMED(cuStreamQuery, , 2000) \
	STREAMED(cuStreamIsCapturing, , 10000) \
	STREAMED(cuStreamBeginCapture, _v2, 10010) \
	STREAMED(cuStreamEndCapture, , 10000) \
	PLAIN(cuThreadExchangeStreamCaptureMode, , 10010) \
	PLAIN(cuDeviceGetDefaultMemPool, , 11020) \
	PLAIN(cuDeviceGetMemPool, , 11020) \
	PLAIN(cuDeviceSetMemPool, , 11020) \
	PLAIN(cuMemPoolCreate, , 11020) \
	PLAIN(cuMemPoolDestroy, , 11020) \
	PLAIN(cuMemPoolTrimTo, , 11020) \
	PLAIN(cuMemPoolGetAttribute, , 11020) \
	PLAIN(cuMemPoolSetAttribute, , 11020) \
	STREAMED(cuMemAllocAsync, , 11020) \
	STREAMED(cuMemAllocFromPoolAsync, , 11020) \
	STREAMED(cuMemFreeAsync, , 11020) \
	PLAIN(cuGraphCreate, , 10000) \
	PLAIN(cuGraphDestroy, , 10000) \
	PLAIN(cuGraphAddMemAllocNode, , 11040) \
	PLAIN(cuGraphAddMemFreeNode, , 11040) \
	PLAIN(cuGraphInstantiateWithFlags, , 11040) \
	PLAIN(cuGraphExecDestroy, , 10000) \
	STREAMED(cuGraphUpload, , 11010) \
	STREAMED(cuGraphLaunch, , 10000) \
	PLAIN(cuDeviceGraphMemTrim, , 11040) \
	PLAIN(cuDeviceGetGraphMemAttribute, , 11040) \
	PLAIN(cuMemcpyHtoD, _v2, 3020) \
	PLAIN(cuMemcpyDtoH, _v2, 3020) \
	PLAIN(cuMemsetD32Async, , 3020) \
	PLAIN(cuStreamWriteValue32, _v2, 11070) \
	PLAIN(cuModuleLoadData, , 2000) \
	PLAIN(cuModuleGetFunction, , 2000) \
	STREAMED(cuLaunchKernel, , 4000) \
	STREAMED(cuLaunchKernelEx, , 11060) \
	PLAIN(cuCheckpointProcessGetRestoreThreadId, , 12080) \
	PLAIN(cuCheckpointProcessGetState, , 12080) \
	PLAIN(cuCheckpointProcessLock, , 12080) \
	PLAIN(cuCheckpointProcessCheckpoint, , 12080) \
	PLAIN(cuCheckpointProcessRestore, , 12080) \
	PLAIN(cuCheckpointProcessUnlock, , 12080) \
	PLAIN(cuGetProcAddress, , 11030) PLAIN(cuGetProcAddress, _v2, 12000)

// On amd64 and arm64, every function here can be called as one that takes 11 words.
#define WORDS handle a, handle b, handle c, handle d, handle e, handle f, handle g, handle h, handle i, handle j, handle k
typedef result function(WORDS);

// Declares an export, and a private way into it for the fault PRIVATE_ENTRY_POINTS.
#define DECLARE(symbol) \
	API function exported_##symbol __asm__(#symbol); \
	static result private_##symbol(WORDS) { return exported_##symbol(a, b, c, d, e, f, g, h, i, j, k); }
#define DECLARE_PLAIN(name, suffix, since) DECLARE(name##suffix)
#define DECLARE_STREAMED(name, suffix, since) DECLARE(name##suffix) DECLARE(name##suffix##_ptsz)
FUNCTIONS(DECLARE_PLAIN, DECLARE_STREAMED)

#define WAYS(symbol) {exported_##symbol, private_##symbol}
#define LIST_PLAIN(name, suffix, since) {#name, since, WAYS(name##suffix), WAYS(name##suffix)},
#define LIST_STREAMED(name, suffix, since) {#name, since, WAYS(name##suffix), WAYS(name##suffix##_ptsz)},

static const struct entry {
	const char *name;
	int since;
	struct ways { function *exported, *private; } legacy, per_thread;
} entries[] = {FUNCTIONS(LIST_PLAIN, LIST_STREAMED)};

static bool entry_points_are_private(void) {
	LOCK;
	if (!open_state()) return false;
	for (int i = 0; i < state->count; i++)
		if (state->cards[i].faults & PRIVATE_ENTRY_POINTS) return true;
	return false;
}

enum query { FOUND, NO_SUCH_SYMBOL, VERSION_TOO_LOW };

// A function that is missing is no error here: the answer is NULL, and the query's result says why.
API result cuGetProcAddress_v2(const char *name, function **out, int version, uint64_t flags, enum query *query) {
	enum { PER_THREAD = 2 };
	if (!name || !out || flags > PER_THREAD) return INVALID_VALUE;
	const struct ways *ways = NULL;
	bool known = false;
	for (const struct entry *entry = entries; entry < entries + sizeof entries / sizeof *entries; entry++) {
		if (strcmp(entry->name, name) != 0) continue;
		known = true;
		if (entry->since <= version) ways = flags == PER_THREAD ? &entry->per_thread : &entry->legacy;
	}
	*out = !ways ? NULL : entry_points_are_private() ? ways->private : ways->exported;
	if (query) *query = ways ? FOUND : known ? VERSION_TOO_LOW : NO_SUCH_SYMBOL;
	return SUCCESS;
}

API result cuGetProcAddress(const char *name, function **out, int version, uint64_t flags) {
	TRY(cuGetProcAddress_v2(name, out, version, flags, NULL));
	return *out ? SUCCESS : NOT_FOUND;
}
