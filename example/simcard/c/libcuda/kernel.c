// Copies, and just enough of kernels for cudahog's: a kernel stores the number that its first mov.u32 names, at the
// address in its first argument. One that has a branch is a loop, and takes as many nanoseconds as its second argument says.
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static bool has_contents(const struct object *object) {
	return object->kind == BLOCK || object->kind == POOL_BLOCK || object->kind == RESERVATION ||
		(object->kind == GRAPH_BLOCK && object->graph_block.live);
}

// Finds the host memory that stands for a range on the card.
static result contents_at(handle address, size_t size, char **out) {
	struct object *context, *object = object_around(address);
	TRY(current(&context));
	if (!object || !has_contents(object) || size > object->size || address - object->address > object->size - size) return INVALID_VALUE;
	if (!object->contents) {
		char *mapped = mmap(NULL, object->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
		if (mapped == MAP_FAILED) return OUT_OF_MEMORY;
		object->contents = mapped;
	}
	*out = object->contents + (address - object->address);
	return SUCCESS;
}

API result cuMemcpyHtoD_v2(handle to, const void *from, size_t size) {
	ENTER;
	char *contents;
	TRY(contents_at(to, size, &contents));
	memcpy(contents, from, size);
	return SUCCESS;
}

API result cuMemcpyDtoH_v2(void *to, handle from, size_t size) {
	ENTER;
	struct object *context;
	char *contents;
	TRY(current(&context));
	work_await(context->device);
	TRY(contents_at(from, size, &contents));
	memcpy(to, contents, size);
	return SUCCESS;
}

API result cuMemsetD32Async(handle to, uint32_t value, size_t count, handle stream) {
	ENTER;
	struct queue queue;
	char *contents;
	TRY(queue_of(stream, &queue));
	if (count > LARGEST) return INVALID_VALUE;
	if (queue.graph) return SUCCESS;
	TRY(contents_at(to, count * sizeof value, &contents));
	for (size_t i = 0; i < count; i++) memcpy(contents + i * sizeof value, &value, sizeof value);
	return SUCCESS;
}

API result cuStreamWriteValue32_v2(handle stream, handle to, uint32_t value, unsigned flags IGNORED) { return cuMemsetD32Async(to, value, 1, stream); }

API result cuModuleLoadData(handle *out, const char *text) {
	ENTER;
	struct object *context;
	TRY(current(&context));
	if (!text) return INVALID_VALUE;
	char *copy = strdup(text);
	struct object *module = copy ? object_new(MODULE, 0) : NULL;
	if (!module) {
		free(copy);
		return OUT_OF_MEMORY;
	}
	module->code.text = copy;
	*out = module->address;
	return SUCCESS;
}

API result cuModuleGetFunction(handle *out, handle name, const char *entry) {
	ENTER;
	struct object *module = object_at(name, MODULE);
	if (!module) return INVALID_HANDLE;
	const char *text = strstr(module->code.text, entry), *move = text ? strstr(text, "mov.u32") : NULL;
	unsigned number;
	if (!text) return NOT_FOUND;
	if (!move || sscanf(move, "%*s %*s %u", &number) != 1) return NOT_SUPPORTED;
	struct object *function = object_new(FUNCTION, 0);
	if (!function) return OUT_OF_MEMORY;
	function->code.stores = number;
	function->code.loops = strstr(text, " bra ");
	*out = function->address;
	return SUCCESS;
}

#define LAUNCH_PARAMETERS handle name, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
	unsigned block_z, unsigned shared IGNORED, handle stream, handle **arguments, void **extra

// A kernel that is captured gives its graph only its time.
API result cuLaunchKernel(LAUNCH_PARAMETERS) {
	ENTER;
	struct queue queue;
	TRY(queue_of(stream, &queue));
	struct object *function = object_at(name, FUNCTION);
	if (!function) return INVALID_HANDLE;
	if (!grid_x || !grid_y || !grid_z || !block_x || !block_y || !block_z || !arguments || extra) return INVALID_VALUE;
	int64_t time = function->code.loops ? *arguments[1] : 0;
	if (queue.graph) {
		queue.graph->graph.time += time;
		return SUCCESS;
	}
	char *contents;
	TRY(contents_at(*arguments[0], sizeof function->code.stores, &contents));
	memcpy(contents, &function->code.stores, sizeof function->code.stores);
	return work_add(queue.context->device, time);
}

API result cuLaunchKernel_ptsz(LAUNCH_PARAMETERS) {
	return cuLaunchKernel(name, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, per_thread(stream), arguments, extra);
}

struct launch_config { unsigned grid[3], block[3], shared; handle stream; };

API result cuLaunchKernelEx(const struct launch_config *c, handle name, handle **arguments, void **extra) {
	if (!c) return INVALID_VALUE;
	return cuLaunchKernel(name, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared, c->stream, arguments, extra);
}

API result cuLaunchKernelEx_ptsz(const struct launch_config *c, handle name, handle **arguments, void **extra) {
	if (!c) return INVALID_VALUE;
	struct launch_config own = *c;
	own.stream = per_thread(c->stream);
	return cuLaunchKernelEx(&own, name, arguments, extra);
}
