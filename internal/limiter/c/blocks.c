// Memory that belongs to a context: plain, pitched and managed blocks, and arrays.
#include "process.h"

// Large blocks take whole pages, and small ones share them. What this misses shows as overhead.
static int64_t on_card(uint64_t bytes) { return tally_size(bytes, bytes > PAGE / 2 ? PAGE : 512); }

struct block plan_block(enum kind kind, uint64_t bytes) {
	int device = current_device(), card = card_of(device);
	struct block block = {.claim = {.card = card, .kind = kind, .amount = on_card(bytes), .reclaim = reclaim}};
	if (card != NO_CARD) block.owner = current_owner(device);
	return block;
}

// Needs the lock.
static void uncount(const struct entry *e) {
	if (e->kind == POOLED) pooled_freed(e->owner);
	else tally_add(e->card, e->kind, -e->bytes);
}

// Needs the lock. An entry that has the key already is of a block whose end the front did not see.
static void put(struct table *table, struct entry e) {
	struct entry *old = table_find(table, e.key);
	if (old) {
		uncount(old);
		*old = e;
	} else if (!table_put(table, e)) {
		uncount(&e);
	}
}

void keep_block(struct table *table, uint64_t key, const struct block *b) {
	if (b->claim.card == NO_CARD) return;
	lock();
	put(table, (struct entry){key, b->claim.amount, b->owner, b->claim.card, b->claim.kind});
	unlock();
}

// The entry's key is 0 for a block that the front does not know, such as another process's.
struct entry take_block(struct table *table, uint64_t key) {
	lock();
	struct entry *e = table_find(table, key), taken = e ? *e : (struct entry){0};
	if (e) table_remove(table, e);
	unlock();
	return taken;
}

int block_freed(int result, struct table *table, struct entry e) {
	if (!e.key) return result;
	lock();
	if (result == SUCCESS) uncount(&e);
	else put(table, e);
	unlock();
	return result;
}

static void drop_from(struct table *table, void *owner) {
	for (struct entry *e = table->entries; table->count && e < table->entries + table->room; e++) {
		while (e->key && e->owner == owner) {
			uncount(e);
			table_remove(table, e);
		}
	}
}

void drop_blocks_of(void *owner) {
	drop_from(&process->blocks, owner);
	drop_from(&process->arrays, owner);
}

static uint64_t product(uint64_t a, uint64_t b) {
	uint64_t result;
	return __builtin_mul_overflow(a, b, &result) ? UINT64_MAX : result;
}

int new_pitched(address *at, size_t *pitch, size_t width, size_t height, unsigned element) {
	enum { USUAL_PITCH = 512 };
	struct block block = plan_block(PLAIN, product(tally_size(width, USUAL_PITCH), height));
	int result = WITHIN(&block.claim, real.cuMemAllocPitch_v2(at, pitch, width, height, element));
	if (result != SUCCESS) return result;
	bool fits = tally_correct(&block.claim, on_card(product(*pitch, height)));
	keep_block(&process->blocks, *at, &block);
	if (fits) return result;
	struct entry taken = take_block(&process->blocks, *at);
	block_freed(real.cuMemFree_v2(*at), &process->blocks, taken);
	return OUT_OF_MEMORY;
}

// A rare format counts as too small rather than too large: the rest shows as overhead.
static uint64_t element_bits(int format, unsigned channels) {
	switch (format) {
	case 0x01: case 0x08: case 0xc0 ... 0xc2: case 0xc6 ... 0xc8: return product(8, channels);
	case 0x02: case 0x09: case 0x10: case 0xc3 ... 0xc5: case 0xc9 ... 0xcb: return product(16, channels);
	case 0x03: case 0x0a: case 0x20: return product(32, channels);
	case 0x91: case 0x92: case 0x97: case 0x98: return 4; // BC1 and BC4
	default: return 8;
	}
}

// CUDA tells the size only of an array that has no memory of its own, so this is an estimate.
uint64_t size_3d(const struct array_3d *d, unsigned levels) {
	if (!d || d->flags & (SPARSE | DEFERRED_MAPPING)) return 0;
	uint64_t bytes = 0;
	for (unsigned level = 0; level < (levels ?: 1) && level < 32; level++) {
		size_t depth = d->flags & (LAYERED | CUBEMAP) ? d->depth : d->depth >> level;
		uint64_t elements = product(product(d->width >> level ?: 1, d->height >> level ?: 1), depth ?: 1);
		bytes += tally_size(product(elements, element_bits(d->format, d->channels)) / 8, 1);
	}
	return bytes;
}

uint64_t size_2d(const struct array_2d *d) { return d ? size_3d(&(struct array_3d){d->width, d->height, 0, d->format, d->channels, 0}, 1) : 0; }
