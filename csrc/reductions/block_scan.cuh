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
struct Carry {
  Value value;
  bool restarts;
};

template <class Monoid, class Value>
KP_DEVICE Carry<Value> join(Carry<Value> left, Carry<Value> right) {
  return {right.restarts ? right.value : Monoid::combine(left.value, right.value),
          left.restarts || right.restarts};
}

template <class Value>
KP_DEVICE Carry<Value> shuffle_carry_up(Carry<Value> carry, int distance) {
  return {gpu::shuffle_up(carry.value, distance), gpu::shuffle_up(carry.restarts, distance)};
}

// Inclusive scan over the lanes of a full wave that lie a multiple of `width` apart.
template <class Monoid, class Value>
KP_DEVICE Carry<Value> scan_wave(Carry<Value> carry, int width) {
  const int lane = gpu::lane_index();
  for (int distance = width; distance < gpu::kWave; distance *= 2) {
    const Carry<Value> below = shuffle_carry_up(carry, distance);
    if (lane >= distance) carry = join<Monoid>(below, carry);
  }
  return carry;
}

// The join of `mine` over all earlier threads in this thread's column. Every thread of the block
// must call it. It holds one barrier, and needs another before it is called again.
template <class Monoid, int kThreads, int kMaxWidth, class Value>
KP_DEVICE Carry<Value> scan_block_exclusive(Carry<Value> mine, int width) {
  __shared__ Carry<Value> wave_totals[kThreads / gpu::kWave][kMaxWidth];
  const int lane = gpu::lane_index();
  const int wave = gpu::wave_index();
  const int column = threadIdx.x & (width - 1);

  const Carry<Value> inclusive = scan_wave<Monoid>(mine, width);
  if (lane >= gpu::kWave - width) wave_totals[wave][column] = inclusive;
  const Carry<Value> below = shuffle_carry_up(inclusive, width);
  __syncthreads();

  Carry<Value> before{Monoid::identity(), false};
  for (int earlier = 0; earlier < wave; ++earlier) {
    before = join<Monoid>(before, wave_totals[earlier][column]);
  }
  return lane >= width ? join<Monoid>(before, below) : before;
}

// Scans a thread's own items in place, restarting at each item whose bit is set.
template <class Monoid, int kItems, class Value>
KP_DEVICE Carry<Value> scan_items(Value (&items)[kItems], uint32_t restarts) {
#pragma unroll
  for (int i = 1; i < kItems; ++i) {
    if (!(restarts >> i & 1)) items[i] = Monoid::combine(items[i - 1], items[i]);
  }
  return {items[kItems - 1], restarts != 0};
}

// Folds what came before the thread into those of its scanned items that precede its first restart.
template <class Monoid, int kItems, class Value>
KP_DEVICE void prepend(Value before, Value (&items)[kItems], uint32_t restarts) {
  const uint32_t continuing = ~restarts & (restarts - 1);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (continuing >> i & 1) items[i] = Monoid::combine(before, items[i]);
  }
}

}  // namespace kp::reductions
