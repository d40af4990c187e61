// Farthest-point sampling on the CPU. Each child in a k-d tree knows its widest gap, and is visited only if
// the new pick is nearer than that to its box.
#include <algorithm>

#include "points/kd_tree.h"

namespace kp::points {
namespace {

template <class T>
class Sampler {
 public:
  Sampler(const T* points, int32_t length, int64_t dims, int32_t leaf_size)
      : dims_(dims),
        tree_(points, length, dims, leaf_size),
        gaps_(length + kBlock),
        widest_(tree_.node_count()) {
    std::fill_n(gaps_.begin(), length, first_gap<T>(true));
    for (int64_t d = 0; d < dims; ++d) {
      const T* column = tree_.columns() + d * tree_.stride();
      for (int32_t i = 0; i < length; ++i)
        gaps_[i] = column[i] - column[i] == 0 ? gaps_[i] : first_gap<T>(false);
    }
    visits_.resize(tree_.node_count());
  }

  // Takes in a pick, and returns the index of the point that is now the farthest.
  template <int kBytes>
  KP_INLINE int32_t next_after(const T* pick, bool first) {
    int32_t count = 1;
    for (int32_t v = 0; v < count; ++v) {
      const int32_t n = visits_[v].node;
      const Node& node = tree_.node(n);
      Widest& widest = widest_[n];
      const auto boxes = tree_.template box_distances<kBytes>(n, pick, false);
      uint32_t reached = boxes.where([&](auto bounds, int c) KP_INLINE_LAMBDA {
        return bounds < load_vec<kBytes / sizeof(T)>(widest.gaps + c);
      });
      if (first) reached = (1u << node.children) - 1;
      for (; reached; reached &= reached - 1) {
        const int c = __builtin_ctz(reached);
        if (node.below[c]) {
          visits_[count++] = {node.below[c], n, c};
        } else {
          update_leaf<kBytes>(pick, node.bounds[c], node.bounds[c + 1], widest.gaps[c], widest.indices[c]);
        }
      }
    }
    for (int32_t v = count - 1; v > 0; --v) {
      const auto [n, parent, c] = visits_[v];
      farthest_in(widest_[n], widest_[parent].gaps[c], widest_[parent].indices[c]);
    }
    T gap;
    int32_t index;
    farthest_in(widest_[0], gap, index);
    return index;
  }

 private:
  // Of each child of a node: its widest gap, and the lowest index that has it.
  struct Widest {
    T gaps[kFan] = {-1, -1, -1, -1, -1, -1, -1, -1};
    int32_t indices[kFan] = {};
  };
  struct Visit {
    int32_t node, parent, child;
  };

  static KP_INLINE void farthest_in(const Widest& widest, T& gap, int32_t& index) {
    // Scalar, because a vector load would wait for the single values that were just stored.
    using Wide = std::conditional_t<sizeof(T) == 4, int64_t, __int128>;
    Wide best = -1;
#pragma GCC unroll 8
    for (int c = 0; c < kFan; ++c) {
      const Wide bits = bit_cast<std::make_signed_t<Bits<T>>>(widest.gaps[c]);
      best = greater<Wide>(best, bits << 32 | ~static_cast<uint32_t>(widest.indices[c]));
    }
    gap = bit_cast<T>(static_cast<Bits<T>>(best >> 32));
    index = ~static_cast<int32_t>(best);
  }

  template <int kBytes>
  KP_INLINE void update_leaf(const T* pick, int32_t begin, int32_t end, T& gap, int32_t& index) {
    constexpr int kLanes = kBytes / sizeof(T);
    using Position = std::make_signed_t<Bits<T>>;
    Vec<Position, kLanes> positions, where{};
    for (int lane = 0; lane < kLanes; ++lane) positions[lane] = begin + lane;
    Vec<T, kLanes> widest = Vec<T, kLanes>{} - 1;
    T* gaps = gaps_.data();
    for (int32_t at = begin; at < end; at += kBlock) {
      const auto block = block_distances<kBytes>(pick, dims_, false, tree_.columns() + at, tree_.stride());
#pragma GCC unroll 16
      for (int v = 0; v < block.kVectors; ++v, positions += kLanes) {
        // This may also narrow gaps of the next leaf, which does no harm: the pick then reaches it too.
        const auto narrowed = vec_min(block.sums[v], load_vec<kLanes>(gaps + at + v * kLanes));
        store_vec(gaps + at + v * kLanes, narrowed);
        const auto own = positions < end ? narrowed : -1;
        where = own > widest ? positions : where;
        widest = vec_max(own, widest);
      }
    }
    gap = greatest_lane(widest);
    index = tree_.indices()[least_lane(widest == gap ? where : INT32_MAX)];
  }

  const int64_t dims_;
  const KdTree<T> tree_;
  std::vector<T> gaps_;  // by position in the tree
  std::vector<Widest> widest_;
  std::vector<Visit> visits_;
};

// A level of the tree costs as much as 20 to 30 picks by brute force, so few picks want large leaves.
int32_t leaf_size(Method method, int64_t length, int64_t picks, int64_t dims) {
  if (dims == 0 || method == Method::BruteForce) return INT32_MAX;
  if (method == Method::Tree) return kBlock;
  return picks < 96 ? INT32_MAX : std::clamp<int64_t>(12 * length / picks, 256, INT32_MAX);
}

}  // namespace

template <class T>
void sample_cpu(const Sampling<T>& job, Workspace& workspace) {
  if (workspace.measuring()) return;
  const Clouds<T>& clouds = job.clouds;
  const auto sample_cloud = [&](int64_t cloud) {
    const int64_t length = clouds.length(cloud),
                  count = lesser(job.counts ? job.counts[cloud] : job.k, length);
    int64_t* indices = job.indices + cloud * job.k;
    std::fill(indices + count, indices + job.k, -1);
    if (count > 0) indices[0] = job.starts ? job.starts[cloud] : 0;
    if (count < 2) return;
    const T* points = clouds.cloud(cloud);
    Sampler<T> sampler(points, length, clouds.dims, leaf_size(job.method, length, count, clouds.dims));
    vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
      for (int64_t step = 1; step < count; ++step) {
        indices[step] =
            sampler.template next_after<kBytes>(points + indices[step - 1] * clouds.dims, step == 1);
      }
    });
  };
  // Picking is serial, so unlike a search, a large cloud should not keep the others waiting.
  parallel_tasks(clouds.count, sample_cloud);
}

template void sample_cpu(const Sampling<float>&, Workspace&);
template void sample_cpu(const Sampling<double>&, Workspace&);

}  // namespace kp::points
