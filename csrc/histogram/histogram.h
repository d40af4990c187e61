// Histograms whose bins are defined by their edges exactly, at nearly the cost of an arithmetic guess.
#pragma once

#include <limits>

#include "common/types.h"
#include "common/workspace.h"

namespace kp::histogram {

inline constexpr int64_t kMaxBins = 1 << 30;

// bins + 1 floats of any dtype. If `even`, the kernel first writes them, from `low` to `high`.
struct Edges {
  void* data;
  DType dtype;
  int bins;
  bool even;
  double low, high;

  KP_INLINE double even_edge(int64_t i) const {
    // Rounded twice, never fused, so that every device and backend makes the same edges as NumPy.
    volatile double offset = i * ((high - low) / bins);
    return i == bins ? high : offset + low;
  }

  template <class T>
  KP_INLINE double get_as(int64_t i, bool write) const {
    T* edges = static_cast<T*>(data);
    if (!even) return static_cast<Acc<T>>(edges[i]);
    const T edge = static_cast<T>(static_cast<Acc<T>>(even_edge(i)));
    if (write) edges[i] = edge;
    return static_cast<Acc<T>>(edge);
  }

  KP_INLINE double get(int64_t i, bool write = false) const {
    if (dtype == DType::Float32) return get_as<float>(i, write);
    if (dtype == DType::Float64) return get_as<double>(i, write);
    return dtype == DType::Float16 ? get_as<Half>(i, write) : get_as<BFloat16>(i, write);
  }
};

struct Problem {
  DType dtype;
  const void* x;
  int64_t size;
  DType weight_dtype;   // float32, float64 or int64
  const void* weights;  // or null
  Edges edges;
  void* totals;  // `bins` of double for float weights, and else of int64; not initialised
};

void fill_histogram_cpu(const Problem& problem, Workspace& workspace);
void fill_histogram_gpu(const Problem& problem, Workspace& workspace, Stream stream);
void fill_histogram_cub(const Problem& problem, Workspace& workspace,
                        Stream stream);  // no weights, even edges

// The type in which elements of type T meet the edges.
template <class T>
using Key = std::conditional_t<sizeof(T) <= 2 || std::is_same_v<T, float>, float, double>;

template <class Weight>
using Total = std::conditional_t<std::is_floating_point_v<Weight>, double, int64_t>;

// Stands for the weights when there are none.
struct Unweighted {};

template <class Body>
void dispatch_weights(const Problem& problem, const Body& body) {
  if (!problem.weights) return body.template operator()<Unweighted>();
  dispatch<float, double, int64_t>(problem.weight_dtype, body);
}

template <class Weight>
KP_INLINE auto weight_at(const Weight* weights, int64_t i) {
  if constexpr (std::is_same_v<Weight, Unweighted>) {
    return 1u;
  } else {
    return weights[i];
  }
}

// The least K above x; NaN, which nothing reaches, above infinity.
template <class K>
KP_INLINE K next_above(K x) {
  using Bits = std::conditional_t<sizeof(K) == 4, int32_t, int64_t>;
  return bit_cast<K>(static_cast<Bits>(x == 0 ? 1 : bit_cast<Bits>(x) + (x > 0 ? 1 : -1)));
}

// Finds bins. Threshold i is the least key in bin i or above, and the last is the least key above all bins.
//
// guess() never decreases, so if it is within `slack` of i at every threshold i, then a guess that is further
// than that from a whole number proves the bin, and any other is settled by one threshold. Edges that fail
// this test, however they were made, are searched.
template <class K>
struct Locator {
  K* thresholds;
  int bins;
  K low, scale, slack;

  KP_INLINE static K threshold(const Edges& edges, int64_t i, bool write = false) {
    const double edge = edges.get(i, write);
    const K nearest = static_cast<K>(edge);
    return (i == edges.bins ? nearest <= edge : nearest < edge) ? next_above(nearest) : nearest;
  }

  KP_INLINE static Locator between(K* thresholds, int bins, K low, K high) {
    return {thresholds, bins, low, bins / (high - low), 0};
  }

  KP_INLINE K guess(K key) const { return (key - low) * scale; }

  // The slack that a threshold calls for, with a margin for guesses that are rounded differently. Never NaN.
  KP_INLINE K deviation(int64_t i, K value) const {
    const K error = guess(value) - i, size = error < 0 ? -error : error;
    return size < 1 ? size + 2 * bins * std::numeric_limits<K>::epsilon() : 1;
  }

  KP_INLINE bool guesses() const { return slack < K(0.4); }

  struct Guess {
    int nearest;  // threshold
    K beyond;     // how far the guess lies above it
  };

  KP_INLINE Guess nearest_threshold(K key) const {
    K position = guess(key);
    position = position > K(-0.45) ? position : K(-0.45);  // NaN too lands below the first bin
    position = position < bins + K(0.45) ? position : bins + K(0.45);
    // Adding and taking away this number rounds to a whole one, and unlike rint() it vectorises everywhere.
    constexpr K kRounder = K(1.5) / std::numeric_limits<K>::epsilon();
    const K nearest = (position + kRounder) - kRounder;
    return {static_cast<int>(nearest), position - nearest};
  }

  KP_INLINE bool doubtful(Guess guess) const { return (guess.beyond <= slack) & (guess.beyond >= -slack); }

  // Both ways give -1 or `bins` for a key that is in no bin.
  KP_INLINE int settle(K key, int nearest) const { return nearest - !(key >= thresholds[nearest]); }

  // The searches run in step, so that their loads overlap.
  template <int kCount>
  KP_INLINE void search(const K* keys, int* found) const {
    for (int i = 0; i < kCount; ++i) found[i] = -1;
    for (int span = bins + 1; span > 0; span /= 2) {
      const int step = (span + 1) / 2;
      for (int i = 0; i < kCount; ++i) {
        const int next = found[i] + step;
        found[i] = keys[i] >= thresholds[next] ? next : found[i];
      }
    }
  }
};

}  // namespace kp::histogram
