// The part of CUDA's driver API that the front knows. All else goes straight to NVIDIA's library.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef uint64_t address;

// Of each of CUDA's structures, only the start is declared.
struct location { int type, id; };
struct properties { int type, handle_types; struct location location; }; // of a pool, or of virtual memory
struct array_2d { size_t width, height; int format; unsigned channels; };
struct array_3d { size_t width, height, depth; int format; unsigned channels, flags; };
struct memory_node { struct properties pool; char rest[72]; void *access; size_t accesses, bytes; };
struct launch { unsigned grid[3], block[3], shared; void *stream; };
struct node { int type, reserved[3]; struct memory_node memory; };

enum { NOWHERE = 0, ON_DEVICE = 1, MANAGED_TYPE = 2, MEMORY_NODE = 10, RELAXED_CAPTURE = 2 };
enum { POOL_RESERVED = 5, POOL_USED = 7, GRAPH_RESERVED = 2 };
enum { LAYERED = 0x1, CUBEMAP = 0x4, SPARSE = 0x40, DEFERRED_MAPPING = 0x80 };

// The calls that the front wraps: the name, the parameters, and the body. In
// the body, REAL is NVIDIA's function. This one table makes the exports, and cuGetProcAddress's answers.
#define HOOKS(X) \
	X(cuGetProcAddress, (const char *name, void **f, int version, uint64_t flags), swap_in_hook(REAL(name, f, version, flags), f)) \
	X(cuGetProcAddress_v2, (const char *name, void **f, int version, uint64_t flags, int *status), swap_in_hook(REAL(name, f, version, flags, status), f)) \
	\
	X(cuDeviceTotalMem, (unsigned *total, int device), show_32(REAL(total, device), device, NULL, total)) \
	X(cuDeviceTotalMem_v2, (size_t *total, int device), show(REAL(total, device), device, NULL, total)) \
	X(cuMemGetInfo, (unsigned *left, unsigned *total), show_32(REAL(left, total), current_device(), left, total)) \
	X(cuMemGetInfo_v2, (size_t *left, size_t *total), show(REAL(left, total), current_device(), left, total)) \
	\
	X(cuCtxCreate, (void **c, unsigned flags, int device), NEW_CONTEXT(c, device, REAL(c, flags, device))) \
	X(cuCtxCreate_v2, (void **c, unsigned flags, int device), NEW_CONTEXT(c, device, REAL(c, flags, device))) \
	X(cuCtxCreate_v3, (void **c, void *p, int count, unsigned flags, int device), NEW_CONTEXT(c, device, REAL(c, p, count, flags, device))) \
	X(cuCtxCreate_v4, (void **c, void *p, unsigned flags, int device), NEW_CONTEXT(c, device, REAL(c, p, flags, device))) \
	X(cuCtxDestroy, (void *c), context_ended(REAL(c), c)) \
	X(cuCtxDestroy_v2, (void *c), context_ended(REAL(c), c)) \
	X(cuCtxDetach, (void *c), context_ended(REAL(c), c)) \
	X(cuDevicePrimaryCtxRetain, (void **c, int device), retain_primary(c, device)) \
	X(cuDevicePrimaryCtxRelease, (int device), primary_released(REAL(device), device)) \
	X(cuDevicePrimaryCtxRelease_v2, (int device), primary_released(REAL(device), device)) \
	X(cuDevicePrimaryCtxReset, (int device), primary_ended(REAL(device), device)) \
	X(cuDevicePrimaryCtxReset_v2, (int device), primary_ended(REAL(device), device)) \
	\
	X(cuModuleLoad, (void **m, const char *file), LOAD_CODE(REAL(m, file))) \
	X(cuModuleLoadData, (void **m, const void *code), LOAD_CODE(REAL(m, code))) \
	X(cuModuleLoadDataEx, (void **m, const void *code, unsigned count, int *options, void **values), LOAD_CODE(REAL(m, code, count, options, values))) \
	X(cuModuleLoadFatBinary, (void **m, const void *code), LOAD_CODE(REAL(m, code))) \
	X(cuModuleGetFunction, (void **f, void *m, const char *name), LOAD_CODE(REAL(f, m, name))) \
	X(cuLibraryLoadData, (void **l, const void *code, int *a, void **b, unsigned m, int *c, void **d, unsigned n), LOAD_CODE(REAL(l, code, a, b, m, c, d, n))) \
	X(cuLibraryLoadFromFile, (void **l, const char *file, int *a, void **b, unsigned m, int *c, void **d, unsigned n), LOAD_CODE(REAL(l, file, a, b, m, c, d, n))) \
	X(cuLibraryGetModule, (void **m, void *l), LOAD_CODE(REAL(m, l))) \
	X(cuKernelGetFunction, (void **f, void *kernel), LOAD_CODE(REAL(f, kernel))) \
	X(cuFuncLoad, (void *f), LOAD_CODE(REAL(f))) \
	X(cuCtxSetLimit, (int limit, size_t value), LOAD_CODE(REAL(limit, value))) \
	\
	X(cuMemAlloc, (unsigned *at, unsigned bytes), NEW_BLOCK(blocks, PLAIN, bytes, *at, REAL(at, bytes))) \
	X(cuMemAlloc_v2, (address *at, size_t bytes), NEW_BLOCK(blocks, PLAIN, bytes, *at, REAL(at, bytes))) \
	X(cuMemAllocManaged, (address *at, size_t bytes, unsigned flags), NEW_BLOCK(blocks, MANAGED, bytes, *at, REAL(at, bytes, flags))) \
	X(cuMemAllocPitch_v2, (address *at, size_t *pitch, size_t width, size_t height, unsigned element), new_pitched(at, pitch, width, height, element)) \
	X(cuMemFree, (unsigned at), FREE_BLOCK(blocks, at, REAL(at))) \
	X(cuMemFree_v2, (address at), FREE_BLOCK(blocks, at, REAL(at))) \
	X(cuArrayCreate_v2, (void **a, const struct array_2d *d), NEW_BLOCK(arrays, PLAIN, size_2d(d), *a, REAL(a, d))) \
	X(cuArray3DCreate_v2, (void **a, const struct array_3d *d), NEW_BLOCK(arrays, PLAIN, size_3d(d, 1), *a, REAL(a, d))) \
	X(cuMipmappedArrayCreate, (void **a, const struct array_3d *d, unsigned levels), NEW_BLOCK(arrays, PLAIN, size_3d(d, levels), *a, REAL(a, d, levels))) \
	X(cuArrayDestroy, (void *a), FREE_BLOCK(arrays, a, REAL(a))) \
	X(cuMipmappedArrayDestroy, (void *a), FREE_BLOCK(arrays, a, REAL(a))) \
	\
	X(cuMemCreate, (uint64_t *handle, size_t bytes, const struct properties *p, uint64_t flags), new_virtual(handle, bytes, p, flags)) \
	X(cuMemRetainAllocationHandle, (uint64_t *handle, void *at), virtual_retained(REAL(handle, at), handle)) \
	X(cuMemRelease, (uint64_t handle), release_virtual(handle)) \
	X(cuMemMap, (address at, size_t bytes, size_t offset, uint64_t handle, uint64_t flags), virtual_mapped(REAL(at, bytes, offset, handle, flags), at, bytes, handle)) \
	X(cuMemUnmap, (address at, size_t bytes), virtual_unmapped(REAL(at, bytes), at, bytes)) \
	\
	X(cuMemPoolCreate, (void **pool, const struct properties *p), pool_created(REAL(pool, p), pool, p)) \
	X(cuMemGetDefaultMemPool, (void **pool, struct location *where, int type), pool_named(REAL(pool, where, type), pool, where, type)) \
	X(cuMemGetMemPool, (void **pool, struct location *where, int type), pool_named(REAL(pool, where, type), pool, where, type)) \
	X(cuMemPoolDestroy, (void *pool), destroy_pool(pool)) \
	X(cuMemPoolTrimTo, (void *pool, size_t keep), pools_may_have_shrunk(REAL(pool, keep))) \
	PER_THREAD_TOO(X, cuMemAllocAsync, (address *at, size_t bytes, void *s), FROM_POOL(at, bytes, NULL, STREAM(s), REAL(at, bytes, s))) \
	PER_THREAD_TOO(X, cuMemAllocFromPoolAsync, (address *at, size_t bytes, void *pool, void *s), FROM_POOL(at, bytes, pool, STREAM(s), REAL(at, bytes, pool, s))) \
	PER_THREAD_TOO(X, cuMemFreeAsync, (address at, void *s), FREE_BLOCK(blocks, at, REAL(at, s))) \
	PER_THREAD_TOO(X, cuStreamSynchronize, (void *s), pools_may_have_shrunk(AT_WORK(REAL(s)))) \
	X(cuEventSynchronize, (void *event), pools_may_have_shrunk(AT_WORK(REAL(event)))) \
	X(cuCtxSynchronize, (void), pools_may_have_shrunk(AT_WORK(REAL()))) \
	X(cuCtxSynchronize_v2, (void *c), pools_may_have_shrunk(AT_WORK(REAL(c)))) \
	\
	COPY(X, void *, cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2) \
	COPY(X, address, cuMemcpy, cuMemcpyAsync) \
	\
	X(cuGraphAddMemAllocNode, (void **n, void *g, void *after, size_t count, struct memory_node *p), admit_node(p) ? REAL(n, g, after, count, p) : OUT_OF_MEMORY) \
	X(cuGraphAddNode, (void **n, void *g, void *after, size_t count, struct node *p), admit_node(memory_of(p)) ? REAL(n, g, after, count, p) : OUT_OF_MEMORY) \
	X(cuGraphAddNode_v2, (void **n, void *g, void *after, void *edges, size_t count, struct node *p), admit_node(memory_of(p)) ? REAL(n, g, after, edges, count, p) : OUT_OF_MEMORY) \
	PER_THREAD_TOO(X, cuGraphUpload, (void *graph, void *s), upload_graph(graph, STREAM(s))) \
	PER_THREAD_TOO(X, cuGraphLaunch, (void *graph, void *s), recount_graphs(prepare_graph(graph, STREAM(s)) ?: IN_TURN(s, REAL(graph, s)))) \
	X(cuGraphExecDestroy, (void *graph), (forget_graph(graph), REAL(graph))) \
	X(cuDeviceGraphMemTrim, (int device), recount_graphs(REAL(device))) \
	\
	LAUNCHES(X)

// Only the front of a task with gpu.compute wraps the launches of kernels.
#ifdef TAKES_TURNS
#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define LAUNCHES(X) \
	PER_THREAD_TOO(X, cuLaunchKernel, (void *f, SHAPE, void *s, void **p, void **extra), IN_TURN(s, REAL(f, gx, gy, gz, bx, by, bz, shared, s, p, extra))) \
	PER_THREAD_TOO(X, cuLaunchCooperativeKernel, (void *f, SHAPE, void *s, void **p), IN_TURN(s, REAL(f, gx, gy, gz, bx, by, bz, shared, s, p))) \
	PER_THREAD_TOO(X, cuLaunchKernelEx, (const struct launch *l, void *f, void **p, void **extra), IN_TURN(l ? l->stream : NULL, REAL(l, f, p, extra))) \
	X(cuLaunch, (void *f), IN_TURN(NULL, REAL(f))) \
	X(cuLaunchGrid, (void *f, int width, int height), IN_TURN(NULL, REAL(f, width, height))) \
	X(cuLaunchGridAsync, (void *f, int width, int height, void *s), IN_TURN(s, REAL(f, width, height, s)))
#else
#define LAUNCHES(X)
#endif

// In a name that ends in _ptsz, stream 0 is the thread's own.
#define PER_THREAD_TOO(X, name, parameters, body) X(name, parameters, body) X(name##_ptsz, parameters, body)

// A copy to ordinary host memory waits for the card, in its async form too. Frameworks wait for their results that way.
#define COPY(X, target, blocking, async) \
	X(blocking, (target to, address from, size_t bytes), AT_WORK(REAL(to, from, bytes))) \
	X(blocking##_ptds, (target to, address from, size_t bytes), AT_WORK(REAL(to, from, bytes))) \
	PER_THREAD_TOO(X, async, (target to, address from, size_t bytes, void *s), AT_WORK(REAL(to, from, bytes, s)))

// The calls that the front makes, but does not wrap.
#define QUERIES(X) \
	X(cuDeviceGetCount, (int *count), ) \
	X(cuDeviceGetUuid, (uint8_t *uuid, int device), ) \
	X(cuDeviceGetUuid_v2, (uint8_t *uuid, int device), ) \
	X(cuCtxGetCurrent, (void **c), ) \
	X(cuCtxGetDevice, (int *device), ) \
	X(cuCtxPushCurrent_v2, (void *c), ) \
	X(cuCtxPopCurrent_v2, (void **c), ) \
	X(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), ) \
	X(cuStreamGetCtx, (void *s, void **c), ) \
	X(cuStreamQuery, (void *s), ) \
	X(cuStreamIsCapturing, (void *s, int *status), ) \
	X(cuThreadExchangeStreamCaptureMode, (int *mode), ) \
	X(cuDeviceGetMemPool, (void **pool, int device), ) \
	X(cuDeviceGetDefaultMemPool, (void **pool, int device), ) \
	X(cuMemPoolGetAttribute, (void *pool, int attribute, uint64_t *value), ) \
	X(cuDeviceGetGraphMemAttribute, (int device, int attribute, uint64_t *value), )

// NVIDIA's functions. One that the driver lacks is NULL.
extern struct real {
#define POINTER(name, parameters, body) int (*name) parameters;
	HOOKS(POINTER) QUERIES(POINTER)
#undef POINTER
} real;

// Makes one of the front's own calls, and is true if the driver has it and it succeeds.
#define ASK(name, ...) (real.name && real.name(__VA_ARGS__) == 0)
