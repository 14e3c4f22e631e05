// The restore thread, which does the work of the checkpoint calls inside the process that they name.
// From a Lock to the Unlock it holds the library's lock, so every other thread's CUDA calls block.
#include "checkpoint.h"

#include <semaphore.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

// What a checkpoint took from each device. Objects' contents are in RAM all along, so the copy has only their weight.
struct copy { char *bytes; size_t size; };

// Visits each device on which the process has memory, or had before its checkpoint.
#define EACH_USED(device) \
	for (int device = 0; device < process.device_count; device++) \
		if (process.devices[device].taken[ON_CARD] > 0)

static int64_t mib_on(int device) { return round_up(process.devices[device].taken[ON_CARD], MIB) / MIB; }

static bool any_card_has(enum fault fault) {
	EACH_USED(device) if (card_of(device)->faults & fault) return true;
	return false;
}

static bool clears_by(struct card *card, enum fault fault, int64_t deadline) {
	if (!(card->faults & fault)) return true;
	card->hanging++;
	while (card->faults & fault && now() < deadline) nap(POLL);
	card->hanging--;
	return !(card->faults & fault);
}

static result lock_process(uint32_t timeout_ms) {
	int64_t deadline = timeout_ms ? now() + timeout_ms * INT64_C(1000000) : INT64_MAX;
	if (!lock_by(deadline)) return NOT_READY;
	EACH_USED(device) {
		if (clears_by(card_of(device), LOCK_HANGS, deadline)) continue;
		unlock(&(bool){true});
		return NOT_READY;
	}
	return SUCCESS;
}

// Writes to every page of the copy, no faster than the card's speed.
static void transfer(struct card *card, struct copy copy) {
	enum { CHUNK = 8 * MIB };
	size_t page = getpagesize();
	int64_t began = now();
	card->copying++;
	for (size_t done = 0; done < copy.size;) {
		for (size_t end = done + CHUNK; done < end && done < copy.size; done += page) ((volatile char *)copy.bytes)[done] = 1;
		if (card->copy_speed > 0) nap(began + (int64_t)(1e9 * done / card->copy_speed) - now());
	}
	card->copying--;
}

static void drop(struct copy *copies) {
	EACH_USED(device) {
		if (copies[device].bytes) munmap(copies[device].bytes, copies[device].size);
		copies[device] = (struct copy){0};
	}
}

static void leave_cards(void) { EACH_USED(device) holder_set(process.devices[device].card, 0); }

static result copy_out(int device, struct copy *copy) {
	size_t size = mib_on(device) * MIB;
	char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
	// With small pages, the faults alone would be slower than a card.
	madvise(bytes, size, MADV_HUGEPAGE);
	madvise(bytes, size, MADV_DONTFORK);
	*copy = (struct copy){bytes, size};
	transfer(card_of(device), *copy);
	hang_while(card_of(device), CHECKPOINT_HANGS);
	return card_of(device)->faults & (CHECKPOINT_FAILS | LOST) ? OPERATING_SYSTEM : SUCCESS;
}

static result copy_all_out(struct copy *copies) {
	EACH_USED(device) card_of(device)->checkpoints++;
	for (int device = 0; device < process.device_count; device++)
		if (process.devices[device].taken[MANAGED] > 0) return NOT_SUPPORTED;
	if (any_card_has(MIG)) return OUT_OF_MEMORY;
	EACH_USED(device) TRY(copy_out(device, &copies[device]));
	return SUCCESS;
}

static result copy_all_in(struct copy *copies) {
	EACH_USED(device) card_of(device)->restores++;
	EACH_USED(device) TRY(take(process.devices[device].card, ON_CARD, mib_on(device)));
	EACH_USED(device) {
		transfer(card_of(device), copies[device]);
		hang_while(card_of(device), RESTORE_HANGS);
	}
	return any_card_has(RESTORE_FAILS) ? OPERATING_SYSTEM : SUCCESS;
}

// A checkpoint that fails leaves the process locked and whole.
static result checkpoint(struct copy *copies) {
	result outcome = copy_all_out(copies);
	if (outcome == SUCCESS) leave_cards();
	else drop(copies);
	return outcome;
}

static result restore(struct copy *copies) {
	result outcome = copy_all_in(copies);
	if (outcome == SUCCESS) drop(copies);
	else leave_cards();
	return outcome;
}

static result serve(struct target *target, union request request, struct copy *copies) {
	static const enum process_state needs[] = {[ASK_LOCK] = RUNNING, [ASK_CHECKPOINT] = LOCKED, [ASK_RESTORE] = CHECKPOINTED, [ASK_UNLOCK] = LOCKED},
	                                gives[] = {[ASK_LOCK] = LOCKED, [ASK_CHECKPOINT] = CHECKPOINTED, [ASK_RESTORE] = LOCKED, [ASK_UNLOCK] = RUNNING};
	if (request.call == ASK_STATE) return SUCCESS;
	if (request.call == ASK_RESTORE && target->state == FAILED) return OPERATING_SYSTEM;
	if (target->state != needs[request.call]) return ILLEGAL_STATE;
	result outcome = SUCCESS;
	switch (request.call) {
	case ASK_LOCK: outcome = lock_process(request.timeout_ms); break;
	case ASK_CHECKPOINT: outcome = checkpoint(copies); break;
	case ASK_RESTORE: outcome = restore(copies); break;
	case ASK_UNLOCK: unlock(&(bool){true}); break;
	}
	if (outcome == SUCCESS) target->state = gives[request.call];
	else if (request.call == ASK_RESTORE) target->state = FAILED;
	return outcome;
}

static void answer(struct target *target, union request request, result outcome) {
	target->results[request.serial % KEPT_RESULTS] = outcome;
	target->answered = request.serial;
	announce_change(&target->answered);
}

// Returns an entry that is this process's until it dies, or NULL.
static struct target *claim_target(void) {
	for (int i = 0; i < MAX_TARGETS; i++) {
		if (!lock_byte(TARGET_LOCKS + i)) continue;
		struct target *target = &state->targets[i];
		target->state = RUNNING;
		// A request that the last owner left unanswered is not for this process.
		answer(target, (union request){target->request}, OPERATING_SYSTEM);
		raise_to(&state->targets_used, i + 1);
		return target;
	}
	return NULL;
}

static void *restore_thread(void *started) {
	struct copy copies[MAX_CARDS] = {0};
	prctl(PR_SET_NAME, RESTORE_THREAD);
	struct target *target = claim_target();
	sem_post(started);
	while (target) {
		uint32_t bell = target->bell;
		union request request = {target->request};
		if (request.serial != target->answered) answer(target, request, serve(target, request, copies));
		// Not for ever, since a caller can be killed between its request and the bell.
		else await_change(&target->bell, bell, now() + 100 * TICK);
	}
	return NULL;
}

void become_target(void) {
	sem_t started;
	sem_init(&started, 0, 0);
	if (start_thread(restore_thread, &started))
		while (sem_wait(&started) != 0) continue;
	sem_destroy(&started);
}
