// Holds back the launches of a task with gpu.compute. Only the launching thread waits, and it holds no lock.
#include "process.h"

enum { NOT_READY = 600 };

// A batch is doubled until it takes about this long, but only so many times.
struct batching {
	int64_t time;
	int doublings;
};
// A neighbour's request waits for one batch of a task that fills gaps.
static const struct batching in_gaps = {MILLISECOND / 2, 3};
// A task with a percent needs enough to fill its time slices, since it loses the rest of one as soon as its queue is empty.
static const struct batching in_slices = {CYCLE / 4, 10};

// Work that takes longer overruns its part of a cycle.
#define LONG_WORK (CYCLE / 10)
// A nap takes longer than a few short kernels do.
#define SPIN (MILLISECOND / 5)
// No launch waits longer than these two together, since a health check may be behind it, or a kernel that is running may wait for it.
#define LONGEST_DRAIN (1000 * MILLISECOND)
#define LONGEST_HOLD (1000 * MILLISECOND)
// This keeps products of times within 64 bits.
#define LONGEST_REST (60000 * MILLISECOND)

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

// Long work, which ran until `ended`, is followed by a rest in proportion.
static bool is_held(int card, int64_t ran, int64_t ended) {
	int64_t at = steady_now(), held = tally_held_for(card, at);
	if (held <= 0) return false;
	return ran > LONG_WORK ? least(at - ended, LONGEST_REST) * (CYCLE - held) < least(ran, LONGEST_REST) * held : at % CYCLE < held;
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
	int64_t ran = drain(stream), drained = steady_now(), ended = drained, took = drained - GET(b->began);
	// The program may have waited for the batch itself.
	if (ran <= LONG_WORK && GET(process->long_wait_ended) > GET(b->began)) {
		ran = GET(process->long_wait);
		ended = GET(process->long_wait_ended);
	}
	while (steady_now() - drained < LONGEST_HOLD && is_held(card, ran, ended)) nap(MILLISECOND / 2);
	struct batching aim = tally_fills_gaps(card) ? in_gaps : in_slices;
	if (left == 0 && took < aim.time / 2 && doublings < aim.doublings) doublings++;
	for (; took > aim.time && doublings > 0; took /= 2) doublings--;
	SET(b->doublings, doublings);
	SET(b->left, (1 << doublings) - 1);
	SET(b->began, steady_now());
}

struct wait begin_wait(void) { return (struct wait){tally_begin_work(), tally_has_neighbours() ? steady_now() : 0}; }

int end_wait(struct wait wait, int result) {
	if (wait.counted) tally_end_work();
	int64_t ended = wait.began ? steady_now() : 0;
	if (ended - wait.began > LONG_WORK) {
		SET(process->long_wait, ended - wait.began);
		SET(process->long_wait_ended, ended);
	}
	return result;
}

void await_turn(void *stream) {
	if (!tally_has_neighbours()) return;
	int device = current_device(), card = card_of(device);
	bool counted = tally_begin_work();
	if (tally_held_for(card, steady_now()) != NOT_PACED) take_turn(stream, device, card);
	if (counted) tally_end_work();
}
