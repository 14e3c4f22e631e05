// Devices, and the contexts on them.
#include "process.h"

// It goes by UUID, as CUDA_VISIBLE_DEVICES can put the cards in any order.
int card_of(int device) {
	if (device < 0 || device >= MAX_DEVICES) return NO_CARD;
	int *known = &process->devices[device].card_plus_two;
	uint8_t uuid[16];
	if (!__atomic_load_n(known, __ATOMIC_RELAXED)) {
		// Of a MIG instance, the first version gives the parent's UUID.
		if (!ASK(cuDeviceGetUuid_v2, uuid, device) && !ASK(cuDeviceGetUuid, uuid, device)) return NO_CARD;
		__atomic_store_n(known, tally_card(uuid) + 2, __ATOMIC_RELAXED);
	}
	return __atomic_load_n(known, __ATOMIC_RELAXED) - 2;
}

int current_device(void) {
	int device;
	return ASK(cuCtxGetDevice, &device) ? device : NO_DEVICE;
}

static int64_t card_free(void) {
	size_t left, total;
	return ASK(cuMemGetInfo_v2, &left, &total) ? tally_size(left, 1) : 0;
}

struct claim unsized_claim(void) { return (struct claim){.card = card_of(current_device()), .card_free = card_free}; }

// Returns whether that is a change.
static bool set_primary(int device, bool has) {
	bool *flag = &process->devices[device].has_primary;
	return __atomic_load_n(flag, __ATOMIC_SEQ_CST) != has && __atomic_exchange_n(flag, has, __ATOMIC_SEQ_CST) != has;
}

// Any context that cuCtxCreate did not make is the primary one, or a green one that lives in it.
void *current_owner(int device) {
	void *context = NULL;
	(void)ASK(cuCtxGetCurrent, &context);
	lock();
	bool created = table_find(&process->contexts, (uint64_t)context);
	unlock();
	if (created) return context;
	if (set_primary(device, true)) tally_add(card_of(device), CONTEXTS, 1);
	return &process->devices[device];
}

// Needs the lock.
static void drop_context(void *context) {
	struct entry *e = table_find(&process->contexts, (uint64_t)context);
	if (!e) return;
	drop_blocks_of(context);
	tally_end_context(e->card);
	table_remove(&process->contexts, e);
}

int context_made(int result, void **context, struct claim *claim) {
	if (result != SUCCESS) return result;
	lock();
	drop_context(*context);
	if (!table_put(&process->contexts, (struct entry){.key = (uint64_t)*context, .card = claim->card})) tally_add(claim->card, CONTEXTS, -1);
	unlock();
	return result;
}

int context_ended(int result, void *context) {
	if (result != SUCCESS) return result;
	lock();
	drop_context(context);
	unlock();
	return result;
}

int retain_primary(void **context, int device) {
	int card = card_of(device);
	if (card == NO_CARD) return real.cuDevicePrimaryCtxRetain(context, device);
	// Of several threads that start at once, one books the context.
	struct claim claim = {.card = card, .kind = CONTEXTS, .reclaim = reclaim};
	pthread_mutex_lock(&process->devices[device].starting);
	claim.amount = !__atomic_load_n(&process->devices[device].has_primary, __ATOMIC_SEQ_CST);
	int result = WITHIN(&claim, real.cuDevicePrimaryCtxRetain(context, device));
	if (result == SUCCESS && claim.amount && !set_primary(device, true)) tally_add(card, CONTEXTS, -1);
	pthread_mutex_unlock(&process->devices[device].starting);
	return result;
}

int primary_ended(int result, int device) {
	if (result != SUCCESS || card_of(device) == NO_CARD || !set_primary(device, false)) return result;
	lock();
	drop_blocks_of(&process->devices[device]);
	unlock();
	tally_end_context(card_of(device));
	return result;
}

// Only the last release ends it.
int primary_released(int result, int device) {
	unsigned flags;
	int active;
	return ASK(cuDevicePrimaryCtxGetState, device, &flags, &active) && !active ? primary_ended(result, device) : result;
}
