// Takes the same 2,000 MiB from a pool again and again, and creates the file that it is given once it has begun.
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAllocAsync(uint64_t *, size_t, void *), cuMemFreeAsync(uint64_t, void *);

int main(int count, char **args) {
	void *context;
	if (count != 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 2;
	for (uint64_t at, turn = 0; cuMemAllocAsync(&at, 2000 << 20, NULL) == 0 && cuMemFreeAsync(at, NULL) == 0; turn++)
		if (turn == 0) creat(args[1], 0644);
	return 1;
}
