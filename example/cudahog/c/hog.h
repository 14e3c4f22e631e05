// What cudahog's files share. Sizes of type int64_t are in MiB.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MIB = 1 << 20, MAX_DEVICES = 16 };
enum { OUT_OF_MEMORY = 2, NOT_FOUND = 500 };

// A device pointer, or any of CUDA's handles.
typedef uint64_t handle;

// The few types and calls of CUDA's driver API that are needed, so that no CUDA toolkit is.
struct location { int type, id; };
struct properties { int type, handle_types; struct location location; uint64_t rest[2]; };
struct pool_properties { int type, handle_types; struct location location; uint64_t rest[9]; };
struct access { struct location location; int flags; };
struct flat_array { size_t width, height; int format; unsigned channels; };
struct array { size_t width, height, depth; int format; unsigned channels, flags; };
struct launch_config { unsigned grid[3], block[3], shared_bytes; handle stream; void *attributes; unsigned attribute_count; };
struct allocation_node { struct pool_properties pool; const struct access *access; size_t access_count, size; handle address; };

// Each has its base name, the suffix of its symbol in CUDA 12.0, and its parameters.
#define FUNCTIONS(F) \
	F(cuInit, , unsigned flags) \
	F(cuGetErrorName, , int error, const char **name) \
	F(cuDeviceGetCount, , int *count) \
	F(cuDeviceGet, , int *device, int ordinal) \
	F(cuDeviceGetUuid, _v2, unsigned char uuid[16], int device) \
	F(cuDeviceGetAttribute, , int *value, int attribute, int device) \
	F(cuDevicePrimaryCtxRetain, , handle *context, int device) \
	F(cuDevicePrimaryCtxReset, _v2, int device) \
	F(cuCtxSetCurrent, , handle context) \
	F(cuCtxSynchronize, , void) \
	F(cuCtxGetLimit, , size_t *value, int limit) \
	F(cuCtxSetLimit, , int limit, size_t value) \
	F(cuMemGetInfo, _v2, size_t *free, size_t *total) \
	F(cuMemAlloc, _v2, handle *address, size_t bytes) \
	F(cuMemAllocPitch, _v2, handle *address, size_t *pitch, size_t width, size_t height, unsigned element) \
	F(cuMemAllocManaged, , handle *address, size_t bytes, unsigned flags) \
	F(cuMemFree, _v2, handle address) \
	F(cuArrayCreate, _v2, handle *array, const struct flat_array *shape) \
	F(cuArray3DCreate, _v2, handle *array, const struct array *shape) \
	F(cuArrayDestroy, , handle array) \
	F(cuMipmappedArrayCreate, , handle *array, const struct array *shape, unsigned levels) \
	F(cuMipmappedArrayDestroy, , handle array) \
	F(cuMemAddressReserve, , handle *address, size_t bytes, size_t alignment, handle hint, uint64_t flags) \
	F(cuMemAddressFree, , handle address, size_t bytes) \
	F(cuMemCreate, , handle *memory, size_t bytes, const struct properties *properties, uint64_t flags) \
	F(cuMemRelease, , handle memory) \
	F(cuMemMap, , handle address, size_t bytes, size_t offset, handle memory, uint64_t flags) \
	F(cuMemUnmap, , handle address, size_t bytes) \
	F(cuMemSetAccess, , handle address, size_t bytes, const struct access *access, size_t count) \
	F(cuDeviceGetMemPool, , handle *pool, int device) \
	F(cuMemPoolCreate, , handle *pool, const struct pool_properties *properties) \
	F(cuMemPoolDestroy, , handle pool) \
	F(cuMemPoolTrimTo, , handle pool, size_t keep) \
	F(cuMemAllocAsync, , handle *address, size_t bytes, handle stream) \
	F(cuMemAllocFromPoolAsync, , handle *address, size_t bytes, handle pool, handle stream) \
	F(cuMemFreeAsync, , handle address, handle stream) \
	F(cuStreamCreate, , handle *stream, unsigned flags) \
	F(cuStreamDestroy, _v2, handle stream) \
	F(cuStreamSynchronize, , handle stream) \
	F(cuStreamBeginCapture, _v2, handle stream, int mode) \
	F(cuStreamEndCapture, , handle stream, handle *graph) \
	F(cuGraphCreate, , handle *graph, unsigned flags) \
	F(cuGraphDestroy, , handle graph) \
	F(cuGraphAddMemAllocNode, , handle *node, handle graph, const handle *dependencies, size_t count, struct allocation_node *parameters) \
	F(cuGraphInstantiateWithFlags, , handle *exec, handle graph, uint64_t flags) \
	F(cuGraphLaunch, , handle exec, handle stream) \
	F(cuGraphExecDestroy, , handle exec) \
	F(cuDeviceGraphMemTrim, , int device) \
	F(cuModuleLoadData, , handle *module, const void *code) \
	F(cuModuleGetFunction, , handle *function, handle module, const char *name) \
	F(cuLaunchKernel, , handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
		unsigned block_z, unsigned shared_bytes, handle stream, void **arguments, void **extra) \
	F(cuLaunchKernelEx, , const struct launch_config *config, handle function, void **arguments, void **extra) \
	F(cuMemcpyDtoH, _v2, void *to, handle from, size_t bytes) \
	F(cuMemcpyHtoD, _v2, handle to, const void *from, size_t bytes) \
	F(cuCheckpointProcessGetRestoreThreadId, , int pid, int *tid) \
	F(cuCheckpointProcessGetState, , int pid, int *state) \
	F(cuCheckpointProcessLock, , int pid, void *arguments) \
	F(cuCheckpointProcessCheckpoint, , int pid, void *arguments) \
	F(cuCheckpointProcessRestore, , int pid, void *arguments) \
	F(cuCheckpointProcessUnlock, , int pid, void *arguments)

#define DECLARE(name, suffix, ...) typedef int name##_type(__VA_ARGS__);
#define NUMBER(name, ...) name##_number,
FUNCTIONS(DECLARE)
enum function { FUNCTIONS(NUMBER) FUNCTION_COUNT };

// A function is looked up only when needed, so a step works with any library that has its calls.
// TRY gives CUDA's result, or NOT_FOUND for a call that the library lacks. CALL ends the program on an error.
#define TRY(name, ...) (find(name##_number) ? ((name##_type *)find(name##_number))(__VA_ARGS__) : NOT_FOUND)
#define CALL(name, ...) check(TRY(name, __VA_ARGS__), #name)

// driver.c

extern int device; // the current one

void *find(enum function function);
void check(int result, const char *call);
void set_lookup(const char *how);
void set_library(const char *name);
const char *file_of(const char *function);
int try_start(void); // makes the current device's primary context this thread's
void start_cuda(void);
void reset_context(void);
void forget_contexts(void);
void print_nvml(void);

// kinds.c

const struct kind *kind_named(const char *name);
int allocate(const struct kind *kind, int64_t size); // CUDA's result
void release_all(void);
void forget_allocations(bool only_of_context);

// counter.c

void train(const char *until); // until that file exists
_Noreturn void serve(int port);

// work.c; each of the last two goes on until that file exists

void set_kernels(const char *how, int64_t rounds);
void work(int64_t launches, const char *until);
void answer_requests(int64_t launches, int64_t gap_ms, const char *until);

// process.c

void call_on_process(const char *call, int pid);

// load.c

int64_t now_ns(void);
int64_t race(int threads, int64_t size);              // what the threads got
int64_t churn(int64_t ms);                            // how many blocks came and went
int64_t time_allocation(int64_t live, int64_t count); // the mean, in nanoseconds
