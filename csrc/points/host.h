// Building blocks of the point-cloud CPU kernels: vectors of distances, and sharing clouds among threads.
#pragma once

#include <emmintrin.h>

#include <vector>

#include "common/cpu.h"
#include "points/points.h"

namespace kp::points {

// Distances are computed for this many points at a time.
inline constexpr int kBlock = 32;

template <class V>
KP_INLINE V vec_min(V a, V b) {
  return a < b ? a : b;  // b where either is NaN
}

template <class V>
KP_INLINE V vec_max(V a, V b) {
  return a > b ? a : b;  // b where either is NaN
}

// One bit for each lane of a comparison's result. By halves, since AVX intrinsics cannot be named here.
template <class V>
KP_INLINE uint32_t lane_bits(V mask) {
  const auto of_half = [](__m128i half) KP_INLINE_LAMBDA {
    return sizeof(mask[0]) == 4 ? _mm_movemask_ps(__m128(half)) : _mm_movemask_pd(__m128d(half));
  };
  const auto words = Vec<long long, sizeof(V) / 8>(mask);
  if constexpr (sizeof(V) == 16) {
    return of_half(words);
  } else {
    return of_half(__m128i{words[0], words[1]}) | of_half(__m128i{words[2], words[3]})
                                                      << 16 / sizeof(mask[0]);
  }
}

// Combines all lanes of a vector with a commutative function of two vectors.
template <class V, class Combine>
KP_INLINE auto fold_lanes(V v, Combine combine) {
  using T = std::remove_reference_t<decltype(v[0])>;
  constexpr int kLanes = sizeof(V) / sizeof(T);
  if constexpr (kLanes == 8) {
    return fold_lanes(combine(Vec<T, 4>{v[0], v[1], v[2], v[3]}, Vec<T, 4>{v[4], v[5], v[6], v[7]}), combine);
  } else if constexpr (kLanes == 4) {
    v = combine(v, V{v[2], v[3], v[0], v[1]});
    return T{combine(v, V{v[1], v[0], v[3], v[2]})[0]};
  } else {
    return T{combine(v, V{v[1], v[0]})[0]};
  }
}

template <class V>
KP_INLINE auto least_lane(V v) {
  return fold_lanes(v, [](auto a, auto b) KP_INLINE_LAMBDA { return vec_min(a, b); });
}

template <class V>
KP_INLINE auto greatest_lane(V v) {
  return fold_lanes(v, [](auto a, auto b) KP_INLINE_LAMBDA { return vec_max(a, b); });
}

// The distances from one point to `Count` others, in vector registers.
template <class T, int kBytes, int Count>
struct Distances {
  static constexpr int kLanes = kBytes / sizeof(T), kVectors = Count / kLanes;
  using V = Vec<T, kLanes>;
  V sums[kVectors] = {};

  // others(d, i) gives coordinate d of the others from the i-th on.
  template <class Others>
  KP_INLINE Distances(const T* point, int64_t dims, bool manhattan, Others others) {
    const auto add_terms = [&](auto term) KP_INLINE_LAMBDA {
      for (int64_t d = 0; d < dims; ++d) {
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[v] += term(point[d] - others(d, v * kLanes));
      }
    };
    if (manhattan) {
      add_terms([](V e) KP_INLINE_LAMBDA { return V(Vec<Bits<T>, kLanes>(e) & (~Bits<T>{0} >> 1)); });
    } else {
      add_terms([](V e) KP_INLINE_LAMBDA { return e * e; });
    }
  }

  // One bit for each distance. test(distances, i) compares those from the i-th on.
  template <class Test>
  KP_INLINE uint32_t where(Test test) const {
    uint32_t bits = 0;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) bits |= lane_bits(test(sums[v], v * kLanes)) << v * kLanes;
    return bits;
  }

  KP_INLINE void store(T* to) const {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) store_vec(to + v * kLanes, sums[v]);
  }
};

// To the kBlock points whose coordinate d starts at columns[d * stride].
template <int kBytes, class T>
KP_INLINE auto block_distances(const T* point, int64_t dims, bool manhattan, const T* columns,
                               int64_t stride) {
  return Distances<T, kBytes, kBlock>(point, dims, manhattan, [=](int64_t d, int i) KP_INLINE_LAMBDA {
    return load_vec<kBytes / sizeof(T)>(columns + d * stride + i);
  });
}

// Calls body(cloud) for each cloud; size(cloud) is roughly its work in points. Small clouds share the
// threads. One that would hold the others up runs alone, so that its inner loops get every thread.
template <class Size, class Body>
void for_each_cloud(int64_t count, const Size& size, const Body& body) {
  int64_t total = 0;
  for (int64_t cloud = 0; cloud < count; ++cloud) total += size(cloud);
  const int64_t share = total / thread_count();
  std::vector<int64_t> small;
  for (int64_t cloud = 0; cloud < count; ++cloud) {
    if (total < 512 || size(cloud) > share) {
      body(cloud);
    } else {
      small.push_back(cloud);
    }
  }
  parallel_tasks(small.size(), [&](int64_t task) { body(small[task]); });
}

}  // namespace kp::points
