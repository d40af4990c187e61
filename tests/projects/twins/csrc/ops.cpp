#include <torch/csrc/stable/library.h>

#ifdef WITH_CUDA
int compiled_runtime_version();
#else
static int compiled_runtime_version() { return -1; }
#endif

static void cuda_version(StableIValue* stack, uint64_t, uint64_t) { stack[0] = compiled_runtime_version(); }

STABLE_TORCH_LIBRARY(twins, m) { m.def("cuda_version() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(twins, CompositeExplicitAutograd, m) { m.impl("cuda_version", &cuda_version); }
