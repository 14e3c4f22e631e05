// What the two ends of a checkpoint call share: checkpoint.c runs in the caller, and target.c in the process that it names.
#pragma once

#include "model.h"

enum process_state { RUNNING, LOCKED, CHECKPOINTED, FAILED };

enum call { ASK_STATE, ASK_LOCK, ASK_CHECKPOINT, ASK_RESTORE, ASK_UNLOCK };

// One word, so that a caller that is killed leaves a whole request or none.
union request {
	uint64_t word;
	struct { uint32_t timeout_ms; uint16_t serial, call; };
};

#define RESTORE_THREAD "cuda-restore"
