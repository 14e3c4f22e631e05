// What one process sees and holds of the cards. The workload and libcuda both allocate through this.
#include "state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// This process's slots on each card: ordinary, then managed.
static struct own { bool claimed; int slot; int64_t size; } own[MAX_CARDS][2];

int holder_compute;

// A card, or one compute instance of a GPU instance.
struct choice { int card, compute; };

static bool is_instance(struct choice c) { return c.card >= state->count; }

// The numbers are those of mig-minors. Compute instance -1 is the GPU instance itself.
static bool may_open_cap(const struct card *instance, int compute) {
	char path[48];
	snprintf(path, sizeof path, "/dev/nvidia-caps/nvidia-cap%d", (int)(3 + (instance->minor * 15 + instance->instance_id) * 9 + 1 + compute));
	return may_open(path);
}

// Instances come first. A card in MIG mode is no device itself.
static int openable(struct choice *found, bool without_nodes) {
	int count = 0, instances = 0;
	if (!without_nodes && (!may_open("/dev/nvidiactl") || !may_open("/dev/nvidia-uvm"))) return 0;
	for (int i = 0; i < state->count; i++) {
		char path[32];
		snprintf(path, sizeof path, "/dev/nvidia%d", (int)state->cards[i].minor);
		if (!without_nodes && !may_open(path)) continue;
		if (!(state->cards[i].faults & MIG)) found[count++] = (struct choice){i, 0};
		for (int place = 0; place < MAX_PLACES; place++) {
			int64_t occupant = state->cards[i].places[place];
			struct choice c = {occupant / MAX_PLACES, occupant % MAX_PLACES};
			if (!occupant || !(without_nodes || (may_open_cap(&state->cards[c.card], -1) && may_open_cap(&state->cards[c.card], c.compute)))) continue;
			memmove(found + instances + 1, found + instances, (count++ - instances) * sizeof *found);
			found[instances++] = c;
		}
	}
	return count;
}

// Finds an entry of CUDA_VISIBLE_DEVICES: a position, or the start of a UUID.
static int position(const char *name, size_t length, const struct choice *all, int count) {
	if (length > 0 && strspn(name, "0123456789") == length) return length < 3 && atoi(name) < count ? atoi(name) : -1;
	for (int i = 0; i < count; i++) {
		char uuid[48];
		uuid_of(all[i].card, all[i].compute, uuid);
		if (length > strlen("GPU-") && strncmp(name, uuid, length) == 0) return i;
	}
	return -1;
}

int holder_cards(int *cards, bool without_nodes) {
	const char *names = getenv("CUDA_VISIBLE_DEVICES");
	struct choice all[MAX_GPUS * MAX_PLACES];
	int total = openable(all, without_nodes), count = 0;
	while (count < total) {
		int i = count;
		if (names) {
			size_t length = strcspn(names, ",");
			// Like CUDA, stop at the first entry that names nothing.
			if ((i = position(names, length, all, total)) < 0) break;
			names += length + (names[length] == ',');
		}
		// A process that is shown an instance has that one device, whatever else it is shown.
		if (is_instance(all[i])) {
			cards[0] = all[i].card;
			holder_compute = all[i].compute;
			return 1;
		}
		cards[count++] = all[i].card;
	}
	return count;
}

static bool claim(int card, bool managed) {
	struct own *mine = &own[card][managed];
	if (!mine->claimed) mine->slot = memory_claim(card, managed);
	mine->claimed = mine->slot != NO_SLOT;
	return mine->claimed;
}

static void release_if_empty(int card, struct own *mine) {
	if (mine->size > 0) return;
	memory_release(card, mine->slot);
	mine->claimed = false;
}

static bool commit(int card, const struct snapshot *seen, struct own *mine, int64_t size) {
	if (!memory_commit(card, seen, mine->slot, size)) return false;
	raise_to(&state->cards[card].most_used, seen->used - mine->size + size);
	mine->size = size;
	return true;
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
	for (int other = 0; other < MAX_CARDS; other++) {
		if (other == card || state->cards[other].total == 0) continue;
		struct snapshot seen;
		memory_read(other, &seen);
		everywhere += seen.processes;
	}
	raise_to(&state->most_processes, everywhere);
}

static enum outcome resize(int card, struct own *mine, int64_t size) {
	struct card *spec = &state->cards[card];
	int64_t have = mine->size;
	int limit = limit_of_self(card);
	state->memory[card].slots[mine->slot].limit = limit;
	state->memory[card].slots[mine->slot].compute = holder_compute;
	struct snapshot seen;
	do {
		memory_read(card, &seen);
		if (have == 0 && (spec->faults & PROHIBITED || (spec->faults & EXCLUSIVE && seen.processes > 0))) return CARD_BUSY;
		if (size - have > free_under(card, limit, &seen)) {
			spec->failed_allocations++;
			return CARD_FULL;
		}
	} while (!commit(card, &seen, mine, size));
	if (have == 0) count_processes(card, seen.processes + 1);
	return HELD;
}

enum outcome holder_set(int card, int64_t size) {
	struct own *mine = &own[card][false];
	if (size > mine->size) hang_while(&state->cards[card], ALLOCATIONS_HANG);
	if (size > 0 && state->cards[card].faults & LOST) return CARD_LOST;
	if (!claim(card, false)) return NO_SLOT_LEFT;
	enum outcome outcome = resize(card, mine, size);
	release_if_empty(card, mine);
	return outcome;
}

bool holder_manage(int card, int64_t size) {
	struct own *mine = &own[card][true];
	if (!claim(card, true)) return false;
	struct snapshot seen;
	int64_t most;
	do {
		memory_read(card, &seen);
		most = seen.free + mine->size;
	} while (!commit(card, &seen, mine, size < most ? size : most));
	release_if_empty(card, mine);
	return true;
}

struct slot *holder_slot(int card) { return own[card][false].claimed ? &state->memory[card].slots[own[card][false].slot] : NULL; }

int64_t holder_size(int card) { return own[card][false].size; }

int64_t holder_total(int card) { return total_under(card, limit_of_self(card)); }

int64_t holder_free(int card) {
	struct snapshot seen;
	memory_read(card, &seen);
	return free_under(card, limit_of_self(card), &seen);
}

void holder_heartbeat(void) {
	for (int card = 0; card < MAX_CARDS; card++)
		for (int kind = 0; kind < 2; kind++)
			if (own[card][kind].claimed) raise_to(&state->memory[card].slots[own[card][kind].slot].seen_alive, now());
}

void holder_forget(void) { memset(own, 0, sizeof own); }
