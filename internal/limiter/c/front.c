#include "front.h"

#include <dlfcn.h>
#include <sys/mman.h>

char real_path[] = REAL_PLACEHOLDER, shared_path[] = SHARED_PLACEHOLDER;

void *real_function(const char *name) {
	// The loader has it already, as the front needs it. So every name that the front lacks is found there.
	static void *library;
	if (!library) library = dlopen(real_path, RTLD_LAZY | RTLD_NOLOAD);
	void *function = library ? dlsym(library, name) : NULL;
	// The program must not find our error.
	if (!function) dlerror();
	return function;
}

void *wiped_on_fork(size_t bytes) {
	enum { WIPE_ON_FORK = 18 }; // older headers lack MADV_WIPEONFORK
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return memory == MAP_FAILED || madvise(memory, bytes, WIPE_ON_FORK) != 0 ? NULL : memory;
}
