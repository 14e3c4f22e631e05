// Streams and their capture. Only a kernel that loops takes time. All other work ends as soon as it is queued.
#include "model.h"

static result stream_new(struct object *context, struct thread *default_of, handle *out) {
	struct object *stream = object_new(STREAM, 0);
	if (!stream) return OUT_OF_MEMORY;
	stream->context = context;
	stream->default_of = default_of;
	*out = stream->address;
	return SUCCESS;
}

static result own_stream(struct object *context, handle *out) {
	EACH(STREAM, stream) {
		if (stream->context != context || stream->default_of != &thread) continue;
		*out = stream->address;
		return SUCCESS;
	}
	return stream_new(context, &thread, out);
}

result queue_of(handle name, struct queue *out) {
	*out = (struct queue){0};
	if (name <= THREAD_STREAM) TRY(current(&out->context));
	if (name <= LEGACY_STREAM) return SUCCESS;
	if (name == THREAD_STREAM) TRY(own_stream(out->context, &name));
	struct object *stream = object_at(name, STREAM);
	if (!stream) return INVALID_HANDLE;
	*out = (struct queue){stream, stream->context, stream->capture.graph};
	return SUCCESS;
}

static result invalidate(struct object *stream) {
	stream->capture.invalidated = true;
	return STREAM_CAPTURE_UNSUPPORTED;
}

// A thread is bound by its own captures unless they are relaxed, and in global mode by other threads' global captures.
result unsafe_call(void) {
	if (process.captures == 0 || thread.mode == RELAXED) return SUCCESS;
	result verdict = SUCCESS;
	EACH(STREAM, stream) {
		if (!stream->capture.graph || stream->capture.mode == RELAXED) continue;
		if (stream->capture.thread == &thread || (stream->capture.mode == GLOBAL && thread.mode == GLOBAL)) verdict = invalidate(stream);
	}
	return verdict;
}

result synchronize(struct object *context) {
	result verdict = SUCCESS;
	EACH(STREAM, stream) if (stream->context == context && stream->capture.graph) verdict = invalidate(stream);
	TRY(verdict);
	work_await(context->device);
	pools_synchronized();
	return SUCCESS;
}

static struct object *end_capture(struct object *stream) {
	struct object *graph = stream->capture.graph;
	stream->capture.graph = NULL;
	stream->capture.invalidated = false;
	process.captures--;
	return graph;
}

void stream_delete(struct object *stream) {
	if (stream->capture.graph) graph_release(end_capture(stream));
	object_delete(stream);
}

API result cuStreamCreate(handle *out, unsigned flags) {
	ENTER;
	struct object *context;
	TRY(current(&context));
	return flags <= 1 ? stream_new(context, NULL, out) : INVALID_VALUE;
}

API result cuStreamDestroy_v2(handle name) {
	ENTER;
	struct object *stream = object_at(name, STREAM);
	if (!stream) return INVALID_HANDLE;
	stream_delete(stream);
	return SUCCESS;
}

API result cuStreamDestroy(handle name) { return cuStreamDestroy_v2(name); }

API result cuStreamGetCtx_v2(handle name, handle *context, handle *green) {
	ENTER;
	struct queue queue;
	TRY(queue_of(name, &queue));
	if (context) *context = queue.context->address;
	if (green) *green = 0;
	return SUCCESS;
}

API result cuStreamGetCtx(handle name, handle *context) { return cuStreamGetCtx_v2(name, context, NULL); }

API result cuStreamSynchronize(handle name) {
	ENTER;
	struct queue queue;
	TRY(queue_of(name, &queue));
	if (queue.graph) return invalidate(queue.stream);
	TRY(unsafe_call());
	work_await(queue.context->device);
	pools_synchronized();
	return SUCCESS;
}

API result cuStreamQuery(handle name) {
	ENTER;
	struct queue queue;
	TRY(queue_of(name, &queue));
	if (queue.graph) return invalidate(queue.stream);
	TRY(unsafe_call());
	return work_is_done(queue.context->device) ? SUCCESS : NOT_READY;
}

API result cuStreamIsCapturing(handle name, int *status) {
	enum { NONE, ACTIVE, INVALIDATED };
	ENTER;
	struct queue queue;
	TRY(queue_of(name, &queue));
	*status = !queue.graph ? NONE : queue.stream->capture.invalidated ? INVALIDATED : ACTIVE;
	return SUCCESS;
}

API result cuStreamBeginCapture_v2(handle name, enum capture_mode mode) {
	ENTER;
	struct queue queue;
	TRY(queue_of(name, &queue));
	if (mode > RELAXED) return INVALID_VALUE;
	if (!queue.stream) return STREAM_CAPTURE_UNSUPPORTED;
	if (queue.graph) return ILLEGAL_STATE;
	queue.stream->capture.graph = graph_new();
	if (!queue.stream->capture.graph) return OUT_OF_MEMORY;
	queue.stream->capture.mode = mode;
	queue.stream->capture.thread = &thread;
	process.captures++;
	return SUCCESS;
}

API result cuStreamEndCapture(handle name, handle *out) {
	ENTER;
	struct queue queue;
	TRY(queue_of(name, &queue));
	if (!queue.graph) return ILLEGAL_STATE;
	bool invalidated = queue.stream->capture.invalidated;
	struct object *graph = end_capture(queue.stream);
	*out = invalidated ? 0 : graph->address;
	if (invalidated) graph_release(graph);
	return invalidated ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
}

API result cuThreadExchangeStreamCaptureMode(enum capture_mode *mode) {
	if (!mode || *mode > RELAXED) return INVALID_VALUE;
	enum capture_mode before = thread.mode;
	thread.mode = *mode;
	*mode = before;
	return SUCCESS;
}

API result cuStreamGetCtx_ptsz(handle name, handle *context) { return cuStreamGetCtx(per_thread(name), context); }
API result cuStreamGetCtx_v2_ptsz(handle name, handle *context, handle *green) { return cuStreamGetCtx_v2(per_thread(name), context, green); }
API result cuStreamSynchronize_ptsz(handle name) { return cuStreamSynchronize(per_thread(name)); }
API result cuStreamQuery_ptsz(handle name) { return cuStreamQuery(per_thread(name)); }
API result cuStreamIsCapturing_ptsz(handle name, int *status) { return cuStreamIsCapturing(per_thread(name), status); }
API result cuStreamBeginCapture_v2_ptsz(handle name, enum capture_mode mode) { return cuStreamBeginCapture_v2(per_thread(name), mode); }
API result cuStreamEndCapture_ptsz(handle name, handle *out) { return cuStreamEndCapture(per_thread(name), out); }
