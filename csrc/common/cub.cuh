// For *_cub.cu files: CUB's way of asking for temporary memory, on top of ours.
#pragma once

#include "common/gpu.cuh"
#include "common/workspace.h"

namespace kp::gpu {

// Calls algorithm(memory, bytes) to measure and then, unless the workspace is itself measuring, to work.
template <class Algorithm>
void run_cub(Workspace& workspace, const Algorithm& algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  char* memory = workspace.take<char>(greater<size_t>(bytes, 1));  // a null pointer would mean "measure"
  if (!workspace.measuring()) check(algorithm(memory, bytes));
}

}  // namespace kp::gpu
