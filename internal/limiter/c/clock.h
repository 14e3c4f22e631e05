// Times are in nanoseconds.
#pragma once

#include <stdint.h>
#include <time.h>

#define MILLISECOND INT64_C(1000000)

static inline int64_t read_clock(clockid_t clock) {
	struct timespec t;
	clock_gettime(clock, &t);
	return t.tv_sec * 1000 * MILLISECOND + t.tv_nsec;
}

static inline int64_t now(void) { return read_clock(CLOCK_REALTIME); }
static inline int64_t steady_now(void) { return read_clock(CLOCK_MONOTONIC); }

// It takes less than a second.
static inline void nap(int64_t nanoseconds) { nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, NULL); }
