// Starts CUDA as a framework would, and says where its library came from.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>

static void *find(const char *library, const char *name) {
	void *file = dlopen(library, RTLD_NOW), *function = file ? dlsym(file, name) : NULL;
	if (!function) errx(1, "%s", dlerror());
	return function;
}

int main(void) {
	int (*start)(unsigned) = find("libcuda.so.1", "cuInit");
	int (*count)(int *) = find("libcuda.so.1", "cuDeviceGetCount");
	int (*start_nvml)(void) = find("libnvidia-ml.so.1", "nvmlInit_v2");
	int (*version)(char *, unsigned) = find("libnvidia-ml.so.1", "nvmlSystemGetDriverVersion");
	// The limiter wraps this one, so it is in the file that the program asked for.
	void *allocate = find("libcuda.so.1", "cuMemAlloc_v2");
	int cards;
	char driver[80];
	Dl_info cuda;
	if (start(0) || count(&cards) || start_nvml() || version(driver, sizeof driver) || !dladdr(allocate, &cuda)) errx(1, "a call failed");
	printf("%d card, driver %s, %s\n", cards, driver, cuda.dli_fname);
}
