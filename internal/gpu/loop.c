#include "loop.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_SEQ_CST)

enum { SECOND = 1000000000 };

// This is nvmlMemory_v2_t.
struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };

static int64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return (int64_t)t.tv_sec * SECOND + t.tv_nsec;
}

static struct timespec timespec_of(int64_t time) { return (struct timespec){time / SECOND, time % SECOND}; }

// Ticks are whole periods of the clock, so one wake-up serves all cards, and a new loop keeps the last one's beat.
static int64_t tick_after(int64_t time, int64_t every) { return (time / every + 1) * every; }

// Returns the field in bytes, rounded down to a MiB, or -1.
static long long meminfo_field(const char *text, const char *name) {
	const char *field = strstr(text, name);
	return field ? strtoll(field + strlen(name), NULL, 10) >> 10 << 20 : -1;
}

int host_memory(void *unused __attribute__((unused)), struct memory_v1 *memory) {
	char text[256]; // the two fields are in the first three lines
	int file = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
	if (file < 0) return errno;
	ssize_t length = read(file, text, sizeof text - 1);
	int error = errno;
	close(file);
	if (length < 0) return error;
	text[length] = 0;
	long long total = meminfo_field(text, "MemTotal:"), available = meminfo_field(text, "MemAvailable:");
	if (total <= 0 || available < 0 || available > total) return ENODATA;
	*memory = (struct memory_v1){total, available, total - available};
	return 0;
}

static bool read_used(const struct gauge *g, uintptr_t device, uint64_t *bytes) {
	struct memory_v1 v1 = {0};
	struct memory_v2 v2 = {.version = sizeof v2 | 2 << 24};
	int (*read)(void *, void *) = (int (*)(void *, void *))g->read;
	if (read((void *)device, g->v2 ? (void *)&v2 : (void *)&v1) != 0) return false;
	*bytes = g->v2 ? v2.used : v1.used;
	return true;
}

// The total of the parent that was last read in this tick, or 0 if it gave none.
struct sum { uintptr_t parent; uint64_t bytes; };

static bool in_band(struct gauge *g, struct sum *sum, int64_t time) {
	if (g->parent != sum->parent) {
		*sum = (struct sum){g->parent, 0};
		if (g->parent) read_used(g, g->parent, &sum->bytes);
	}
	if (sum->bytes == g->sum && time < g->sum_until) return true;
	uint64_t bytes;
	if (!read_used(g, g->device, &bytes)) return false;
	// A parent's total that is below one instance's is no sum. Even a true one misses a rise that a sibling's fall cancels.
	g->sum = sum->bytes;
	g->sum_until = sum->bytes > 0 && sum->bytes >= bytes ? tick_after(time, SECOND) : 0;
	int64_t used = bytes >> 20;
	return used >= g->low && used <= g->high;
}

// Returns false if the loop is to stop.
static bool sleep_until(struct control *control, int64_t time) {
	struct itimerspec late = {.it_value = timespec_of(time + control->patience)};
	timerfd_settime(control->alarm, TFD_TIMER_ABSTIME, &late, NULL);
	struct timespec until = timespec_of(time);
	while (!LOAD(control->stop) && now() < time)
		syscall(SYS_futex, &control->stop, FUTEX_WAIT_BITSET_PRIVATE, 0, &until, NULL, FUTEX_BITSET_MATCH_ANY);
	return !LOAD(control->stop);
}

void loop_run(struct control *control, struct gauge *gauges, int count) {
	int64_t time = now();
	for (int i = 0; i < count; i++) gauges[i].due = tick_after(time, gauges[i].every);
	for (bool moved = false; !moved;) {
		int64_t next = gauges[0].due;
		for (int i = 1; i < count; i++)
			if (gauges[i].due < next) next = gauges[i].due;
		if (!sleep_until(control, next)) return;

		time = now();
		struct sum sum = {0};
		for (int i = 0; i < count; i++) {
			struct gauge *g = &gauges[i];
			if (g->due > time) continue;
			g->due = tick_after(time, g->every);
			// In this order, loop_stop either sees the call or prevents it.
			STORE(control->reading, i);
			if (!LOAD(control->stop) && !in_band(g, &sum, time)) g->moved = true;
			STORE(control->reading, -1);
			moved |= g->moved;
		}
	}
}

int loop_stop(struct control *control) {
	STORE(control->stop, 1);
	syscall(SYS_futex, &control->stop, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
	return LOAD(control->reading);
}
