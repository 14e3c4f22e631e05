// The cuCheckpointProcess calls. Each leaves a request for the restore thread of another process, and waits for its answer.
#include "checkpoint.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>

struct lock_arguments { unsigned timeout_ms; unsigned char reserved[60]; };
// The other calls take these. The model cannot move a process to another card, so Restore's must be zero too.
struct arguments { unsigned char reserved[64]; };

static bool all_zero(const unsigned char *bytes, size_t count) {
	while (count > 0 && bytes[count - 1] == 0) count--;
	return count == 0;
}

static bool belongs_to(int target, pid_t pid) {
	pid_t owner;
	return byte_locked(TARGET_LOCKS + target, &owner) && owner == pid;
}

static result find_target(pid_t pid, int *target) {
	LOCK;
	if (pid <= 0) return INVALID_VALUE;
	if (!open_state()) return SYSTEM_NOT_READY;
	for (*target = 0; *target < state->targets_used; ++*target)
		if (belongs_to(*target, pid)) return SUCCESS;
	return NOT_INITIALIZED;
}

// Waits until the request with that serial number has its answer. Fails if the process ends first.
static result await_answer(int target, pid_t pid, uint16_t serial) {
	_Atomic uint32_t *answered = &state->targets[target].answered;
	for (uint32_t latest = *answered; (int16_t)(latest - serial) < 0; latest = *answered) {
		if (!belongs_to(target, pid)) return OPERATING_SYSTEM;
		await_change(answered, latest, now() + POLL);
	}
	return belongs_to(target, pid) ? SUCCESS : OPERATING_SYSTEM;
}

// A process serves one request at a time, so this first waits out any other, even one whose caller has died.
static result ask(pid_t pid, enum call call, unsigned timeout_ms, enum process_state *after) {
	int index;
	TRY(find_target(pid, &index));
	struct target *target = &state->targets[index];
	union request last = {target->request}, mine = {.timeout_ms = timeout_ms, .call = call};
	do {
		TRY(await_answer(index, pid, last.serial));
		mine.serial = last.serial + 1;
	} while (!atomic_compare_exchange_strong(&target->request, &last.word, mine.word));
	target->bell++;
	announce_change(&target->bell);
	TRY(await_answer(index, pid, mine.serial));
	if (after) *after = target->state;
	return target->results[mine.serial % KEPT_RESULTS];
}

static result ask_plainly(pid_t pid, enum call call, const struct arguments *arguments) {
	if (arguments && !all_zero(arguments->reserved, sizeof arguments->reserved)) return INVALID_VALUE;
	return ask(pid, call, 0, NULL);
}

static bool names_restore_thread(const char *path) {
	char name[32] = "";
	FILE *file = fopen(path, "re");
	if (!file) return false;
	bool same = fgets(name, sizeof name, file) && strcmp(name, RESTORE_THREAD "\n") == 0;
	fclose(file);
	return same;
}

// The id comes from /proc, as the thread itself knows only the one in its own namespace.
API result cuCheckpointProcessGetRestoreThreadId(int pid, int *tid) {
	int target;
	if (!tid) return INVALID_VALUE;
	TRY(find_target(pid, &target));
	char pattern[64];
	glob_t names;
	snprintf(pattern, sizeof pattern, "/proc/%d/task/*/comm", pid);
	if (glob(pattern, 0, NULL, &names) != 0) return OPERATING_SYSTEM;
	bool found = false;
	for (char **path = names.gl_pathv; *path && !found; path++)
		found = names_restore_thread(*path) && sscanf(*path, "/proc/%*d/task/%d", tid) == 1;
	globfree(&names);
	return found ? SUCCESS : OPERATING_SYSTEM;
}

API result cuCheckpointProcessGetState(int pid, enum process_state *out) { return out ? ask(pid, ASK_STATE, 0, out) : INVALID_VALUE; }

API result cuCheckpointProcessLock(int pid, struct lock_arguments *arguments) {
	if (arguments && !all_zero(arguments->reserved, sizeof arguments->reserved)) return INVALID_VALUE;
	return ask(pid, ASK_LOCK, arguments ? arguments->timeout_ms : 0, NULL);
}

API result cuCheckpointProcessCheckpoint(int pid, struct arguments *arguments) { return ask_plainly(pid, ASK_CHECKPOINT, arguments); }

// No simulated card is in persistence mode, so the caller must have tried cuInit.
API result cuCheckpointProcessRestore(int pid, struct arguments *arguments) {
	return process.init_tried ? ask_plainly(pid, ASK_RESTORE, arguments) : NOT_INITIALIZED;
}

API result cuCheckpointProcessUnlock(int pid, struct arguments *arguments) { return ask_plainly(pid, ASK_UNLOCK, arguments); }
