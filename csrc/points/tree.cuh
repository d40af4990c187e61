// The GPU's spatial index for up to three dimensions. Each cloud is sorted along a Hilbert curve.
// Every 32 consecutive points are a leaf and every 32 consecutive boxes have a parent, so the tree
// is balanced whatever the density, needs no pointers, and a team tests a whole node in one step.
#pragma once

#include "points/device.cuh"

namespace kp::points {

// Bounds the finite points below it. `low.index` is the lowest index of all points below it.
template <class T>
struct Box {
  Point<T> low, high;

  __device__ static Box empty() {
    constexpr T far = kLargest<T>;
    return {{far, far, far, kNoIndex}, {-far, -far, -far, 0}};
  }
  __device__ void include(const Box& other) {
    low = {fmin(low.x, other.low.x), fmin(low.y, other.low.y), fmin(low.z, other.low.z),
           min(low.index, other.low.index)};
    high = {fmax(high.x, other.high.x), fmax(high.y, other.high.y), fmax(high.z, other.high.z), 0};
  }
  // Rounding is monotonic, so no point below the box has a smaller computed distance from `p`.
  __device__ Point<T> nearest_to(const Point<T>& p) const {
    return {fmin(fmax(p.x, low.x), high.x), fmin(fmax(p.y, low.y), high.y), fmin(fmax(p.z, low.z), high.z),
            low.index};
  }
  __device__ Point<T> centre() const {
    return {(low.x + high.x) / 2, (low.y + high.y) / 2, (low.z + high.z) / 2, low.index};
  }
};

inline constexpr int kMaxLevels = 6;  // 32^7 points exceed kMaxPoints

// How many boxes `length` points have at a level; level 0 holds the leaves.
KP_INLINE int boxes_at(int level, int length) { return ((length - 1) >> (5 * (level + 1))) + 1; }

template <class T>
struct Tree {
  Point<T>*
      points;     // (count, leaves, 32) in curve order; a last leaf is filled up with NaN points of kNoIndex
  Box<T>* boxes;  // (count, boxes_per_cloud), level after level
  int capacity;   // of a cloud, in whole leaves
  int boxes_per_cloud;
  int top;  // the first level that a team can test at once
};

// The indices of each cloud's points in curve order, as (count, capacity). Equal points stay in
// index order, and points that are not finite come last.
template <class T>
class CurveOrder {
 public:
  CurveOrder(const Clouds<T>& clouds, Workspace& workspace);
  const uint32_t* sort(Stream stream);

 private:
  Clouds<T> clouds_;
  uint64_t* codes_[2];
  uint32_t* order_[2];
};

template <class T>
Tree<T> allocate_tree(const Clouds<T>& clouds, Workspace& workspace);

template <class T>
void build_tree(const Clouds<T>& clouds, const uint32_t* order, const Tree<T>& tree, Stream stream);

}  // namespace kp::points
