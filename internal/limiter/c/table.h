// A hash table of what a process has on its cards, by address or handle. The caller locks it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct entry {
	uint64_t key; // never 0
	int64_t bytes;
	void *owner;
	int card, kind;
};

// A zeroed table is empty.
struct table {
	struct entry *entries;
	size_t room, count;
};

struct entry *table_find(struct table *, uint64_t key);
bool table_put(struct table *, struct entry);  // false if there is no memory for it; the key must be new
void table_remove(struct table *, struct entry *); // may move another entry into its place
