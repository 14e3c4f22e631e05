// Finding the NVIDIA driver's functions, and starting CUDA.
#include "hog.h"

#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <string.h>

int device;

static struct library { const char *name; void *file; } cuda = {"libcuda.so.1", NULL}, nvml = {"libnvidia-ml.so.1", NULL};
static enum { SYMBOL, PROC, PTSZ } lookup;
static void *_Atomic found[FUNCTION_COUNT];
static handle contexts[MAX_DEVICES];

#define NAMES(name, suffix, ...) {#name, #name #suffix},
static const struct { const char *base, *symbol; } names[] = {FUNCTIONS(NAMES)};

static void *symbol_in(struct library *library, const char *name) {
	if (!library->file) library->file = dlopen(library->name, RTLD_NOW);
	if (!library->file) errx(1, "%s: install the NVIDIA driver's %s library", dlerror(), library == &cuda ? "CUDA" : "NVML");
	return dlsym(library->file, name);
}

static void *required(struct library *library, const char *name) {
	void *function = symbol_in(library, name);
	if (!function) errx(1, "%s lacks %s", library->name, name);
	return function;
}

static void *look_up(const char *base, const char *symbol) {
	enum { CUDA_VERSION = 12000, PER_THREAD_STREAM = 2 };
	if (lookup == SYMBOL) return symbol_in(&cuda, symbol);
	int (*get)(const char *, void **, int, uint64_t, int *) = required(&cuda, "cuGetProcAddress_v2");
	void *function;
	int status;
	return get(base, &function, CUDA_VERSION, lookup == PTSZ ? PER_THREAD_STREAM : 0, &status) == 0 ? function : NULL;
}

void *find(enum function function) {
	if (!found[function]) found[function] = look_up(names[function].base, names[function].symbol);
	return found[function];
}

static void forget_functions(void) {
	for (int i = 0; i < FUNCTION_COUNT; i++) found[i] = NULL;
}

void set_lookup(const char *how) {
	if (strcmp(how, "symbol") == 0) lookup = SYMBOL;
	else if (strcmp(how, "proc") == 0) lookup = PROC;
	else if (strcmp(how, "ptsz") == 0) lookup = PTSZ;
	else errx(2, "via takes symbol, proc or ptsz, not \"%s\"", how);
	forget_functions();
}

void set_library(const char *name) {
	*(strstr(name, "libnvidia-ml") ? &nvml : &cuda) = (struct library){name, NULL};
	forget_functions();
}

const char *file_of(const char *name) {
	void *function = strncmp(name, "nvml", strlen("nvml")) == 0 ? symbol_in(&nvml, name) : look_up(name, name);
	Dl_info info;
	if (!function || !dladdr(function, &info)) errx(1, "%s was not found", name);
	return info.dli_fname;
}

void check(int result, const char *call) {
	const char *name;
	if (result != 0) errx(1, "%s: %s", call, TRY(cuGetErrorName, result, &name) == 0 ? name : "an unknown CUDA error");
}

// On an error, call names the function that gave it.
static int start(const char **call) {
#define STEP(name, ...) do { *call = #name; int result = TRY(name, __VA_ARGS__); if (result != 0) return result; } while (0)
	if (!contexts[device]) {
		int card;
		handle context;
		STEP(cuInit, 0);
		STEP(cuDeviceGet, &card, device);
		STEP(cuDevicePrimaryCtxRetain, &context, card);
		contexts[device] = context;
	}
	STEP(cuCtxSetCurrent, contexts[device]);
	return 0;
}

int try_start(void) { return start(&(const char *){NULL}); }

void start_cuda(void) {
	const char *call;
	int result = start(&call);
	check(result, call);
}

void reset_context(void) {
	start_cuda();
	CALL(cuDevicePrimaryCtxReset, device);
	contexts[device] = 0;
	start_cuda();
}

void forget_contexts(void) { memset(contexts, 0, sizeof contexts); }

static void check_nvml(int result, const char *call) {
	if (result != 0) errx(1, "%s: NVML's error %d", call, result);
}

// Opens no context.
void print_nvml(void) {
	unsigned char bytes[16];
	char uuid[48] = "GPU", *end = uuid + strlen(uuid);
	CALL(cuInit, 0);
	CALL(cuDeviceGetUuid, bytes, device);
	for (int i = 0; i < 16; i++) end += sprintf(end, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);

	struct memory { unsigned long long total, free, used; } memory;
	int (*init)(void) = required(&nvml, "nvmlInit_v2");
	int (*by_uuid)(const char *, void **) = required(&nvml, "nvmlDeviceGetHandleByUUID");
	int (*read)(void *, struct memory *) = required(&nvml, "nvmlDeviceGetMemoryInfo");
	int (*shut_down)(void) = required(&nvml, "nvmlShutdown");
	void *card;
	check_nvml(init(), "nvmlInit_v2");
	// CUDA's UUID does not say whether it is a card's or a MIG instance's.
	if (by_uuid(uuid, &card) != 0) check_nvml(by_uuid(memcpy(uuid, "MIG", 3), &card), "nvmlDeviceGetHandleByUUID");
	check_nvml(read(card, &memory), "nvmlDeviceGetMemoryInfo");
	check_nvml(shut_down(), "nvmlShutdown");
	printf("nvml free %llu total %llu used %llu\n", memory.free / MIB, memory.total / MIB, memory.used / MIB);
}
