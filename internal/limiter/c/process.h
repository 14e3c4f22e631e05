// What the CUDA front knows of its own process.
#pragma once

#include <pthread.h>

#include "calls.h"
#include "table.h"
#include "tally.h"

enum { MAX_DEVICES = 64, NO_DEVICE = -1, PAGE = 2 << 20, BATCHES = 256 };
enum { POOLED = KINDS }; // a block's kind, if its pool is counted in its place

// lock guards the tables, pools and the devices' counts. It is never held across a wait.
extern struct process {
	pthread_mutex_t lock;
	struct table blocks, arrays; // the owner is a context or a pool
	struct table contexts;       // those from cuCtxCreate
	struct table handles, mappings;
	struct table graphs; // those whose memory is on the card
	struct pool *pools;
	bool has_graph_memory;
	struct device {
		int card_plus_two; // 0 until it is known
		bool has_primary;  // the device itself is the owner of the primary context's blocks
		pthread_mutex_t starting;
		int64_t graph_memory;
	} devices[MAX_DEVICES];
	// A batch is the launches of one thread on one stream, between two looks at that stream.
	struct batch {
		int left, doublings;
		int64_t began;
	} batches[BATCHES];
	// The program's last long wait for the card.
	int64_t long_wait, long_wait_ended;
} *process;

static inline void lock(void) { pthread_mutex_lock(&process->lock); }
static inline void unlock(void) { pthread_mutex_unlock(&process->lock); }

// contexts.c

int card_of(int device);
int current_device(void);
struct claim unsized_claim(void); // for a call that takes an unknown amount on the current device
void *current_owner(int device); // counts the context, if the front did not see it made
int context_made(int result, void **context, struct claim *);
int context_ended(int result, void *context);
int retain_primary(void **context, int device);
int primary_released(int result, int device);
int primary_ended(int result, int device);

// blocks.c

struct block {
	struct claim claim;
	void *owner;
};
struct block plan_block(enum kind, uint64_t bytes);
void keep_block(struct table *, uint64_t key, const struct block *);
struct entry take_block(struct table *, uint64_t key);
int block_freed(int result, struct table *, struct entry);
void drop_blocks_of(void *owner); // needs the lock
int new_pitched(address *at, size_t *pitch, size_t width, size_t height, unsigned element);
uint64_t size_2d(const struct array_2d *);
uint64_t size_3d(const struct array_3d *, unsigned levels);

// virtual.c

int card_at(const struct properties *);
int new_virtual(uint64_t *handle, size_t bytes, const struct properties *, uint64_t flags);
int virtual_retained(int result, uint64_t *handle);
int release_virtual(uint64_t handle);
int virtual_mapped(int result, address at, size_t bytes, uint64_t handle);
int virtual_unmapped(int result, address at, size_t bytes);

// pools.c

struct pooled {
	struct claim claim;
	struct pool *pool;
	bool refused;
};
struct pooled plan_pooled(size_t bytes, void *pool, void *stream);
int pooled_made(int result, address *at, void *stream, struct pooled *);
void pooled_freed(struct pool *); // needs the lock
int pool_created(int result, void **pool, const struct properties *);
int pool_named(int result, void **pool, const struct location *, int type);
int destroy_pool(void *pool);
int pools_may_have_shrunk(int result);
void reclaim(const struct claim *);

// One thread's capture forbids many calls in all threads, unless they are in relaxed mode.
static inline int swap_capture_mode(int mode) {
	(void)ASK(cuThreadExchangeStreamCaptureMode, &mode);
	return mode;
}

// graphs.c

bool admit_graph_memory(int card, size_t bytes);
bool admit_node(const struct memory_node *);
const struct memory_node *memory_of(const struct node *);
int upload_graph(void *graph, void *stream);
int prepare_graph(void *graph, void *stream);
int recount_graphs(int result);
void forget_graph(void *graph);
void trim_graphs(int card);

// turns.c

struct wait {
	bool counted;
	int64_t began; // 0 if the task has no neighbours
};
struct wait begin_wait(void);
int end_wait(struct wait, int result);
void await_turn(void *stream);
