#include <cuda_runtime.h>
// What ATen's CUDA headers include.
#include <cublas_v2.h>
#include <cusolverDn.h>
#include <cusparse.h>

__global__ void fill(float* out) { out[threadIdx.x] = 1; }

int compiled_runtime_version() { return CUDART_VERSION; }
