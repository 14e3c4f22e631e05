#include "table.h"

#include <stdlib.h>

// Addresses differ in their middle bits, and the multiplication spreads those.
static size_t home_of(const struct table *t, uint64_t key) { return (key * UINT64_C(0x9e3779b97f4a7c15) >> 32) & (t->room - 1); }

// Returns the key's entry, or the empty one where it would go.
static struct entry *place_of(const struct table *t, uint64_t key) {
	size_t i = home_of(t, key);
	while (t->entries[i].key && t->entries[i].key != key) i = (i + 1) & (t->room - 1);
	return &t->entries[i];
}

struct entry *table_find(struct table *t, uint64_t key) {
	struct entry *e = t->count ? place_of(t, key) : NULL;
	return e && e->key ? e : NULL;
}

static bool grow(struct table *t) {
	struct table larger = {.room = t->room ? 2 * t->room : 64, .count = t->count};
	if (!(larger.entries = calloc(larger.room, sizeof *larger.entries))) return false;
	for (size_t i = 0; i < t->room; i++)
		if (t->entries[i].key) *place_of(&larger, t->entries[i].key) = t->entries[i];
	free(t->entries);
	*t = larger;
	return true;
}

bool table_put(struct table *t, struct entry e) {
	if (!e.key || (2 * t->count >= t->room && !grow(t))) return false;
	*place_of(t, e.key) = e;
	t->count++;
	return true;
}

void table_remove(struct table *t, struct entry *e) {
	size_t mask = t->room - 1, gap = e - t->entries;
	// Each later entry of the run moves back, unless that would put it before its home.
	for (size_t i = (gap + 1) & mask; t->entries[i].key; i = (i + 1) & mask) {
		if (((i - home_of(t, t->entries[i].key)) & mask) < ((i - gap) & mask)) continue;
		t->entries[gap] = t->entries[i];
		gap = i;
	}
	t->entries[gap].key = 0;
	t->count--;
}
