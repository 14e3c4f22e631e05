// Memory pools. What counts is what a pool has reserved, which only CUDA can say, and only after a call.
#include <stdlib.h>

#include "process.h"

enum { POOL_STEP = 32 << 20 };

struct pool {
	struct pool *next;
	void *handle; // NULL once destroyed; its memory lasts until its last block is freed
	int card;
	enum kind kind;
	int64_t counted, blocks;
};

// These need the lock.

static struct pool *find_pool(void *handle) {
	struct pool *p = process->pools;
	while (p && p->handle != handle) p = p->next;
	return p;
}

static struct pool *add_pool(void *handle, int card, enum kind kind) {
	struct pool *p = malloc(sizeof *p);
	if (!p) return NULL;
	*p = (struct pool){process->pools, handle, card, kind, 0, 0};
	__atomic_store_n(&process->pools, p, __ATOMIC_RELEASE);
	return p;
}

static void drop_if_gone(struct pool *p) {
	if (p->handle || p->blocks > 0) return;
	tally_add(p->card, p->kind, -p->counted);
	struct pool **link = &process->pools;
	while (*link != p) link = &(*link)->next;
	__atomic_store_n(link, p->next, __ATOMIC_RELEASE);
	free(p);
}

void pooled_freed(struct pool *p) {
	p->blocks--;
	drop_if_gone(p);
}

static int64_t attribute_of(const struct pool *p, int attribute, int64_t otherwise) {
	uint64_t value;
	int mode = swap_capture_mode(RELAXED_CAPTURE);
	bool known = p->handle && ASK(cuMemPoolGetAttribute, p->handle, attribute, &value);
	swap_capture_mode(mode);
	return known ? tally_size(value, 1) : otherwise;
}

// Returns how much the pool has grown. The caller counts that.
static int64_t growth_of(struct pool *p) {
	int64_t before = p->counted;
	p->counted = attribute_of(p, POOL_RESERVED, before);
	return p->counted - before;
}

// Growth is left to the thread whose allocation caused it, which has booked it.
static void count_shrinking(struct pool *p) {
	int64_t reserved = p->counted ? attribute_of(p, POOL_RESERVED, p->counted) : 0;
	if (reserved >= p->counted) return;
	tally_add(p->card, p->kind, reserved - p->counted);
	p->counted = reserved;
}

static void trim(struct pool *p) {
	int mode = swap_capture_mode(RELAXED_CAPTURE);
	if (p->handle && p->counted) (void)ASK(cuMemPoolTrimTo, p->handle, 0);
	swap_capture_mode(mode);
	count_shrinking(p);
}

// A pool that the front did not see made is a device's default pool, or else is not counted.
static struct pool *adopt_pool(void *handle) {
	int devices = 0;
	(void)ASK(cuDeviceGetCount, &devices);
	for (int device = 0; device < devices; device++) {
		void *own;
		if (ASK(cuDeviceGetDefaultMemPool, &own, device) && own == handle) return add_pool(handle, card_of(device), PLAIN);
	}
	return NULL;
}

// These take the lock.

// A managed pool need name no card, and its memory then goes to the one that uses it.
int pool_named(int result, void **handle, const struct location *where, int type) {
	if (result != SUCCESS || !where) return result;
	int card = type == MANAGED_TYPE && where->type == NOWHERE ? card_of(current_device()) : card_at(&(struct properties){.location = *where});
	lock();
	if (!find_pool(*handle)) add_pool(*handle, card, type == MANAGED_TYPE ? MANAGED : PLAIN);
	unlock();
	return result;
}

int pool_created(int result, void **handle, const struct properties *p) { return p ? pool_named(result, handle, &p->location, p->type) : result; }

int destroy_pool(void *handle) {
	lock();
	int result = real.cuMemPoolDestroy(handle);
	struct pool *p = result == SUCCESS && handle ? find_pool(handle) : NULL;
	if (p) {
		p->handle = NULL;
		drop_if_gone(p);
	}
	unlock();
	return result;
}

// A pool gives memory back at a synchronize.
int pools_may_have_shrunk(int result) {
	if (!__atomic_load_n(&process->pools, __ATOMIC_ACQUIRE)) return result;
	lock();
	for (struct pool *p = process->pools; p; p = p->next) count_shrinking(p);
	unlock();
	return result;
}

// The claim's own pool is spared, as the claim counts on reusing what is idle there.
void reclaim(const struct claim *claim) {
	lock();
	for (struct pool *p = process->pools; p; p = p->next)
		if (p->card == claim->card && p != claim->pool) trim(p);
	unlock();
	trim_graphs(claim->card);
}

// A stream can be another device's than the current one.
static int device_of(void *stream) {
	void *context, *current;
	if (!ASK(cuStreamGetCtx, stream, &context) || (ASK(cuCtxGetCurrent, &current) && current == context) || !ASK(cuCtxPushCurrent_v2, context))
		return current_device();
	int device = current_device();
	(void)ASK(cuCtxPopCurrent_v2, &context);
	return device;
}

struct pooled plan_pooled(size_t bytes, void *handle, void *stream) {
	struct pooled plan = {.claim = {.card = NO_CARD}};
	int capturing = 0;
	(void)ASK(cuStreamIsCapturing, stream, &capturing);
	int mode = swap_capture_mode(RELAXED_CAPTURE), device = handle ? NO_DEVICE : device_of(stream);
	if (card_of(device) != NO_CARD && !ASK(cuDeviceGetMemPool, &handle, device)) handle = NULL;
	lock();
	struct pool *p = handle ? find_pool(handle) ?: adopt_pool(handle) : NULL;
	int card = p ? p->card : NO_CARD;
	if (card != NO_CARD && !capturing) p->blocks++;
	unlock();
	swap_capture_mode(mode);
	// Under capture the call only adds a node to a graph.
	if (capturing) plan.refused = !admit_graph_memory(card, bytes);
	if (capturing || card == NO_CARD) return plan;

	plan.pool = p;
	// The pool reuses what is idle, so book the least by which it must grow.
	lock();
	int64_t idle = p->counted - attribute_of(p, POOL_USED, p->counted), lacking = tally_size(bytes, 1) - (idle > 0 ? idle : 0);
	unlock();
	plan.claim = (struct claim){.card = card, .kind = p->kind, .amount = lacking > 0 ? tally_size(lacking, POOL_STEP) : 0, .reclaim = reclaim, .pool = p};
	return plan;
}

int pooled_made(int result, address *at, void *stream, struct pooled *plan) {
	struct pool *p = plan->pool;
	if (!p) return result;
	if (result == SUCCESS) {
		lock();
		int64_t grown = growth_of(p);
		unlock();
		if (tally_correct(&plan->claim, grown)) {
			keep_block(&process->blocks, *at, &(struct block){{.card = p->card, .kind = (enum kind)POOLED}, p});
			return result;
		}
		(void)ASK(cuMemFreeAsync, *at, stream);
	}
	lock();
	if (result == SUCCESS) trim(p);
	pooled_freed(p);
	unlock();
	return result ?: OUT_OF_MEMORY;
}
