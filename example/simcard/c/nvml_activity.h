// The part of nvml.c that says how busy a card and its processes are.

struct utilization { unsigned gpu, memory; };

API status nvmlDeviceGetUtilizationRates(device d, struct utilization *out) {
	TRY(reach(d));
	struct snapshot seen;
	memory_read(index_of(d), &seen);
	out->gpu = out->memory = seen.processes < 4 ? 25 * seen.processes : 100;
	return SUCCESS;
}

struct sample { unsigned pid; unsigned long long microseconds; unsigned sm, memory, encoder, decoder; };

// The room that the driver asks for whatever runs, and how far back it remembers, in microseconds.
enum { SAMPLE_ROOM = 100, SAMPLE_MEMORY = 10000000 };

// Returns when the newest sample ended, in microseconds. Work shows only once its sample has ended.
static int64_t sampled_until(device d) {
	int64_t period = has(d, SLOW_SAMPLES) ? 6 * (int64_t)SAMPLE : SAMPLE;
	return wall_clock() / period * period / 1000;
}

// Each process that worked after `since` has one sample, with its mean over that time.
static unsigned gather_samples(device d, int64_t since, struct sample *out, unsigned room) {
	struct snapshot seen;
	memory_read(index_of(d), &seen);
	int64_t end = sampled_until(d);
	if (since < end - SAMPLE_MEMORY) since = end - SAMPLE_MEMORY;
	unsigned count = 0;
	for (struct holding *h = seen.alive; h < seen.alive + seen.count && count < room; h++) {
		struct slot *slot = &state->memory[index_of(d)].slots[h->slot];
		int64_t until = slot->busy_until / 1000, from = slot->busy_from / 1000;
		int64_t worked = (until < end ? until : end) - (from > since ? from : since);
		int64_t in_kernels = engine_worked(index_of(d), slot, since * 1000, end * 1000) / 1000;
		if (worked <= 0 && in_kernels == 0) continue;
		unsigned percent = (worked > 0 ? slot->busy * worked : 100 * in_kernels + (end - since) / 2) / (end - since);
		if (percent > 100) percent = 100;
		out[count] = (struct sample){.pid = h->pid, .microseconds = end - count, .sm = percent, .memory = percent / 2};
		count++;
	}
	return count;
}

API status nvmlDeviceGetProcessUtilization(device d, struct sample *out, unsigned *count, unsigned long long since) {
	TRY(reach(d));
	hang_while(card_of(d), ACTIVITY_HANGS);
	if (has(d, NO_ACTIVITY | MIG)) return NOT_SUPPORTED;
	if (!out || *count == 0) {
		*count = SAMPLE_ROOM;
		return INSUFFICIENT_SIZE;
	}
	card_of(d)->activity_reads++;
	unsigned room = *count;
	*count = gather_samples(d, since, out, room);
	for (; has(d, GARBLED_ACTIVITY) && *count < room; ++*count)
		out[*count] = (struct sample){.pid = out[0].pid + *count % 2, .microseconds = ULLONG_MAX - *count, .sm = 32767 + *count};
	return *count ? SUCCESS : NOT_FOUND;
}
