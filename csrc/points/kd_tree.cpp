#include "points/kd_tree.h"

#include <algorithm>

namespace kp::points {
namespace {

// Ranges above this size become tasks of their own, for any thread.
constexpr int32_t kTaskSize = 4096;

template <class U>
std::unique_ptr<U[]> uninitialised(int64_t count) {
  return std::unique_ptr<U[]>(new U[count]);
}

template <class T>
int32_t count_below(const T* values, int32_t count, T pivot) {
  int32_t below = 0;
  vectorized([&]<int>() KP_INLINE_LAMBDA {
    int32_t sum = 0;
    for (int32_t i = 0; i < count; ++i) sum += values[i] < pivot;
    below = sum;
  });
  return below;
}

template <class T>
T median_of_sample(const T* values, int32_t count) {
  constexpr int kSamples = 9;
  T sample[kSamples];
  for (int i = 0; i < kSamples; ++i) {
    sample[i] = vec_min(values[int64_t{count} * i / kSamples], kLargest<T>);
    for (int j = i; j > 0 && sample[j] < sample[j - 1]; --j) std::swap(sample[j], sample[j - 1]);
  }
  return sample[kSamples / 2];
}

template <class U>
void scatter(const U* __restrict from, const int32_t* __restrict destinations, int32_t count,
             U* __restrict to) {
#pragma GCC unroll 4
  for (int32_t i = 0; i < count; ++i) to[destinations[i]] = from[i];
}

}  // namespace

template <class T>
KdTree<T>::KdTree(const T* points, int32_t length, int64_t dims, int32_t leaf_size)
    // An odd number of cache lines keeps the columns out of each other's cache sets.
    : dims_(dims), stride_(round_up(length, 32) + kBlock + 16), leaf_size_(leaf_size) {
  // A node has either kFan children, or only leaves and more points than a leaf holds. Most of this
  // bound is never touched, and so takes no memory.
  const int64_t most_nodes = length > leaf_size ? 1 + length / (kFan - 1) + length / leaf_size : 1;
  nodes_ = uninitialised<Node>(most_nodes);
  boxes_ = uninitialised<T>(most_nodes * dims * 2 * kFan);
  for (int side = 0; side < 2; ++side) {
    columns_[side] = uninitialised<T>(dims * stride_);
    indices_[side] = uninitialised<int32_t>(stride_);
  }
  destinations_ = uninitialised<int32_t>(length);
  parallel_for(length, 1 << 15, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      indices_[0][i] = i;
      for (int64_t d = 0; d < dims; ++d) columns_[0][d * stride_ + i] = points[i * dims + d];
    }
  });
  for (int64_t d = 0; d < dims; ++d) std::fill_n(&columns_[0][d * stride_ + length], kBlock, T{0});

  for (std::vector<Task> tasks{{0, {0, length, 0}}}; !tasks.empty();) {
    std::vector<std::vector<Task>> postponed(tasks.size());
    parallel_tasks(tasks.size(), [&](int64_t i) { grow(tasks[i], &postponed[i]); });
    tasks.clear();
    for (const auto& some : postponed) {
      for (const Task& task : some) tasks.push_back(task);
    }
  }
  columns_[1].reset();
  indices_[1].reset();
  destinations_.reset();
}

// Makes one node by splitting the largest of its children until there are kFan, and then those below it.
template <class T>
void KdTree<T>::grow(Task task, std::vector<Task>* postponed) {
  T* boxes = &boxes_[task.node * dims_ * 2 * kFan];
  std::fill_n(boxes, dims_ * 2 * kFan, T{0});
  Range ranges[kFan] = {task.range};
  int children = 1;
  measure(task.range, boxes);
  for (; children < kFan; ++children) {
    int c = 0;
    for (int other = 1; other < children; ++other) c = ranges[other].size() > ranges[c].size() ? other : c;
    const Range whole = ranges[c];
    if (whole.size() <= leaf_size_) break;
    const int32_t middle = split(whole, boxes + c);
    for (int later = children; later > c + 1; --later) {
      ranges[later] = ranges[later - 1];
      for (int64_t row = 0; row < 2 * dims_; ++row) boxes[row * kFan + later] = boxes[row * kFan + later - 1];
    }
    ranges[c] = {whole.begin, middle, whole.depth + 1};
    ranges[c + 1] = {middle, whole.end, whole.depth + 1};
    measure(ranges[c], boxes + c);
    measure(ranges[c + 1], boxes + c + 1);
  }

  Node& node = nodes_[task.node] = {};
  node.children = children;
  node.bounds[children] = task.range.end;
  for (int c = 0; c < children; ++c) {
    const Range range = ranges[c];
    node.bounds[c] = range.begin;
    node.lowest[c] = indices_[range.depth % 2][range.begin];
    if (range.size() > leaf_size_) {
      node.below[c] = __atomic_fetch_add(&node_count_, 1, __ATOMIC_RELAXED);
      if (range.size() > kTaskSize) {
        postponed->push_back({node.below[c], range});
      } else {
        grow({node.below[c], range}, postponed);
      }
    } else if (range.depth % 2) {
      std::copy_n(&indices_[1][range.begin], range.size(), &indices_[0][range.begin]);
      for (int64_t at = range.begin; at < dims_ * stride_; at += stride_) {
        std::copy_n(&columns_[1][at], range.size(), &columns_[0][at]);
      }
    }
  }
}

// Writes the tight box of a range. It ignores NaN and stays finite, to serve infinite queries too.
template <class T>
void KdTree<T>::measure(Range range, T* box) const {
  vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
    constexpr int kLanes = kBytes / sizeof(T);
    using V = Vec<T, kLanes>;
    for (int64_t d = 0; d < dims_; ++d) {
      const T* column = &columns_[range.depth % 2][d * stride_];
      V low = kLargest<T> - V{}, high = -low;
      const auto include = [&](V values) KP_INLINE_LAMBDA {
        low = vec_min(values, low);
        high = vec_max(values, high);
      };
      if (range.size() >= kLanes) {
        for (int32_t i = range.begin; i < range.end - kLanes; i += kLanes)
          include(load_vec<kLanes>(column + i));
        include(load_vec<kLanes>(column + range.end - kLanes));
      } else {
        for (int32_t i = range.begin; i < range.end; ++i) include(column[i] - V{});
      }
      box[2 * d * kFan] = vec_max(least_lane(low), -kLargest<T>);
      box[(2 * d + 1) * kFan] = vec_min(greatest_lane(high), kLargest<T>);
    }
  });
}

// Moves a range into the other buffer in two parts, each still in index order. Returns their border.
template <class T>
int32_t KdTree<T>::split(Range range, const T* box) {
  const auto half_side = [&](int64_t d) { return box[(2 * d + 1) * kFan] / 2 - box[2 * d * kFan] / 2; };
  int64_t axis = 0;
  for (int64_t d = 1; d < dims_; ++d) axis = half_side(d) > half_side(axis) ? d : axis;
  const int from = range.depth % 2;
  const int32_t count = range.size();
  const T* values = &columns_[from][axis * stride_ + range.begin];
  const auto smaller_part = [&](int32_t below) { return lesser(below, count - below); };

  // The midpoint gives cubic cells. Where it peels off only a few outliers, the median makes more progress.
  T pivot = box[2 * axis * kFan] + half_side(axis);
  int32_t below = count_below(values, count, pivot);
  if (smaller_part(below) <= count / 16) {
    const T median = median_of_sample(values, count);
    const int32_t below_median = count_below(values, count, median);
    if (smaller_part(below_median) > smaller_part(below)) pivot = median, below = below_median;
  }

  int32_t* destinations = &destinations_[range.begin];
  if (smaller_part(below) == 0 || range.depth >= kMaxSplitDepth) {
    below = count / 2;
    for (int32_t i = 0; i < count; ++i) destinations[i] = i;
  } else {
    for (int32_t i = 0, left = 0; i < count; ++i) {
      const int32_t goes_left = values[i] < pivot, right = below + i - left;
      destinations[i] =
          right + ((left - right) & -goes_left);  // without a branch, which would be a coin toss
      left += goes_left;
    }
  }
  scatter(&indices_[from][range.begin], destinations, count, &indices_[1 - from][range.begin]);
  for (int64_t at = range.begin; at < dims_ * stride_; at += stride_) {
    scatter(&columns_[from][at], destinations, count, &columns_[1 - from][at]);
  }
  return range.begin + below;
}

template class KdTree<float>;
template class KdTree<double>;

}  // namespace kp::points
