// What the point-cloud binding asks of the CPU and GPU kernels. All arrays are dense.
#pragma once

#include "common/workspace.h"

namespace kp::points {

// Indices within one cloud are held in 31 bits, with room to round up to a tile.
inline constexpr int64_t kMaxPoints = 2'000'000'000;
// The bytes of a gathered row are counted in 32 bits.
inline constexpr int64_t kMaxRowWidth = 1 << 27;

template <class T>
struct Clouds {
  const T* points;         // (count, capacity, dims)
  const int64_t* lengths;  // (count,), or null when every cloud is full
  int64_t count;
  int64_t capacity;
  int64_t dims;

  KP_INLINE const T* cloud(int64_t n) const { return points + n * capacity * dims; }
  KP_INLINE int64_t length(int64_t n) const { return lengths ? lengths[n] : capacity; }
};

// Distances are not negative, so their bits order as they do. Every NaN becomes one value after infinity.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
KP_INLINE Bits<T> ordered_bits(T distance) {
  constexpr auto kNaN = static_cast<Bits<T>>(sizeof(T) == 4 ? 0x7fc00000 : 0x7ff8000000000000);
  return lesser(bit_cast<Bits<T>>(distance), kNaN);
}

template <class T>
inline constexpr T kLargest = static_cast<T>(sizeof(T) == 4 ? __FLT_MAX__ : __DBL_MAX__);

// In sampling, a point's "gap" is its squared distance to the nearest pick. One that is not finite has gap 0,
// or it would be picked for ever.
template <class T>
KP_INLINE T first_gap(bool finite) {
  return finite ? static_cast<T>(__builtin_inf()) : T{0};
}

// Every method gives the same result; the choice is exposed so that tests can show it.
enum class Method { Automatic = 0, BruteForce = 1, Tree = 2 };

template <class T>
struct Search {
  Clouds<T> queries;
  Clouds<T> targets;
  int64_t k;
  bool manhattan;
  bool ball;  // the k lowest indices within the radius, instead of the k nearest
  T radius_squared;
  Method method;
  T* distances;      // (count, queries.capacity, k)
  int64_t* indices;  // the same shape
};

template <class T>
struct DistanceGradient {
  Clouds<T> queries;
  Clouds<T> targets;
  int64_t k;
  bool manhattan;
  const int64_t* indices;
  const T* incoming;
  T* of_queries;  // both start as zeros
  T* of_targets;
};

// The derivative of a distance by one coordinate of the query.
template <class T>
KP_INLINE T slope(T difference, bool manhattan) {
  return manhattan ? static_cast<T>((difference > 0) - (difference < 0)) : 2 * difference;
}

template <class T>
struct Sampling {
  Clouds<T> clouds;
  const int64_t* counts;  // picks wanted of each cloud, or null for k
  const int64_t* starts;  // first pick of each cloud, or null for 0
  int64_t k;
  Method method;
  int64_t* indices;  // (count, k)
};

// Which row of a (count, capacity, width) table each slot of (count, rows, k) names.
struct Slots {
  const int64_t* indices;
  const int64_t* lengths;
  int64_t count;
  int64_t rows;
  int64_t k;
  int64_t capacity;
};

// Bad lengths, counts and starts are the caller's to refuse on the CPU, and assertions on a GPU.
template <class T>
void search_cpu(const Search<T>& job, Workspace& workspace);
template <class T>
void search_gpu(const Search<T>& job, Workspace& workspace, Stream stream);

template <class T>
void sample_cpu(const Sampling<T>& job, Workspace& workspace);
template <class T>
void sample_gpu(const Sampling<T>& job, Workspace& workspace, Stream stream);

template <class T>
void distance_gradient_cpu(const DistanceGradient<T>& job);
template <class T>
void distance_gradient_gpu(const DistanceGradient<T>& job, Stream stream);

void gather_cpu(const Slots& slots, const void* table, int64_t row_bytes, void* out);
void gather_gpu(const Slots& slots, const void* table, int64_t row_bytes, void* out, Stream stream);

template <class T>
void scatter_add_cpu(const Slots& slots, const T* values, int64_t width, T* table);
template <class T>
void scatter_add_gpu(const Slots& slots, const T* values, int64_t width, T* table, Stream stream);

}  // namespace kp::points
