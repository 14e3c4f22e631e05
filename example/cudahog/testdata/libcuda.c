// A stand-in for libcuda.so.1: one card of 8 GiB, which prints each allocation and release, and its first long kernel.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_INITIALIZED = 3, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

static const size_t total = (size_t)8 << 30;
static size_t used;
static int started;
static void *current;

int cuInit(unsigned flags) {
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	started = !visible || *visible;
	return started ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
	*count = 1;
	return started ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
	*device = ordinal;
	return started ? 0 : NOT_INITIALIZED;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
	*context = &started;
	return 0;
}

int cuCtxSetCurrent(void *context) {
	current = context;
	return 0;
}

// A block's address is its size.
int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
	if (current != &started) return INVALID_CONTEXT;
	if (bytes > total - used) return OUT_OF_MEMORY;
	used += *address = bytes;
	printf("+%zu\n", bytes >> 20);
	return 0;
}

int cuMemFree_v2(uint64_t address) {
	used -= address;
	printf("-%zu\n", (size_t)address >> 20);
	return 0;
}

int cuMemGetInfo_v2(size_t *left, size_t *all) {
	*left = total - used;
	*all = total;
	return 0;
}

// A module is its text, and a kernel "runs" by storing the number that its mov names.
static uint64_t stored_at;
static uint32_t stored;

int cuModuleLoadData(const char **module, const char *code) {
	*module = code;
	return current == &started ? 0 : INVALID_CONTEXT;
}

int cuModuleGetFunction(const char **function, const char *module, const char *name) {
	return (*function = strstr(module, name)) ? 0 : NOT_FOUND;
}

int cuLaunchKernel(const char *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
	unsigned shared, void *stream, uint64_t **arguments, void **extra) {
	static int long_kernels;
	if (gx > 1 && long_kernels++ == 0) puts("working");
	stored_at = *arguments[0];
	if (!getenv("KERNELS_DO_NOTHING")) sscanf(strstr(function, "mov.u32"), "%*s %*s %u", &stored);
	return 0;
}

int cuMemcpyDtoH_v2(uint32_t *to, uint64_t from, size_t bytes) {
	*to = from == stored_at ? stored : 0;
	return 0;
}

int cuGetErrorName(int error, const char **name) {
	*name = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
	return !*name;
}
