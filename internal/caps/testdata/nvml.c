/* The four NVML calls of the CatBoost cap. A card's free MiB are in the
 * environment variable named after its UUID, so a test can change them. */
#include <stdlib.h>

enum { SUCCESS = 0, NOT_FOUND = 6 };

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, const char **card) {
  *card = getenv(uuid);
  return *card ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(const char *card, unsigned long long memory[3]) {
  memory[0] = 24564ULL << 20;
  memory[1] = strtoull(card, NULL, 10) << 20;
  memory[2] = memory[0] - memory[1];
  return SUCCESS;
}
