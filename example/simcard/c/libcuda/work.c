// A process's work on a card. All its streams there share one queue, whose kernels run in the card's time slices.
#include "model.h"

// A launch blocks while this many are queued.
enum { QUEUE_DEPTH = 1024 };

static int64_t done_on(int device) {
	int card = process.devices[device].card;
	struct slot *slot = holder_slot(card);
	return slot ? engine_done(card, slot) : INT64_MAX;
}

// Other threads may make calls meanwhile.
static void await_done(int device, int64_t target) {
	enum { SHORTEST_NAP = 60000 };
	for (int64_t left; (left = target - done_on(device)) > 0;) {
		unlock(&(bool){true});
		nap(left > TICK ? TICK : left > SHORTEST_NAP ? left : SHORTEST_NAP);
		lock();
	}
}

result work_add(int device, int64_t time) {
	struct device *d = &process.devices[device];
	if (time == 0) return SUCCESS;
	struct slot *slot = holder_slot(d->card);
	int64_t queued = slot ? engine_queue(d->card, slot, time) : -1;
	if (queued < 0) return LAUNCH_FAILED;
	d->queued = queued;
	if (queued > QUEUE_DEPTH * time) await_done(device, queued - QUEUE_DEPTH * time);
	return SUCCESS;
}

bool work_is_done(int device) {
	int64_t *queued = &process.devices[device].queued;
	if (*queued && done_on(device) >= *queued) *queued = 0;
	return !*queued;
}

void work_await(int device) {
	if (!work_is_done(device)) await_done(device, process.devices[device].queued);
}
