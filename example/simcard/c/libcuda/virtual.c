// Virtual memory management. Physical memory lasts until its last handle and its last mapping are gone.
#include "model.h"

static bool whole_pages(size_t size) { return size > 0 && size % PAGE == 0; }

API result cuMemGetAllocationGranularity(size_t *granularity, const struct properties *properties, int option) {
	ENTER;
	int device;
	enum place place;
	TRY(locate(properties, &device, &place));
	if (option != 0 && option != 1) return INVALID_VALUE;
	*granularity = PAGE;
	return SUCCESS;
}

API result cuMemAddressReserve(handle *out, size_t size, size_t alignment, handle hint IGNORED, uint64_t flags) {
	ENTER;
	if (!whole_pages(size) || flags != 0 || alignment & (alignment - 1)) return INVALID_VALUE;
	struct object *range = object_new(RESERVATION, size > alignment ? size : alignment);
	if (!range) return OUT_OF_MEMORY;
	range->size = size;
	*out = range->address;
	return SUCCESS;
}

static bool overlaps(const struct object *mapping, handle start, size_t size) {
	return mapping->mapping.at < start + size && start < mapping->mapping.at + mapping->mapping.bytes;
}

static struct object *mapping_in(handle start, size_t size) {
	EACH(MAPPING, mapping) if (overlaps(mapping, start, size)) return mapping;
	return NULL;
}

// True if mappings fill the range, and none reaches out of it.
static bool wholly_mapped(handle start, size_t size) {
	size_t covered = 0;
	EACH(MAPPING, mapping) {
		if (!overlaps(mapping, start, size)) continue;
		if (mapping->mapping.at < start || mapping->mapping.at + mapping->mapping.bytes > start + size) return false;
		covered += mapping->mapping.bytes;
	}
	return size > 0 && covered == size;
}

API result cuMemAddressFree(handle start, size_t size) {
	ENTER;
	struct object *range = object_at(start, RESERVATION);
	if (!range || range->size != size || mapping_in(start, size)) return INVALID_VALUE;
	object_delete(range);
	return SUCCESS;
}

API result cuMemCreate(handle *out, size_t size, const struct properties *properties, uint64_t flags) {
	ENTER;
	int device;
	enum place place;
	TRY(locate(properties, &device, &place));
	if (!out || !whole_pages(size) || flags != 0 || place == MANAGED) return INVALID_VALUE;
	struct object *physical = size <= LARGEST ? object_new(PHYSICAL, 0) : NULL;
	if (!physical) return OUT_OF_MEMORY;
	result taking = resize(device, place, 0, size);
	if (taking != SUCCESS) {
		object_delete(physical);
		return taking;
	}
	physical->device = device;
	physical->place = place;
	physical->physical.bytes = size;
	physical->physical.handles = 1;
	*out = physical->address;
	return SUCCESS;
}

static void free_if_unused(struct object *physical) {
	if (physical->physical.handles > 0 || physical->physical.mappings > 0) return;
	resize(physical->device, physical->place, physical->physical.bytes, 0);
	object_delete(physical);
}

API result cuMemRelease(handle name) {
	ENTER;
	struct object *physical = object_at(name, PHYSICAL);
	if (!physical || physical->physical.handles == 0) return INVALID_VALUE;
	physical->physical.handles--;
	free_if_unused(physical);
	return SUCCESS;
}

API result cuMemMap(handle start, size_t size, size_t offset, handle name, uint64_t flags) {
	ENTER;
	struct object *physical = object_at(name, PHYSICAL), *range = object_around(start);
	if (!physical || !whole_pages(size) || size > physical->physical.bytes || offset != 0 || flags != 0) return INVALID_VALUE;
	if (!range || range->kind != RESERVATION || start % PAGE != 0 || start + size > range->address + range->size) return INVALID_VALUE;
	if (mapping_in(start, size)) return INVALID_VALUE;
	struct object *mapping = object_new(MAPPING, 0);
	if (!mapping) return OUT_OF_MEMORY;
	mapping->mapping.at = start;
	mapping->mapping.bytes = size;
	mapping->mapping.physical = physical;
	physical->physical.mappings++;
	return SUCCESS;
}

API result cuMemUnmap(handle start, size_t size) {
	ENTER;
	if (!wholly_mapped(start, size)) return INVALID_VALUE;
	EACH(MAPPING, mapping) {
		if (!overlaps(mapping, start, size)) continue;
		mapping->mapping.physical->physical.mappings--;
		free_if_unused(mapping->mapping.physical);
		object_delete(mapping);
	}
	return SUCCESS;
}

API result cuMemSetAccess(handle start, size_t size, const void *descriptions, size_t count) {
	ENTER;
	return descriptions && count > 0 && wholly_mapped(start, size) ? SUCCESS : INVALID_VALUE;
}

API result cuMemRetainAllocationHandle(handle *out, handle address) {
	ENTER;
	struct object *mapping = mapping_in(address, 1);
	if (!mapping) return INVALID_VALUE;
	mapping->mapping.physical->physical.handles++;
	*out = mapping->mapping.physical->address;
	return SUCCESS;
}

// PyTorch requires these two before it uses virtual memory at all. Sharing between processes is not modelled.
API result cuMemExportToShareableHandle(void *out IGNORED, handle name IGNORED, int type IGNORED, uint64_t flags IGNORED) { return NOT_SUPPORTED; }
API result cuMemImportFromShareableHandle(handle *out IGNORED, void *shared IGNORED, int type IGNORED) { return NOT_SUPPORTED; }
