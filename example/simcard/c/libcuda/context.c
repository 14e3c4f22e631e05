// Contexts, and each thread's stack of them.
#include "model.h"

#include <string.h>

enum { DEFAULT_STACK = 1024, LARGEST_STACK = 512 * 1024 };

static handle top(void) { return thread.depth > 0 ? thread.contexts[thread.depth - 1] : 0; }

// Handle 0 stands for the current context.
static result usable(handle name, struct object **context) {
	if (!name) name = top();
	if (!name) return INVALID_CONTEXT;
	*context = object_at(name, CONTEXT);
	if (!*context || !(*context)->ctx.active) return CONTEXT_IS_DESTROYED;
	return card_of((*context)->device)->faults & LOST ? LAUNCH_FAILED : SUCCESS;
}

result current(struct object **context) { return usable(0, context); }

// The preset's cost includes the default stack, for every thread that the card can run at once.
static size_t cost(int device, size_t stack) {
	size_t extra = stack > DEFAULT_STACK ? (stack - DEFAULT_STACK) * resident_threads(device) : 0;
	return card_of(device)->context * MIB + round_up(extra, PAGE);
}

static result activate(struct object *context) {
	if (context->ctx.active) return SUCCESS;
	TRY(resize(context->device, ON_CARD, 0, cost(context->device, DEFAULT_STACK)));
	memset(context->ctx.limits, 0, sizeof context->ctx.limits);
	context->ctx.limits[STACK_LIMIT] = DEFAULT_STACK;
	context->ctx.active = true;
	return SUCCESS;
}

// Virtual memory, pools and graphs' memory belong to the device, and stay.
static void deactivate(struct object *context) {
	if (!context->ctx.active) return;
	for (enum kind kind = BLOCK; kind <= MIPMAP; kind++)
		EACH(kind, block) if (block->context == context) block_free(block);
	EACH(STREAM, stream) if (stream->context == context) stream_delete(stream);
	resize(context->device, ON_CARD, cost(context->device, context->ctx.limits[STACK_LIMIT]), 0);
	context->ctx.active = false;
}

static result primary_of(int device, struct object **context) {
	TRY(check_device(device));
	struct object **primary = &process.devices[device].primary;
	if (!*primary) *primary = object_new(CONTEXT, 0);
	if (!*primary) return OUT_OF_MEMORY;
	*context = *primary;
	(*context)->device = device;
	(*context)->ctx.primary = true;
	return SUCCESS;
}

API result cuDevicePrimaryCtxRetain(handle *out, int device) {
	ENTER;
	struct object *context;
	TRY(primary_of(device, &context));
	TRY(activate(context));
	context->ctx.retained++;
	*out = context->address;
	return SUCCESS;
}

API result cuDevicePrimaryCtxRelease_v2(int device) {
	ENTER;
	struct object *context;
	TRY(primary_of(device, &context));
	if (context->ctx.retained == 0) return INVALID_CONTEXT;
	if (--context->ctx.retained == 0) deactivate(context);
	return SUCCESS;
}

API result cuDevicePrimaryCtxReset_v2(int device) {
	ENTER;
	struct object *context;
	TRY(primary_of(device, &context));
	deactivate(context);
	return SUCCESS;
}

API result cuDevicePrimaryCtxRelease(int device) { return cuDevicePrimaryCtxRelease_v2(device); }
API result cuDevicePrimaryCtxReset(int device) { return cuDevicePrimaryCtxReset_v2(device); }

API result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
	ENTER;
	struct object *context;
	TRY(primary_of(device, &context));
	if (flags) *flags = 0;
	if (active) *active = context->ctx.active;
	return SUCCESS;
}

static result create(handle *out, int device) {
	ENTER;
	TRY(check_device(device));
	struct object *context = thread.depth < STACK_DEPTH ? object_new(CONTEXT, 0) : NULL;
	if (!context) return OUT_OF_MEMORY;
	context->device = device;
	result activation = activate(context);
	if (activation != SUCCESS) {
		object_delete(context);
		return activation;
	}
	*out = thread.contexts[thread.depth++] = context->address;
	return SUCCESS;
}

API result cuCtxCreate(handle *out, unsigned flags IGNORED, int device) { return create(out, device); }
API result cuCtxCreate_v2(handle *out, unsigned flags IGNORED, int device) { return create(out, device); }
API result cuCtxCreate_v3(handle *out, void *affinities IGNORED, int count IGNORED, unsigned flags IGNORED, int device) { return create(out, device); }
API result cuCtxCreate_v4(handle *out, void *parameters IGNORED, unsigned flags IGNORED, int device) { return create(out, device); }

API result cuCtxDestroy_v2(handle name) {
	ENTER;
	struct object *context = object_at(name, CONTEXT);
	if (!context || context->ctx.primary) return INVALID_CONTEXT;
	deactivate(context);
	object_delete(context);
	if (top() == name) thread.depth--;
	return SUCCESS;
}

API result cuCtxDestroy(handle name) { return cuCtxDestroy_v2(name); }
API result cuCtxDetach(handle name) { return cuCtxDestroy_v2(name); }

API result cuCtxGetCurrent(handle *out) {
	ENTER;
	*out = top();
	return SUCCESS;
}

API result cuCtxSetCurrent(handle name) {
	ENTER;
	if (name && !object_at(name, CONTEXT)) return INVALID_CONTEXT;
	if (thread.depth > 0) thread.depth--;
	if (name) thread.contexts[thread.depth++] = name;
	return SUCCESS;
}

API result cuCtxPushCurrent_v2(handle name) {
	ENTER;
	if (!object_at(name, CONTEXT)) return INVALID_CONTEXT;
	if (thread.depth == STACK_DEPTH) return OUT_OF_MEMORY;
	thread.contexts[thread.depth++] = name;
	return SUCCESS;
}

API result cuCtxPopCurrent_v2(handle *out) {
	ENTER;
	if (thread.depth == 0) return INVALID_CONTEXT;
	if (out) *out = top();
	thread.depth--;
	return SUCCESS;
}

API result cuCtxPushCurrent(handle name) { return cuCtxPushCurrent_v2(name); }
API result cuCtxPopCurrent(handle *out) { return cuCtxPopCurrent_v2(out); }

API result cuCtxGetDevice_v2(int *device, handle name) {
	ENTER;
	struct object *context;
	TRY(usable(name, &context));
	*device = context->device;
	return SUCCESS;
}

API result cuCtxSynchronize_v2(handle name) {
	ENTER;
	struct object *context;
	TRY(usable(name, &context));
	return synchronize(context);
}

API result cuCtxGetDevice(int *device) { return cuCtxGetDevice_v2(device, 0); }
API result cuCtxSynchronize(void) { return cuCtxSynchronize_v2(0); }

API result cuCtxSetLimit(unsigned limit, size_t value) {
	ENTER;
	struct object *context;
	TRY(current(&context));
	if (limit >= LIMITS) return UNSUPPORTED_LIMIT;
	if (limit == STACK_LIMIT) {
		if (value > LARGEST_STACK) return INVALID_VALUE;
		TRY(resize(context->device, ON_CARD, cost(context->device, context->ctx.limits[limit]), cost(context->device, value)));
	}
	context->ctx.limits[limit] = value;
	return SUCCESS;
}

API result cuCtxGetLimit(size_t *value, unsigned limit) {
	ENTER;
	struct object *context;
	TRY(current(&context));
	if (limit >= LIMITS) return UNSUPPORTED_LIMIT;
	*value = context->ctx.limits[limit];
	return SUCCESS;
}
