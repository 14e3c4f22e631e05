// The part of nvml.c that lists MIG instances. No call here makes or destroys one.

static status reach_instance(device d) {
	TRY(reach(d));
	return is_instance(d) ? SUCCESS : NOT_SUPPORTED;
}

API status nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
	TRY(reach_whole(d));
	*current = *pending = has(d, MIG);
	return has(d, MIG) || (card_of(d)->capability_major >= 8 && card_of(d)->capability_minor == 0) ? SUCCESS : NOT_SUPPORTED;
}

API status nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *count) {
	TRY(reach_whole(d));
	*count = has(d, MIG) ? MAX_PLACES : 0;
	return SUCCESS;
}

API status nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned index, device *out) {
	TRY(reach_whole(d));
	if (!has(d, MIG)) return NOT_SUPPORTED;
	if (index >= MAX_PLACES) return INVALID_ARGUMENT;
	if (!card_of(d)->places[index]) return NOT_FOUND;
	*out = d + 1 + index;
	return SUCCESS;
}

API status nvmlDeviceIsMigDeviceHandle(device d, unsigned *is) {
	TRY(reach(d));
	*is = is_instance(d);
	return SUCCESS;
}

API status nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device d, device *out) {
	TRY(reach(d));
	*out = handle_of(gpu_of(d));
	return is_instance(d) ? SUCCESS : INVALID_ARGUMENT;
}

API status nvmlDeviceGetGpuInstanceId(device d, unsigned *id) {
	TRY(reach_instance(d));
	*id = card_of(d)->instance_id;
	return SUCCESS;
}

API status nvmlDeviceGetComputeInstanceId(device d, unsigned *id) {
	TRY(reach_instance(d));
	*id = compute_of(d);
	return SUCCESS;
}

enum { MULTIPROCESSORS_A_SLICE = 14 };

static unsigned compute_slices(const struct card *instance) { return instance->computes > 1 ? 1 : instance->slices; }

struct attributes { unsigned multiprocessors, engines[5], slices, compute_slices; unsigned long long mib; };

API status nvmlDeviceGetAttributes_v2(device d, struct attributes *out) {
	TRY(reach_instance(d));
	struct card *c = card_of(d);
	*out = (struct attributes){compute_slices(c) * MULTIPROCESSORS_A_SLICE, {0}, c->slices, compute_slices(c), c->total};
	return SUCCESS;
}

// NVIDIA's toolkit names an instance's profile with the rest. Here the handle of a GPU instance or of a
// compute instance is that of its MIG device, and a profile's id is its number of slices.

static status find_instance(device parent, unsigned id, unsigned compute, device *out) {
	for (device d = parent + 1; d <= parent + MAX_PLACES; d++) {
		if (!occupant(d) || card_of(d)->instance_id != id || compute_of(d) != (int)compute) continue;
		*out = d;
		return SUCCESS;
	}
	return NOT_FOUND;
}

API status nvmlDeviceGetGpuInstanceById(device d, unsigned id, device *out) {
	TRY(reach_whole(d));
	return !has(d, MIG) ? NOT_SUPPORTED : geteuid() != 0 ? NO_PERMISSION : find_instance(d, id, 0, out);
}

API status nvmlGpuInstanceGetComputeInstanceById(device d, unsigned id, device *out) {
	TRY(reach_instance(d));
	return find_instance(handle_of(gpu_of(d)), card_of(d)->instance_id, id, out);
}

struct placed { unsigned id, profile, start, size; };
struct gpu_instance_info { device parent; struct placed placed; };
struct compute_instance_info { device parent, gpu_instance; struct placed placed; };

API status nvmlGpuInstanceGetInfo(device d, struct gpu_instance_info *out) {
	TRY(reach_instance(d));
	*out = (struct gpu_instance_info){handle_of(gpu_of(d)), {card_of(d)->instance_id, card_of(d)->slices, place_of(d), card_of(d)->slices}};
	return SUCCESS;
}

API status nvmlComputeInstanceGetInfo_v2(device d, struct compute_instance_info *out) {
	TRY(reach_instance(d));
	unsigned slices = compute_slices(card_of(d));
	*out = (struct compute_instance_info){handle_of(gpu_of(d)), NULL, {compute_of(d), slices, compute_of(d), slices}};
	return find_instance(out->parent, card_of(d)->instance_id, 0, &out->gpu_instance);
}

// By NVML_GPU_INSTANCE_PROFILE_* and NVML_COMPUTE_INSTANCE_PROFILE_*, as far as an A100 has them.
static const unsigned profile_slices[] = {1, 2, 3, 4, 7};
enum { PROFILES = sizeof profile_slices / sizeof *profile_slices };

struct gpu_profile { unsigned id, peer_to_peer, slices, instances, multiprocessors, engines[5]; unsigned long long mib; };
struct compute_profile { unsigned id, slices, instances, multiprocessors, engines[5]; };

API status nvmlDeviceGetGpuInstanceProfileInfo(device d, unsigned profile, struct gpu_profile *out) {
	TRY(reach_whole(d));
	if (!has(d, MIG) || profile >= PROFILES) return NOT_SUPPORTED;
	unsigned slices = profile_slices[profile];
	*out = (struct gpu_profile){slices, 0, slices, MAX_PLACES / slices, slices * MULTIPROCESSORS_A_SLICE, {0}, 0};
	return SUCCESS;
}

API status nvmlGpuInstanceGetComputeInstanceProfileInfo(device d, unsigned profile, unsigned engines, struct compute_profile *out) {
	TRY(reach_instance(d));
	if (engines != 0) return INVALID_ARGUMENT;
	if (profile >= PROFILES || profile_slices[profile] > card_of(d)->slices) return NOT_SUPPORTED;
	unsigned slices = profile_slices[profile];
	*out = (struct compute_profile){slices, slices, card_of(d)->slices / slices, slices * MULTIPROCESSORS_A_SLICE, {0}};
	return SUCCESS;
}
