// Folds of contiguous memory on one CPU thread. The number of lanes does not follow the width of the
// registers, so every x86-64 adds in the same order.
#pragma once

#include "common/cpu.h"
#include "reductions/monoids.h"

namespace kp::reductions {

// Elements in one task: small enough for the L2 cache and for fair shares, and independent of the thread
// count.
inline constexpr int64_t kTaskSize = 1 << 15;
// Columns that are folded together, in a buffer on the stack.
inline constexpr int64_t kMaxStrip = 1024;

// The first index in [low, high) at which `holds` is false, or `high`.
template <class Predicate>
int64_t partition_point(int64_t low, int64_t high, const Predicate& holds) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The hardware's own prefetching falls behind when a stream is read in short bursts between other work.
KP_INLINE void prefetch_ahead(const void* place) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + 1536));
}

// A monoid applied to 32 bytes of values at once.
template <class Monoid>
struct Lanes {
  using Value = typename Monoid::Value;
  static constexpr int kCount = 32 / sizeof(Value);
  static constexpr bool kCompares = std::is_same_v<Monoid, Extreme<Value>>;
  using Lane = std::conditional_t<kCompares, Value, Wrapping<Value>>;
  using Vector = Vec<Lane, kCount>;

  template <class T>
  static KP_INLINE Vector lift(const Monoid& monoid, const T* data) {
    Vector lanes;
    if constexpr (kIsHalf<T>) {
      Lane widened[kCount];
#pragma omp simd
      for (int i = 0; i < kCount; ++i) widened[i] = data[i];
      lanes = load_vec<kCount>(widened);
    } else {
      lanes = __builtin_convertvector(load_vec<kCount>(data), Vector);
    }
    return monoid.finish(lanes);  // which is its own inverse
  }

  template <class Any>
  static KP_INLINE Any combine(Any left, Any right) {
    if constexpr (kCompares) {
      return left != left ? left : left > right ? left : right;
    } else {
      return std::is_same_v<Monoid, Sum<Value>> ? left + right : left * right;
    }
  }

  static KP_INLINE Value fold(Vector lanes) {
    const auto halves = bit_cast<Pack<Vec<Lane, kCount / 2>, 2>>(lanes);
    const auto half = combine(halves[0], halves[1]);
    const Value low = Monoid::combine(half[0], half[1]);
    if constexpr (kCount == 8) return Monoid::combine(low, Monoid::combine(half[2], half[3]));
    return low;
  }
};

// `first` is the index of data[0].
template <class Monoid, class T>
KP_INLINE typename Monoid::Value fold_run(const Monoid& monoid, const T* data, int64_t count, int64_t) {
  using L = Lanes<Monoid>;
  constexpr int kStep = L::kCount;
  typename Monoid::Value value = Monoid::identity();
  if (count >= kStep) {
    const auto pair = [&](const T* from) KP_INLINE_LAMBDA {
      prefetch_ahead(from);
      return L::combine(L::lift(monoid, from), L::lift(monoid, from + kStep));
    };
    prefetch_ahead(data);
    typename L::Vector lanes = L::lift(monoid, data);
    for (data += kStep, count -= kStep; count >= 4 * kStep; data += 4 * kStep, count -= 4 * kStep) {
      lanes = L::combine(lanes, L::combine(pair(data), pair(data + 2 * kStep)));
    }
#pragma GCC unroll 1
    for (; count >= kStep; data += kStep, count -= kStep) {
      prefetch_ahead(data);
      lanes = L::combine(lanes, L::lift(monoid, data));
    }
    value = L::fold(lanes);
  }
  for (int i = 0; i < kStep - 1 && i < count; ++i) value = Monoid::combine(value, monoid.lift(data[i], 0));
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
