// Objects and their addresses. Each power of two in size has a region of addresses, so an address leads
// straight to its object. The address that was freed last is given out first, as a real driver may do.
#include "model.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { SMALLEST_CLASS = 9, REGION_BITS = 41 };

static int class_of(size_t size) { return size <= 1 << SMALLEST_CLASS ? SMALLEST_CLASS : 64 - __builtin_clzll(size - 1); }

static struct object *grow(int bits) {
	struct class *class = &process.classes[bits];
	if (class->count == (size_t)1 << (REGION_BITS - bits)) return NULL;
	if (class->count == class->room) {
		size_t room = 2 * class->room + 16;
		struct object **all = realloc(class->all, room * sizeof *all);
		if (!all) return NULL;
		class->all = all;
		class->room = room;
	}
	struct object *object = malloc(sizeof *object);
	if (!object) return NULL;
	object->address = (handle)bits << REGION_BITS | class->count << bits;
	class->all[class->count++] = object;
	return object;
}

struct object *object_new(enum kind kind, size_t size) {
	if (size > LARGEST) return NULL;
	int bits = class_of(size);
	struct object *object = process.classes[bits].unused;
	if (object) process.classes[bits].unused = object->next;
	else object = grow(bits);
	if (!object) return NULL;
	// ctx is the largest member of the union, so this clears them all.
	*object = (struct object){.kind = kind, .address = object->address, .size = size, .next = process.first[kind], .ctx = {0}};
	if (object->next) object->next->previous = object;
	process.first[kind] = object;
	return object;
}

struct object *object_around(handle address) {
	handle bits = address >> REGION_BITS;
	if (bits >= CLASSES) return NULL;
	size_t index = address % ((handle)1 << REGION_BITS) >> bits;
	if (index >= process.classes[bits].count) return NULL;
	struct object *object = process.classes[bits].all[index];
	return object->kind == UNUSED ? NULL : object;
}

struct object *object_at(handle address, enum kind kind) {
	struct object *object = object_around(address);
	return object && object->address == address && object->kind == kind ? object : NULL;
}

void object_delete(struct object *object) {
	if (object->contents) munmap(object->contents, object->size);
	if (object->next) object->next->previous = object->previous;
	if (object->previous) object->previous->next = object->next;
	else process.first[object->kind] = object->next;
	struct class *class = &process.classes[object->address >> REGION_BITS];
	object->kind = UNUSED;
	object->next = class->unused;
	class->unused = object;
}
