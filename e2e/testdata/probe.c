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
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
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
	abort();
}

int main(int argc, char **argv) {
	for (int i = 1; i < argc; i++) dprintf(1, "%s: %s\n", argv[i], call(argv[i]) < 0 ? strerror(errno) : "ok");
	return 0;
}
