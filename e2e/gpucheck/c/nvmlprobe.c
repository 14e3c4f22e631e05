// Usage: nvmlprobe LIBRARY
//
// Prints what NVML answers, one JSON object for each call. It only reads: nothing here changes a card.
// A line is begun before its call, so an unfinished last line names the call that hung or crashed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { NO_CARD = -1, MISSING = -1, ROOM = 256, REPEATS = 21, XID_EVENT = 8 };
typedef unsigned long long u64;

static void *library, *handle;
static int card = NO_CARD;

static void print_text(const char *text) {
	putchar('"');
	for (; *text; text++) printf(*text < ' ' || *text == '"' || *text == '\\' ? "\\u%04x" : "%c", (unsigned char)*text);
	putchar('"');
}

static void begin(const char *call, const char *with) {
	printf("{\"call\": \"%s\"", call);
	if (*with) printf(", \"with\": \"%s\"", with);
	if (card != NO_CARD) printf(", \"card\": %d", card);
	fflush(stdout);
}

static void end(void) { puts("}"); }

static double microseconds(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

// Begins the line, makes the call so many times, and gives NVML's last return code.
#define REPEAT(times, name, with, ...) ({ \
	begin(name, with); \
	int (*function)() = dlsym(library, name), code = MISSING; \
	double took[times]; \
	for (int round = 0; function && round < times; round++) { \
		took[round] = -microseconds(); \
		code = function(__VA_ARGS__); \
		took[round] += microseconds(); \
	} \
	print_outcome(code, took, times); \
	code; \
})
#define CALL(...) REPEAT(1, __VA_ARGS__)

static void print_outcome(int code, double *took, int times) {
	if (code == MISSING) {
		printf(", \"missing\": true");
		return;
	}
	qsort(took, times, sizeof *took, ascending);
	printf(", \"return\": %d, \"microseconds\": %.1f", code, took[times / 2]);
	if (times > 1) printf(", \"worst_microseconds\": %.1f", took[times - 1]);
}

static void number(const char *key, u64 value) { printf(", \"%s\": %llu", key, value); }

static void text(const char *key, const char *value) {
	printf(", \"%s\": ", key);
	print_text(value);
}

// A card cannot be reset while any of these is open.
static void open_nodes(const char *when) {
	begin("open /dev/nvidia*", when);
	printf(", \"value\": [");
	glob_t descriptors = {0};
	glob("/proc/self/fd/*", 0, NULL, &descriptors);
	for (size_t i = 0, found = 0; i < descriptors.gl_pathc; i++) {
		char target[PATH_MAX] = "";
		if (readlink(descriptors.gl_pathv[i], target, sizeof target - 1) < 0 || strncmp(target, "/dev/nvidia", 11) != 0) continue;
		if (found++) printf(", ");
		print_text(target);
	}
	globfree(&descriptors);
	puts("]}");
}

static void ask_text(const char *name) {
	char value[ROOM] = "";
	if ((card == NO_CARD ? CALL(name, "", value, ROOM) : CALL(name, "", handle, value, ROOM)) == 0) text("value", value);
	end();
}

static unsigned ask_number(const char *name) {
	unsigned value = 0;
	if ((card == NO_CARD ? CALL(name, "", &value) : CALL(name, "", handle, &value)) == 0) number("value", value);
	end();
	return value;
}

static void ask_pair(const char *name, const char *first, const char *second) {
	unsigned values[2];
	// A call that fills one struct of two numbers ignores the second pointer.
	if (CALL(name, "", handle, values, values + 1) == 0) number(first, values[0]), number(second, values[1]);
	end();
}

static void ask_memory(void) {
	struct { u64 total, free, used; } v1;
	if (REPEAT(REPEATS, "nvmlDeviceGetMemoryInfo", "", handle, &v1) == 0)
		number("total", v1.total), number("free", v1.free), number("used", v1.used);
	end();
	struct { unsigned version; u64 total, reserved, free, used; } v2 = {sizeof v2 | 2 << 24};
	if (REPEAT(REPEATS, "nvmlDeviceGetMemoryInfo_v2", "", handle, &v2) == 0)
		number("total", v2.total), number("reserved", v2.reserved), number("free", v2.free), number("used", v2.used);
	end();
}

static void ask_list(const char *name) {
	// Some drivers write longer entries than their header says, so there is room for twice as many.
	static struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } found[2 * ROOM];
	unsigned count = 0;
	if (CALL(name, "no room", handle, &count, found) != MISSING) number("count", count);
	end();
	if (REPEAT(REPEATS, name, "", handle, (count = ROOM, &count), found) == 0) {
		printf(", \"value\": [");
		for (unsigned i = 0; i < count && i < ROOM; i++)
			printf("%s{\"pid\": %u, \"used\": %llu, \"gpu_instance\": %u, \"compute_instance\": %u}", i ? ", " : "",
				found[i].pid, found[i].used, found[i].gpu_instance, found[i].compute_instance);
		putchar(']');
	}
	end();
}

static void ask_process_utilization(void) {
	static struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } found[ROOM];
	unsigned count = 0;
	if (CALL("nvmlDeviceGetProcessUtilization", "no room", handle, NULL, &count, 0ULL) != MISSING) number("count", count);
	end();
	count = ROOM;
	if (CALL("nvmlDeviceGetProcessUtilization", "", handle, found, &count, 0ULL) == 0) {
		printf(", \"value\": [");
		for (unsigned i = 0; i < count && i < ROOM; i++)
			printf("%s{\"pid\": %u, \"time\": %llu, \"sm\": %u, \"memory\": %u}", i ? ", " : "", found[i].pid, found[i].time, found[i].sm, found[i].memory);
		putchar(']');
	}
	end();
}

static void ask_field(unsigned id) {
	struct { unsigned id, scope; long long timestamp, latency; unsigned type, result; union { unsigned narrow; u64 wide; }; } field = {id};
	char with[32];
	snprintf(with, sizeof with, "field %u", id);
	if (REPEAT(REPEATS, "nvmlDeviceGetFieldValues", with, handle, 1, &field) == 0)
		number("field_return", field.result), number("type", field.type), number("value", field.narrow);
	end();
}

static void ask_limits(const char *cgroup) {
	struct { const char *cgroup; u64 soft, hard, used; } limits = {cgroup};
	if (CALL("nvmlDeviceGetMemoryLimits_v1", cgroup, handle, &limits) == 0)
		number("soft", limits.soft), number("hard", limits.hard), number("used", limits.used);
	end();
}

static void ask_events(void) {
	u64 types, event[8];
	if (CALL("nvmlDeviceGetSupportedEventTypes", "", handle, &types) == 0) number("value", types);
	end();
	void *set = NULL;
	CALL("nvmlEventSetCreate", "", &set), end();
	if (!set) return;
	CALL("nvmlDeviceRegisterEvents", "XIDs", handle, (u64)XID_EVENT, set), end();
	CALL("nvmlEventSetWait_v2", "10 ms", set, event, 10), end();
	CALL("nvmlEventSetFree", "", set), end();
}

static void ask_card(void) {
	bool found = CALL("nvmlDeviceGetHandleByIndex_v2", "", card, &handle) == 0;
	end();
	if (!found) return;
	ask_text("nvmlDeviceGetName");
	ask_memory();
	ask_list("nvmlDeviceGetComputeRunningProcesses_v3");
	ask_list("nvmlDeviceGetGraphicsRunningProcesses_v3");
	ask_list("nvmlDeviceGetMPSComputeRunningProcesses_v3");
	// The recovery action, and the two fields that it replaces.
	ask_field(230), ask_field(226), ask_field(227);
	ask_limits("/sys/fs/cgroup"), ask_limits("/sys/fs/cgroup/no-such-cgroup");
	ask_text("nvmlDeviceGetUUID");
	ask_number("nvmlDeviceGetMinorNumber");
	ask_number("nvmlDeviceGetComputeMode");
	ask_number("nvmlDeviceGetPersistenceMode");
	ask_pair("nvmlDeviceGetCudaComputeCapability", "major", "minor");
	ask_pair("nvmlDeviceGetMigMode", "current", "pending");
	ask_pair("nvmlDeviceGetUtilizationRates", "gpu", "memory");
	ask_process_utilization();
	ask_events();
}

// Nothing is safe to call after a failed start.
static void start(const char *with) {
	int code = CALL("nvmlInit_v2", with);
	end();
	if (code != 0) errx(1, "nvmlInit_v2 returned %d", code);
}

int main(int count, char **args) {
	if (count != 2) errx(2, "usage: nvmlprobe LIBRARY");
	setlinebuf(stdout);
	if (!(library = dlopen(args[1], RTLD_LAZY))) errx(1, "%s", dlerror());
	Dl_info place;
	if (!dladdr(dlsym(library, "nvmlInit_v2"), &place)) errx(1, "%s is not NVML, as it lacks nvmlInit_v2", args[1]);
	begin("dlopen", ""), text("path", place.dli_fname), end();

	start("");
	open_nodes("NVML started");
	ask_text("nvmlSystemGetDriverVersion");
	ask_text("nvmlSystemGetNVMLVersion");
	ask_number("nvmlSystemGetCudaDriverVersion");
	void *nothing;
	CALL("nvmlDeviceGetHandleByUUID", "no such card", "GPU-00000000-0000-0000-0000-000000000000", &nothing), end();
	int cards = ask_number("nvmlDeviceGetCount_v2");
	for (card = 0; card < cards; card++) ask_card();
	card = NO_CARD;
	open_nodes("NVML used");

	// The driver lets go of NVML like this for a reset, and then starts it again.
	CALL("nvmlShutdown", ""), end();
	open_nodes("NVML shut down");
	begin("dlclose", ""), number("return", dlclose(library) != 0), end();
	open_nodes("NVML unloaded");
	if (!(library = dlopen(args[1], RTLD_LAZY))) errx(1, "%s", dlerror());
	start("a second start");
	ask_number("nvmlDeviceGetCount_v2");
	CALL("nvmlShutdown", "a second start"), end();
}
