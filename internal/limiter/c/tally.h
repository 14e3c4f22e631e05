// Counts the task's memory across its processes. It calls no CUDA, and takes no
// lock that another process could wait for.
#pragma once

#include <stdbool.h>

#include "../layout.h"
#include "clock.h"

enum { NO_CARD = -1 };

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// The two of CUDA's results that the counting knows.
enum { SUCCESS = 0, OUT_OF_MEMORY = 2 };

// A claim is one call's memory. A claim on NO_CARD is not counted.
struct claim {
	int card;
	enum kind kind;
	int64_t amount; // bytes, or 1 for a context
	// reclaim, if set, frees what the process keeps idle on the card.
	void (*reclaim)(const struct claim *);
	const void *pool;
	// card_free, if set, asks CUDA what the whole card has free. It is for a call whose size is not known, and so is 0.
	int64_t (*card_free)(void);
	int64_t wait_until;
	bool tried_again;
};

// Makes the call once its memory is booked, and again while the card lacks it. After a success the booking stays.
#define WITHIN(claim, call) \
	({ \
		int result_ = OUT_OF_MEMORY; \
		while (tally_book(claim) && tally_retry(claim, result_ = (call))) continue; \
		result_; \
	})

bool tally_open(void); // without the shared files there is no card to count on
int tally_card(const uint8_t uuid[16]);
int64_t tally_size(uint64_t bytes, int64_t step); // rounded up, and small enough for any sum

bool tally_book(struct claim *);
bool tally_retry(struct claim *, int result);

// Counts what is on the card already, or has left it.
void tally_add(int card, enum kind, int64_t amount);

// Counts one context less. What was measured of the process's overhead no longer holds.
void tally_end_context(int card);

// Replaces a claim's booking with its true size. If that passes the limit, it
// notes a refusal and returns false, and the caller undoes the call.
bool tally_correct(struct claim *, int64_t amount);

// Notes a refusal and returns false, if this much could not fit even in an empty share.
bool tally_could_fit(int card, int64_t bytes);

// The card as the task is to see it.
struct view {
	int64_t limit, total, used, free;
};
struct view tally_view(int card);

bool tally_has_neighbours(void); // false if the task neither gives way nor is given way to

// Returns how long launches on the card wait in each CYCLE, or NOT_PACED if the task has no turn there at that steady time.
enum { NOT_PACED = -1 };
int64_t tally_held_for(int card, int64_t at);
bool tally_fills_gaps(int card);

// A neighbour with gpu.compute gives way between these two. The second is only for after a first that returned true.
bool tally_begin_work(void);
void tally_end_work(void);
