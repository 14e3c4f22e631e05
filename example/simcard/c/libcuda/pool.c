// Memory pools and the asynchronous allocations that come from them.
#include "model.h"

static result reserve(struct object *pool, size_t size) {
	TRY(resize(pool->device, pool->place, pool->pool.reserved, size));
	pool->pool.reserved = size;
	return SUCCESS;
}

static void trim(struct object *pool, size_t keep) {
	size_t needed = pool->pool.used + pool->pool.unseen;
	if (keep < needed) keep = needed;
	if (keep < pool->pool.reserved) reserve(pool, round_up(keep, POOL_STEP));
}

void pools_synchronized(void) {
	EACH(POOL, pool) {
		pool->pool.unseen = 0;
		trim(pool, pool->pool.threshold);
	}
}

// A destroyed pool lasts until its last free.
static void delete_if_done(struct object *pool) {
	if (!pool->pool.destroyed || pool->pool.used > 0) return;
	reserve(pool, 0);
	object_delete(pool);
}

void pool_free(struct object *block, bool unseen) {
	struct object *pool = block->from_pool;
	pool->pool.used -= block->size;
	if (unseen) pool->pool.unseen += block->size;
	object_delete(block);
	delete_if_done(pool);
}

static result pool_allocate(struct object *pool, size_t size, handle *out) {
	struct object *block = size <= LARGEST ? object_new(POOL_BLOCK, round_up(size, ALIGNMENT)) : NULL;
	if (!block) return OUT_OF_MEMORY;
	size_t used = pool->pool.used + block->size;
	result taking = SUCCESS;
	if (pool->pool.most && used > pool->pool.most) taking = OUT_OF_MEMORY;
	else if (used > pool->pool.reserved) taking = reserve(pool, round_up(used, POOL_STEP));
	if (taking != SUCCESS) {
		object_delete(block);
		return taking;
	}
	pool->pool.used = used;
	pool->pool.unseen -= pool->pool.unseen < block->size ? pool->pool.unseen : block->size;
	block->from_pool = pool;
	*out = block->address;
	return SUCCESS;
}

static result find_pool(handle name, struct object **pool) {
	*pool = object_at(name, POOL);
	return *pool && !(*pool)->pool.destroyed ? SUCCESS : INVALID_VALUE;
}

static result default_pool(int device, struct object **pool) {
	TRY(check_device(device));
	struct object **made = &process.devices[device].default_pool;
	if (!*made) *made = object_new(POOL, 0);
	if (!*made) return OUT_OF_MEMORY;
	*pool = *made;
	(*pool)->device = device;
	return SUCCESS;
}

static result current_pool(int device, struct object **pool) {
	TRY(default_pool(device, pool));
	if (process.devices[device].current_pool) *pool = process.devices[device].current_pool;
	return SUCCESS;
}

API result cuDeviceGetDefaultMemPool(handle *out, int device) {
	ENTER;
	struct object *pool;
	TRY(default_pool(device, &pool));
	*out = pool->address;
	return SUCCESS;
}

API result cuDeviceGetMemPool(handle *out, int device) {
	ENTER;
	struct object *pool;
	TRY(current_pool(device, &pool));
	*out = pool->address;
	return SUCCESS;
}

API result cuDeviceSetMemPool(int device, handle name) {
	ENTER;
	struct object *pool;
	TRY(check_device(device));
	TRY(find_pool(name, &pool));
	if (pool->place != ON_CARD || pool->device != device) return INVALID_VALUE;
	process.devices[device].current_pool = pool;
	return SUCCESS;
}

API result cuMemPoolCreate(handle *out, const struct pool_properties *properties) {
	ENTER;
	int device;
	enum place place;
	if (!properties) return INVALID_VALUE;
	TRY(locate(&properties->common, &device, &place));
	struct object *pool = object_new(POOL, 0);
	if (!pool) return OUT_OF_MEMORY;
	pool->device = device;
	pool->place = place;
	pool->pool.most = properties->max_size;
	*out = pool->address;
	return SUCCESS;
}

API result cuMemPoolDestroy(handle name) {
	ENTER;
	struct object *pool;
	TRY(find_pool(name, &pool));
	struct device *device = &process.devices[pool->device];
	if (pool == device->default_pool) return INVALID_VALUE;
	if (pool == device->current_pool) device->current_pool = NULL;
	pool->pool.destroyed = true;
	delete_if_done(pool);
	return SUCCESS;
}

API result cuMemPoolTrimTo(handle name, size_t keep) {
	ENTER;
	struct object *pool;
	TRY(find_pool(name, &pool));
	TRY(unsafe_call());
	trim(pool, keep);
	return SUCCESS;
}

enum attribute { RELEASE_THRESHOLD = 4, RESERVED_CURRENT = 5, USED_CURRENT = 7 };

API result cuMemPoolGetAttribute(handle name, enum attribute attribute, uint64_t *value) {
	ENTER;
	struct object *pool;
	TRY(find_pool(name, &pool));
	switch (attribute) {
	case RELEASE_THRESHOLD: *value = pool->pool.threshold; return SUCCESS;
	case RESERVED_CURRENT: *value = pool->pool.reserved; return SUCCESS;
	case USED_CURRENT: *value = pool->pool.used; return SUCCESS;
	default: return NOT_SUPPORTED;
	}
}

API result cuMemPoolSetAttribute(handle name, enum attribute attribute, const uint64_t *value) {
	ENTER;
	struct object *pool;
	TRY(find_pool(name, &pool));
	if (attribute != RELEASE_THRESHOLD) return NOT_SUPPORTED;
	pool->pool.threshold = *value;
	return SUCCESS;
}

// Under capture an allocation becomes a node of the graph, and the pool only says on which device.
static result allocate_on(const struct queue *queue, struct object *pool, size_t size, handle *out) {
	if (!out) return INVALID_VALUE;
	*out = 0;
	if (size == 0) return SUCCESS;
	if (!queue->graph) return pool_allocate(pool, size, out);
	if (queue->stream->capture.invalidated) return STREAM_CAPTURE_INVALIDATED;
	return pool->place == ON_CARD ? graph_allocate(queue->graph, pool->device, size, out) : NOT_SUPPORTED;
}

API result cuMemAllocAsync(handle *out, size_t size, handle stream) {
	ENTER;
	struct queue queue;
	struct object *pool;
	TRY(queue_of(stream, &queue));
	TRY(current_pool(queue.context->device, &pool));
	return allocate_on(&queue, pool, size, out);
}

API result cuMemAllocFromPoolAsync(handle *out, size_t size, handle name, handle stream) {
	ENTER;
	struct queue queue;
	struct object *pool;
	TRY(queue_of(stream, &queue));
	TRY(find_pool(name, &pool));
	return allocate_on(&queue, pool, size, out);
}

API result cuMemFreeAsync(handle address, handle stream) {
	ENTER;
	struct queue queue;
	TRY(queue_of(stream, &queue));
	if (!address) return SUCCESS;
	if (queue.graph) return graph_add_free(queue.graph, address);
	struct object *block = object_around(address);
	if (!block || block->address != address) return INVALID_VALUE;
	switch (block->kind) {
	case BLOCK: block_free(block); return SUCCESS;
	case POOL_BLOCK: pool_free(block, true); return SUCCESS;
	case GRAPH_BLOCK: return graph_block_free(block);
	default: return INVALID_VALUE;
	}
}

API result cuMemAllocAsync_ptsz(handle *out, size_t size, handle stream) { return cuMemAllocAsync(out, size, per_thread(stream)); }
API result cuMemAllocFromPoolAsync_ptsz(handle *out, size_t size, handle pool, handle stream) {
	return cuMemAllocFromPoolAsync(out, size, pool, per_thread(stream));
}
API result cuMemFreeAsync_ptsz(handle address, handle stream) { return cuMemFreeAsync(address, per_thread(stream)); }
