// Says where libcuda's functions are, each as a file and an offset in it.
// Each argument is an export's name. The program is linked with -lcuda.
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static void say(const char *label, const char *name, void *function) {
	Dl_info found;
	if (function && dladdr(function, &found)) printf("%s %s %s %td\n", label, name, found.dli_fname, (char *)function - (char *)found.dli_fbase);
}

// look_up asks for a call in each form, as each runtime that can ask would.
static void look_up(const char *call) {
	static const int versions[] = {11030, 11080, 12000, 12090, CUDA_VERSION};
	for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
		for (int flags = 0; flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM; flags += CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
			char name[256];
			void *function = NULL;
			snprintf(name, sizeof name, "%s/%d/%d", call, versions[i], flags);
			if (cuGetProcAddress(call, &function, versions[i], flags, NULL) == CUDA_SUCCESS) say("lookup", name, function);
		}
	}
}

int main(int count, char **names) {
	void *library = dlopen("libcuda.so", RTLD_NOW);
	if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
	for (int i = 1; i < count; i++) {
		say("export", names[i], dlsym(library, names[i]));
		look_up(strtok(names[i], "_"));
	}
	say("linked", "cuLaunchKernel", cuLaunchKernel);
	say("linked", "cuMemAlloc_v2", cuMemAlloc);
	printf("init %d\n", cuInit(0));
}
