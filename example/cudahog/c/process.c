// The checkpoint calls, made on another process.
#include "hog.h"

#include <err.h>
#include <stdio.h>
#include <string.h>

void call_on_process(const char *call, int pid) {
#define is(name) (strcmp(call, name) == 0)
	enum { LOCK_TIMEOUT_MS = 1000 };
	unsigned arguments[16] __attribute__((aligned(8))) = {is("lock") ? LOCK_TIMEOUT_MS : 0};
	int result, value = -1;
	// The caller needs no card of its own, so cuInit may fail.
	(void)TRY(cuInit, 0);
	if (is("thread")) result = TRY(cuCheckpointProcessGetRestoreThreadId, pid, &value);
	else if (is("state")) result = TRY(cuCheckpointProcessGetState, pid, &value);
	else if (is("lock")) result = TRY(cuCheckpointProcessLock, pid, arguments);
	else if (is("checkpoint")) result = TRY(cuCheckpointProcessCheckpoint, pid, arguments);
	else if (is("restore")) result = TRY(cuCheckpointProcessRestore, pid, arguments);
	else if (is("unlock")) result = TRY(cuCheckpointProcessUnlock, pid, arguments);
	else errx(2, "process takes thread, state, lock, checkpoint, restore or unlock, not \"%s\"", call);
	if (result == 0 && value >= 0) printf("%s %d\n", call, value);
	else printf("%s: %d\n", call, result);
}
