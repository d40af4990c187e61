// A search in global memory, where each round costs a trip to it and lanes are plentiful.
#pragma once

#include "common/gpu.cuh"

namespace kp::reductions {

// The first index in [low, high) at which `holds` is false, or `high`. Each group of kLanes lanes makes one
// search, and the whole wave must call it. It ends within the range even if `holds` is not ordered.
template <int kLanes, class Predicate>
KP_DEVICE int64_t partition_point(int64_t low, int64_t high, const Predicate& holds) {
  const int lane = threadIdx.x % kLanes, first_of_group = gpu::lane_index() - lane;
  const gpu::LaneMask group = ~gpu::LaneMask{0} >> (64 - kLanes) << first_of_group;
  while (gpu::any_lane(low < high)) {
    const int64_t stride = static_cast<uint64_t>(high - low) / kLanes + 1;
    const int64_t probe = low + (lane + 1) * stride - 1;
    low += gpu::count_lanes(gpu::ballot(probe < high && holds(probe)) & group) * stride;
    high = lesser(high, low + stride - 1);
  }
  return low;
}

}  // namespace kp::reductions
