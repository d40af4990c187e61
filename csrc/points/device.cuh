// Building blocks of the point-cloud GPU kernels: teams of lanes, ordered keys, the distance.
#pragma once

#include "common/gpu.cuh"
#include "points/points.h"

// Caps registers so that this many blocks fit a multiprocessor. HIP's second bound counts something else.
#if defined(__HIP__)
#define KP_RESIDENT_BLOCKS(threads, blocks) __launch_bounds__(threads)
#else
#define KP_RESIDENT_BLOCKS(threads, blocks) __launch_bounds__(threads, blocks)
#endif

namespace kp::points {

// A team is 32 consecutive threads: a warp, or half of a 64-wide wave. Its width is fixed, so that
// the tree has one layout everywhere. Every team_ function must be called by the whole team.
constexpr int kTeam = 32;
constexpr uint32_t kNoIndex = 0xffffffffu;

KP_DEVICE int team_lane() { return threadIdx.x % kTeam; }

template <class U>
KP_DEVICE U team_read(U value, int lane) {
  return gpu::shuffle(value, lane, kTeam);
}

template <class U>
KP_DEVICE U team_swap(U value, int lane_mask) {
  return gpu::shuffle_xor(value, lane_mask, kTeam);
}

// The team's number in its block. The shuffle shows the compiler that all lanes agree on it, and so on
// every branch and address that follows from it.
KP_DEVICE int team_index() { return team_read(threadIdx.x / kTeam, 0); }

KP_DEVICE uint32_t team_vote(bool yes) {
  return static_cast<uint32_t>(gpu::ballot(yes) >> (gpu::lane_index() & kTeam));
}

KP_DEVICE uint32_t team_min(uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_min_sync(0xffffffffu, value);
#else
  return gpu::wave_reduce(value, [](uint32_t a, uint32_t b) { return lesser(a, b); }, kTeam);
#endif
}

KP_DEVICE uint64_t team_min(uint64_t value) {
  const uint32_t high = static_cast<uint32_t>(value >> 32);
  const uint32_t least = team_min(high);
  return uint64_t{least} << 32 | team_min(high == least ? static_cast<uint32_t>(value) : ~0u);
}

KP_DEVICE int first_lane(uint32_t votes) { return __ffs(static_cast<int>(votes)) - 1; }
KP_DEVICE int votes_below(uint32_t votes) { return __popc(votes & ((1u << team_lane()) - 1)); }

// Orders points by (distance, index).
template <class T>
struct alignas(8) Key {
  uint32_t index;
  Bits<T> distance;

  __device__ static Key last() { return {kNoIndex, ~Bits<T>{0}}; }
  __device__ static Key nearest_first(T distance, uint32_t index) { return {index, ordered_bits(distance)}; }
  __device__ static Key farthest_first(T distance, uint32_t index) {
    return {index, ~bit_cast<Bits<T>>(distance)};
  }
  __device__ bool operator<(Key other) const {
    if constexpr (sizeof(T) == 4) {
      return (uint64_t{distance} << 32 | index) < (uint64_t{other.distance} << 32 | other.index);
    } else {
      return distance < other.distance || (distance == other.distance && index < other.index);
    }
  }
};

template <class T>
KP_DEVICE Key<T> team_min(Key<T> key) {
  const Bits<T> least = team_min(key.distance);
  return {team_min(key.distance == least ? key.index : kNoIndex), least};
}

// One coordinate's share of a distance. Products are rounded before they are added, never fused,
// so that every kernel, the CPU and plain PyTorch agree bit for bit.
template <class T>
KP_DEVICE T distance_term(T difference, bool manhattan) {
#if defined(__HIP__)
#pragma clang fp contract(off)
  return manhattan ? fabs(difference) : difference * difference;
#else
  if constexpr (sizeof(T) == 4) {
    return manhattan ? fabs(difference) : __fmul_rn(difference, difference);
  } else {
    return manhattan ? fabs(difference) : __dmul_rn(difference, difference);
  }
#endif
}

// A point of at most three dimensions; missing ones are zero.
template <class T>
struct alignas(16) Point {
  T x, y, z;
  uint32_t index;

  __device__ bool finite() const { return isfinite(x) && isfinite(y) && isfinite(z); }
};

// Left to itself, the compiler reads a point one field at a time.
template <class T>
KP_DEVICE Point<T> load_whole(const Point<T>* point) {
  Point<T> copy;
#pragma unroll
  for (int i = 0; i < sizeof(Point<T>) / 16; ++i) {
    const uint4 word = __ldg(reinterpret_cast<const uint4*>(point) + i);
    __builtin_memcpy(reinterpret_cast<char*>(&copy) + 16 * i, &word, 16);
  }
  return copy;
}

template <class T>
KP_DEVICE T distance(const Point<T>& a, const Point<T>& b, bool manhattan = false) {
  return distance_term(a.x - b.x, manhattan) + distance_term(a.y - b.y, manhattan) +
         distance_term(a.z - b.z, manhattan);
}

template <class T>
KP_DEVICE Point<T> load_point(const T* points, int dims, uint32_t index) {
  const T* p = points + int64_t{index} * dims;
  return {dims > 0 ? p[0] : T{0}, dims > 1 ? p[1] : T{0}, dims > 2 ? p[2] : T{0}, index};
}

template <class T>
KP_DEVICE int cloud_length(const Clouds<T>& clouds, int64_t cloud) {
  const int64_t length = clouds.length(cloud);
  KP_DEVICE_CHECK(0 <= length && length <= clouds.capacity,
                  "knn_points, ball_query or sample_farthest_points: a length is outside [0, P]");
  return static_cast<int>(length);
}

template <class Kernel, class... Arguments>
void launch_blocks(Kernel kernel, int64_t blocks, int threads, Stream stream, const Arguments&... arguments) {
  KP_CHECK(blocks <= INT32_MAX, "the batch has too many points for one call; split it");
  gpu::launch(kernel, {dim3(blocks), dim3(threads)}, stream, arguments...);
}

}  // namespace kp::points
