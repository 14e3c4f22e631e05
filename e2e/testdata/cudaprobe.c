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
	int cards;
	char driver[80];
	Dl_info cuda;
	if (start(0) || count(&cards) || start_nvml() || version(driver, sizeof driver) || !dladdr(start, &cuda)) errx(1, "a call failed");
	printf("%d card, driver %s, %s\n", cards, driver, cuda.dli_fname);
}
