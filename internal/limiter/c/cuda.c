// The front on libcuda: its exports, and what it says of the card's size.
#include <string.h>

#include "front.h"
#include "process.h"

enum { NOT_SUPPORTED = 801 };

struct real real;
struct process *process;

static int swap_in_hook(int result, void **function);

static int show(int result, int device, size_t *left, size_t *total) {
	int card = result == SUCCESS ? card_of(device) : NO_CARD;
	if (card == NO_CARD) return result;
	if (left) current_owner(device);
	struct view view = tally_view(card);
	if (left) *left = view.free;
	if (total) *total = view.total;
	return result;
}

static int show_32(int result, int device, unsigned *left, unsigned *total) {
	if (result != SUCCESS) return result;
	size_t wide_left = left ? *left : 0, wide_total = total ? *total : 0;
	show(result, device, left ? &wide_left : NULL, &wide_total);
	if (left) *left = wide_left < UINT32_MAX ? wide_left : UINT32_MAX;
	if (total) *total = wide_total < UINT32_MAX ? wide_total : UINT32_MAX;
	return result;
}

// The bodies in HOOKS that make NVIDIA's call at a time of their own choosing.

#define NEW_CONTEXT(context, device, call) \
	({ \
		struct claim claim = {.card = card_of(device), .kind = CONTEXTS, .amount = 1, .reclaim = reclaim}; \
		context_made(WITHIN(&claim, call), context, &claim); \
	})

// Code has no size that could be booked, but it must wait out a shortage too. A call that succeeds pays nothing for that.
#define LOAD_CODE(call) \
	({ \
		int result = call; \
		if (result == OUT_OF_MEMORY) { \
			struct claim claim = unsized_claim(); \
			result = WITHIN(&claim, call); \
		} \
		result; \
	})

#define NEW_BLOCK(table, kind, bytes, key, call) \
	({ \
		struct block block = plan_block(kind, bytes); \
		int result = WITHIN(&block.claim, call); \
		if (result == SUCCESS) keep_block(&process->table, (uint64_t)(key), &block); \
		result; \
	})

// The block leaves the table first, as another thread may get its address at once.
#define FREE_BLOCK(table, key, call) \
	({ \
		struct entry taken = take_block(&process->table, (uint64_t)(key)); \
		block_freed(call, &process->table, taken); \
	})

#define FROM_POOL(at, bytes, pool, stream, call) \
	({ \
		struct pooled pooled = plan_pooled(bytes, pool, stream); \
		pooled.refused ? OUT_OF_MEMORY : pooled_made(WITHIN(&pooled.claim, call), at, stream, &pooled); \
	})

// STREAM spells out the stream that 0 stands for.
#define STREAM(stream) ((stream) ?: strstr(__func__, "_ptsz") ? (void *)2 : (void *)1)

// For a call that waits for the card.
#define AT_WORK(call) \
	({ \
		struct wait wait = begin_wait(); \
		end_wait(wait, call); \
	})

#define IN_TURN(stream, call) (await_turn(STREAM(stream)), call)

#define DEFINE(name, parameters, body) \
	EXPORT int name parameters { \
		int (*REAL) parameters = real.name; \
		return !REAL ? NOT_SUPPORTED : !process ? OUT_OF_MEMORY : (body); \
	}
HOOKS(DEFINE)

// The driver's answer says which version and which default stream the caller gets, so it is matched by its address.
static int swap_in_hook(int result, void **function) {
	if (result != SUCCESS || !function || !*function) return result;
#define SWAP(name, parameters, body) \
	if (*function == (void *)real.name) *function = (void *)name;
	HOOKS(SWAP)
	return result;
}

// Loading books nothing: NVML loads libcuda only to ask its version.
__attribute__((constructor)) static void start(void) {
#define FIND(name, parameters, body) real.name = real_function(#name);
	HOOKS(FIND) QUERIES(FIND)
	process = wiped_on_fork(sizeof *process);
	tally_open();
}
