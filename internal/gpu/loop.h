// The loop that reads memory totals, for loop.go.
#pragma once

#include <stdint.h>

// This is nvmlMemory_t.
struct memory_v1 { unsigned long long total, free, used; };

// host_memory reads /proc/meminfo, in the form of NVML's call. Page cache counts as free. It returns 0 or an errno.
int host_memory(void *unused, struct memory_v1 *memory);

// A gauge is one card's part of a loop. Sizes are in MiB and times in nanoseconds.
struct gauge {
	uintptr_t read, device; // NVML's function or host_memory, and NVML's handle of the card
	int32_t v2;             // read is version 2 of the call
	int32_t moved;          // set when a total is not from low to high, or cannot be read
	int64_t low, high, every;
	int64_t due;
	// A MIG instance is read only when its parent's total, which is the sum of all its instances, has changed.
	uintptr_t parent;  // NVML's handle, or 0
	uint64_t sum;      // the parent's total in bytes, just before the instance was last read
	int64_t sum_until; // when the instance is read even so
};

struct control {
	uint32_t stop;   // a futex
	int32_t reading; // the gauge whose call is in flight, or -1
	int32_t alarm;   // a timerfd, which fires if the loop is ever `patience` late
	int64_t patience;
};

// loop_run returns when a gauge has moved, or after loop_stop.
void loop_run(struct control *control, struct gauge *gauges, int count);
// loop_stop returns the gauge whose call is in flight, or -1. The loop begins no other.
int loop_stop(struct control *control);
