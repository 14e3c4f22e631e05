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
static int (*cuDeviceGetCount)(int *count);
static int (*cuDeviceGet)(int *device, int ordinal);
static int (*cuDevicePrimaryCtxRetain)(void **context, int device);
static int (*cuCtxSetCurrent)(void *context);
static int (*cuMemAlloc_v2)(uint64_t *address, size_t bytes);
static int (*cuMemFree_v2)(uint64_t address);
static int (*cuMemGetInfo_v2)(size_t *free, size_t *total);
static int (*cuModuleLoadData)(void **module, const void *code);
static int (*cuModuleGetFunction)(void **function, void *module, const char *name);
static int (*cuLaunchKernel)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
	unsigned block_z, unsigned shared_bytes, void *stream, void **arguments, void **extra);
static int (*cuMemcpyDtoH_v2)(void *to, uint64_t from, size_t bytes);
static int (*cuGetErrorName)(int error, const char **name);

static int64_t context_cost = CONTEXT, held; // in MiB
static struct { uint64_t address; int64_t size; } blocks[MAX_BLOCKS];
static int block_count;

static void *find(const char *name) {
	static void *library;
	if (!library && !(library = dlopen("libcuda.so.1", RTLD_NOW))) errx(1, "%s: install the NVIDIA driver's CUDA library", dlerror());
	void *function = dlsym(library, name);
	if (!function) errx(1, "%s", dlerror());
	return function;
}

// A function is looked up only when needed, so a step works with any library that has its calls.
#define TRY(function, ...) (function = find(#function), function(__VA_ARGS__))
#define CALL(function, ...) check(TRY(function, __VA_ARGS__), #function)

static void check(int result, const char *call) {
	const char *name;
	if (result != 0) errx(1, "%s: %s", call, TRY(cuGetErrorName, result, &name) == 0 ? name : "an unknown CUDA error");
}

static void start_cuda(void) {
	static void *context;
	if (context) return;
	int device;
	CALL(cuInit, 0);
	CALL(cuDeviceGet, &device, 0);
	CALL(cuDevicePrimaryCtxRetain, &context, device);
	CALL(cuCtxSetCurrent, context);
}

static int count_cards(void) {
	int count;
	CALL(cuInit, 0);
	CALL(cuDeviceGetCount, &count);
	return count;
}

// The driver compiles this text with a library of its own, which must therefore be there too.
static const char ptx[] =
	".version 6.0\n.target sm_50\n.address_size 64\n"
	".visible .entry answer(.param .u64 out) {\n"
	"  .reg .u64 %place;\n"
	"  .reg .u32 %value;\n"
	"  ld.param.u64 %place, [out];\n"
	"  cvta.to.global.u64 %place, %place;\n"
	"  mov.u32 %value, 42;\n"
	"  st.global.u32 [%place], %value;\n"
	"  ret;\n"
	"}\n";

// Returns what the kernel wrote, once it has ended.
static uint32_t launch(unsigned grid, uint64_t out) {
	static void *module, *function;
	uint32_t value = 0;
	if (!function) {
		CALL(cuModuleLoadData, &module, ptx);
		CALL(cuModuleGetFunction, &function, module, "answer");
	}
	CALL(cuLaunchKernel, function, grid, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&out}, NULL);
	CALL(cuMemcpyDtoH_v2, &value, out, sizeof value);
	return value;
}

static void run_kernel(void) {
	uint64_t out;
	start_cuda();
	CALL(cuMemAlloc_v2, &out, MIB);
	uint32_t value = launch(1, out);
	CALL(cuMemFree_v2, out);
	if (value != 42) errx(1, "the kernel wrote %" PRIu32 ", not 42", value);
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
	int result = TRY(cuMemAlloc_v2, &blocks[block_count].address, (wanted - held) * MIB);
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

static void nap(int64_t us) { nanosleep(&(struct timespec){us / 1000000, us % 1000000 * 1000}, NULL); }

static int64_t now_us(void) {
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

static int64_t busy; // in percent
static uint64_t scratch;

static void set_busy(int64_t percent) {
	if ((busy = percent) > 100) errx(2, "busy takes a percent from 0 to 100");
	start_cuda();
	if (!scratch) CALL(cuMemAlloc_v2, &scratch, MIB);
}

// Waits, and meanwhile runs kernels for the part of the time that busy says.
static void pass(int64_t ms) {
	// So many blocks make a kernel last far longer than its launch.
	enum { LONG_GRID = 1 << 22 };
	if (!busy) nap(ms * 1000);
	for (int64_t began = now_us(), end = began + ms * 1000; busy && began < end; began = now_us()) {
		launch(LONG_GRID, scratch);
		nap((now_us() - began) * (100 - busy) / busy);
	}
}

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
		else if (is("count")) printf("cards %d\n", count_cards());
		else if (is("kernel")) run_kernel();
		else if (is("busy")) set_busy(amount(operand(), bare));
		else if (is("sleep")) pass(amount(operand(), times));
		else if (is("forever")) for (;;) pass(3600000);
		// A neighbour's burst is over within about 100 ms.
		else if (is("await")) for (const char *path = operand(); access(path, F_OK) != 0;) pass(1);
		else if (is("touch")) touch(operand());
		else if (is("say")) puts(operand());
		else if (is("warn")) fprintf(stderr, "%s\n", operand());
		else if (is("stamp")) stamp(operand());
		else if (is("env")) show_variable(operand());
		else if (is("exit")) return amount(operand(), bare);
		else errx(2, "unknown step \"%s\"", *words);
	}
}
