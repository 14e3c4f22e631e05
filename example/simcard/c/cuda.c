#include "cuda.h"
#include "state.h"

#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int pinned = -1, selected;

// This process's slots on each card: ordinary, then managed.
static struct { bool claimed; int slot; } own[MAX_CARDS][2];

static _Noreturn void fail(const char *what) {
	fprintf(stderr, "RuntimeError: CUDA error: %s\n", what);
	exit(1);
}

static void attach(void) {
	char self[PATH_MAX] = "";
	if (state) return;
	if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) err(2, "finding this program through /proc");
	if (!state_open(self)) err(2, "opening the state beside %s (its folder must be in host_paths, with :rw)", self);
}

static int openable(int *cards) {
	int count = 0;
	if (!may_open("/dev/nvidiactl") || !may_open("/dev/nvidia-uvm")) return 0;
	for (int i = 0; i < state->count; i++) {
		char path[32];
		snprintf(path, sizeof path, "/dev/nvidia%d", (int)state->cards[i].minor);
		if (may_open(path)) cards[count++] = i;
	}
	return count;
}

// Finds an entry of CUDA_VISIBLE_DEVICES: a position, or the start of a UUID.
static int position(const char *name, size_t length, const int *cards, int count) {
	if (length > 0 && strspn(name, "0123456789") == length) return length < 3 && atoi(name) < count ? atoi(name) : -1;
	for (int i = 0; i < count; i++)
		if (length > strlen("GPU-") && strncmp(name, state->cards[cards[i]].uuid, length) == 0) return i;
	return -1;
}

static int visible(int *cards) {
	attach();
	if (pinned >= 0) {
		cards[0] = pinned;
		return 1;
	}
	const char *names = getenv("CUDA_VISIBLE_DEVICES");
	if (!names) return openable(cards);
	int all[MAX_CARDS], total = openable(all), count = 0;
	// Like CUDA, stop at the first entry that names nothing.
	while (count < total) {
		size_t length = strcspn(names, ",");
		int i = position(names, length, all, total);
		if (i < 0) break;
		cards[count++] = all[i];
		names += length + (names[length] == ',');
	}
	return count;
}

static int current_card(void) {
	int cards[MAX_CARDS], count = visible(cards);
	if (count == 0) fail("no CUDA-capable device is detected");
	if (selected >= count) fail("invalid device ordinal");
	return cards[selected];
}

void cuda_pin(int index) {
	attach();
	if (index >= state->count) errx(2, "there is no card %d: this node has %d, counted from 0", index, (int)state->count);
	pinned = index;
}

void cuda_select(int device) {
	selected = device;
	current_card();
}

void cuda_print_devices(void) {
	int cards[MAX_CARDS], count = visible(cards);
	for (int i = 0; i < count; i++) dprintf(STDOUT_FILENO, "%s\n", state->cards[cards[i]].uuid);
}

static int own_slot(int card, bool managed) {
	if (!own[card][managed].claimed) {
		own[card][managed].slot = memory_claim(card, managed);
		if (own[card][managed].slot == NO_SLOT) errx(2, "a simulated card has room for only %d processes", MAX_SLOTS);
		own[card][managed].claimed = true;
	}
	return own[card][managed].slot;
}

static int64_t held(const struct snapshot *seen, int slot) {
	for (int i = 0; i < seen->count; i++)
		if (seen->alive[i].slot == slot) return seen->alive[i].size;
	return 0;
}

static int64_t total_under(int card, int limit) {
	return limit == NO_LIMIT ? state->cards[card].total - state->cards[card].reserve : state->memory[card].limits[limit].size;
}

static int64_t free_under(int card, int limit, const struct snapshot *seen) {
	if (limit == NO_LIMIT) return seen->free;
	int64_t left = total_under(card, limit);
	for (int i = 0; i < seen->count; i++)
		if (!seen->alive[i].managed && seen->alive[i].limit == limit) left -= seen->alive[i].size;
	return left < 0 ? 0 : left < seen->free ? left : seen->free;
}

static void count_processes(int card, int here) {
	raise_to(&state->cards[card].most_processes, here);
	int everywhere = here;
	for (int other = 0; other < state->count; other++) {
		if (other == card) continue;
		struct snapshot seen;
		memory_read(other, &seen);
		everywhere += seen.processes;
	}
	raise_to(&state->most_processes, everywhere);
}

static void report_full(int64_t tried, int64_t total, int64_t left, int64_t have) {
	fprintf(stderr,
		"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate %.2f GiB. GPU %d has a total capacity of %.2f GiB "
		"of which %.2f GiB is free. Including non-PyTorch memory, this process has %.2f GiB memory in use.\n",
		tried / 1024.0, selected, total / 1024.0, left / 1024.0, have / 1024.0);
}

bool cuda_use(int64_t size) {
	int card = current_card(), slot = own_slot(card, false), limit = limit_of_self(card);
	struct card *spec = &state->cards[card];
	if (spec->faults & LOST) fail("unspecified launch failure");
	if (size < spec->context) size = spec->context;
	state->memory[card].slots[slot].limit = limit;

	struct snapshot seen;
	int64_t have;
	do {
		memory_read(card, &seen);
		have = held(&seen, slot);
		if (have == 0 && (spec->faults & PROHIBITED || (spec->faults & EXCLUSIVE && seen.processes > 0)))
			fail("CUDA-capable device(s) is/are busy or unavailable");
		int64_t left = free_under(card, limit, &seen);
		if (size - have > left) {
			spec->failed_allocations++;
			report_full(size - have, total_under(card, limit), left, have);
			return false;
		}
	} while (!memory_commit(card, &seen, slot, size));
	if (have == 0) count_processes(card, seen.processes + 1);
	return true;
}

static void need_context(int card) {
	struct snapshot seen;
	memory_read(card, &seen);
	if (held(&seen, own_slot(card, false)) == 0 && !cuda_use(0)) exit(1);
}

void cuda_work(int percent) {
	int card = current_card();
	need_context(card);
	struct slot *slot = &state->memory[card].slots[own_slot(card, false)];
	if (percent > 0) {
		if (slot->busy_until != INT64_MAX) slot->busy_from = wall_clock();
		slot->busy = percent;
		slot->busy_until = INT64_MAX;
	} else if (slot->busy_until == INT64_MAX) {
		slot->busy_until = wall_clock();
	}
}

void cuda_manage(int64_t size) {
	int card = current_card();
	need_context(card);

	struct snapshot seen;
	int slot = own_slot(card, true);
	int64_t most;
	do {
		memory_read(card, &seen);
		most = seen.free + held(&seen, slot);
	} while (!memory_commit(card, &seen, slot, size < most ? size : most));
}

int64_t cuda_total(void) {
	int card = current_card();
	return total_under(card, limit_of_self(card));
}

int64_t cuda_used(void) {
	struct snapshot seen;
	memory_read(current_card(), &seen);
	return seen.used;
}

void cuda_heartbeat(void) {
	for (int card = 0; card < MAX_CARDS; card++)
		for (int kind = 0; kind < 2; kind++)
			if (own[card][kind].claimed) raise_to(&state->memory[card].slots[own[card][kind].slot].seen_alive, now());
}

void cuda_forget(void) { memset(own, 0, sizeof own); }
