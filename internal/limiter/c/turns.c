// Holds back the launches of a task with gpu.compute. Only the launching thread waits, and it holds no lock.
#include "process.h"

enum { NOT_READY = 600 };

// The launches between two looks at a stream should take about BATCH. A neighbour's request waits for that much of them.
#define BATCH MILLISECOND
enum { MOST_DOUBLINGS = 3 };
// A nap takes longer than a few short kernels do.
#define SPIN (MILLISECOND / 5)
// No launch waits longer than these two together, since a health check may be behind it, or a kernel that is running may wait for it.
#define LONGEST_DRAIN (1000 * MILLISECOND)
#define LONGEST_HOLD (1000 * MILLISECOND)

#define GET(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)
#define SET(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELAXED)

// Threads and streams that share a batch only look at other times.
static struct batch *batch_of(void *stream, int device) {
	uint64_t key = ((uint64_t)stream + device) * 31 + (uint64_t)pthread_self();
	return &process->batches[(key * UINT64_C(0x9E3779B97F4A7C15) >> 32) % BATCHES];
}

// Waits until the stream is empty, and returns how long that took. It only asks, because a synchronize would spoil another thread's capture.
static int64_t drain(void *stream) {
	int mode = swap_capture_mode(RELAXED_CAPTURE);
	int64_t began = steady_now(), waited = 0;
	for (; real.cuStreamQuery(stream) == NOT_READY && waited < LONGEST_DRAIN; waited = steady_now() - began)
		if (waited > SPIN) nap(waited / 32);
	swap_capture_mode(mode);
	return waited;
}

// A batch that ran for long, until `ended`, has overrun its part of a cycle. It is followed by a rest in proportion.
static bool is_held(int card, int64_t ran, int64_t ended) {
	int64_t at = steady_now(), held = tally_held_for(card, at);
	if (held <= 0) return false;
	return ran > CYCLE / 10 ? (at - ended) * (CYCLE - held) < ran * held : at % CYCLE < held;
}

// Launches are asynchronous. Unless its queue is kept short, a task that is held would run on for seconds.
static void take_turn(void *stream, int device, int card) {
	struct batch *b = batch_of(stream, device);
	int capturing = 0, left = GET(b->left), doublings = GET(b->doublings);
	if (left > 0 && !is_held(card, 0, 0)) {
		SET(b->left, left - 1);
		return;
	}
	// A launch that is captured does not run.
	if (!real.cuStreamQuery || !ASK(cuStreamIsCapturing, stream, &capturing) || capturing) return;
	int64_t ran = drain(stream), ended = steady_now(), took = ended - GET(b->began);
	while (steady_now() - ended < LONGEST_HOLD && is_held(card, least(ran, LONGEST_DRAIN), ended)) nap(MILLISECOND);
	doublings = took > BATCH ? 0 : doublings + (took < BATCH / 2 && doublings < MOST_DOUBLINGS);
	SET(b->doublings, doublings);
	SET(b->left, (1 << doublings) - 1);
	SET(b->began, steady_now());
}

void await_turn(void *stream) {
	if (!tally_has_neighbours()) return;
	int device = current_device(), card = card_of(device);
	bool watched = tally_begin_work();
	if (tally_held_for(card, steady_now()) != NOT_PACED) take_turn(stream, device, card);
	if (watched) tally_end_work();
}
