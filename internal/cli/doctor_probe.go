package cli

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Under the probe's name this program starts CUDA, says how that went, and
// ends before the Go runtime has begun.
__attribute__((constructor)) static void probe(void) {
	if (strcmp(program_invocation_name, "/.gpushare/cuda-probe") != 0)
		return;
	int (*start)(unsigned), (*count)(int *), (*name)(int, const char **);
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
	if (!cuda || !(start = dlsym(cuda, "cuInit")) || !(count = dlsym(cuda, "cuDeviceGetCount")) || !(name = dlsym(cuda, "cuGetErrorName"))) {
		puts(dlerror());
		exit(1);
	}
	int cards, error;
	if ((error = start(0)) || (error = count(&cards))) {
		const char *text;
		printf("libcuda.so.1 loads, but answers error %d (%s)\n", error, name(error, &text) == 0 ? text : "unknown");
		exit(1);
	}
	printf("%d\n", cards);
	exit(0);
}
*/
import "C"

// probePath is where the sandbox has this program, and so the name that the C above looks for.
const probePath = "/.gpushare/cuda-probe"
