// Tests the counting alone, on one card with a share of 1,000 MiB. Its argument names the case.
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../c/front.h"
#include "../c/table.h"
#include "../c/tally.h"

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "line %d: %s", __LINE__, #condition))

enum { MIB = 1 << 20, SHARE = 1000, THREADS = 8, PROCESSES = 4 };

// The card, for all processes.
static struct { int64_t used, most; } *card;

static int put_on_card(int64_t mib) {
	int64_t used = __atomic_add_fetch(&card->used, mib, __ATOMIC_SEQ_CST);
	for (int64_t most; used > (most = __atomic_load_n(&card->most, __ATOMIC_SEQ_CST));) __sync_bool_compare_and_swap(&card->most, most, used);
	return SUCCESS;
}

static bool take(int64_t mib) {
	struct claim claim = {.amount = mib * MIB};
	return WITHIN(&claim, put_on_card(mib)) == SUCCESS;
}

static void give_back(int64_t mib) {
	put_on_card(-mib);
	tally_add(0, PLAIN, -mib * MIB);
}

static void await_children(void) {
	for (int status; wait(&status) > 0;) CHECK(status == 0);
}

static void in_every_thread(void *(*work)(void *)) {
	for (int process = 0; process < PROCESSES; process++) {
		if (fork() != 0) continue;
		pthread_t threads[THREADS];
		for (intptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)(process * THREADS + i)) == 0);
		for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
		exit(0);
	}
	await_children();
}

static void *compete(void *number) {
	unsigned seed = (intptr_t)number;
	for (int i = 0; i < 2000; i++) {
		int64_t mib = 1 + rand_r(&seed) % 600;
		if (!take(mib)) continue;
		sched_yield();
		give_back(mib);
	}
	return NULL;
}

// The first thread asks for too much all the time, and the others together for just what there is.
static void *cooperate(void *number) {
	for (int i = 0; i < 5000; i++) {
		int64_t mib = number ? SHARE / (PROCESSES * THREADS - 1) : SHARE + 1;
		CHECK(take(mib) == (number != NULL));
		if (number) give_back(mib);
	}
	return NULL;
}

static void raw_clone(void) {
	CHECK(take(600));
	if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) _exit(take(600) || !take(100));
	await_children();
	CHECK(tally_view(0).used == 600 * MIB);
	CHECK(!take(401) && take(400));
}

static void scribble(void) {
	char path[256];
	snprintf(path, sizeof path, "%s/tally", shared_path);
	FILE *file = fopen(path, "r+");
	uint64_t *words = mmap(NULL, sizeof(struct tally), PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file), 0);
	for (int round = 0; round < 50; round++) {
		for (size_t i = 0; i < sizeof(struct tally) / 8; i++) words[i] = random() % 4 ? (uint64_t)random() << random() % 64 : INT64_MAX + (uint64_t)(random() % 2);
		struct view view = tally_view(0);
		CHECK(view.free >= 0 && view.free <= view.total && view.used >= 0 && view.used <= view.limit);
		CHECK(!take(SHARE + 1));
	}
}

static void table(void) {
	enum { KEYS = 5000 };
	static int64_t model[KEYS];
	struct table t = {0};
	for (int i = 0; i < 400000; i++) {
		int n = random() % (i / 100 % KEYS + 1);
		struct entry *e = table_find(&t, (n + 1) * (uint64_t)MIB);
		CHECK((e ? e->bytes : 0) == model[n]);
		if (e) table_remove(&t, e);
		else CHECK(table_put(&t, (struct entry){.key = (n + 1) * (uint64_t)MIB, .bytes = i + 1}));
		model[n] = e ? 0 : i + 1;
	}
	free(t.entries);
}

int main(int count, char **args) {
	CHECK(count == 3 && chdir(args[1]) == 0 && tally_open());
	card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (strcmp(args[2], "compete") == 0) in_every_thread(compete);
	else if (strcmp(args[2], "cooperate") == 0) in_every_thread(cooperate);
	else if (strcmp(args[2], "raw_clone") == 0) raw_clone();
	else if (strcmp(args[2], "scribble") == 0) scribble();
	else if (strcmp(args[2], "table") == 0) table();
	else errx(2, "there is no case %s", args[2]);
	printf("most %d\n", (int)card->most);
	return 0;
}
