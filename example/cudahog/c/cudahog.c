// Takes memory on a card as its arguments say. cudahog.go describes the steps.
#include "hog.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_BLOCKS = 1024 };

static int64_t context_cost = CONTEXT, busy; // in MiB, and in percent

// What the steps of the simulated workload hold in each device's context.
static struct holding {
	int64_t held;
	struct { handle address; int64_t size; } blocks[MAX_BLOCKS];
	int block_count;
	handle kernel, scratch;
} holdings[MAX_DEVICES];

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
	handle module, *function = &holdings[device].kernel;
	uint32_t value = 0;
	if (!*function) {
		CALL(cuModuleLoadData, &module, ptx);
		CALL(cuModuleGetFunction, function, module, "answer");
	}
	CALL(cuLaunchKernel, *function, grid, 1, 1, 1, 1, 1, 0, 0, (void *[]){&out}, NULL);
	CALL(cuMemcpyDtoH, &value, out, sizeof value);
	return value;
}

static void run_kernel(void) {
	uint64_t out;
	start_cuda();
	CALL(cuMemAlloc, &out, MIB);
	uint32_t value = launch(1, out);
	CALL(cuMemFree, out);
	if (value != 42) errx(1, "the kernel wrote %" PRIu32 ", not 42", value);
}

// Grows by one allocation, so that a refusal leaves what was held.
static bool use(int64_t size) {
	struct holding *h = &holdings[device];
	start_cuda();
	int64_t wanted = size > context_cost ? size - context_cost : 0;
	while (h->held > wanted) {
		CALL(cuMemFree, h->blocks[--h->block_count].address);
		h->held -= h->blocks[h->block_count].size;
	}
	if (h->held == wanted) return true;
	if (h->block_count == MAX_BLOCKS) errx(2, "the memory can grow only %d times in a row", MAX_BLOCKS);
	int result = TRY(cuMemAlloc, &h->blocks[h->block_count].address, (wanted - h->held) * MIB);
	if (result == OUT_OF_MEMORY) {
		warnx("CUDA out of memory. Tried to allocate %" PRId64 " MiB.", wanted - h->held);
		return false;
	}
	check(result, "cuMemAlloc");
	h->blocks[h->block_count++].size = wanted - h->held;
	h->held = wanted;
	return true;
}

struct info { int64_t free, total; };

static struct info info(void) {
	size_t left, all;
	start_cuda();
	CALL(cuMemGetInfo, &left, &all);
	return (struct info){left / MIB, all / MIB};
}

static void print_info(void) {
	struct info now = info();
	printf("cuda free %" PRId64 " total %" PRId64 "\n", now.free, now.total);
}

static void take(const char *kind, int64_t size, bool needed) {
	int result = allocate(kind_named(kind), size);
	if (result != 0 && needed) exit(1);
	printf("%s %" PRId64 ": %d\n", kind, size, result);
}

// Every thread that the card can run at once has a stack.
static void grow_stack(int64_t size) {
	enum { STACK_SIZE = 0, MULTIPROCESSORS = 16, THREADS_PER_MULTIPROCESSOR = 39 };
	int multiprocessors, threads;
	size_t stack;
	start_cuda();
	CALL(cuDeviceGetAttribute, &multiprocessors, MULTIPROCESSORS, device);
	CALL(cuDeviceGetAttribute, &threads, THREADS_PER_MULTIPROCESSOR, device);
	CALL(cuCtxGetLimit, &stack, STACK_SIZE);
	printf("stack %" PRId64 ": %d\n", size, TRY(cuCtxSetLimit, STACK_SIZE, stack + size * MIB / multiprocessors / threads));
}

static void reset(void) {
	reset_context();
	forget_allocations(true);
	memset(&holdings[device], 0, sizeof *holdings);
}

static void select_device(int64_t number) {
	if (number >= MAX_DEVICES) errx(2, "device takes a number below %d", MAX_DEVICES);
	device = number;
}

struct unit { const char *name; double scale; };

static const struct unit sizes[] = {{"MiB", 1}, {"MB", 1}, {"GiB", 1024}, {"GB", 1024}, {0}},
                         times[] = {{"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"h", 3600e3}, {0}},
                         bare[] = {{"", 1}, {0}};

static int64_t amount(const char *text, const struct unit *unit) {
	char *rest;
	double number = strtod(text, &rest);
	for (const struct unit *u = unit; u->name && rest > text && number >= 0 && number < 1e9; u++)
		if (strcasecmp(rest, u->name) == 0) return number * u->scale + 0.999999; // rounded up
	errx(2, "cannot read \"%s\": write it like 3%s", text, unit->name);
}

static void nap(int64_t us) { nanosleep(&(struct timespec){us / 1000000, us % 1000000 * 1000}, NULL); }

static int64_t now_us(void) { return now_ns() / 1000; }

static handle scratch(void) {
	start_cuda();
	if (!holdings[device].scratch) CALL(cuMemAlloc, &holdings[device].scratch, MIB);
	return holdings[device].scratch;
}

static void set_busy(int64_t percent) {
	if (percent > 100) errx(2, "busy takes a percent from 0 to 100");
	busy = percent;
	scratch();
}

// Waits, and meanwhile runs kernels for the part of the time that busy says.
static void pass(int64_t ms) {
	// So many blocks make a kernel last far longer than its launch.
	enum { LONG_GRID = 1 << 22 };
	if (!busy) nap(ms * 1000);
	for (int64_t began = now_us(), end = began + ms * 1000; busy && began < end; began = now_us()) {
		launch(LONG_GRID, scratch());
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

static bool in_child(void) {
	pid_t pid = fork();
	if (pid < 0) err(1, "fork");
	if (pid > 0) return false;
	forget_contexts();
	forget_allocations(false);
	memset(holdings, 0, sizeof holdings);
	busy = 0;
	return true;
}

static void wait_for_children(void) {
	bool failed = false;
	for (int status; wait(&status) > 0;) failed |= status != 0;
	if (failed) errx(1, "a child failed");
}

// The word before the steps makes room for the program's name.
static void become(char **before_steps) {
	*before_steps = program_invocation_name;
	execv("/proc/self/exe", before_steps);
	err(1, "exec");
}

static bool among(const char *word, const char *const *list) {
	while (*list && strcmp(word, *list) != 0) list++;
	return *list;
}

static int operands_of(const char *step) {
	static const char *const two[] = {"alloc", "need", "race", "time", "process", "kernels", "work", NULL}, *const one[] = {
		"use", "try", "insist", "context", "busy", "sleep", "await", "touch", "say", "warn", "stamp", "env", "exit",
		"via", "library", "device", "fill", "stack", "churn", "where", "train", "serve", NULL,
	};
	return strcmp(step, "requests") == 0 ? 3 : among(step, two) ? 2 : among(step, one) ? 1 : 0;
}

static char **after(char **step) {
	int operands = operands_of(*step);
	for (int i = 1; i <= operands; i++)
		if (!step[i]) errx(2, "%s needs %s", *step, (const char *[]){"an operand", "two operands", "three operands"}[operands - 1]);
	return step + 1 + operands;
}

static char **after_end(char **step) {
	for (int depth = 1; depth > 0; step = after(step)) {
		if (!*step) errx(2, "a fork has no end: write fork STEPS end");
		depth += (strcmp(*step, "fork") == 0) - (strcmp(*step, "end") == 0);
	}
	return step;
}

// Runs one step, and returns the next.
static char **run(char **step) {
#define is(name) (strcmp(*step, name) == 0)
	char **next = after(step);
	if (is("use")) { if (!use(amount(step[1], sizes))) exit(1); }
	else if (is("try")) use(amount(step[1], sizes));
	else if (is("insist")) while (!use(amount(step[1], sizes))) pass(250);
	else if (is("free")) use(0);
	else if (is("context")) context_cost = amount(step[1], sizes);
	else if (is("total")) printf("%" PRId64 "\n", info().total);
	else if (is("count")) printf("cards %d\n", count_cards());
	else if (is("kernel")) run_kernel();
	else if (is("busy")) set_busy(amount(step[1], bare));
	else if (is("sleep")) pass(amount(step[1], times));
	else if (is("forever")) for (;;) pass(3600000);
	// A neighbour's burst is over within about 100 ms.
	else if (is("await")) while (access(step[1], F_OK) != 0) pass(1);
	else if (is("touch")) touch(step[1]);
	else if (is("say")) puts(step[1]);
	else if (is("warn")) fprintf(stderr, "%s\n", step[1]);
	else if (is("stamp")) stamp(step[1]);
	else if (is("env")) show_variable(step[1]);
	else if (is("exit")) exit(amount(step[1], bare));
	else if (is("via")) { set_lookup(step[1]); printf("via %s\n", step[1]); }
	else if (is("library")) { set_library(step[1]); printf("library %s\n", step[1]); }
	else if (is("device")) { select_device(amount(step[1], bare)); printf("device %d\n", device); }
	else if (is("where")) puts(file_of(step[1]));
	else if (is("info")) print_info();
	else if (is("nvml")) print_nvml();
	else if (is("alloc") || is("need")) take(step[1], amount(step[2], sizes), is("need"));
	else if (is("fill")) take("plain", info().free * amount(step[1], bare) / 100, true);
	else if (is("release")) { release_all(); puts("released"); }
	else if (is("stack")) grow_stack(amount(step[1], sizes));
	else if (is("reset")) { reset(); puts("reset"); }
	else if (is("race")) printf("raced %" PRId64 "\n", race(amount(step[1], bare), amount(step[2], sizes)));
	else if (is("churn")) printf("churned %" PRId64 "\n", churn(amount(step[1], times)));
	else if (is("time")) printf("%" PRId64 "\n", time_allocation(amount(step[1], bare), amount(step[2], bare)));
	else if (is("train")) train(step[1]);
	else if (is("kernels")) set_kernels(step[1], amount(step[2], bare));
	else if (is("work")) work(amount(step[1], bare), step[2]);
	else if (is("requests")) answer_requests(amount(step[1], bare), amount(step[2], times), step[3]);
	else if (is("serve")) serve(amount(step[1], bare));
	else if (is("process")) call_on_process(step[1], amount(step[2], bare));
	else if (is("fork")) { char **rest = after_end(next); return in_child() ? next : rest; }
	else if (is("end")) exit(0);
	else if (is("wait")) wait_for_children();
	else if (is("exec")) become(step);
	else errx(2, "unknown step \"%s\"", *step);
	return next;
}

int main(int count, char **args) {
	if (count < 2) errx(2, "usage: cudahog STEP..., such as: use 6GiB sleep 3s");
	setlinebuf(stdout);
	for (char **step = args + 1; *step;) step = run(step);
}
