#include "listcall.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>

void lists_call(struct list_calls *calls) {
	for (unsigned i = 0; i < sizeof calls->each / sizeof *calls->each; i++) {
		struct list_call *call = &calls->each[i];
		int (*list)(void *, unsigned *, void *) = (int (*)(void *, unsigned *, void *))call->function;
		if (list) call->result = list((void *)calls->device, &call->count, call->entries);
	}
}

static void *call_and_tell(void *argument) {
	struct list_calls *calls = argument;
	lists_call(calls);
	eventfd_write(calls->done, 1);
	return NULL;
}

int lists_begin(struct list_calls *calls) {
	// The thread inherits the mask, and so leaves signals to Go's threads. A blocked fault would end the process without a trace.
	sigset_t all, before;
	sigfillset(&all);
	const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
	for (unsigned i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&all, faults[i]);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_t thread;
	int failed = pthread_create(&thread, NULL, call_and_tell, calls);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!failed) pthread_detach(thread);
	return failed;
}
