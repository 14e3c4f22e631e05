// The memory that belongs to a context: plain, pitched and managed blocks, and arrays.
#include "model.h"

static bool is_small(size_t size) { return size <= PAGE / 2; }

// Small blocks share pages. A page goes back only once half of the page before it is free too, or
// every small block is. Otherwise one block could take and return a page again and again.
static result resize_small(struct object *context, enum place place, size_t bytes) {
	size_t before = context->ctx.small[place].pages, pages = before;
	if (bytes > pages || bytes == 0) pages = round_up(bytes, PAGE);
	else if (round_up(bytes + PAGE / 2, PAGE) < pages) pages = round_up(bytes + PAGE / 2, PAGE);
	TRY(resize(context->device, place, before, pages));
	context->ctx.small[place].bytes = bytes;
	context->ctx.small[place].pages = pages;
	return SUCCESS;
}

static result allocate(enum kind kind, enum place place, size_t size, handle *out) {
	ENTER;
	struct object *context;
	TRY(current(&context));
	TRY(unsafe_call());
	if (!out) return INVALID_VALUE;
	struct object *block = size <= LARGEST ? object_new(kind, round_up(size, ALIGNMENT)) : NULL;
	if (!block) return OUT_OF_MEMORY;
	result taking = is_small(size) ? resize_small(context, place, context->ctx.small[place].bytes + block->size)
	                               : resize(context->device, place, 0, round_up(size, PAGE));
	if (taking != SUCCESS) {
		object_delete(block);
		return taking;
	}
	block->context = context;
	block->place = place;
	*out = block->address;
	return SUCCESS;
}

void block_free(struct object *block) {
	struct object *context = block->context;
	if (is_small(block->size)) resize_small(context, block->place, context->ctx.small[block->place].bytes - block->size);
	else resize(context->device, block->place, round_up(block->size, PAGE), 0);
	object_delete(block);
}

// A product that is too large for any card is SIZE_MAX.
static size_t times(size_t a, size_t b) { return b != 0 && a > LARGEST / b ? SIZE_MAX : a * b; }

API result cuMemAlloc_v2(handle *out, size_t size) { return size ? allocate(BLOCK, ON_CARD, size, out) : INVALID_VALUE; }

API result cuMemAllocManaged(handle *out, size_t size, unsigned flags) {
	enum { ATTACH_GLOBAL = 1, ATTACH_HOST = 2 };
	return size && (flags == ATTACH_GLOBAL || flags == ATTACH_HOST) ? allocate(BLOCK, MANAGED, size, out) : INVALID_VALUE;
}

API result cuMemAllocPitch_v2(handle *out, size_t *pitch, size_t width, size_t height, unsigned element) {
	if (!pitch || !width || width > LARGEST || !height || (element != 4 && element != 8 && element != 16)) return INVALID_VALUE;
	TRY(allocate(BLOCK, ON_CARD, times(round_up(width, ALIGNMENT), height), out));
	*pitch = round_up(width, ALIGNMENT);
	return SUCCESS;
}

API result cuMemFree_v2(handle address) {
	ENTER;
	if (!address) return SUCCESS;
	TRY(unsafe_call());
	struct object *block = object_around(address);
	if (!block || block->address != address) return INVALID_VALUE;
	switch (block->kind) {
	case BLOCK: block_free(block); return SUCCESS;
	case POOL_BLOCK: pool_free(block, false); return SUCCESS;
	case GRAPH_BLOCK: return graph_block_free(block);
	default: return INVALID_VALUE;
	}
}

struct flat_array { size_t width, height; int format; unsigned channels; };
struct array { size_t width, height, depth; int format; unsigned channels, flags; };

enum { LAYERED = 0x01, CUBEMAP = 0x04, SPARSE = 0x40, DEFERRED_MAPPING = 0x80 };

// Only the formats of plain integers and floats are modelled.
static size_t channel_bytes(int format) {
	switch (format) {
	case 0x01: case 0x08: return 1;
	case 0x02: case 0x09: case 0x10: return 2;
	case 0x03: case 0x0a: case 0x20: return 4;
	default: return 0;
	}
}

static size_t extent(size_t full, unsigned level) { return full >> level ? full >> level : 1; }

static result create_array(enum kind kind, handle *out, const struct array *array, unsigned levels) {
	if (!array || !array->width || (array->channels != 1 && array->channels != 2 && array->channels != 4)) return INVALID_VALUE;
	size_t element = channel_bytes(array->format) * array->channels, size = 0;
	if (!element) return NOT_SUPPORTED;
	if (array->flags & (SPARSE | DEFERRED_MAPPING)) return allocate(kind, ON_CARD, 0, out);
	bool layers = array->flags & (LAYERED | CUBEMAP);
	size_t longest = array->width | array->height | (layers ? 0 : array->depth);
	for (unsigned level = 0; level < levels && level < 64 && longest >> level; level++) {
		size_t plane = times(times(extent(array->width, level), element), extent(array->height, level));
		size_t bytes = times(plane, extent(array->depth, layers ? 0 : level));
		if (bytes > LARGEST) return OUT_OF_MEMORY;
		size += bytes;
	}
	return allocate(kind, ON_CARD, size, out);
}

API result cuArrayCreate_v2(handle *out, const struct flat_array *flat) {
	if (!flat) return INVALID_VALUE;
	return create_array(ARRAY, out, &(struct array){flat->width, flat->height, 0, flat->format, flat->channels, 0}, 1);
}

API result cuArray3DCreate_v2(handle *out, const struct array *array) { return create_array(ARRAY, out, array, 1); }

API result cuMipmappedArrayCreate(handle *out, const struct array *array, unsigned levels) {
	return create_array(MIPMAP, out, array, levels ? levels : 1);
}

static result destroy_array(enum kind kind, handle name) {
	ENTER;
	struct object *array = object_at(name, kind);
	if (!array) return INVALID_HANDLE;
	block_free(array);
	return SUCCESS;
}

API result cuArrayDestroy(handle name) { return destroy_array(ARRAY, name); }
API result cuMipmappedArrayDestroy(handle name) { return destroy_array(MIPMAP, name); }
