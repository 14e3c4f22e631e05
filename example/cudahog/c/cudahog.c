// Takes memory on a real card as its arguments say. cudahog.go describes the steps.
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20, OUT_OF_MEMORY = 2, MAX_BLOCKS = 1024 };

// The few calls of CUDA's driver API that are needed, so that no CUDA toolkit is.
static int (*cuInit)(unsigned flags);
static int (*cuDeviceGet)(int *device, int ordinal);
static int (*cuDevicePrimaryCtxRetain)(void **context, int device);
static int (*cuCtxSetCurrent)(void *context);
static int (*cuMemAlloc_v2)(uint64_t *address, size_t bytes);
static int (*cuMemFree_v2)(uint64_t address);
static int (*cuMemGetInfo_v2)(size_t *free, size_t *total);
static int (*cuGetErrorName)(int error, const char **name);

static int64_t context_cost = CONTEXT, held; // in MiB
static struct { uint64_t address; int64_t size; } blocks[MAX_BLOCKS];
static int block_count;

static void check(int result, const char *call) {
	const char *name;
	if (result != 0) errx(1, "%s: %s", call, cuGetErrorName(result, &name) == 0 ? name : "an unknown CUDA error");
}

#define CALL(function, ...) check(function(__VA_ARGS__), #function)
#define BIND(function) if (!(function = dlsym(library, #function))) errx(1, "%s", dlerror())

static void start_cuda(void) {
	static void *context;
	if (context) return;
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library) errx(1, "%s: install the NVIDIA driver's CUDA library", dlerror());
	BIND(cuInit);
	BIND(cuDeviceGet);
	BIND(cuDevicePrimaryCtxRetain);
	BIND(cuCtxSetCurrent);
	BIND(cuMemAlloc_v2);
	BIND(cuMemFree_v2);
	BIND(cuMemGetInfo_v2);
	BIND(cuGetErrorName);
	int device;
	CALL(cuInit, 0);
	CALL(cuDeviceGet, &device, 0);
	CALL(cuDevicePrimaryCtxRetain, &context, device);
	CALL(cuCtxSetCurrent, context);
}

// Grows by one allocation, so that a refusal leaves what was held.
static bool use(int64_t size) {
	start_cuda();
	int64_t wanted = size > context_cost ? size - context_cost : 0;
	while (held > wanted) {
		CALL(cuMemFree_v2, blocks[--block_count].address);
		held -= blocks[block_count].size;
	}
	if (held == wanted) return true;
	if (block_count == MAX_BLOCKS) errx(2, "the memory can grow only %d times in a row", MAX_BLOCKS);
	int result = cuMemAlloc_v2(&blocks[block_count].address, (wanted - held) * MIB);
	if (result == OUT_OF_MEMORY) {
		warnx("CUDA out of memory. Tried to allocate %" PRId64 " MiB.", wanted - held);
		return false;
	}
	check(result, "cuMemAlloc_v2");
	blocks[block_count++].size = wanted - held;
	held = wanted;
	return true;
}

static int64_t total(void) {
	size_t left, all;
	start_cuda();
	CALL(cuMemGetInfo_v2, &left, &all);
	return all / MIB;
}

struct unit { const char *name; double scale; };

static const struct unit sizes[] = {{"MiB", 1}, {"MB", 1}, {"GiB", 1024}, {"GB", 1024}, {0}},
                         times[] = {{"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"h", 3600e3}, {0}},
                         bare[] = {{"", 1}, {0}};

static int64_t amount(const char *text, const struct unit *unit) {
	char *rest;
	double number = strtod(text, &rest);
	for (const struct unit *u = unit; u->name && rest > text && number >= 0 && number < 1e6; u++)
		if (strcasecmp(rest, u->name) == 0) return number * u->scale + 0.999999; // rounded up
	errx(2, "cannot read \"%s\": write it like 3%s", text, unit->name);
}

static void nap(int64_t ms) { nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL); }

static void touch(const char *path) {
	int fd = creat(path, 0644);
	if (fd < 0 || close(fd) != 0) err(1, "creating %s", path);
}

static void stamp(const char *label) {
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	printf("%s %lld%09ld\n", label, (long long)now.tv_sec, now.tv_nsec);
}

static void show_variable(const char *name) {
	if (getenv(name)) printf("%s=%s\n", name, getenv(name));
	else printf("%s is unset\n", name);
}

static char **words;

static const char *operand(void) {
	if (!words[1]) errx(2, "%s needs an operand", *words);
	return *++words;
}

static bool is(const char *step) { return strcmp(*words, step) == 0; }

int main(int count, char **args) {
	if (count < 2) errx(2, "usage: cudahog STEP..., such as: use 6GiB sleep 3s");
	setlinebuf(stdout);
	for (words = args + 1; *words; words++) {
		if (is("use")) { if (!use(amount(operand(), sizes))) return 1; }
		else if (is("try")) use(amount(operand(), sizes));
		else if (is("free")) use(0);
		else if (is("context")) context_cost = amount(operand(), sizes);
		else if (is("total")) printf("%" PRId64 "\n", total());
		else if (is("sleep")) nap(amount(operand(), times));
		else if (is("forever")) for (;;) pause();
		// A neighbour's burst is over within about 100 ms.
		else if (is("await")) for (const char *path = operand(); access(path, F_OK) != 0;) nap(1);
		else if (is("touch")) touch(operand());
		else if (is("say")) puts(operand());
		else if (is("warn")) fprintf(stderr, "%s\n", operand());
		else if (is("stamp")) stamp(operand());
		else if (is("env")) show_variable(operand());
		else if (is("exit")) return amount(operand(), bare);
		else errx(2, "unknown step \"%s\"", *words);
	}
}
