// Compiles only if the simulated checkpoint calls, and gpushare's declarations of them, agree with NVIDIA's header.

#define cuCheckpointProcessGetRestoreThreadId simulated_GetRestoreThreadId
#define cuCheckpointProcessGetState simulated_GetState
#define cuCheckpointProcessLock simulated_Lock
#define cuCheckpointProcessCheckpoint simulated_Checkpoint
#define cuCheckpointProcessRestore simulated_Restore
#define cuCheckpointProcessUnlock simulated_Unlock
#include "libcuda/checkpoint.c"
#undef cuCheckpointProcessGetRestoreThreadId
#undef cuCheckpointProcessGetState
#undef cuCheckpointProcessLock
#undef cuCheckpointProcessCheckpoint
#undef cuCheckpointProcessRestore
#undef cuCheckpointProcessUnlock

#include "checkpoint/calls.h"

#include <cuda.h>

// Under -Wcast-function-type, a cast must keep the number of parameters, the size of each, and which are pointers.
#define SIGNATURE(name) (__typeof__(&simulated_##name))cuCheckpointProcess##name
void *signatures[] = {SIGNATURE(GetRestoreThreadId), SIGNATURE(GetState), SIGNATURE(Lock), SIGNATURE(Checkpoint), SIGNATURE(Restore), SIGNATURE(Unlock)};

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs)

SAME(sizeof(enum process_state), sizeof(CUprocessState));
SAME(RUNNING, CU_PROCESS_STATE_RUNNING);
SAME(LOCKED, CU_PROCESS_STATE_LOCKED);
SAME(CHECKPOINTED, CU_PROCESS_STATE_CHECKPOINTED);
SAME(FAILED, CU_PROCESS_STATE_FAILED);

SAME(INVALID_VALUE, CUDA_ERROR_INVALID_VALUE);
SAME(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
SAME(OPERATING_SYSTEM, CUDA_ERROR_OPERATING_SYSTEM);
SAME(ILLEGAL_STATE, CUDA_ERROR_ILLEGAL_STATE);
SAME(NOT_READY, CUDA_ERROR_NOT_READY);
SAME(NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED);

SAME(sizeof(struct lock_arguments), sizeof(CUcheckpointLockArgs));
SAME(offsetof(struct lock_arguments, timeout_ms), offsetof(CUcheckpointLockArgs, timeoutMs));
SAME(offsetof(struct lock_arguments, reserved), offsetof(CUcheckpointLockArgs, reserved0));
SAME(sizeof(struct arguments), sizeof(CUcheckpointCheckpointArgs));
SAME(sizeof(struct arguments), sizeof(CUcheckpointRestoreArgs));
SAME(sizeof(struct arguments), sizeof(CUcheckpointUnlockArgs));

#define CALL(name) (checkpoint_call)cuCheckpointProcess##name
checkpoint_call calls[] = {CALL(GetRestoreThreadId), CALL(Lock), CALL(Checkpoint), CALL(Restore), CALL(Unlock)};

#define HOLDS(theirs) SAME(sizeof(struct checkpoint_args), sizeof(theirs)); SAME(_Alignof(struct checkpoint_args), _Alignof(theirs))
HOLDS(CUcheckpointLockArgs);
HOLDS(CUcheckpointCheckpointArgs);
HOLDS(CUcheckpointRestoreArgs);
HOLDS(CUcheckpointUnlockArgs);
SAME(offsetof(struct checkpoint_args, lock_timeout_ms), offsetof(CUcheckpointLockArgs, timeoutMs));
SAME(offsetof(struct checkpoint_args, reserved), offsetof(CUcheckpointLockArgs, reserved0));
