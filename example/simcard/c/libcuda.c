// A stand-in for libcuda.so.1, which only starts and counts cards. The workload does the allocating.
#include "state.h"

#include <glob.h>

#define API __attribute__((visibility("default")))

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100 };

static int cards;

API int cuInit(unsigned flags) {
	if (flags != 0) return INVALID_VALUE;
	glob_t nodes;
	if (!may_open("/dev/nvidiactl") || !may_open("/dev/nvidia-uvm") || glob("/dev/nvidia[0-9]*", 0, NULL, &nodes) != 0) return NO_DEVICE;
	cards = 0;
	for (char **node = nodes.gl_pathv; *node; node++) cards += may_open(*node);
	globfree(&nodes);
	return cards ? SUCCESS : NO_DEVICE;
}

API int cuDeviceGetCount(int *count) {
	*count = cards;
	return cards ? SUCCESS : NOT_INITIALIZED;
}

API int cuGetErrorName(int error, const char **name) {
	*name = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : error == NOT_INITIALIZED ? "CUDA_ERROR_NOT_INITIALIZED" : NULL;
	return *name ? SUCCESS : INVALID_VALUE;
}
