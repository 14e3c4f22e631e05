// Memory from cuMemCreate. It is freed when its last handle and its last mapping are gone.
#include <stdlib.h>

#include "process.h"

struct memory {
	uint64_t handle;
	int64_t bytes;
	int card, references;
};

// Other locations are the host's RAM.
int card_at(const struct properties *p) { return p && p->location.type == ON_DEVICE ? card_of(p->location.id) : NO_CARD; }

// These three need the lock.

static struct memory *memory_by(struct table *table, uint64_t key) {
	struct entry *e = table_find(table, key);
	return e ? e->owner : NULL;
}

static void forget_handle(uint64_t handle) {
	struct entry *e = table_find(&process->handles, handle);
	if (e) table_remove(&process->handles, e);
}

static void let_go(struct memory *m) {
	if (!m || --m->references > 0) return;
	tally_add(m->card, PLAIN, -m->bytes);
	if (memory_by(&process->handles, m->handle) == m) forget_handle(m->handle);
	free(m);
}

int new_virtual(uint64_t *handle, size_t bytes, const struct properties *p, uint64_t flags) {
	struct claim claim = {.card = card_at(p), .amount = tally_size(bytes, 1), .reclaim = reclaim};
	int result = WITHIN(&claim, real.cuMemCreate(handle, bytes, p, flags));
	if (result != SUCCESS) return result;
	struct memory *m = malloc(sizeof *m);
	lock();
	forget_handle(*handle);
	if (!m) {
		tally_add(claim.card, PLAIN, -claim.amount);
	} else {
		*m = (struct memory){*handle, claim.amount, claim.card, 1};
		if (!table_put(&process->handles, (struct entry){.key = *handle, .owner = m})) let_go(m);
	}
	unlock();
	return result;
}

int virtual_retained(int result, uint64_t *handle) {
	if (result != SUCCESS) return result;
	lock();
	struct memory *m = memory_by(&process->handles, *handle);
	if (m) m->references++;
	unlock();
	return result;
}

// The lock is held across the call, as another thread may be given the same handle at once.
int release_virtual(uint64_t handle) {
	lock();
	int result = real.cuMemRelease(handle);
	if (result == SUCCESS) let_go(memory_by(&process->handles, handle));
	unlock();
	return result;
}

// Imported memory has a mapping too, with no owner, so that an unmap can step over it.
int virtual_mapped(int result, address at, size_t bytes, uint64_t handle) {
	if (result != SUCCESS) return result;
	lock();
	struct memory *m = memory_by(&process->handles, handle);
	if (!table_find(&process->mappings, at) && table_put(&process->mappings, (struct entry){.key = at, .bytes = bytes, .owner = m}) && m) m->references++;
	unlock();
	return result;
}

// One call can unmap many mappings in a row. The program owns the addresses, so no other thread is given them meanwhile.
int virtual_unmapped(int result, address at, size_t bytes) {
	if (result != SUCCESS) return result;
	lock();
	for (address end = at + bytes; at < end;) {
		struct entry *e = table_find(&process->mappings, at);
		at += e ? (address)e->bytes : PAGE;
		if (!e) continue;
		let_go(e->owner);
		table_remove(&process->mappings, e);
	}
	unlock();
	return result;
}
