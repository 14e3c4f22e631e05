// Compiles only if what the fronts declare by hand agrees with NVIDIA's headers.

#define nvmlDeviceGetMemoryInfo front_v1
#define nvmlDeviceGetMemoryInfo_v2 front_v2
#include "nvml.c"
#undef nvmlDeviceGetMemoryInfo
#undef nvmlDeviceGetMemoryInfo_v2

#define TAKES_TURNS
#include "calls.h"

// With this, cuda.h declares the old and the _ptsz forms too.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <nvml.h>

// Under -Wcast-function-type, a cast must keep the number of parameters, the size of each, and which are pointers.
#define SIGNATURE(name, parameters, body) (void *)(int(*) parameters)name,
void *signatures[] = {
	HOOKS(SIGNATURE) QUERIES(SIGNATURE)
	(__typeof__(&front_v1))nvmlDeviceGetMemoryInfo,
	(__typeof__(&front_v2))nvmlDeviceGetMemoryInfo_v2,
	(__typeof__(real_uuid))nvmlDeviceGetUUID,
};

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs)
#define PLACE(ours, our_field, theirs, their_field) SAME(offsetof(struct ours, our_field), offsetof(theirs, their_field))
#define FIELD(ours, our_field, theirs, their_field) \
	PLACE(ours, our_field, theirs, their_field); \
	SAME(sizeof((struct ours *)0)->our_field, sizeof((theirs *)0)->their_field)

SAME(sizeof(address), sizeof(CUdeviceptr));
SAME(SUCCESS, CUDA_SUCCESS);
SAME(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(NOWHERE, CU_MEM_LOCATION_TYPE_NONE);
SAME(ON_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(MANAGED_TYPE, CU_MEM_ALLOCATION_TYPE_MANAGED);
SAME(MEMORY_NODE, CU_GRAPH_NODE_TYPE_MEM_ALLOC);
SAME(RELAXED_CAPTURE, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(POOL_RESERVED, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
SAME(POOL_USED, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
SAME(GRAPH_RESERVED, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT);
SAME(LAYERED, CUDA_ARRAY3D_LAYERED);
SAME(CUBEMAP, CUDA_ARRAY3D_CUBEMAP);
SAME(SPARSE, CUDA_ARRAY3D_SPARSE);
SAME(DEFERRED_MAPPING, CUDA_ARRAY3D_DEFERRED_MAPPING);

FIELD(location, type, CUmemLocation, type);
FIELD(location, id, CUmemLocation, id);
FIELD(properties, type, CUmemAllocationProp, type);
FIELD(properties, location, CUmemAllocationProp, location);
FIELD(properties, type, CUmemPoolProps, allocType);
FIELD(properties, location, CUmemPoolProps, location);

FIELD(launch, stream, CUlaunchConfig, hStream);

FIELD(array_2d, width, CUDA_ARRAY_DESCRIPTOR, Width);
FIELD(array_2d, height, CUDA_ARRAY_DESCRIPTOR, Height);
FIELD(array_2d, format, CUDA_ARRAY_DESCRIPTOR, Format);
FIELD(array_2d, channels, CUDA_ARRAY_DESCRIPTOR, NumChannels);
FIELD(array_3d, width, CUDA_ARRAY3D_DESCRIPTOR, Width);
FIELD(array_3d, height, CUDA_ARRAY3D_DESCRIPTOR, Height);
FIELD(array_3d, depth, CUDA_ARRAY3D_DESCRIPTOR, Depth);
FIELD(array_3d, format, CUDA_ARRAY3D_DESCRIPTOR, Format);
FIELD(array_3d, channels, CUDA_ARRAY3D_DESCRIPTOR, NumChannels);
FIELD(array_3d, flags, CUDA_ARRAY3D_DESCRIPTOR, Flags);

PLACE(memory_node, pool, CUDA_MEM_ALLOC_NODE_PARAMS_v1, poolProps);
FIELD(memory_node, bytes, CUDA_MEM_ALLOC_NODE_PARAMS_v1, bytesize);
FIELD(node, type, CUgraphNodeParams, type);
PLACE(node, memory.pool, CUgraphNodeParams, alloc.poolProps);
FIELD(node, memory.bytes, CUgraphNodeParams, alloc.bytesize);

SAME(SUCCESS, NVML_SUCCESS);
SAME(FUNCTION_NOT_FOUND, NVML_ERROR_FUNCTION_NOT_FOUND);
SAME(sizeof(struct memory_v1), sizeof(nvmlMemory_t));
FIELD(memory_v1, total, nvmlMemory_t, total);
FIELD(memory_v1, free, nvmlMemory_t, free);
FIELD(memory_v1, used, nvmlMemory_t, used);
SAME(sizeof(struct memory_v2), sizeof(nvmlMemory_v2_t));
FIELD(memory_v2, version, nvmlMemory_v2_t, version);
FIELD(memory_v2, total, nvmlMemory_v2_t, total);
FIELD(memory_v2, reserved, nvmlMemory_v2_t, reserved);
FIELD(memory_v2, free, nvmlMemory_v2_t, free);
FIELD(memory_v2, used, nvmlMemory_v2_t, used);
