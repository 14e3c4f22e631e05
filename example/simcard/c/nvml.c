// The simulated NVML library. LEVEL says how much of it to export, and VERSION is its driver's; see Variant in kit.go.
#include "state.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ANCIENT 0
#define BARE 1
#define OLD 2
#define CURRENT 3

#define API __attribute__((visibility("default")))
#define TRY(call) do { status failed = (call); if (failed) return failed; } while (0)

typedef enum {
	SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
	INSUFFICIENT_SIZE = 7, NO_DRIVER = 9, TIMEOUT = 10, GPU_IS_LOST = 15, OPERATING_SYSTEM = 17,
	VERSION_MISMATCH = 18, NO_MEMORY = 20, ARGUMENT_VERSION_MISMATCH = 25, UNKNOWN = 999,
} status;

typedef unsigned long long bytes;

enum { LIVES = 64, FAMILY = 1 + MAX_PLACES };

// A card has a new handle after each loss or reset. The handles that follow it are those of its places for
// MIG devices, so an instance's handle goes to whichever is made in its place.
typedef const struct handle { char unused; } *device;
static struct handle handles[MAX_GPUS * LIVES * FAMILY];

static atomic_int initialised; // Inits less Shutdowns
static pthread_mutex_t init_lock = PTHREAD_MUTEX_INITIALIZER;

static int gpu_of(device d) { return (d - handles) / (LIVES * FAMILY); }
static int place_of(device d) { return (d - handles) % FAMILY - 1; }
static bool is_instance(device d) { return place_of(d) >= 0; }
static int occupant(device d) { return is_instance(d) ? state->cards[gpu_of(d)].places[place_of(d)] : 0; }
static int compute_of(device d) { return occupant(d) % MAX_PLACES; }
static int index_of(device d) { return occupant(d) / MAX_PLACES ?: gpu_of(d); }
static struct card *card_of(device d) { return &state->cards[index_of(d)]; }
static device handle_of(int index) { return &handles[(index * LIVES + state->cards[index].losses % LIVES) * FAMILY]; }
static bool has(device d, enum fault fault) { return card_of(d)->faults & fault; }
static bool lost(device d) { return has(d, LOST) || d != handle_of(gpu_of(d)) + 1 + place_of(d); }
static bytes to_bytes(int64_t mib) { return (bytes)mib << 20; }

// Every call on a card starts here.
static status reach(device d) {
	if (!initialised) return UNINITIALIZED;
	if (!d) return INVALID_ARGUMENT;
	hang_while(card_of(d), HANG);
	return lost(d) ? GPU_IS_LOST : has(d, ERRORS) ? UNKNOWN : is_instance(d) && !occupant(d) ? INVALID_ARGUMENT : SUCCESS;
}

// For the calls that NVML's header does not promise for an instance's handle.
static status reach_whole(device d) {
	TRY(reach(d));
	return is_instance(d) ? INVALID_ARGUMENT : SUCCESS;
}

// A card in MIG mode gives the sum of its instances, and only to a privileged caller.
static bool is_parent(device d) { return has(d, MIG) && !is_instance(d); }

#define EACH_INSTANCE(each, parent) for (device each = parent + 1; each <= parent + MAX_PLACES; each++) if (occupant(each))

static status text(char *out, unsigned room, const char *value) {
	return (unsigned)snprintf(out, room, "%s", value) < room ? SUCCESS : INSUFFICIENT_SIZE;
}

// Node.Install writes the path of the node's state over this, so the library works wherever it is mounted.
static volatile char state_path[PATH_MAX] = "the path of the state goes here";

API status nvmlInit_v2(void) {
	if (!state_open((const char *)state_path)) return NO_DRIVER;
	while (state->driver == DRIVER_HUNG) nap(POLL);
	if (state->driver != DRIVER_LOADED) return state->driver == DRIVER_MISMATCHED ? VERSION_MISMATCH : NO_DRIVER;
	pthread_mutex_lock(&init_lock);
	// Shared, because processes in different namespaces can have the same pid.
	bool known = share_byte(CLIENT_LOCKS + getpid());
	initialised += known;
	pthread_mutex_unlock(&init_lock);
	return known ? SUCCESS : OPERATING_SYSTEM;
}

API status nvmlShutdown(void) {
	pthread_mutex_lock(&init_lock);
	status result = initialised ? SUCCESS : UNINITIALIZED;
	if (initialised && --initialised == 0) unlock_byte(CLIENT_LOCKS + getpid());
	pthread_mutex_unlock(&init_lock);
	return result;
}

API const char *nvmlErrorString(status code) {
	switch (code) {
	case SUCCESS: return "Success";
	case UNINITIALIZED: return "Uninitialized";
	case INVALID_ARGUMENT: return "Invalid Argument";
	case NOT_SUPPORTED: return "Not Supported";
	case NO_PERMISSION: return "Insufficient Permissions";
	case NOT_FOUND: return "Not Found";
	case GPU_IS_LOST: return "GPU is lost";
	case OPERATING_SYSTEM: return "The operating system has blocked the request";
	default: return "Unknown Error";
	}
}

API status nvmlSystemGetDriverVersion(char *out, unsigned room) {
	return initialised ? text(out, room, VERSION) : UNINITIALIZED;
}

API status nvmlDeviceGetCount_v2(unsigned *count) {
	if (!initialised) return UNINITIALIZED;
	*count = state->count;
	return SUCCESS;
}

API status nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
	if (!initialised) return UNINITIALIZED;
	if (index >= state->count) return INVALID_ARGUMENT;
	return reach(*out = handle_of(index));
}

API status nvmlDeviceGetHandleByUUID(const char *uuid, device *out) {
	if (!initialised) return UNINITIALIZED;
	for (int i = 0; i < state->count; i++)
		for (device first = handle_of(i), d = first; d < first + FAMILY; d++) {
			char own[48];
			uuid_of(index_of(d), compute_of(d), own);
			if (strcmp(uuid, own) == 0) return reach(*out = d);
		}
	return NOT_FOUND;
}

API status nvmlDeviceGetUUID(device d, char *out, unsigned room) {
	TRY(reach(d));
	char uuid[48];
	uuid_of(index_of(d), compute_of(d), uuid);
	return text(out, room, uuid);
}

API status nvmlDeviceGetName(device d, char *out, unsigned room) {
	TRY(reach(d));
	return text(out, room, card_of(d)->model);
}

API status nvmlDeviceGetMinorNumber(device d, unsigned *minor) {
	TRY(reach_whole(d));
	*minor = card_of(d)->minor;
	return SUCCESS;
}

struct memory_v1 { bytes total, free, used; };
struct memory_v2 { unsigned version; bytes total, reserved, free, used; };

static status read_memory(device d, struct memory_v2 *out) {
	TRY(reach(d));
	if (has(d, UNIFIED_MEMORY)) return NOT_SUPPORTED;
	if (is_parent(d) && geteuid() != 0) return NO_PERMISSION;
	struct card *card = card_of(d);
	card->memory_reads++;
	int64_t end = now() + card->memory_latency; // of the whole call, with the simulation's own work
	struct snapshot seen;
	memory_read_total(index_of(d), &seen);
	if (is_parent(d)) EACH_INSTANCE(instance, d) {
		if (compute_of(instance) > 0) continue;
		struct snapshot part;
		memory_read_total(index_of(instance), &part);
		seen.used += part.used;
		seen.free -= part.used;
	}
	nap(end - now());
	*out = (struct memory_v2){out->version, to_bytes(card->total), to_bytes(card->reserve), to_bytes(seen.free), to_bytes(seen.used)};
	return SUCCESS;
}

API status nvmlDeviceGetMemoryInfo(device d, struct memory_v1 *out) {
	struct memory_v2 memory = {0};
	TRY(read_memory(d, &memory));
	*out = (struct memory_v1){memory.total, memory.free, memory.used + memory.reserved};
	return SUCCESS;
}

#if LEVEL >= BARE
static pthread_mutex_t global_lock = PTHREAD_MUTEX_INITIALIZER;

// A list has the first 16, 24 or 32 bytes of each.
struct process { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; bytes protected; };

static size_t entry_bytes(device d, int version) { return has(d, LONG_ENTRIES) ? 32 : version == 1 || has(d, SHORT_ENTRIES) ? 16 : 24; }

enum list { COMPUTE, GRAPHICS, MPS };

static unsigned gather(device d, enum list list, struct process *found, unsigned room) {
	if (list == MPS || (list == GRAPHICS && !has(d, TWO_LISTS))) return 0;
	struct card *card = card_of(d);
	struct snapshot seen;
	memory_read(index_of(d), &seen);
	unsigned count = 0;
	if (is_parent(d)) EACH_INSTANCE(instance, d) count += gather(instance, list, found + count, room - count);
	for (struct holding *h = seen.alive; h < seen.alive + seen.count && count < room; h++) {
		if (h->managed || state->memory[index_of(d)].slots[h->slot].compute != compute_of(d)) continue;
		bytes used = has(d, UNKNOWN_USAGE) ? ULLONG_MAX : to_bytes(h->size + (has(d, GARBLED_USAGE) ? card->total : 0));
		found[count++] = (struct process){h->pid, used, is_instance(d) ? card->instance_id : UINT_MAX, is_instance(d) ? (unsigned)compute_of(d) : UINT_MAX, 0};
	}
	uint64_t invented = card->invented;
	if (list == COMPUTE && invented >> 32 && count < room)
		found[count++] = (struct process){.pid = invented >> 32, .used = to_bytes((uint32_t)invented)};
	return count;
}

static status read_list(device d, enum list list, int version, unsigned *count, char *out) {
	TRY(reach(d));
	if (has(d, NO_PROCESS_LIST)) return NOT_SUPPORTED;
	if (is_parent(d) && geteuid() != 0) return NO_PERMISSION;
	if (has(d, BAD_LIST_SIZE)) {
		*count = 0;
		return INSUFFICIENT_SIZE;
	}
	pthread_mutex_lock(&global_lock);
	nap(card_of(d)->list_latency);
	pthread_mutex_unlock(&global_lock);

	struct process found[MAX_SLOTS + 1];
	unsigned room = *count;
	*count = gather(d, list, found, MAX_SLOTS + 1);
	if (*count > room) return INSUFFICIENT_SIZE;
	for (unsigned i = 0; i < *count; i++) memcpy(out + i * entry_bytes(d, version), &found[i], entry_bytes(d, version));
	card_of(d)->list_reads += list == COMPUTE;
	return SUCCESS;
}

#define LIST(name, list, version) \
	API status name(device d, unsigned *count, char *out) { return read_list(d, list, version, count, out); }

#if LEVEL == CURRENT
LIST(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE, 3)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS, 3)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS, 3)
#endif
LIST(nvmlDeviceGetComputeRunningProcesses, COMPUTE, 1)
#if LEVEL == OLD
LIST(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS, 1)
LIST(nvmlDeviceGetMPSComputeRunningProcesses, MPS, 1)
#endif
#endif // BARE

#if LEVEL >= OLD
API status nvmlInitWithFlags(unsigned flags __attribute__((unused))) { return nvmlInit_v2(); }

API status nvmlDeviceGetIndex(device d, unsigned *index) {
	TRY(reach(d));
	*index = is_instance(d) ? place_of(d) : gpu_of(d);
	return SUCCESS;
}

API status nvmlSystemGetCudaDriverVersion(int *version) {
	*version = LEVEL == CURRENT ? 13040 : 11040;
	return initialised ? SUCCESS : UNINITIALIZED;
}

API status nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

// No card has NVLink. PyTorch requires these two before it reports a lack of memory.
#define NO_LINK(name) \
	API status name(device d, unsigned link __attribute__((unused)), void *out __attribute__((unused))) { TRY(reach(d)); return NOT_SUPPORTED; }
NO_LINK(nvmlDeviceGetNvLinkRemoteDeviceType)
NO_LINK(nvmlDeviceGetNvLinkRemotePciInfo_v2)

API status nvmlDeviceGetCudaComputeCapability(device d, int *major, int *minor) {
	TRY(reach_whole(d));
	*major = card_of(d)->capability_major;
	*minor = card_of(d)->capability_minor;
	return SUCCESS;
}

struct pci { char short_id[16]; unsigned domain, bus, device, product, subsystem; char id[32]; };

API status nvmlDeviceGetPciInfo_v3(device d, struct pci *out) {
	TRY(reach_whole(d));
	*out = (struct pci){.bus = index_of(d) + 1};
	snprintf(out->id, sizeof out->id, "00000000:%02X:00.0", out->bus);
	return text(out->short_id, sizeof out->short_id, out->id + 4);
}

API status nvmlDeviceGetHandleByPciBusId_v2(const char *id, device *out) {
	unsigned domain, bus, slot;
	if (!initialised) return UNINITIALIZED;
	if (!id || sscanf(id, "%x:%x:%x", &domain, &bus, &slot) != 3) return INVALID_ARGUMENT;
	if (domain != 0 || slot != 0 || bus < 1 || bus > state->count) return NOT_FOUND;
	return reach(*out = handle_of(bus - 1));
}

API status nvmlDeviceGetComputeMode(device d, int *mode) {
	TRY(reach(d));
	if (is_parent(d)) return NOT_SUPPORTED;
	*mode = has(d, PROHIBITED) ? 2 : has(d, EXCLUSIVE) ? 3 : 0;
	return SUCCESS;
}

// Every card has the ratings of an RTX 4090.
#define RATING(name, value) \
	API status name(device d, unsigned *out) { *out = value; return reach_whole(d); }
RATING(nvmlDeviceGetPowerManagementLimit, 450000)
RATING(nvmlDeviceGetMaxPcieLinkWidth, 16)
RATING(nvmlDeviceGetMaxPcieLinkGeneration, 4)
RATING(nvmlDeviceGetDisplayMode, 0)
RATING(nvmlDeviceGetPersistenceMode, 1)

API status nvmlDeviceGetMaxClockInfo(device d, int clock, unsigned *mhz) {
	enum { MEMORY_CLOCK = 2 };
	*mhz = clock == MEMORY_CLOCK ? 10501 : 3120;
	return reach_whole(d);
}

API status nvmlDeviceGetBAR1MemoryInfo(device d, struct memory_v1 *out) {
	*out = (struct memory_v1){.total = to_bytes(256), .free = to_bytes(256)};
	return reach(d);
}

#include "nvml_activity.h"
#include "nvml_mig.h"
#endif // OLD

#if LEVEL >= CURRENT
API status nvmlDeviceGetMemoryInfo_v2(device d, struct memory_v2 *out) {
	return out->version == (sizeof *out | 2 << 24) ? read_memory(d, out) : ARGUMENT_VERSION_MISMATCH;
}

struct limits { const char *cgroup_dir; bytes soft, hard; };

API status nvmlDeviceSetMemoryLimits_v1(device d, const struct limits *limits) {
	TRY(reach(d));
	if (!card_of(d)->hard_limits || has(d, MIG)) return NOT_SUPPORTED;
	if (limits->soft > limits->hard || limits->hard > to_bytes(card_of(d)->total)) return INVALID_ARGUMENT;
	pthread_mutex_lock(&global_lock);
	limits_sweep(index_of(d));
	bool set = !has(d, LIMITS_FAIL) && limit_set(index_of(d), limits->cgroup_dir, limits->hard >> 20);
	pthread_mutex_unlock(&global_lock);
	return set ? SUCCESS : OPERATING_SYSTEM;
}

// Enough to tell whether a card has limits. Reading one back is not modelled.
API status nvmlDeviceGetMemoryLimits_v1(device d, struct limits *out __attribute__((unused))) {
	TRY(reach(d));
	return card_of(d)->hard_limits && !has(d, MIG) ? NOT_FOUND : NOT_SUPPORTED;
}

enum { RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT = 1 };

struct field { unsigned id, scope; long long timestamp, latency; int type; status result; unsigned long long value; };

// The call succeeds even if no field does: each has a result of its own.
API status nvmlDeviceGetFieldValues(device d, int count, struct field *fields) {
	TRY(reach_whole(d));
	for (struct field *f = fields; f < fields + count; f++) {
		bool known = f->id == RECOVERY_ACTION_FIELD && !has(d, NO_RECOVERY_ACTION);
		*f = (struct field){f->id, f->scope, .type = UNSIGNED_INT, .result = known ? SUCCESS : NOT_SUPPORTED,
			.value = known ? card_of(d)->recovery_action : 0};
	}
	return SUCCESS;
}

enum { XID_EVENT = 8 };

struct event { device d; unsigned long long type, xid; unsigned gpu_instance, compute_instance; };
struct event_set { struct watch { device d; int64_t next; } cards[MAX_GPUS]; };

API status nvmlEventSetCreate(struct event_set **set) {
	if (!initialised) return UNINITIALIZED;
	return (*set = calloc(1, sizeof **set)) ? SUCCESS : NO_MEMORY;
}

API status nvmlEventSetFree(struct event_set *set) {
	if (!initialised) return UNINITIALIZED;
	free(set);
	return SUCCESS;
}

API status nvmlDeviceRegisterEvents(device d, unsigned long long types, struct event_set *set) {
	TRY(reach(d));
	if (types != XID_EVENT || is_instance(d)) return NOT_SUPPORTED;
	set->cards[index_of(d)] = (struct watch){d, card_of(d)->xids_raised};
	card_of(d)->registrations++;
	return SUCCESS;
}

API status nvmlEventSetWait_v2(struct event_set *set, struct event *out, unsigned milliseconds) {
	for (int64_t end = now() + milliseconds * INT64_C(1000000);;) {
		if (!initialised) return UNINITIALIZED;
		uint32_t seen = state->events;
		for (struct watch *w = set->cards; w < set->cards + MAX_GPUS; w++) {
			if (!w->d) continue;
			if (w->next < card_of(w->d)->xids_raised) {
				uint64_t xid = card_of(w->d)->xids[w->next++ % MAX_XIDS];
				*out = (struct event){w->d, XID_EVENT, (uint32_t)xid, xid >> 32, UINT_MAX};
				return SUCCESS;
			}
			if (lost(w->d)) return GPU_IS_LOST;
		}
		if (now() >= end) return TIMEOUT;
		await_change(&state->events, seen, end);
	}
}
#endif // CURRENT
