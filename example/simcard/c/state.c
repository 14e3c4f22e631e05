// Mapping the state, and the clock and locks that go with it.
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct state *state;

// Never closed: closing any descriptor of a file drops the process's record locks on it.
static int state_fd = -1;

static struct state *map(int fd) {
	struct stat file;
	if (fstat(fd, &file) != 0) return NULL;
	errno = EPROTO;
	if (file.st_size != STATE_BYTES) return NULL;
	struct state *mapped = mmap(NULL, STATE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (mapped == MAP_FAILED) return NULL;
	if (mapped->card_bytes == sizeof(struct card)) return mapped;
	munmap(mapped, STATE_BYTES);
	errno = EPROTO;
	return NULL;
}

bool state_open(const char *beside) {
	if (state) return true;
	const char *slash = strrchr(beside, '/');
	char path[PATH_MAX];
	snprintf(path, sizeof path, "%.*sstate", slash ? (int)(slash + 1 - beside) : 0, beside);
	state_fd = open(path, O_RDWR | O_CLOEXEC);
	if (state_fd < 0) return false;
	state = map(state_fd);
	if (!state) close(state_fd);
	return state != NULL;
}

int64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

int64_t wall_clock(void) {
	struct timespec t;
	clock_gettime(CLOCK_REALTIME, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

void nap(int64_t nanoseconds) {
	int64_t end = now() + nanoseconds;
	// The kernel would add some 50 us of timer slack.
	if (nanoseconds < 50000) {
		while (now() < end) continue;
		return;
	}
	struct timespec t = {end / 1000000000, end % 1000000000};
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL) == EINTR) continue;
}

void await_change(_Atomic uint32_t *futex, uint32_t from, int64_t until) {
	struct timespec t = {until / 1000000000, until % 1000000000};
	syscall(SYS_futex, futex, FUTEX_WAIT_BITSET, from, &t, NULL, FUTEX_BITSET_MATCH_ANY);
}

void announce_change(_Atomic uint32_t *futex) { syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX); }

void raise_to(_Atomic int64_t *value, int64_t least) {
	int64_t old = *value;
	while (old < least && !atomic_compare_exchange_weak(value, &old, least)) continue;
}

static struct flock range(short type, off_t byte) {
	return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

bool lock_byte(off_t byte) {
	struct flock lock = range(F_WRLCK, byte);
	return fcntl(state_fd, F_SETLK, &lock) == 0;
}

bool share_byte(off_t byte) {
	struct flock lock = range(F_RDLCK, byte);
	return fcntl(state_fd, F_SETLK, &lock) == 0;
}

void unlock_byte(off_t byte) {
	struct flock lock = range(F_UNLCK, byte);
	(void)fcntl(state_fd, F_SETLK, &lock);
}

bool byte_locked(off_t byte, pid_t *by) {
	struct flock lock = range(F_WRLCK, byte);
	// Unlike F_GETLK, this also reports the caller's own locks.
	if (fcntl(state_fd, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return false;
	*by = lock.l_pid;
	return true;
}

// No driver is behind the stand-in nodes, so an open that is allowed ends in ENXIO.
bool may_open(const char *path) {
	int fd = open(path, O_RDWR | O_CLOEXEC);
	return fd < 0 ? errno == ENXIO : close(fd) == 0;
}

void uuid_of(int card, int compute, char uuid[48]) {
	memcpy(uuid, state->cards[card].uuid, 48);
	if (compute > 0) uuid[strlen(uuid) - 1] += compute;
}

void hang_while(struct card *card, enum fault fault) {
	if (!(card->faults & fault)) return;
	card->hanging++;
	while (card->faults & fault) nap(POLL);
	card->hanging--;
}
