// Each way to take memory from CUDA, and to give it back. An allocation that fails leaves nothing behind.
#include "hog.h"

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { PINNED = 1, ON_DEVICE = 1, READ_WRITE = 3, ATTACH_GLOBAL = 1, GLOBAL_CAPTURE = 0 };
// Arrays have elements of four floats.
enum { FLOAT = 0x20, CHANNELS = 4, ELEMENT = 16, ROW = 32768 };

// What release_all must tidy on each device, beside the allocations.
static struct { bool default_pool, graphs; handle pool; } used[MAX_DEVICES];

static struct location here(void) { return (struct location){ON_DEVICE, device}; }
static struct pool_properties pool_here(void) { return (struct pool_properties){.type = PINNED, .location = here()}; }

static int take_plain(handle *out, size_t bytes) { return TRY(cuMemAlloc, out, bytes); }
static int take_managed(handle *out, size_t bytes) { return TRY(cuMemAllocManaged, out, bytes, ATTACH_GLOBAL); }

// A row is a little short of 1 MiB, and the pitch makes up the rest.
static int take_pitch(handle *out, size_t bytes) { return TRY(cuMemAllocPitch, out, &(size_t){0}, MIB - 64, bytes / MIB, 4); }

static int take_array(handle *out, size_t bytes) {
	struct flat_array shape = {ROW, bytes / (ROW * ELEMENT), FLOAT, CHANNELS};
	return TRY(cuArrayCreate, out, &shape);
}

// A card allows a depth of 16,384, so a larger array gets larger planes.
static int take_array3d(handle *out, size_t bytes) {
	size_t side = bytes / MIB <= 16384 ? 256 : 1024;
	struct array shape = {side, side, bytes / (side * side * ELEMENT), FLOAT, CHANNELS, 0};
	return TRY(cuArray3DCreate, out, &shape);
}

// The second of its two levels is a quarter of the first.
static int take_mipmap(handle *out, size_t bytes) {
	size_t pairs_of_rows = bytes * 4 / 5 / (2 * ROW * ELEMENT);
	struct array shape = {ROW, pairs_of_rows ? 2 * pairs_of_rows : 1, 0, FLOAT, CHANNELS, 0};
	return TRY(cuMipmappedArrayCreate, out, &shape, 2);
}

static size_t whole_pages(size_t bytes) { return (bytes + 2 * MIB - 1) / (2 * MIB) * (2 * MIB); }

// As llama.cpp does, it releases the handle at once, so that only the mapping keeps the memory.
static int take_vmm(handle *out, size_t bytes) {
	struct properties properties = {.type = PINNED, .location = here()};
	struct access access = {here(), READ_WRITE};
	handle memory;
	bytes = whole_pages(bytes);
	int result = TRY(cuMemCreate, &memory, bytes, &properties, 0);
	if (result != 0) return result;
	CALL(cuMemAddressReserve, out, bytes, 0, 0, 0);
	CALL(cuMemMap, *out, bytes, 0, memory, 0);
	CALL(cuMemRelease, memory);
	CALL(cuMemSetAccess, *out, bytes, &access, 1);
	return 0;
}

static int take_async(handle *out, size_t bytes) {
	int result = TRY(cuMemAllocAsync, out, bytes, 0);
	used[device].default_pool |= result != NOT_FOUND;
	return result;
}

static int take_pool(handle *out, size_t bytes) {
	struct pool_properties properties = pool_here();
	int result = used[device].pool ? 0 : TRY(cuMemPoolCreate, &used[device].pool, &properties);
	return result != 0 ? result : TRY(cuMemAllocFromPoolAsync, out, bytes, used[device].pool, 0);
}

// Launches the graph if it was built, and destroys it. What the launch allocated outlives the graph.
static int launch_once(handle graph, int built) {
	handle exec;
	used[device].graphs = true;
	int result = built != 0 ? built : TRY(cuGraphInstantiateWithFlags, &exec, graph, 0);
	if (result == 0) {
		result = TRY(cuGraphLaunch, exec, 0);
		if (result == 0) result = TRY(cuStreamSynchronize, 0);
		CALL(cuGraphExecDestroy, exec);
	}
	CALL(cuGraphDestroy, graph);
	return result;
}

static int take_graph(handle *out, size_t bytes) {
	struct allocation_node parameters = {.pool = pool_here(), .size = bytes};
	handle graph, node;
	if (!find(cuGraphAddMemAllocNode_number)) return NOT_FOUND;
	CALL(cuGraphCreate, &graph, 0);
	int built = TRY(cuGraphAddMemAllocNode, &node, graph, NULL, 0, &parameters);
	*out = parameters.address;
	return launch_once(graph, built);
}

static int take_captured(handle *out, size_t bytes) {
	handle stream, graph;
	if (!find(cuGraphAddMemAllocNode_number)) return NOT_FOUND;
	CALL(cuStreamCreate, &stream, 0);
	CALL(cuStreamBeginCapture, stream, GLOBAL_CAPTURE);
	int built = TRY(cuMemAllocAsync, out, bytes, stream);
	int ended = TRY(cuStreamEndCapture, stream, &graph);
	CALL(cuStreamDestroy, stream);
	if (ended == 0) return launch_once(graph, built);
	return built != 0 ? built : ended;
}

struct allocation { const struct kind *kind; int device; handle name; size_t bytes; };

static void free_block(const struct allocation *a) { CALL(cuMemFree, a->name); }
static void free_array(const struct allocation *a) { CALL(cuArrayDestroy, a->name); }
static void free_mipmap(const struct allocation *a) { CALL(cuMipmappedArrayDestroy, a->name); }
static void free_async(const struct allocation *a) { CALL(cuMemFreeAsync, a->name, 0); }

static void free_vmm(const struct allocation *a) {
	CALL(cuMemUnmap, a->name, whole_pages(a->bytes));
	CALL(cuMemAddressFree, a->name, whole_pages(a->bytes));
}

static const struct kind {
	const char *name;
	int (*take)(handle *out, size_t bytes);
	void (*give_back)(const struct allocation *allocation);
	bool ends_with_context;
} kinds[] = {
	{"plain", take_plain, free_block, true},
	{"pitch", take_pitch, free_block, true},
	{"managed", take_managed, free_block, true},
	{"array", take_array, free_array, true},
	{"array3d", take_array3d, free_array, true},
	{"mipmap", take_mipmap, free_mipmap, true},
	{"vmm", take_vmm, free_vmm, false},
	{"async", take_async, free_async, false},
	{"pool", take_pool, free_async, false},
	{"graph", take_graph, free_async, false},
	{"captured", take_captured, free_async, false},
};

const struct kind *kind_named(const char *name) {
	for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
		if (strcmp(name, kinds[i].name) == 0) return &kinds[i];
	errx(2, "unknown kind of allocation \"%s\"", name);
}

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocation *allocations;
static size_t count;

int allocate(const struct kind *kind, int64_t size) {
	struct allocation made = {kind, device, 0, size * MIB};
	int result = try_start();
	if (result == 0) result = kind->take(&made.name, made.bytes);
	if (result != 0) return result;
	pthread_mutex_lock(&list_lock);
	allocations = realloc(allocations, (count + 1) * sizeof made);
	if (!allocations) err(1, "listing an allocation");
	allocations[count++] = made;
	pthread_mutex_unlock(&list_lock);
	return 0;
}

static void trim(void) {
	handle pool;
	if (!used[device].default_pool && !used[device].graphs && !used[device].pool) return;
	start_cuda();
	CALL(cuCtxSynchronize);
	if (used[device].default_pool) {
		CALL(cuDeviceGetMemPool, &pool, device);
		CALL(cuMemPoolTrimTo, pool, 0);
	}
	if (used[device].pool) CALL(cuMemPoolDestroy, used[device].pool);
	if (used[device].graphs) CALL(cuDeviceGraphMemTrim, device);
}

void release_all(void) {
	int current = device;
	while (count > 0) {
		const struct allocation *last = &allocations[--count];
		device = last->device;
		start_cuda();
		last->kind->give_back(last);
	}
	for (device = 0; device < MAX_DEVICES; device++) trim();
	device = current;
	forget_allocations(false);
}

void forget_allocations(bool only_of_context) {
	size_t kept = 0;
	for (size_t i = 0; only_of_context && i < count; i++)
		if (allocations[i].device != device || !allocations[i].kind->ends_with_context) allocations[kept++] = allocations[i];
	count = kept;
	if (!only_of_context) memset(used, 0, sizeof used);
}
