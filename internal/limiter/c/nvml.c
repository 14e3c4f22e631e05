// The front on NVML, which changes only what it says of a card's memory.
#include <string.h>

#include "front.h"
#include "tally.h"

enum { NOT_SUPPORTED = 3, FUNCTION_NOT_FOUND = 13 };

struct memory_v1 { uint64_t total, free, used; };
struct memory_v2 { unsigned version; uint64_t total, reserved, free, used; };

static int (*real_v1)(void *device, struct memory_v1 *);
static int (*real_v2)(void *device, struct memory_v2 *);
static int (*real_uuid)(void *device, char *text, unsigned room);

static int card_of(void *device) {
	static const char digits[] = "0123456789abcdef";
	char text[96];
	uint8_t uuid[16] = {0};
	if (!real_uuid || real_uuid(device, text, sizeof text) != SUCCESS) return NO_CARD;
	int found = 0;
	for (const char *c = strchr(text, '-'); c && *c && found < 32; c++) {
		const char *digit = strchr(digits, *c);
		if (!digit) continue;
		uuid[found / 2] = uuid[found / 2] << 4 | (digit - digits);
		found++;
	}
	return tally_card(uuid);
}

// A part with unified memory says NOT_SUPPORTED. It gets the share too, or programs would size themselves by the host's RAM.
static int card_after(int result, void *device, void *memory) { return memory && (result == SUCCESS || result == NOT_SUPPORTED) ? card_of(device) : NO_CARD; }

EXPORT int nvmlDeviceGetMemoryInfo(void *device, struct memory_v1 *memory) {
	int result = real_v1 ? real_v1(device, memory) : FUNCTION_NOT_FOUND, card = card_after(result, device, memory);
	if (card == NO_CARD) return result;
	struct view view = tally_view(card);
	*memory = (struct memory_v1){view.limit, view.free, view.limit - view.free};
	return SUCCESS;
}

EXPORT int nvmlDeviceGetMemoryInfo_v2(void *device, struct memory_v2 *memory) {
	int result = real_v2 ? real_v2(device, memory) : FUNCTION_NOT_FOUND, card = card_after(result, device, memory);
	if (card == NO_CARD) return result;
	struct view view = tally_view(card);
	*memory = (struct memory_v2){memory->version, view.limit, view.limit - view.free - view.used, view.free, view.used};
	return SUCCESS;
}

__attribute__((constructor)) static void start(void) {
	real_v1 = real_function("nvmlDeviceGetMemoryInfo");
	real_v2 = real_function("nvmlDeviceGetMemoryInfo_v2");
	real_uuid = real_function("nvmlDeviceGetUUID");
	tally_open();
}
