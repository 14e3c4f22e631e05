// Graphs, of which the memory nodes and the time of captured kernels are modelled. All the graphs on a device share one reserve,
// which grows at an upload or a launch and shrinks only at a trim.
#include "model.h"

#include <stdlib.h>

struct node { handle block; bool frees; };

struct object *graph_new(void) {
	struct object *graph = object_new(GRAPH, 0);
	if (graph) graph->graph.users = 1;
	return graph;
}

// A block that a launch left allocated outlives its graph.
void graph_release(struct object *graph) {
	if (--graph->graph.users > 0) return;
	for (int i = 0; i < graph->graph.count; i++) {
		if (graph->graph.nodes[i].frees) continue;
		struct object *block = object_at(graph->graph.nodes[i].block, GRAPH_BLOCK);
		if (block->graph_block.live) block->graph_block.orphaned = true;
		else object_delete(block);
	}
	free(graph->graph.nodes);
	object_delete(graph);
}

static result add(struct object *graph, struct node node) {
	struct node *nodes = realloc(graph->graph.nodes, (graph->graph.count + 1) * sizeof node);
	if (!nodes) return OUT_OF_MEMORY;
	nodes[graph->graph.count++] = node;
	graph->graph.nodes = nodes;
	return SUCCESS;
}

result graph_allocate(struct object *graph, int device, size_t size, handle *out) {
	struct object *block = size <= LARGEST ? object_new(GRAPH_BLOCK, round_up(size, ALIGNMENT)) : NULL;
	if (!block) return OUT_OF_MEMORY;
	if (add(graph, (struct node){block->address, false}) != SUCCESS) {
		object_delete(block);
		return OUT_OF_MEMORY;
	}
	block->device = device;
	*out = block->address;
	return SUCCESS;
}

result graph_add_free(struct object *graph, handle address) {
	return object_at(address, GRAPH_BLOCK) ? add(graph, (struct node){address, true}) : INVALID_VALUE;
}

result graph_block_free(struct object *block) {
	if (!block->graph_block.live) return INVALID_VALUE;
	process.devices[block->device].graph_used -= block->size;
	block->graph_block.live = false;
	if (block->graph_block.orphaned) object_delete(block);
	return SUCCESS;
}

static result find_graph(handle name, struct object **graph) {
	*graph = object_at(name, GRAPH);
	return *graph && !(*graph)->graph.destroyed ? SUCCESS : INVALID_VALUE;
}

API result cuGraphCreate(handle *out, unsigned flags) {
	ENTER;
	if (flags != 0) return INVALID_VALUE;
	struct object *graph = graph_new();
	if (!graph) return OUT_OF_MEMORY;
	*out = graph->address;
	return SUCCESS;
}

API result cuGraphDestroy(handle name) {
	ENTER;
	struct object *graph;
	TRY(find_graph(name, &graph));
	graph->graph.destroyed = true;
	graph_release(graph);
	return SUCCESS;
}

struct allocation_node { struct pool_properties pool; const void *access; size_t access_count, size; handle address; };

// Nodes run in the order in which they were added, which any dependencies allow. A node's handle is its block's.
API result cuGraphAddMemAllocNode(handle *node, handle name, const handle *dependencies, size_t count, struct allocation_node *parameters) {
	ENTER;
	struct object *graph;
	int device;
	enum place place;
	TRY(find_graph(name, &graph));
	if (!parameters || parameters->size == 0 || (count > 0 && !dependencies)) return INVALID_VALUE;
	TRY(locate(&parameters->pool.common, &device, &place));
	if (place != ON_CARD) return NOT_SUPPORTED;
	TRY(graph_allocate(graph, device, parameters->size, &parameters->address));
	*node = parameters->address;
	return SUCCESS;
}

API result cuGraphAddMemFreeNode(handle *node, handle name, const handle *dependencies, size_t count, handle address) {
	ENTER;
	struct object *graph;
	TRY(find_graph(name, &graph));
	if (count > 0 && !dependencies) return INVALID_VALUE;
	*node = address + 1;
	return graph_add_free(graph, address);
}

API result cuGraphInstantiateWithFlags(handle *out, handle name, uint64_t flags) {
	enum { AUTO_FREE_ON_LAUNCH = 1 };
	ENTER;
	struct object *graph;
	TRY(find_graph(name, &graph));
	struct object *exec = object_new(GRAPH_EXEC, 0);
	if (!exec) return OUT_OF_MEMORY;
	exec->exec.graph = graph;
	exec->exec.auto_free = flags & AUTO_FREE_ON_LAUNCH;
	graph->graph.users++;
	*out = exec->address;
	return SUCCESS;
}

API result cuGraphExecDestroy(handle name) {
	ENTER;
	struct object *exec = object_at(name, GRAPH_EXEC);
	if (!exec) return INVALID_VALUE;
	graph_release(exec->exec.graph);
	object_delete(exec);
	return SUCCESS;
}

static result reserve(int device, size_t size) {
	TRY(resize(device, ON_CARD, process.devices[device].graph_reserved, size));
	process.devices[device].graph_reserved = size;
	return SUCCESS;
}

// The most that graphs' blocks will hold of the device while this graph runs.
static size_t peak(const struct object *graph, int device) {
	int64_t used = process.devices[device].graph_used, most = used;
	for (const struct node *node = graph->graph.nodes; node < graph->graph.nodes + graph->graph.count; node++) {
		struct object *block = object_at(node->block, GRAPH_BLOCK);
		if (!block || block->device != device) continue;
		if (node->frees) used -= block->size;
		else if (!block->graph_block.live) used += block->size;
		if (used > most) most = used;
	}
	return most;
}

static result upload(handle name, handle stream, struct object **exec) {
	struct queue queue;
	TRY(queue_of(stream, &queue));
	*exec = object_at(name, GRAPH_EXEC);
	if (!*exec) return INVALID_VALUE;
	if (queue.graph) return STREAM_CAPTURE_UNSUPPORTED;
	for (int device = 0; device < process.device_count; device++) {
		size_t needed = round_up(peak((*exec)->exec.graph, device), POOL_STEP);
		if (needed > process.devices[device].graph_reserved) TRY(reserve(device, needed));
	}
	return SUCCESS;
}

API result cuGraphUpload(handle name, handle stream) {
	ENTER;
	struct object *exec;
	return upload(name, stream, &exec);
}

API result cuGraphLaunch(handle name, handle stream) {
	ENTER;
	struct object *exec;
	TRY(upload(name, stream, &exec));
	const struct node *nodes = exec->exec.graph->graph.nodes, *end = nodes + exec->exec.graph->graph.count;
	for (const struct node *node = nodes; node < end; node++)
		if (!node->frees && !exec->exec.auto_free && object_at(node->block, GRAPH_BLOCK)->graph_block.live) return INVALID_VALUE;
	for (const struct node *node = nodes; node < end; node++) {
		struct object *block = object_at(node->block, GRAPH_BLOCK);
		if (!block) return INVALID_VALUE;
		if (node->frees) {
			TRY(graph_block_free(block));
		} else if (!block->graph_block.live) {
			block->graph_block.live = true;
			process.devices[block->device].graph_used += block->size;
		}
	}
	struct queue queue;
	TRY(queue_of(stream, &queue));
	return work_add(queue.context->device, exec->exec.graph->graph.time);
}

API result cuGraphUpload_ptsz(handle name, handle stream) { return cuGraphUpload(name, per_thread(stream)); }
API result cuGraphLaunch_ptsz(handle name, handle stream) { return cuGraphLaunch(name, per_thread(stream)); }

API result cuDeviceGraphMemTrim(int device) {
	ENTER;
	TRY(check_device(device));
	TRY(unsafe_call());
	return reserve(device, round_up(process.devices[device].graph_used, POOL_STEP));
}

API result cuDeviceGetGraphMemAttribute(int device, int attribute, uint64_t *value) {
	enum { USED_CURRENT = 0, RESERVED_CURRENT = 2 };
	ENTER;
	TRY(check_device(device));
	if (attribute != USED_CURRENT && attribute != RESERVED_CURRENT) return NOT_SUPPORTED;
	*value = attribute == USED_CURRENT ? process.devices[device].graph_used : process.devices[device].graph_reserved;
	return SUCCESS;
}
