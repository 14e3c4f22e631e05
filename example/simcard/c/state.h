// The state that all processes of one simulated node share, through a mapped file.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "slices.h"

// The node's own cards come first in each array of MAX_CARDS. MIG's GPU instances, which have memory as cards do, take the rest.
enum { MAX_GPUS = 16, MAX_CARDS = 72, MAX_PLACES = 7 };
enum { MAX_SLOTS = 512, MAX_LIMITS = 128, MAX_XIDS = 64, MAX_TARGETS = 1024, STATE_BYTES = 9 << 20 };
enum { NO_LIMIT = -1, NO_SLOT = -1 };
enum { POLL = 5000000 };  // nanoseconds between looks at a fault that blocks
enum { TICK = 10000000 }; // nanoseconds between heartbeats

// Record locks on the state file: two bytes for each slot (see memory.c), one for each target, then one
// for each pid, which a process holds while it has NVML initialised. locks.go reads them.
enum { TARGET_LOCKS = 2 * MAX_CARDS * MAX_SLOTS, CLIENT_LOCKS = TARGET_LOCKS + MAX_TARGETS };

// The two enums and struct card below, and the start of struct state, are mirrored in state.go.

enum driver { DRIVER_LOADED, DRIVER_NOT_LOADED, DRIVER_MISMATCHED, DRIVER_HUNG };

enum fault {
	ERRORS = 1 << 0,
	HANG = 1 << 1,
	LOST = 1 << 2,
	UNKNOWN_USAGE = 1 << 3,
	GARBLED_USAGE = 1 << 4,
	TWO_LISTS = 1 << 5,
	NO_PROCESS_LIST = 1 << 6,
	BAD_LIST_SIZE = 1 << 7,
	LIMITS_FAIL = 1 << 8,
	EXCLUSIVE = 1 << 9,
	PROHIBITED = 1 << 10,
	MIG = 1 << 11,
	UNIFIED_MEMORY = 1 << 12,
	NO_RECOVERY_ACTION = 1 << 13,
	NO_ACTIVITY = 1 << 14,
	GARBLED_ACTIVITY = 1 << 15,
	ACTIVITY_HANGS = 1 << 16,
	LONG_ENTRIES = 1 << 17,
	SHORT_ENTRIES = 1 << 18,
	PRIVATE_ENTRY_POINTS = 1 << 19,
	ALLOCATIONS_HANG = 1 << 20,
	LOCK_HANGS = 1 << 21,
	CHECKPOINT_FAILS = 1 << 22,
	CHECKPOINT_HANGS = 1 << 23,
	RESTORE_FAILS = 1 << 24,
	RESTORE_HANGS = 1 << 25,
	SLOW_SAMPLES = 1 << 26,
};

// Sizes are in MiB and times in nanoseconds.
struct card {
	char uuid[48], model[64];
	int64_t minor, capability_major, capability_minor, hard_limits;
	int64_t total, reserve, context, unowned;
	int64_t linger, list_latency, memory_latency;
	int64_t copy_speed; // in bytes a second
	// These are a GPU instance's. Its uuid ends in 0, where each compute instance's has its id.
	int64_t parent, instance_id, slices, computes;
	// A parent's MIG devices: the GPU instance's place in `cards` times MAX_PLACES, plus the compute instance's id. 0 is none.
	_Atomic int64_t places[MAX_PLACES];

	_Atomic int64_t faults;
	_Atomic int64_t losses;   // how often the card has been lost or reset
	_Atomic int64_t invented; // pid << 32 | size
	_Atomic int64_t xids_raised, xids[MAX_XIDS]; // each with its GPU instance's id, or all ones, above bit 32
	_Atomic int64_t recovery_action;

	_Atomic int64_t failed_allocations, most_processes, most_used;
	_Atomic int64_t memory_reads, list_reads, activity_reads, registrations, hanging;
	_Atomic int64_t checkpoints, restores, copying;
};

// A slot is one process's ordinary or managed memory on one card.
struct slot {
	_Atomic uint64_t change; // see memory.c
	_Atomic int64_t seen_alive, limit;
	_Atomic bool managed;
	_Atomic int compute; // the compute instance of its owner, under MIG
	// The percent that its owner last worked at, from and until when. until is INT64_MAX while it goes on.
	_Atomic int64_t busy, busy_from, busy_until;
};

struct limit {
	_Atomic int64_t size; // 0 while the entry is free or being written
	uint64_t inode;       // tells a cgroup from a later one of the same name
	int64_t mount_length; // how much of dir is the mount point
	char dir[488];
};

struct memory {
	_Atomic uint64_t latest; // the newest change to any slot
	_Atomic int64_t slots_used; // no slot past these has ever been claimed
	struct slot slots[MAX_SLOTS];
	struct limit limits[MAX_LIMITS];
};

enum { KEPT_RESULTS = 8 };

// A target is a process that has started CUDA, as the checkpoint calls reach it. See libcuda/checkpoint.h.
struct target {
	_Atomic uint64_t request;  // the newest
	_Atomic uint32_t bell;     // a futex that changes after each request
	_Atomic uint32_t answered; // a futex: the serial number of the last request that was served
	_Atomic uint32_t state;
	_Atomic uint32_t results[KEPT_RESULTS]; // by serial number
};

struct state {
	int64_t card_bytes; // sizeof(struct card) as Go has it
	int64_t count;
	_Atomic int64_t driver, most_processes;
	_Atomic uint32_t events; // a futex that changes at each XID and lost card
	struct card cards[MAX_CARDS];
	struct memory memory[MAX_CARDS];
	_Atomic int64_t targets_used; // no target past these has ever been claimed
	struct target targets[MAX_TARGETS];
	struct engine engines[MAX_CARDS];
};

_Static_assert(sizeof(struct state) <= STATE_BYTES, "the state outgrew its file");

// A card's memory at one moment.
struct snapshot {
	uint64_t latest;
	int64_t used, free; // neither includes the reserve
	int processes;      // those alive with a context
	int count;
	struct holding {
		int slot;
		pid_t pid; // in the caller's namespace, or 0
		int64_t size, limit;
		bool managed;
	} alive[MAX_SLOTS];
};

// state.c

extern struct state *state;

bool state_open(const char *beside); // maps the state in that file's folder, or sets errno
int64_t now(void);
int64_t wall_clock(void);
void nap(int64_t nanoseconds);
void await_change(_Atomic uint32_t *futex, uint32_t from, int64_t until);
void announce_change(_Atomic uint32_t *futex);
void raise_to(_Atomic int64_t *value, int64_t least);
bool lock_byte(off_t byte);
bool share_byte(off_t byte);
void unlock_byte(off_t byte);
bool byte_locked(off_t byte, pid_t *by);
bool may_open(const char *device_node);
void uuid_of(int card, int compute, char uuid[48]);
void hang_while(struct card *card, enum fault fault);

// memory.c

void memory_read(int card, struct snapshot *out);
void memory_read_total(int card, struct snapshot *out); // gives only used and free
int memory_claim(int card, bool managed); // a slot that is the caller's until it dies, or NO_SLOT
void memory_release(int card, int slot);  // gives up an empty slot
bool memory_commit(int card, const struct snapshot *seen, int slot, int64_t size); // false if seen is out of date

// holder.c, which is for one thread at a time

enum outcome { HELD, CARD_FULL, CARD_LOST, CARD_BUSY, NO_SLOT_LEFT };

extern int holder_compute; // the compute instance that holder_cards has chosen

int holder_cards(int *cards, bool without_nodes); // the cards that CUDA would show this process, and their count
enum outcome holder_set(int card, int64_t size);  // sets this process's ordinary memory
bool holder_manage(int card, int64_t size);       // sets its managed memory, as far as that fits; false with no slot left
struct slot *holder_slot(int card);               // of its ordinary memory, or NULL if it has none
int64_t holder_size(int card);
int64_t holder_total(int card); // under its hard limit, if it has one
int64_t holder_free(int card);  // likewise
void holder_heartbeat(void);    // marks its memory as alive, so that the memory lingers from now
void holder_forget(void);       // for a forked child, which owns none of its parent's memory

// limits.c

bool limit_set(int card, const char *cgroup_dir, int64_t size); // one caller at a time
void limits_sweep(int card);                                    // likewise
int limit_of_self(int card);                                    // an index into limits, or NO_LIMIT
