// A trainer and a server. Each keeps its count only in the card's memory, so the count shows whether that memory lasts.
#include "hog.h"

#include <err.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static handle new_counter(void) {
	handle counter;
	start_cuda();
	CALL(cuMemAlloc, &counter, sizeof(uint64_t));
	CALL(cuMemcpyHtoD, counter, &(uint64_t){0}, sizeof(uint64_t));
	return counter;
}

static uint64_t advance(handle counter) {
	uint64_t count;
	CALL(cuMemcpyDtoH, &count, counter, sizeof count);
	count++;
	CALL(cuMemcpyHtoD, counter, &count, sizeof count);
	return count;
}

void train(const char *until) {
	handle counter = new_counter();
	do {
		printf("step %" PRIu64 "\n", advance(counter));
		usleep(20000);
	} while (access(until, F_OK) != 0);
	CALL(cuMemFree, counter);
}

static handle requests;
static pthread_mutex_t counting = PTHREAD_MUTEX_INITIALIZER;

static uint64_t count_request(void) {
	pthread_mutex_lock(&counting);
	start_cuda();
	uint64_t count = advance(requests);
	pthread_mutex_unlock(&counting);
	return count;
}

static bool skip_headers(FILE *stream) {
	char line[4096];
	while (fgets(line, sizeof line, stream))
		if (strcmp(line, "\r\n") == 0) return true;
	return false;
}

// Answers one connection's requests, which must have no bodies.
static void *converse(void *stream) {
	char line[4096];
	while (fgets(line, sizeof line, stream) && skip_headers(stream)) {
		char body[32] = "ok\n";
		if (!strstr(line, " /health ")) snprintf(body, sizeof body, "count %" PRIu64 "\n", count_request());
		dprintf(fileno(stream), "HTTP/1.1 200 OK\r\nContent-Length: %zu\r\n\r\n%s", strlen(body), body);
	}
	fclose(stream);
	return NULL;
}

void serve(int port) {
	requests = new_counter();
	signal(SIGPIPE, SIG_IGN);
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t size = sizeof address;
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	if (bind(listener, (struct sockaddr *)&address, size) != 0 || listen(listener, SOMAXCONN) != 0) err(1, "listening on port %d", port);
	getsockname(listener, (struct sockaddr *)&address, &size);
	printf("serving %d\n", ntohs(address.sin_port));
	for (;;) {
		pthread_t thread;
		FILE *stream = fdopen(accept(listener, NULL, NULL), "r");
		if (!stream) err(1, "accepting a connection");
		if (pthread_create(&thread, NULL, converse, stream) != 0) errx(1, "cannot start a thread");
		pthread_detach(thread);
	}
}
