#include <Python.h>

__global__ void fill(float* out) { out[threadIdx.x] = 1; }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpu_only_cuda", nullptr, -1, nullptr};

PyMODINIT_FUNC PyInit_gpu_only_cuda() { return PyModule_Create(&definition); }
