// A program that uses CUDA as a task would, and prints what went wrong.
//
//   probe count        prints how many cards CUDA finds
//   probe allocate     takes a context and a little memory on the first
//   probe limit SHARE  checks that the limiter holds it to a share of that many MiB, with no allowance
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

// CARD_IS_FULL is an exit code too: such a try shows nothing.
enum { MIB = 1 << 20, OUT_OF_MEMORY = 2, CARD_IS_FULL = 3 };

#define FAIL(...) (printf(__VA_ARGS__), exit(1))

static void *cuda;

static void *load(const char *name) {
	void *library = dlopen(name, RTLD_NOW);
	if (!library) FAIL("%s", dlerror());
	return library;
}

static void *find(void *library, const char *name) {
	void *function = dlsym(library, name);
	if (!function) FAIL("%s", dlerror());
	return function;
}

// These calls take only integers and pointers.
typedef int (*call)(uint64_t, uint64_t, uint64_t, uint64_t);
#define PAD(a, b, c, d, ...) (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), (uint64_t)(d)
#define TRY(library, name, ...) ((call)find(library, name))(PAD(__VA_ARGS__, 0, 0, 0, 0))
#define CALL(name, ...) check(name, TRY(cuda, name, __VA_ARGS__))

static void check(const char *name, int result) {
	const char *text;
	if (result == 0) return;
	printf("libcuda.so.1 loads, but %s answers error %d (%s)", name, result, TRY(cuda, "cuGetErrorName", result, &text) == 0 ? text : "unknown");
	exit(result == OUT_OF_MEMORY ? CARD_IS_FULL : 1);
}

static int device;

static int take_plain(uint64_t *out, size_t bytes) { return TRY(cuda, "cuMemAlloc_v2", out, bytes); }
static void free_plain(uint64_t at) { CALL("cuMemFree_v2", at); }

static int take_virtual(uint64_t *out, size_t bytes) {
	struct { struct properties start; char rest[16]; } properties = {.start = {.type = 1, .location = {ON_DEVICE, device}}};
	return TRY(cuda, "cuMemCreate", out, bytes, &properties, 0);
}
static void free_virtual(uint64_t handle) { CALL("cuMemRelease", handle); }

static int take_pooled(uint64_t *out, size_t bytes) { return TRY(cuda, "cuMemAllocAsync", out, bytes, NULL); }
static void free_pooled(uint64_t at) {
	CALL("cuMemFreeAsync", at, NULL);
	CALL("cuStreamSynchronize", NULL);
}

static const struct kind {
	const char *symbol, *name;
	int (*take)(uint64_t *, size_t);
	void (*give_back)(uint64_t);
} kinds[] = {
	{"cuMemAlloc_v2", "cuMemAlloc", take_plain, free_plain},
	{"cuMemCreate", "cuMemCreate", take_virtual, free_virtual},
	{"cuMemAllocAsync", "cuMemAllocAsync", take_pooled, free_pooled},
};

static void expect_free(size_t wanted, size_t share, const char *when) {
	size_t left, total;
	CALL("cuMemGetInfo_v2", &left, &total);
	if (left != wanted || total != share) FAIL("%s, CUDA shows %zu MiB free of %zu, and not %zu of %zu", when, left / MIB, total / MIB, wanted / MIB, share / MIB);
}

static void try_kind(const struct kind *k, size_t share) {
	enum { CUDA_11_3 = 11030 };
	void *exported = dlsym(cuda, k->symbol), *answer = exported;
	if (!exported) return;
	// CUDA's runtime finds its calls this way.
	int (*look_up)(const char *, void **, int, uint64_t) = dlsym(cuda, "cuGetProcAddress");
	if (look_up) check("cuGetProcAddress", look_up(k->name, &answer, CUDA_11_3, 0));
	if (answer != exported) FAIL("cuGetProcAddress gives a %s that goes round the limiter", k->name);

	uint64_t first, second;
	int result = k->take(&first, 32 * MIB);
	// Some cards have no virtual memory or no pools.
	if (result != 0 && result != OUT_OF_MEMORY && k != kinds) return;
	check(k->symbol, result);
	if ((result = k->take(&second, share)) != OUT_OF_MEMORY) FAIL("%s answers %d past the share, and not out of memory", k->symbol, result);
	k->give_back(first);
	// What a pool keeps is for CUDA to decide.
	if (k->take != take_pooled) expect_free(share, share, k->symbol);
}

static void try_nvml(size_t share) {
	void *nvml = load("libnvidia-ml.so.1"), *card;
	struct { uint64_t total, free, used; } memory = {0};
	const char *uuid = getenv("GPUSHARE_CARDS");
	int result = TRY(nvml, "nvmlInit_v2", 0) ?: TRY(nvml, "nvmlDeviceGetHandleByUUID", uuid, &card) ?: TRY(nvml, "nvmlDeviceGetMemoryInfo", card, &memory);
	if (result != 0 || memory.total != share) FAIL("NVML answers %d with a total of %zu MiB, and not the share of %zu", result, (size_t)memory.total / MIB, share / MIB);
}

// The memory of a context that is left to the process's end would linger in the share.
static void release_context(void) {
	call release = dlsym(cuda, "cuDevicePrimaryCtxRelease_v2") ?: dlsym(cuda, "cuDevicePrimaryCtxRelease");
	if (release) release(device, 0, 0, 0);
}

int main(int count, char **args) {
	if (count < 2) FAIL("usage: probe count | allocate | limit SHARE");
	cuda = load("libcuda.so.1");
	int cards;
	CALL("cuInit", 0);
	CALL("cuDeviceGetCount", &cards);
	if (strcmp(args[1], "count") == 0) return printf("%d", cards) < 0;

	void *context;
	CALL("cuDeviceGet", &device, 0);
	CALL("cuDevicePrimaryCtxRetain", &context, device);
	atexit(release_context);
	CALL("cuCtxSetCurrent", context);
	if (count == 2) {
		uint64_t at;
		check("cuMemAlloc_v2", take_plain(&at, MIB));
		return 0;
	}
	size_t share = strtoull(args[2], NULL, 10) * MIB;
	expect_free(share, share, "at the start");
	for (const struct kind *k = kinds; k < kinds + sizeof kinds / sizeof *kinds; k++) try_kind(k, share);
	try_nvml(share);
	return 0;
}
