// Who holds how much of a card.
//
// A process can be killed or frozen at any instruction, so nobody may wait for
// anybody. A change (serial number, slot, new size) is one word, and takes effect
// by one compare-and-swap on the card's `latest`. Whoever reads next copies it
// into its slot, before it can be replaced.
//
// A slot has two record locks, which the kernel drops when their owner dies:
// `claim` keeps other claimants away, and `alive` shows the slot to readers.
#include "state.h"

enum { SIZE_BITS = 22, SLOT_BITS = 9 };
_Static_assert(MAX_SLOTS == 1 << SLOT_BITS, "a change must be able to name every slot");

static int64_t size_of(uint64_t change) { return change & ((1 << SIZE_BITS) - 1); }
static int slot_of(uint64_t change) { return (change >> SIZE_BITS) % MAX_SLOTS; }
static uint64_t serial_of(uint64_t change) { return change >> (SIZE_BITS + SLOT_BITS); }

static off_t claim_byte(int card, int slot) { return 2 * (card * MAX_SLOTS + slot); }
static off_t alive_byte(int card, int slot) { return claim_byte(card, slot) + 1; }

// Returns the latest change, having made sure that it is in its slot.
static uint64_t settle(struct memory *memory) {
	uint64_t latest = memory->latest;
	_Atomic uint64_t *change = &memory->slots[slot_of(latest)].change;
	uint64_t old = *change;
	if (serial_of(old) < serial_of(latest)) atomic_compare_exchange_strong(change, &old, latest);
	return latest;
}

// Nobody is told of a death, so it counts from when the process was last seen alive.
static bool lingers(int card, struct slot *slot) {
	int64_t seen = slot->seen_alive;
	return seen != 0 && now() - seen < state->cards[card].linger;
}

// A slot that was alive a heartbeat or two ago counts in the total, whether it lives or lingers.
static bool surely_counts(int card, struct slot *slot) { return now() - slot->seen_alive < 2 * TICK && lingers(card, slot); }

static void read_slots(int card, struct snapshot *out, bool total_only) {
	struct card *spec = &state->cards[card];
	out->used = spec->unowned;
	out->count = out->processes = 0;
	for (int i = 0; i < state->memory[card].slots_used; i++) {
		struct slot *slot = &state->memory[card].slots[i];
		int64_t size = size_of(slot->change);
		if (size == 0) continue;
		if (total_only && surely_counts(card, slot)) {
			out->used += size;
			continue;
		}
		int64_t before = now();
		pid_t pid;
		if (byte_locked(alive_byte(card, i), &pid)) {
			raise_to(&slot->seen_alive, before);
			out->alive[out->count++] = (struct holding){i, pid, size, slot->limit, slot->managed};
			out->processes += !slot->managed;
		} else if (!lingers(card, slot)) {
			continue;
		}
		out->used += size;
	}
	out->free = spec->total - spec->reserve - out->used;
	// A frozen reader can vouch late for a dead process, whose memory has been given away.
	if (out->free < 0) {
		out->used += out->free;
		out->free = 0;
	}
}

static void read_settled(int card, struct snapshot *out, bool total_only) {
	struct memory *memory = &state->memory[card];
	do {
		out->latest = settle(memory);
		read_slots(card, out, total_only);
	} while (memory->latest != out->latest);
}

void memory_read(int card, struct snapshot *out) { read_settled(card, out, false); }
void memory_read_total(int card, struct snapshot *out) { read_settled(card, out, true); }

static bool commit(struct memory *memory, uint64_t seen, int slot, int64_t size) {
	uint64_t change = ((serial_of(seen) + 1) << SLOT_BITS | slot) << SIZE_BITS | size;
	return atomic_compare_exchange_strong(&memory->latest, &seen, change);
}

bool memory_commit(int card, const struct snapshot *seen, int slot, int64_t size) {
	raise_to(&state->memory[card].slots[slot].seen_alive, now());
	return commit(&state->memory[card], seen->latest, slot, size);
}

int memory_claim(int card, bool managed) {
	struct memory *memory = &state->memory[card];
	for (int i = 0; i < MAX_SLOTS; i++) {
		pid_t pid;
		// A process can take its own lock again, so that alone would not tell.
		if (byte_locked(claim_byte(card, i), &pid) || !lock_byte(claim_byte(card, i))) continue;
		if (!lingers(card, &memory->slots[i])) {
			raise_to(&memory->slots_used, i + 1);
			// Emptied first, or the last owner's memory would show as the new one's.
			while (!commit(memory, settle(memory), i, 0)) continue;
			memory->slots[i].managed = managed;
			memory->slots[i].busy_until = 0;
			if (lock_byte(alive_byte(card, i))) return i;
		}
		unlock_byte(claim_byte(card, i));
	}
	return NO_SLOT;
}

void memory_release(int card, int slot) {
	unlock_byte(alive_byte(card, slot));
	state->memory[card].slots[slot].seen_alive = 0;
	unlock_byte(claim_byte(card, slot));
}
