// A card's time, which its processes have in turns.
#pragma once

#include <stdint.h>

struct engine {
	int64_t at;
};
