// A search in global memory, where each round costs a trip to it and lanes are plentiful.
#pragma once

#include "common/gpu.cuh"

namespace kp::reductions {

// How many lanes of this one's group of kLanes hold `predicate`.
template <int kLanes>
KP_DEVICE int count_in_group(bool predicate) {
  const int first_of_group = gpu::lane_index() - threadIdx.x % kLanes;
  return gpu::count_lanes(gpu::ballot(predicate) & ~gpu::LaneMask{0} >> (64 - kLanes) << first_of_group);
}

// The first index in [low, high) at which `holds` is false, or `high`. Each group of kLanes lanes makes one
// search, and the whole wave must call it. It ends within the range even if `holds` is not ordered.
template <int kLanes, class Predicate>
KP_DEVICE int64_t partition_point(int64_t low, int64_t high, const Predicate& holds) {
  const int lane = threadIdx.x % kLanes;
  while (gpu::any_lane(low < high)) {
    const int64_t stride = static_cast<uint64_t>(high - low) / kLanes + 1;
    const int64_t probe = low + (lane + 1) * stride - 1;
    low += count_in_group<kLanes>(probe < high && holds(probe)) * stride;
    high = lesser(high, low + stride - 1);
  }
  return low;
}

// The same, but in a single round if the answer is close to `guess`.
template <int kLanes, class Predicate>
KP_DEVICE int64_t partition_point_near(int64_t guess, int64_t low, int64_t high, const Predicate& holds) {
  const int64_t first = greater(low, lesser(guess - kLanes / 2, high - kLanes));
  const int64_t probe = first + threadIdx.x % kLanes;
  const int passed = count_in_group<kLanes>(probe < high && holds(probe));
  return partition_point<kLanes>(passed > 0 ? first + passed : low, passed < kLanes ? first + passed : high,
                                 holds);
}

}  // namespace kp::reductions
