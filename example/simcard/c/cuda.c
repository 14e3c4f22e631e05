#include "cuda.h"
#include "state.h"

#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int pinned = -1, selected;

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

static int visible(int *cards) {
	attach();
	if (pinned < 0) return holder_cards(cards, false);
	cards[0] = pinned;
	return 1;
}

static int current_card(void) {
	int cards[MAX_CARDS], count = visible(cards);
	if (count == 0) fail("no CUDA-capable device is detected");
	if (selected >= count) fail("invalid device ordinal");
	return cards[selected];
}

void cuda_pin(int index) {
	attach();
	if (index >= MAX_CARDS || state->cards[index].total == 0) errx(2, "there is no card %d: this node has %d, counted from 0", index, (int)state->count);
	pinned = index;
}

void cuda_select(int device) {
	selected = device;
	current_card();
}

void cuda_print_devices(void) {
	int cards[MAX_CARDS], count = visible(cards);
	for (int i = 0; i < count; i++) {
		char uuid[48];
		uuid_of(cards[i], holder_compute, uuid);
		dprintf(STDOUT_FILENO, "%s\n", uuid);
	}
}

static _Noreturn void no_slot_left(void) { errx(2, "a simulated card has room for only %d processes", MAX_SLOTS); }

static void report_full(int64_t tried, int64_t total, int64_t left, int64_t have) {
	fprintf(stderr,
		"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate %.2f GiB. GPU %d has a total capacity of %.2f GiB "
		"of which %.2f GiB is free. Including non-PyTorch memory, this process has %.2f GiB memory in use.\n",
		tried / 1024.0, selected, total / 1024.0, left / 1024.0, have / 1024.0);
}

bool cuda_use(int64_t size) {
	int card = current_card();
	if (size < state->cards[card].context) size = state->cards[card].context;
	switch (holder_set(card, size)) {
	case HELD: return true;
	case CARD_LOST: fail("unspecified launch failure");
	case CARD_BUSY: fail("CUDA-capable device(s) is/are busy or unavailable");
	case NO_SLOT_LEFT: no_slot_left();
	case CARD_FULL: break;
	}
	report_full(size - holder_size(card), holder_total(card), holder_free(card), holder_size(card));
	return false;
}

static void need_context(int card) {
	if (holder_size(card) == 0 && !cuda_use(0)) exit(1);
}

void cuda_work(int percent) {
	int card = current_card();
	need_context(card);
	struct slot *slot = holder_slot(card);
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
	if (!holder_manage(card, size)) no_slot_left();
}

int64_t cuda_total(void) { return holder_total(current_card()); }

int64_t cuda_used(void) {
	struct snapshot seen;
	memory_read(current_card(), &seen);
	return seen.used;
}
