// Folds of contiguous memory on one CPU thread, written so that the compiler vectorises them. The number of
// lanes does not follow the vector width, so every x86-64 adds in the same order.
#pragma once

#include "common/cpu.h"
#include "reductions/monoids.h"

namespace kp::reductions {

// Elements in one task: small enough for the L2 cache and for fair shares, and independent of the thread
// count.
inline constexpr int64_t kTaskSize = 1 << 15;
// Columns that are folded together, in a buffer on the stack.
inline constexpr int64_t kMaxStrip = 1024;

template <class Monoid, class Value>
KP_INLINE Value fold_lanes(Value* lanes, int count) {
  for (int half = count / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int i = 0; i < half; ++i) lanes[i] = Monoid::combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

template <int kLanes, class Monoid, class T>
KP_INLINE typename Monoid::Value fold_whole_vectors(const Monoid& monoid, const T* data, int64_t count) {
  typename Monoid::Value lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = monoid.lift(data[i], 0);
  for (int64_t start = kLanes; start < count; start += kLanes) {
    for (int i = 0; i < kLanes; ++i) lanes[i] = Monoid::combine(lanes[i], monoid.lift(data[start + i], 0));
  }
  return fold_lanes<Monoid>(lanes, kLanes);
}

// `first` is the index of data[0].
template <class Monoid, class T>
KP_INLINE typename Monoid::Value fold_run(const Monoid& monoid, const T* data, int64_t count, int64_t) {
  constexpr int kLanes = 128 / sizeof(typename Monoid::Value);
  typename Monoid::Value value = Monoid::identity();
  int64_t done = 0;
  if (count >= 8) {
    done = count / kLanes * kLanes;
    if (done > 0) value = fold_whole_vectors<kLanes>(monoid, data, done);
    if (const int64_t more = (count - done) / 8 * 8) {
      value = Monoid::combine(value, fold_whole_vectors<8>(monoid, data + done, more));
      done += more;
    }
  }
  for (int i = 0; i < 7 && done + i < count; ++i)
    value = Monoid::combine(value, monoid.lift(data[done + i], 0));
  return value;
}

// Finds the extreme first, which vectorises, and then looks for it in the one block that holds it.
template <class V, class T>
KP_INLINE typename ArgExtreme<V>::Value fold_run(const ArgExtreme<V>& monoid, const T* data, int64_t count,
                                                 int64_t first) {
  constexpr int64_t kBlock = 256;
  V best = Extreme<V>::identity();
  int64_t start = 0;
  for (int64_t block = 0; block < count && best == best; block += kBlock) {
    const V key = fold_run(monoid.order, data + block, lesser(kBlock, count - block), 0);
    if (!(key <= best)) best = key, start = block;
  }
  int found = kBlock;
  const int size = lesser(kBlock, count - start);
#pragma omp simd reduction(min : found)
  for (int i = 0; i < size; ++i) {
    const V key = monoid.order.lift(data[start + i], 0);
    const int candidate = key == best || key != key ? i : int{kBlock};
    found = candidate < found ? candidate : found;
  }
  return {best, first + start + found};
}

// Folds `rows` rows, `stride` apart and numbered from `first`, into values[0 .. width). There must be room
// for kMaxStrip values, and `width` is at most that.
template <class Monoid, class T, class Value>
KP_INLINE void fold_rows(const Monoid& monoid, const T* data, int64_t rows, int64_t stride, int64_t width,
                         int64_t first, Value* __restrict values) {
  // Many narrow rows are read as fewer wide ones, whose copies of each column are combined at the end.
  constexpr int64_t kWide = 128;
  const bool regroups = std::is_arithmetic_v<Value> && stride == width && 4 * width <= kWide && rows >= 64;
  const int64_t copies = !regroups ? 1 : width > 8 || rows < 256 ? 8 : 32;
  for (int64_t i = 0; i < copies * width; ++i) values[i] = Monoid::identity();
  for (int64_t row = 0; row < rows; row += copies) {
    const T* elements = data + row * stride;
    const int64_t count = lesser(copies, rows - row) * width;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i)
      values[i] = Monoid::combine(values[i], monoid.lift(elements[i], first + row));
  }
  for (int64_t half = copies / 2 * width; half >= width; half /= 2) {
    for (int64_t i = 0; i < half; ++i) values[i] = Monoid::combine(values[i], values[i + half]);
  }
}

}  // namespace kp::reductions
