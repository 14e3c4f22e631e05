// The library's start, its devices, and the one way from the model to a card's memory. OLD is 1 in the old variant.
#include "model.h"

#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct process process;
_Thread_local struct thread thread;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

// Node.Install writes the path of the node's state over this, so the library works wherever it is mounted.
static volatile char state_path[PATH_MAX] = "the path of the state goes here";

bool lock(void) { return pthread_mutex_lock(&mutex) == 0; }

bool lock_by(int64_t deadline) {
	if (deadline == INT64_MAX) return lock();
	int64_t end = wall_clock() + deadline - now();
	return pthread_mutex_timedlock(&mutex, &(struct timespec){end / 1000000000, end % 1000000000}) == 0;
}

void unlock(bool *locked) {
	if (*locked) pthread_mutex_unlock(&mutex);
}

bool open_state(void) { return state_open((const char *)state_path); }

result ready(void) { return process.device_count == 0 ? NOT_INITIALIZED : state ? SUCCESS : SYSTEM_NOT_READY; }

static void forget_parent(void) {
	mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	memset(&process, 0, sizeof process);
	memset(&thread, 0, sizeof thread);
	holder_forget();
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_parent); }

// Where the state is not mounted, as in doctor's sandbox, cards can still be counted.
static int count_nodes(void) {
	glob_t nodes;
	if (!may_open("/dev/nvidiactl") || !may_open("/dev/nvidia-uvm") || glob("/dev/nvidia[0-9]*", 0, NULL, &nodes) != 0) return 0;
	int count = 0;
	for (char **node = nodes.gl_pathv; *node; node++) count += may_open(*node);
	globfree(&nodes);
	return count;
}

API result cuInit(unsigned flags) {
	LOCK;
	if (flags != 0) return INVALID_VALUE;
	if (process.device_count > 0) return SUCCESS;
	process.init_tried = true;
	if (open_state()) {
		int cards[MAX_CARDS];
		process.device_count = holder_cards(cards, getenv("SIMCARD_WITHOUT_NODES") != NULL);
		for (int i = 0; i < process.device_count; i++) process.devices[i].card = cards[i];
		if (!OLD && process.device_count > 0) become_target();
	} else {
		process.device_count = count_nodes();
	}
	return process.device_count > 0 ? SUCCESS : NO_DEVICE;
}

API result cuDriverGetVersion(int *version) {
	if (!version) return INVALID_VALUE;
	*version = OLD ? 11040 : 13040;
	return SUCCESS;
}

API result cuDeviceGetCount(int *count) {
	LOCK;
	*count = process.device_count;
	return *count > 0 ? SUCCESS : NOT_INITIALIZED;
}

result check_device(int device) { return device >= 0 && device < process.device_count ? SUCCESS : INVALID_DEVICE; }

struct card *card_of(int device) { return &state->cards[process.devices[device].card]; }

API result cuDeviceGet(int *device, int ordinal) {
	ENTER;
	TRY(check_device(ordinal));
	*device = ordinal;
	return SUCCESS;
}

API result cuDeviceGetName(char *name, int room, int device) {
	ENTER;
	TRY(check_device(device));
	if (room <= 0) return INVALID_VALUE;
	snprintf(name, room, "%s", card_of(device)->model);
	return SUCCESS;
}

// The card itself, or the parent of an instance.
static int gpu_of(int device) { return card_of(device)->slices ? card_of(device)->parent : process.devices[device].card; }

static result read_uuid(unsigned char uuid[16], int device, bool of_instance) {
	ENTER;
	TRY(check_device(device));
	char whole[48];
	uuid_of(of_instance ? process.devices[device].card : gpu_of(device), of_instance ? holder_compute : 0, whole);
	const char *text = whole + strlen("GPU");
	for (int i = 0; i < 16; i++, text += 2) {
		text += *text == '-';
		uuid[i] = strtoul((char[]){text[0], text[1], 0}, NULL, 16);
	}
	return SUCCESS;
}

// Under MIG, only the second version names the instance.
API result cuDeviceGetUuid(unsigned char uuid[16], int device) { return read_uuid(uuid, device, false); }
API result cuDeviceGetUuid_v2(unsigned char uuid[16], int device) { return read_uuid(uuid, device, true); }

static int bus_of(int device) { return gpu_of(device) + 1; }

API result cuDeviceGetPCIBusId(char *id, int room, int device) {
	ENTER;
	TRY(check_device(device));
	return room > 0 && snprintf(id, room, "0000:%02X:00.0", bus_of(device)) < room ? SUCCESS : INVALID_VALUE;
}

// The shape of the preset that has the card's compute capability.
static struct shape { int multiprocessors, threads_each; } shape_of(int device) {
	switch (10 * card_of(device)->capability_major + card_of(device)->capability_minor) {
	case 75: return (struct shape){40, 1024};
	case 80: return (struct shape){108, 2048};
	case 90: return (struct shape){132, 2048};
	default: return (struct shape){128, 1536};
	}
}

size_t resident_threads(int device) { return (size_t)shape_of(device).multiprocessors * shape_of(device).threads_each; }

enum attribute {
	MAX_THREADS_PER_BLOCK = 1, WARP_SIZE = 10, MULTIPROCESSOR_COUNT = 16, INTEGRATED = 18, COMPUTE_MODE = 20, PCI_BUS_ID = 33,
	MAX_THREADS_PER_MULTIPROCESSOR = 39, UNIFIED_ADDRESSING = 41, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76,
	MANAGED_MEMORY = 83, VIRTUAL_MEMORY_SUPPORTED = 102, POOLS_SUPPORTED = 115,
};

static int attribute_of(int device, enum attribute attribute) {
	struct card *card = card_of(device);
	switch (attribute) {
	case MAX_THREADS_PER_BLOCK: return 1024;
	case WARP_SIZE: return 32;
	case MULTIPROCESSOR_COUNT: return shape_of(device).multiprocessors;
	case MAX_THREADS_PER_MULTIPROCESSOR: return shape_of(device).threads_each;
	case COMPUTE_MODE: return card->faults & PROHIBITED ? 2 : card->faults & EXCLUSIVE ? 3 : 0;
	case INTEGRATED: return card->faults & UNIFIED_MEMORY || (card->capability_major == 12 && card->capability_minor == 1);
	case PCI_BUS_ID: return bus_of(device);
	case CAPABILITY_MAJOR: return card->capability_major;
	case CAPABILITY_MINOR: return card->capability_minor;
	case UNIFIED_ADDRESSING:
	case MANAGED_MEMORY:
	case VIRTUAL_MEMORY_SUPPORTED: return 1;
	case POOLS_SUPPORTED: return !OLD;
	default: return 0;
	}
}

API result cuDeviceGetAttribute(int *value, enum attribute attribute, int device) {
	ENTER;
	TRY(check_device(device));
	*value = attribute_of(device, attribute);
	return SUCCESS;
}

API result cuDeviceTotalMem_v2(size_t *total, int device) {
	ENTER;
	TRY(check_device(device));
	*total = holder_total(process.devices[device].card) * MIB;
	return SUCCESS;
}

API result cuMemGetInfo_v2(size_t *left, size_t *total) {
	ENTER;
	struct object *context;
	TRY(current(&context));
	int card = process.devices[context->device].card;
	if (left) *left = holder_free(card) * MIB;
	if (total) *total = holder_total(card) * MIB;
	return SUCCESS;
}

static void narrow(unsigned *out, size_t size) {
	if (out) *out = size < UINT_MAX ? size : UINT_MAX;
}

API result cuDeviceTotalMem(unsigned *total, int device) {
	size_t wide;
	TRY(cuDeviceTotalMem_v2(&wide, device));
	narrow(total, wide);
	return SUCCESS;
}

API result cuMemGetInfo(unsigned *left, unsigned *total) {
	size_t wide_left, wide_total;
	TRY(cuMemGetInfo_v2(&wide_left, &wide_total));
	narrow(left, wide_left);
	narrow(total, wide_total);
	return SUCCESS;
}

result locate(const struct properties *properties, int *device, enum place *place) {
	enum { PINNED_TYPE = 1, MANAGED_TYPE = 2, DEVICE_LOCATION = 1, LAST_HOST_LOCATION = 4 };
	if (!properties || (properties->type != PINNED_TYPE && properties->type != MANAGED_TYPE)) return INVALID_VALUE;
	if (properties->location.type < DEVICE_LOCATION || properties->location.type > LAST_HOST_LOCATION) return INVALID_VALUE;
	bool on_host = properties->location.type != DEVICE_LOCATION;
	*device = on_host ? 0 : properties->location.id;
	*place = on_host ? ON_HOST : properties->type == MANAGED_TYPE ? MANAGED : ON_CARD;
	return check_device(*device);
}

// A dead process's memory lingers from its last heartbeat.
static void *beat(void *unused) {
	for (;;) {
		nap(TICK);
		LOCK;
		holder_heartbeat();
	}
	return unused;
}

bool start_thread(void *(*run)(void *), void *argument) {
	sigset_t all, before;
	pthread_t id;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	bool started = pthread_create(&id, NULL, run, argument) == 0;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return started;
}

result take(int card, enum place place, int64_t mib) {
	if (place == MANAGED) return holder_manage(card, mib) ? SUCCESS : DEVICE_UNAVAILABLE;
	switch (holder_set(card, mib)) {
	case HELD: return SUCCESS;
	case CARD_FULL: return OUT_OF_MEMORY;
	case CARD_LOST: return LAUNCH_FAILED;
	default: return DEVICE_UNAVAILABLE;
	}
}

result resize(int device, enum place place, size_t from, size_t to) {
	if (place == ON_HOST || from == to) return SUCCESS;
	size_t *taken = &process.devices[device].taken[place], wanted = *taken - from + to;
	result taking = take(process.devices[device].card, place, round_up(wanted, MIB) / MIB);
	if (taking != SUCCESS && to > from) return taking;
	*taken = wanted;
	if (!process.beating) process.beating = start_thread(beat, NULL);
	return SUCCESS;
}

#define ERROR(name, text) {name, "CUDA_ERROR_" #name, text}

static const struct error { result code; const char *name, *text; } errors[] = {
	{SUCCESS, "CUDA_SUCCESS", "no error"},
	ERROR(INVALID_VALUE, "invalid argument"),
	ERROR(OUT_OF_MEMORY, "out of memory"),
	ERROR(NOT_INITIALIZED, "initialization error"),
	ERROR(DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable"),
	ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
	ERROR(INVALID_DEVICE, "invalid device ordinal"),
	ERROR(INVALID_CONTEXT, "invalid device context"),
	ERROR(UNSUPPORTED_LIMIT, "unsupported limit"),
	ERROR(OPERATING_SYSTEM, "a call to the operating system failed"),
	ERROR(INVALID_HANDLE, "invalid resource handle"),
	ERROR(ILLEGAL_STATE, "illegal state"),
	ERROR(NOT_FOUND, "named symbol not found"),
	ERROR(NOT_READY, "device not ready"),
	ERROR(CONTEXT_IS_DESTROYED, "context is destroyed"),
	ERROR(LAUNCH_FAILED, "unspecified launch failure"),
	ERROR(NOT_SUPPORTED, "operation not supported"),
	ERROR(SYSTEM_NOT_READY, "the simulated card's folder is not mounted writable"),
	ERROR(STREAM_CAPTURE_UNSUPPORTED, "not permitted during a stream capture"),
	ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the stream capture"),
	{0},
};

static const struct error *error_of(result code) {
	const struct error *error = errors;
	while (error->name && error->code != code) error++;
	return error;
}

API result cuGetErrorName(result code, const char **name) {
	*name = error_of(code)->name;
	return *name ? SUCCESS : INVALID_VALUE;
}

API result cuGetErrorString(result code, const char **text) {
	*text = error_of(code)->text;
	return *text ? SUCCESS : INVALID_VALUE;
}
