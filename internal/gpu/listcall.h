// Calls for process lists. listcall.go is their only caller.
#pragma once

#include <stdint.h>

struct list_call {
	uintptr_t function; // 0 for a list that is not wanted
	void *entries;
	unsigned count; // the room in entries, and then NVML's answer
	int result;
};

struct list_calls {
	uintptr_t device;
	struct list_call each[3];
	int done; // an eventfd
};

void lists_call(struct list_calls *calls);
// lists_begin does the same on a new thread, which then writes to done. It returns 0, or an errno.
int lists_begin(struct list_calls *calls);
