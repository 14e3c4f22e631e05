// NVIDIA's checkpoint calls, as far as gpushare makes them.
#pragma once

// Each takes a pid and a pointer. GetRestoreThreadId writes an int there, and the others read this.
struct checkpoint_args {
	unsigned lock_timeout_ms;
	unsigned reserved[15];
} __attribute__((aligned(8)));

typedef int (*checkpoint_call)(int pid, void *args);
