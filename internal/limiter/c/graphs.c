// The memory of graphs' own allocations. CUDA takes it at an upload or a launch, and keeps it until a trim.
#include <stdlib.h>

#include "process.h"

static bool has_graph_memory(void) { return __atomic_load_n(&process->has_graph_memory, __ATOMIC_RELAXED); }

// Nodes may share memory, so only one that is too large by itself can be refused this early.
bool admit_graph_memory(int card, size_t bytes) {
	__atomic_store_n(&process->has_graph_memory, true, __ATOMIC_RELAXED);
	return tally_could_fit(card, tally_size(bytes, 1));
}

bool admit_node(const struct memory_node *node) { return !node || admit_graph_memory(card_at(&node->pool), node->bytes); }

const struct memory_node *memory_of(const struct node *node) { return node && node->type == MEMORY_NODE ? &node->memory : NULL; }

static int count_devices(void) {
	int devices = 0;
	(void)ASK(cuDeviceGetCount, &devices);
	return devices < MAX_DEVICES ? devices : MAX_DEVICES;
}

// Returns how much the device's graph memory has grown. The caller counts that.
static int64_t growth_on(int device) {
	uint64_t reserved;
	int64_t *counted = &process->devices[device].graph_memory, grown = 0;
	int mode = swap_capture_mode(RELAXED_CAPTURE);
	lock();
	if (ASK(cuDeviceGetGraphMemAttribute, device, GRAPH_RESERVED, &reserved)) grown = tally_size(reserved, 1) - *counted;
	*counted += grown;
	// Any graph may have lost its memory, and needs another upload.
	if (grown < 0) {
		free(process->graphs.entries);
		process->graphs = (struct table){0};
	}
	unlock();
	swap_capture_mode(mode);
	return grown;
}

int recount_graphs(int result) {
	for (int device = has_graph_memory() ? count_devices() : 0; device-- > 0;) tally_add(card_of(device), PLAIN, growth_on(device));
	return result;
}

void trim_graphs(int card) {
	for (int device = has_graph_memory() ? count_devices() : 0; device-- > 0;) {
		if (card_of(device) != card) continue;
		int mode = swap_capture_mode(RELAXED_CAPTURE);
		(void)ASK(cuDeviceGraphMemTrim, device);
		swap_capture_mode(mode);
		tally_add(card, PLAIN, growth_on(device));
	}
}

int upload_graph(void *graph, void *stream) {
	if (!has_graph_memory()) return real.cuGraphUpload(graph, stream);
	struct claim upload = unsized_claim();
	int result = WITHIN(&upload, real.cuGraphUpload(graph, stream));
	for (int device = count_devices(); device-- > 0;) {
		struct claim claim = {.card = card_of(device)};
		int64_t grown = growth_on(device);
		if (!grown || tally_correct(&claim, grown)) continue;
		trim_graphs(claim.card);
		result = OUT_OF_MEMORY;
	}
	lock();
	if (result == SUCCESS && !table_find(&process->graphs, (uint64_t)graph)) table_put(&process->graphs, (struct entry){.key = (uint64_t)graph});
	unlock();
	return result;
}

// A launch cannot be undone, so a graph is uploaded before its first. Any other error is the launch's to report.
int prepare_graph(void *graph, void *stream) {
	int capturing = 0;
	if (!has_graph_memory() || !real.cuGraphUpload) return SUCCESS;
	lock();
	bool uploaded = table_find(&process->graphs, (uint64_t)graph);
	unlock();
	if (uploaded || (ASK(cuStreamIsCapturing, stream, &capturing) && capturing)) return SUCCESS;
	return upload_graph(graph, stream) == OUT_OF_MEMORY ? OUT_OF_MEMORY : SUCCESS;
}

void forget_graph(void *graph) {
	lock();
	struct entry *e = table_find(&process->graphs, (uint64_t)graph);
	if (e) table_remove(&process->graphs, e);
	unlock();
}
