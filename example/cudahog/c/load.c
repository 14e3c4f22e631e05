// Many allocations at once, or in a row.
#include "hog.h"

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_THREADS = 1024, SMALL = 512 };

int64_t now_ns(void) {
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

struct race { pthread_barrier_t start; int64_t size; _Atomic int64_t got; };

static void *racer(void *shared) {
	struct race *race = shared;
	const struct kind *plain = kind_named("plain");
	pthread_barrier_wait(&race->start);
	for (;;) {
		int result = allocate(plain, race->size);
		if (result == OUT_OF_MEMORY) return NULL;
		check(result, "cuMemAlloc");
		race->got += race->size;
	}
}

int64_t race(int count, int64_t size) {
	if (count < 1 || count > MAX_THREADS) errx(2, "race takes from 1 to %d threads", MAX_THREADS);
	// A process that cannot even have a context has lost the race.
	if (try_start() == OUT_OF_MEMORY) return 0;
	start_cuda();
	pthread_t threads[MAX_THREADS];
	struct race race = {.size = size};
	pthread_barrier_init(&race.start, NULL, count);
	for (int i = 0; i < count; i++)
		if (pthread_create(&threads[i], NULL, racer, &race) != 0) errx(1, "cannot start %d threads", count);
	for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
	pthread_barrier_destroy(&race.start);
	return race.got;
}

// Small and large blocks take turns, and a refusal is no failure.
int64_t churn(int64_t ms) {
	int64_t blocks = 0;
	start_cuda();
	for (int64_t end = now_ns() + ms * 1000000, turn = 0; now_ns() < end; turn++) {
		handle address;
		int result = TRY(cuMemAlloc, &address, turn % 2 ? SMALL : 16 * MIB);
		if (result == OUT_OF_MEMORY) continue;
		check(result, "cuMemAlloc");
		CALL(cuMemFree, address);
		blocks++;
	}
	return blocks;
}

int64_t time_allocation(int64_t live, int64_t count) {
	if (count < 1) errx(2, "time needs a count of at least 1");
	handle *blocks = calloc(live + 1, sizeof *blocks);
	if (!blocks) err(1, "listing the live allocations");
	start_cuda();
	for (int64_t i = 0; i < live; i++) CALL(cuMemAlloc, &blocks[i], SMALL);
	int64_t began = now_ns();
	for (int64_t i = 0; i < count; i++) {
		CALL(cuMemAlloc, &blocks[live], SMALL);
		CALL(cuMemFree, blocks[live]);
	}
	int64_t mean = (now_ns() - began) / count;
	for (int64_t i = 0; i < live; i++) CALL(cuMemFree, blocks[i]);
	free(blocks);
	return mean;
}
