// Goes as far as NVIDIA's own runtime can with no card.
#include <cuda_runtime_api.h>
#include <stdio.h>

int main(void) {
	int version = 0, cards;
	void *block;
	cudaDriverGetVersion(&version);
	cudaError_t counting = cudaGetDeviceCount(&cards);
	printf("runtime driver %d, count %d, malloc %d\n", version, counting, cudaMalloc(&block, 1));
}
