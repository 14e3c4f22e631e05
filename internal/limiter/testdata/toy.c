// With LIBRARY it is the least of a libcuda, and otherwise a program that uses one.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

int cuInit(unsigned), cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t), cuMemGetInfo_v2(size_t *, size_t *), cuOfTheFuture(void);

#ifdef LIBRARY
int cuInit(unsigned flags) { return flags; }
int cuDeviceGetUuid(char *uuid, int device) { return !memset(uuid, 0x11 + device, 16); }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuMemAlloc_v2(uint64_t *at, size_t bytes) { return !(*at = bytes); }
int cuMemFree_v2(uint64_t at) { return !at; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { return !(*left = *total = 1); }
int cuOfTheFuture(void) { return 42; }
__asm__(".pushsection .note.cuda.fwd_compatibility, \"\", %note\n.ascii \"the toolkit's\"\n.popsection");
#else
int main(void) {
	uint64_t at;
	size_t left, total;
	int first = cuMemAlloc_v2(&at, 600 << 20), second = cuMemAlloc_v2(&at, 602 << 20);
	if (cuInit(0) || cuMemGetInfo_v2(&left, &total) || cuMemFree_v2(at)) return 1;
	printf("%d %d, %zu of %zu, %d, %d\n", first, second, left >> 20, total >> 20, cuMemAlloc_v2(&at, 602 << 20), cuOfTheFuture());
	return 0;
}
#endif
