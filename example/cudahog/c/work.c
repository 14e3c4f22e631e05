// Kernels that take time.
#include "hog.h"

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// The loop does the same work however often it is interrupted. A round takes 1 ns on the simulated card, and a few on a real one.
static const char ptx[] =
	".version 6.0\n.target sm_50\n.address_size 64\n"
	".visible .entry spin(.param .u64 out, .param .u64 rounds) {\n"
	"  .reg .u64 %place, %left;\n"
	"  .reg .u32 %value;\n"
	"  .reg .pred %more;\n"
	"  ld.param.u64 %place, [out];\n"
	"  ld.param.u64 %left, [rounds];\n"
	"  cvta.to.global.u64 %place, %place;\n"
	"  mov.u32 %value, 1;\n"
	"again:\n"
	"  mad.lo.u32 %value, %value, %value, 3;\n"
	"  sub.u64 %left, %left, 1;\n"
	"  setp.ne.u64 %more, %left, 0;\n"
	"  @%more bra again;\n"
	"  st.global.u32 [%place], %value;\n"
	"  ret;\n"
	"}\n";

enum { KERNELS_IN_GRAPH = 4 };

static struct {
	enum { PLAIN, COPY, EX, GRAPH } how;
	handle function, stream, out, graph;
	uint64_t rounds;
} spin;

static void launch(void) {
	void *arguments[] = {&spin.out, &spin.rounds};
	if (spin.how == GRAPH) CALL(cuGraphLaunch, spin.graph, spin.stream);
	else if (spin.how == EX) CALL(cuLaunchKernelEx, &(struct launch_config){{1, 1, 1}, {1, 1, 1}, .stream = spin.stream}, spin.function, arguments, NULL);
	else CALL(cuLaunchKernel, spin.function, 1, 1, 1, 1, 1, 1, 0, spin.stream, arguments, NULL);
}

static void capture(void) {
	enum { GLOBAL_CAPTURE };
	handle graph;
	spin.rounds /= KERNELS_IN_GRAPH;
	CALL(cuStreamBeginCapture, spin.stream, GLOBAL_CAPTURE);
	for (int i = 0; i < KERNELS_IN_GRAPH; i++) launch();
	CALL(cuStreamEndCapture, spin.stream, &graph);
	CALL(cuGraphInstantiateWithFlags, &spin.graph, graph, 0);
}

void set_kernels(const char *how, int64_t rounds) {
	handle module;
	if (rounds < KERNELS_IN_GRAPH) errx(2, "kernels takes at least %d rounds", KERNELS_IN_GRAPH);
	start_cuda();
	CALL(cuModuleLoadData, &module, ptx);
	CALL(cuModuleGetFunction, &spin.function, module, "spin");
	CALL(cuStreamCreate, &spin.stream, 0);
	CALL(cuMemAlloc, &spin.out, MIB);
	spin.rounds = rounds;
	spin.how = PLAIN;
	if (strcmp(how, "graph") == 0) {
		capture();
		spin.how = GRAPH;
	} else if (strcmp(how, "copy") == 0) {
		spin.how = COPY;
		spin.stream = 0;
	} else if (strcmp(how, "ex") == 0) {
		spin.how = EX;
	} else if (strcmp(how, "plain") != 0) {
		errx(2, "kernels takes plain, copy, ex or graph, not \"%s\"", how);
	}
}

// Returns how long the launches took to end.
static int64_t run(int64_t launches) {
	if (!spin.function) errx(2, "work and requests need a kernels step before them");
	int64_t began = now_ns();
	while (launches-- > 0) launch();
	if (spin.how == COPY) CALL(cuMemcpyDtoH, &(uint32_t){0}, spin.out, sizeof(uint32_t));
	else CALL(cuStreamSynchronize, spin.stream);
	return now_ns() - began;
}

static void report(const char *what, int64_t value) {
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	printf("%s %" PRId64 " at %lld%09ld\n", what, value, (long long)now.tv_sec, now.tv_nsec);
}

void work(int64_t launches, const char *until) {
	while (access(until, F_OK) != 0) report("step", run(launches));
}

void answer_requests(int64_t launches, int64_t gap_ms, const char *until) {
	while (access(until, F_OK) != 0) {
		// From a half to one and a half times the gap, so that no cycle of a neighbour's can keep step.
		usleep(gap_ms * (500 + rand() % 1000));
		report("request", run(launches));
	}
}
