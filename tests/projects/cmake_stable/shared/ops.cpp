#include <torch/csrc/stable/library.h>

static int64_t twice(int64_t value) { return 2 * value; }

STABLE_TORCH_LIBRARY(cmake_stable, m) { m.def("twice(int value) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(cmake_stable, CompositeExplicitAutograd, m) { m.impl("twice", TORCH_BOX(&twice)); }
