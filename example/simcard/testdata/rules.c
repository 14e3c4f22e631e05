// Checks one rule of the simulated libcuda, named by the argument, on a card where a context costs 100 MiB.
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

#define MIB ((size_t)1 << 20)
#define SAME(got, want) do { uint64_t value = (uint64_t)(got); if (value != (uint64_t)(want)) errx(1, "line %d: %s is %lu", __LINE__, #got, value); } while (0)
// Every argument is passed as a word, so the test needs no prototypes.
#define CUDA(name, ...) ((int (*)(word, word, word, word, word))dlsym(RTLD_DEFAULT, #name))(FIVE(__VA_ARGS__, 0, 0, 0, 0, 0))
#define FIVE(a, b, c, d, e, ...) (word)(a), (word)(b), (word)(c), (word)(d), (word)(e)
#define OK(...) SAME(CUDA(__VA_ARGS__), 0)

typedef uint64_t word;

static const int on_card[22] = {1, 0, 1, 0}, on_host[22] = {1, 0, 2, 0};
static word primary;

// In MiB, less the primary context.
static size_t used(void) {
	size_t left, total;
	OK(cuMemGetInfo_v2, &left, &total);
	return (total - left) / MIB - 100;
}

static void pages(void) {
	word small[4], large;
	for (int i = 0; i < 4; i++) OK(cuMemAlloc_v2, &small[i], MIB / 2);
	SAME(used(), 2);
	OK(cuMemAlloc_v2, &large, 2 * MIB + 1);
	SAME(used(), 6);
	for (int i = 0; i < 4; i++) OK(cuMemFree_v2, small[i]);
	SAME(used(), 4);
	SAME(CUDA(cuMemFree_v2, small[0]), 1);
	SAME(CUDA(cuMemAlloc_v2, &large, SIZE_MAX), 2);

	struct { size_t width, height, depth; int format, channels, flags; } sparse = {16384, 16384, 0, 0x20, 4, 0x40};
	OK(cuArray3DCreate_v2, &large, &sparse);
	SAME(used(), 4);
	unsigned total;
	OK(cuMemGetInfo, NULL, &total);
	SAME(total, UINT32_MAX);
}

static void contexts(void) {
	word own, block, current;
	int active;
	OK(cuCtxCreate_v4, &own, NULL, 0, 0);
	OK(cuMemAlloc_v2, &block, 50 * MIB);
	SAME(used(), 150);
	OK(cuCtxDestroy_v2, own);
	OK(cuCtxGetCurrent, &current);
	SAME(current, primary);
	SAME(used(), 0);

	OK(cuDevicePrimaryCtxRetain, &primary, 0);
	for (int left = 1; left >= 0; left--) {
		OK(cuDevicePrimaryCtxRelease_v2, 0);
		OK(cuDevicePrimaryCtxGetState, 0, NULL, &active);
		SAME(active, left);
	}
	SAME(CUDA(cuMemAlloc_v2, &block, 1), 709);
}

static void virtual_memory(void) {
	word range, memory, retained;
	OK(cuMemCreate, &memory, 9000 * MIB, on_host, 0);
	OK(cuMemAddressReserve, &range, 32768 * MIB, 0, 0, 0);
	for (int i = 0; i < 3; i++) {
		OK(cuMemCreate, &memory, 20 * MIB, on_card, 0);
		OK(cuMemMap, range + i * 20 * MIB, 20 * MIB, 0, memory, 0);
		OK(cuMemRelease, memory);
	}
	SAME(used(), 60);
	OK(cuMemRetainAllocationHandle, &retained, range + 25 * MIB);
	SAME(CUDA(cuMemUnmap, range, 30 * MIB), 1);
	OK(cuMemUnmap, range, 60 * MIB);
	SAME(used(), 20);
	OK(cuMemRelease, retained);
	SAME(used(), 0);
}

static void pools(void) {
	word pool, block, threshold = 64 * MIB, reserved;
	OK(cuMemPoolCreate, &pool, on_card);
	OK(cuMemPoolSetAttribute, pool, 4, &threshold);
	for (int i = 0; i < 2; i++) {
		OK(cuMemAllocFromPoolAsync, &block, 100 * MIB, pool, 0);
		OK(cuMemFreeAsync, block, 0);
	}
	OK(cuMemPoolTrimTo, pool, 0);
	SAME(used(), 128);
	OK(cuStreamSynchronize, 0);
	OK(cuMemPoolGetAttribute, pool, 5, &reserved);
	SAME(reserved, threshold);
	OK(cuMemPoolTrimTo, pool, 0);
	SAME(used(), 0);

	OK(cuMemAllocFromPoolAsync, &block, MIB, pool, 0);
	OK(cuMemPoolDestroy, pool);
	SAME(used(), 32);
	OK(cuMemFree_v2, block);
	SAME(used(), 0);
}

static word captured_scratch(size_t size) {
	word block, graph, exec;
	OK(cuStreamBeginCapture_v2_ptsz, 0, 0);
	OK(cuMemAllocAsync_ptsz, &block, size, 0);
	OK(cuMemFreeAsync_ptsz, block, 0);
	OK(cuStreamEndCapture_ptsz, 0, &graph);
	OK(cuGraphInstantiateWithFlags, &exec, graph, 0);
	OK(cuGraphDestroy, graph);
	return exec;
}

static void graphs(void) {
	word first = captured_scratch(64 * MIB), second = captured_scratch(96 * MIB), reserved;
	SAME(used(), 0);
	OK(cuGraphUpload, first, 0);
	SAME(used(), 64);
	for (int i = 0; i < 4; i++) OK(cuGraphLaunch, i % 2 ? first : second, 0);
	OK(cuGraphExecDestroy, first);
	OK(cuGraphExecDestroy, second);
	OK(cuDeviceGetGraphMemAttribute, 0, 2, &reserved);
	SAME(reserved, 96 * MIB);
	SAME(used(), 96);
	OK(cuDeviceGraphMemTrim, 0);
	SAME(used(), 0);
}

static void *allocate_in_mode(void *mode) {
	word block;
	OK(cuCtxSetCurrent, primary);
	OK(cuThreadExchangeStreamCaptureMode, mode);
	return (void *)(word)CUDA(cuMemAlloc_v2, &block, 1);
}

static word in_another_thread(int mode) {
	pthread_t thread;
	void *result;
	SAME(pthread_create(&thread, NULL, allocate_in_mode, &mode), 0);
	SAME(pthread_join(thread, &result), 0);
	return (word)result;
}

static void capture(void) {
	enum { GLOBAL = 0, RELAXED = 2 };
	word stream, graph;
	int status;
	OK(cuStreamCreate, &stream, 0);
	OK(cuStreamBeginCapture_v2, stream, GLOBAL);
	SAME(in_another_thread(RELAXED), 0);
	OK(cuStreamIsCapturing, stream, &status);
	SAME(status, 1);
	SAME(in_another_thread(GLOBAL), 900);
	SAME(CUDA(cuStreamEndCapture, stream, &graph), 901);

	OK(cuStreamBeginCapture_v2, stream, RELAXED);
	SAME(CUDA(cuCtxSynchronize, 0), 900);
	SAME(CUDA(cuStreamEndCapture, stream, &graph), 901);
}

static void *looked_up(const char *name, int version, int flags) {
	void *function;
	OK(cuGetProcAddress_v2, name, &function, version, flags, NULL);
	return function;
}

static void lookup(void) {
	SAME(looked_up("cuCtxCreate", 12000, 0), dlsym(RTLD_DEFAULT, "cuCtxCreate_v3"));
	SAME(looked_up("cuCtxCreate", 13000, 2), dlsym(RTLD_DEFAULT, "cuCtxCreate_v4"));
	SAME(looked_up("cuGraphLaunch", 12000, 2), dlsym(RTLD_DEFAULT, "cuGraphLaunch_ptsz"));
	SAME(looked_up("cuGetProcAddress", 11030, 0), dlsym(RTLD_DEFAULT, "cuGetProcAddress"));
	SAME(looked_up("cuMemAllocAsync", 11000, 0), NULL);
}

static void private_lookup(void) {
	int (*allocate)(word *, size_t) = looked_up("cuMemAlloc", 12000, 0);
	SAME(allocate == dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"), 0);
	SAME(allocate(&(word){0}, 10 * MIB), 0);
	SAME(used(), 10);
}

int main(int count, char **args) {
	if (count != 2 || !dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL)) errx(2, "usage: rules RULE, with libcuda on the path");
	OK(cuInit, 0);
	OK(cuDevicePrimaryCtxRetain, &primary, 0);
	OK(cuCtxSetCurrent, primary);
#define RULE(name) if (strcmp(args[1], #name) == 0) return name(), 0;
	RULE(pages) RULE(contexts) RULE(virtual_memory) RULE(pools) RULE(graphs) RULE(capture) RULE(lookup) RULE(private_lookup)
	errx(2, "unknown rule %s", args[1]);
}
