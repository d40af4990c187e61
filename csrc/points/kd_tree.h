// The CPU's spatial index, for any dimension: a k-d tree with three levels of splits folded into each node,
// so that one vector operation tests eight boxes.
#pragma once

#include <memory>

#include "points/host.h"

namespace kp::points {

inline constexpr int kFan = 8;
// Deeper ranges are halved by position, which bounds the depth whatever the coordinates are.
inline constexpr int kMaxSplitDepth = 96;
inline constexpr int kMaxNodeDepth = kMaxSplitDepth + 32;

struct Node {
  int32_t bounds[kFan + 1];  // child c holds positions [bounds[c], bounds[c + 1])
  int32_t below[kFan];       // its node, or 0 for a leaf
  int32_t lowest[kFan];      // its lowest point index
  int32_t children;
};

// Node 0 is the root. Within a leaf, points stay in index order.
template <class T>
class KdTree {
 public:
  // `length` is at least 1.
  KdTree(const T* points, int32_t length, int64_t dims, int32_t leaf_size);

  int32_t node_count() const { return node_count_; }
  const Node& node(int32_t n) const { return nodes_[n]; }
  const int32_t* indices() const { return indices_[0].get(); }
  // Coordinate d of position p is columns()[d * stride() + p]. A block may be read from any position.
  const T* columns() const { return columns_[0].get(); }
  int64_t stride() const { return stride_; }

  // Rounding is monotonic, so no point of a child has a smaller computed distance than its box has.
  template <int kBytes>
  KP_INLINE auto box_distances(int32_t n, const T* point, bool manhattan) const {
    constexpr int kLanes = kBytes / sizeof(T);
    const T* boxes = &boxes_[n * dims_ * 2 * kFan];
    return Distances<T, kBytes, kFan>(point, dims_, manhattan, [=](int64_t d, int i) KP_INLINE_LAMBDA {
      const T* low = boxes + d * 2 * kFan + i;
      return vec_min(vec_max(point[d] - Vec<T, kLanes>{}, load_vec<kLanes>(low)),
                     load_vec<kLanes>(low + kFan));
    });
  }

 private:
  struct Range {
    int32_t begin, end;
    int depth;  // in splits; its parity tells which buffer holds the points
    int32_t size() const { return end - begin; }
  };
  struct Task {
    int32_t node;
    Range range;
  };

  void grow(Task task, std::vector<Task>* postponed);
  void measure(Range range, T* box) const;
  int32_t split(Range range, const T* box);

  int64_t dims_, stride_;
  int32_t leaf_size_, node_count_ = 1;
  std::unique_ptr<Node[]> nodes_;
  std::unique_ptr<T[]> boxes_;  // (nodes, dims, low and high, kFan)
  std::unique_ptr<T[]> columns_[2];
  std::unique_ptr<int32_t[]> indices_[2], destinations_;
};

}  // namespace kp::points
