// The block-wide segmented scan under both the segment reduction and the row scan.
#pragma once

#include "common/gpu.cuh"
#include "reductions/monoids.h"

namespace kp::reductions {

// Blocks lay their threads out as rows of `1 << log_width` columns, at most this many.
constexpr int kMaxBlockWidth = 32;

// What a stretch of elements passes on to its successor: the fold of its elements since the last
// restart, and whether it holds a restart (which then hides everything before the stretch).
template <class Value>
struct alignas(8) Carry {
  Value value;
  int restarts;  // 0 or 1
};

template <class Monoid, class Value>
KP_DEVICE Carry<Value> join(Carry<Value> left, Carry<Value> right) {
  return {right.restarts ? right.value : Monoid::combine(left.value, right.value),
          left.restarts | right.restarts};
}

// Inclusive scan over the lanes of a full wave that lie a multiple of `width` apart. `restarting` is the
// ballot of the threads' restarts, which are the same along a row.
template <class Monoid, class Value>
KP_DEVICE Carry<Value> scan_wave(Value value, gpu::LaneMask restarting, int width) {
  const int lane = gpu::lane_index();
  const int last_restart = gpu::last_lane(restarting & (gpu::lanes_below() << 1 | 1));
  const int reach = lane - (greater(last_restart, 0) & -width);
#pragma unroll
  for (int distance = 1; distance < gpu::kWave; distance *= 2) {
    if (distance < width) continue;
    const Value below = gpu::shuffle_up(value, distance);
    if (distance <= reach) value = Monoid::combine(below, value);
  }
  return {value, last_restart >= 0};
}

// The join of `mine` over all earlier threads in this thread's column. Every thread of the block must call
// it. It holds one barrier, and needs another before it is called again.
template <class Monoid, int kThreads, int kMaxWidth, class Value>
KP_DEVICE Carry<Value> scan_block_exclusive(Carry<Value> mine, int width) {
  constexpr int kWaves = kThreads / gpu::kWave;
  __shared__ Carry<Value> wave_totals[kWaves][kMaxWidth];
  const int lane = gpu::lane_index(), wave = gpu::wave_index(), column = threadIdx.x & (width - 1);

  const gpu::LaneMask restarting = gpu::ballot(mine.restarts);
  const Carry<Value> inclusive = scan_wave<Monoid>(mine.value, restarting, width);
  if (lane >= gpu::kWave - width) wave_totals[wave][column] = inclusive;
  const Carry<Value> below{gpu::shuffle_up(inclusive.value, width),
                           (restarting & gpu::lanes_below() >> column) != 0};
  __syncthreads();

  Carry<Value> before{Monoid::identity(), false};
#pragma unroll 7
  for (int earlier = 0; earlier < kWaves - 1; ++earlier) {
    const Carry<Value> total = wave_totals[earlier][column];
    if (earlier < wave) before = join<Monoid>(before, total);
  }
  return lane >= width ? join<Monoid>(before, below) : before;
}

}  // namespace kp::reductions
