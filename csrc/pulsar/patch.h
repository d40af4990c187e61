// On the CPU, a vector's lanes are a patch of pixels two rows high: small spheres fill that better than a
// row.
#pragma once

#include "common/cpu.h"
#include "pulsar/geometry.h"

namespace kp::pulsar {

inline constexpr int kWidestVector = 32;  // bytes

template <class T, int kBytes>
struct Patch {
  static constexpr int kLanes = kBytes / sizeof(T), kWidth = kLanes / 2, kHeight = 2;
  using V = Vec<T, kLanes>;

  KP_INLINE static int x(int column, int lane) { return column * kWidth + lane % kWidth; }
  KP_INLINE static int y(int row, int lane) { return row * kHeight + lane / kWidth; }

  KP_INLINE static V xs(int column) {
    V first;
    for (int lane = 0; lane < kLanes; ++lane) first[lane] = x(0, lane);
    return first + T(x(column, 0));
  }

  KP_INLINE static V ys(int row) {
    V first;
    for (int lane = 0; lane < kLanes; ++lane) first[lane] = y(0, lane);
    return first + T(y(row, 0));
  }

  KP_INLINE static T sum(V values) {
    T total = 0;
    for (int lane = 0; lane < kWidth; ++lane) total += values[lane] + values[lane + kWidth];
    return total;
  }
};

}  // namespace kp::pulsar
