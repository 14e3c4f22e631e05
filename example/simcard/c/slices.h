// A card's time. Processes that have kernels queued take turns on it, one time slice each.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

// Times are in nanoseconds since 1970. The card notes who worked in each SAMPLE, and remembers KEPT_SAMPLES of those.
enum { SLICE = 2000000, SWITCH = 50000, SAMPLE = 166667000, KEPT_SAMPLES = 24, MAX_RUNNERS = 32 };

// A runner is one process's queue of work.
struct runner {
	int64_t slot;         // where its process's slot is in the state, or 0
	int64_t queued, done; // since the runner's first process began
	int64_t worked_at;
	int32_t worked[KEPT_SAMPLES];
};

// No process plays the card. Whoever asks first works out what has run since `at`.
struct engine {
	_Atomic int64_t locked_at;
	int64_t at;
	int64_t current, slice_left, switch_left;
	struct runner runners[MAX_RUNNERS];
};

struct slot;

// Adds to a process's queue, and returns all that it has queued so far. It returns -1 if the card has no runner left.
int64_t engine_queue(int card, const struct slot *, int64_t time);
// Returns how much of what it has queued is done.
int64_t engine_done(int card, const struct slot *);
// Returns how long it worked in the samples that end after `from`, and by `until`.
int64_t engine_worked(int card, const struct slot *, int64_t from, int64_t until);
