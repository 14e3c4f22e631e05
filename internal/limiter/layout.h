// The two files that an attempt's processes share with their supervisor. The fronts
// and the supervisor come from one binary, so the layout needs no version.
//
// Sizes are in bytes, and times in nanoseconds since 1970. A field that changes is read and written atomically.
#pragma once

#include <stdint.h>

enum { MAX_CARDS = 16, MAX_SLOTS = 512, MAX_REFUSALS = 64 };

// An overhead is one word, so that it is never seen beside the wrong process.
// From the top: the process's ticket, how many contexts it had, and the size in MiB.
// With GONE for its contexts, the process has ended and the card has all its memory back.
enum { TICKET_SHIFT = 32, CONTEXTS_SHIFT = 24, MAX_CONTEXTS = 254, GONE = 255 };

// Turns go by the steady clock. Launches are held for the first part of each CYCLE.
// A task is at work while a thread of it waits for a card, and for QUIET_AFTER more.
enum { CYCLE = 100000000, QUIET_AFTER = 3000000 };

// The terms are what Go has decided. The task can only read them.
struct card_terms {
	uint8_t uuid[16];
	int64_t ceiling;   // the share and the loan
	int64_t offer;     // what the ceiling could be raised to
	int64_t stand_in;  // what a context counts as, until its process's overhead is known
	int64_t uncounted; // the use of the task's processes that go round the limiter
	int64_t lingering; // what the task's ended processes have yet to give back
	int64_t read_at;   // when the last reading of the card began
	int64_t calm_at;   // when the last shortage ended
	int64_t paced_until; // when its turn lapses
	int64_t held_for;    // in each CYCLE
	int64_t idle;        // 1 if it only fills gaps
	uint64_t overhead[MAX_SLOTS];
};

struct terms {
	int64_t cards;
	int64_t share, limit; // the limit is above the share only for a borrower
	int64_t total;        // what CUDA reports
	int64_t margin;       // kept out of what is free, for overhead that grows late
	int64_t wait;
	int64_t oversubscribe; // 1 if managed memory does not count
	int64_t watched;       // 1 if a neighbour gives way when the task is at work
	struct card_terms card[MAX_CARDS];
};

// The tally is what the processes count. The task can write anything to it.
enum kind { PLAIN, MANAGED, CONTEXTS, KINDS };

// A holding is what one process has on one card. Each fills a cache line.
struct holding {
	int64_t count[KINDS];
	int64_t tentative; // the part of the counts that a race may yet take back
	int64_t calls;     // those under way, whose memory may not be on the card yet
	int64_t changed_at;
	int64_t starting;   // the calls under way that make a context
	int64_t started_at; // when the last of those returned
};

// A refusal stays until its process is granted something.
struct refusal {
	uint64_t ticket; // its process's, or 0
	int64_t at, asked, held;
	int64_t shortage; // 1 if the call was within the share, and the card lacked the memory
	int64_t unused[3];
};

struct tally {
	uint64_t tickets, refusals;
	int64_t slots;      // how many have ever been in use
	int64_t handled_at; // when a process that had been refused was last granted something
	int64_t worked_at;  // when a wait for a card last began or ended
	uint32_t bell;      // a futex that changes when the task begins to work
	uint32_t unused[5];
	// A slot counts while it has a ticket. Its process holds a record lock on the
	// file's byte of that number, which the kernel drops at an exit or an exec.
	uint64_t ticket[MAX_SLOTS];
	int64_t ended_at[MAX_SLOTS];   // when the lock was first seen to be gone
	int32_t waiting[MAX_SLOTS];    // how many of its threads wait for a card
	int64_t gave_up_at[MAX_CARDS]; // when a wait last ran out
	int64_t gave_up_on[MAX_CARDS]; // the size that it was for
	struct refusal refusal[MAX_REFUSALS];
	struct holding holding[MAX_CARDS][MAX_SLOTS];
};

// A borrower sends this to the socket, and gets one byte back: 1 if its ceiling is now that high.
struct loan_request {
	int64_t card, ceiling;
};
