// Makes the calls that a shell cannot, and prints how each went: probe NAME...
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static long clone_and_exit(long flags) {
	long pid = syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);
	if (pid == 0) _exit(0);
	return pid;
}

static void *be_traced(void *result) {
	*(long *)result = ptrace(PTRACE_TRACEME, 0, 0, 0);
	return NULL;
}

static long traced_thread(void) {
	long result;
	pthread_t thread;
	if (pthread_create(&thread, NULL, be_traced, &result) || pthread_join(thread, NULL)) abort();
	return result;
}

static long fill(size_t mib) {
	volatile char *memory = malloc(mib << 20);
	for (size_t i = 0; memory && i < mib << 20; i += 4096) memory[i] = 1;
	return memory ? 0 : -1;
}

static long spawn(int count) {
	for (int i = 0; i < count; i++) {
		pid_t pid = fork();
		if (pid < 0) return -1;
		if (pid == 0) _exit(0);
	}
	return 0;
}

static long read_own_memory(void) {
	char from = 1, to;
	return process_vm_readv(getpid(), &(struct iovec){&to, 1}, 1, &(struct iovec){&from, 1}, 1, 0);
}

static long call(const char *name) {
	if (name[0] == '/') return open(name, O_RDWR);
	if (!strncmp(name, "fill=", 5)) return fill(atoi(name + 5));
	if (!strncmp(name, "spawn=", 6)) return spawn(atoi(name + 6));
	if (!strcmp(name, "setuid")) return setuid(0);
	if (!strcmp(name, "unshare")) return unshare(CLONE_NEWUSER);
	if (!strcmp(name, "clone")) return clone_and_exit(CLONE_NEWUSER);
	// These three have bad arguments, so they do nothing even where they are open.
	if (!strcmp(name, "clone3")) return syscall(SYS_clone3, NULL, 0);
	if (!strcmp(name, "keyctl")) return syscall(SYS_keyctl, -1, 0, 0, 0, 0);
	if (!strcmp(name, "family")) return socket(9999, SOCK_STREAM, 0);
	if (!strcmp(name, "inet")) return socket(AF_INET, SOCK_STREAM, 0);
	if (!strcmp(name, "sibling")) return clone_and_exit(CLONE_PARENT);
	if (!strcmp(name, "traced")) return traced_thread();
	// The kernel would answer this one's null pointer with EFAULT.
	if (!strcmp(name, "clock_settime")) return syscall(SYS_clock_settime, CLOCK_REALTIME, NULL);
	if (!strcmp(name, "get_mempolicy")) return syscall(SYS_get_mempolicy, NULL, NULL, 0, NULL, 0);
	if (!strcmp(name, "set_mempolicy")) return syscall(SYS_set_mempolicy, 0, NULL, 0);
	if (!strcmp(name, "mbind")) return syscall(SYS_mbind, mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 0, NULL, 0, 0);
	if (!strcmp(name, "move_pages")) return syscall(SYS_move_pages, 0, 0, NULL, NULL, NULL, 0);
	if (!strcmp(name, "process_vm_readv")) return read_own_memory();
	if (!strcmp(name, "pidfd_getfd")) return syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getpid(), 0), 1, 0);
	if (!strcmp(name, "personality")) return personality(ADDR_NO_RANDOMIZE);
	abort();
}

int main(int argc, char **argv) {
	for (int i = 1; i < argc; i++) dprintf(1, "%s: %s\n", argv[i], call(argv[i]) < 0 ? strerror(errno) : "ok");
	return 0;
}
