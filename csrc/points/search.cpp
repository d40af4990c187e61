// Nearest-neighbour and ball search on the CPU.
#include <optional>

#include "points/kd_tree.h"
#include "points/smallest_keys.h"

namespace kp::points {
namespace {

constexpr int32_t kLeafSize = 64;
// A ball query goes on scanning in index order while one target in this many is a hit: a wide ball fills its
// row sooner that way than by visiting every leaf that it covers.
constexpr int64_t kDenseBall = 128;

// One cloud's targets, prepared for searching.
template <class T>
struct Targets {
  int32_t length;
  std::vector<T> blocks;  // (blocks, dims, kBlock) in index order; empty if only the tree is used
  std::optional<KdTree<T>> tree;

  Targets(const T* points, int32_t length, int64_t dims, bool with_blocks, bool with_tree) : length(length) {
    if (with_tree) tree.emplace(points, length, dims, kLeafSize);
    if (!with_blocks) return;
    blocks.resize(round_up(length, kBlock) * dims);
    for (int64_t i = 0; i < length; ++i) {
      T* column = blocks.data() + i / kBlock * kBlock * dims + i % kBlock;
      for (int64_t d = 0; d < dims; ++d) column[d * kBlock] = points[i * dims + d];
    }
  }
};

// Answers queries one after another. Keys are (distance, index), or for a ball (index, distance).
template <class T, bool Ball>
class Searcher {
  using Keys = SmallestKeys<T>;

 public:
  Searcher(const Search<T>& job, const Targets<T>& targets)
      : targets_(targets),
        dims_(job.targets.dims),
        manhattan_(!Ball && job.manhattan),
        radius_squared_(job.radius_squared),
        keep_(lesser<int64_t>(job.k, targets.length)),
        keys_(keep_) {}

  // Returns how many slots it filled.
  template <int kBytes>
  KP_INLINE int32_t answer(const T* query, T* distances, int64_t* indices) {
    keys_.clear();
    int32_t scanned = 0;
    for (; scanned < targets_.length && !(Ball && keys_.size() == keep_); scanned += kBlock) {
      if (targets_.tree && (!Ball || scanned >= kDenseBall * (keys_.size() + 1))) {
        walk<kBytes>(query, scanned);
        break;
      }
      offer_block<kBytes>(query, targets_.blocks.data() + scanned * dims_, kBlock, targets_.length - scanned,
                          0, [=](int i) KP_INLINE_LAMBDA { return scanned + i; });
    }
    keys_.finish([&](int32_t slot, auto key) KP_INLINE_LAMBDA {
      distances[slot] = bit_cast<T>(Ball ? Keys::minor(key) : Keys::major(key));
      indices[slot] = Ball ? Keys::major(key) : Keys::minor(key);
    });
    return keys_.size();
  }

 private:
  // The children of a node that are still to do, each as the top 29 bits of its bound's major word followed
  // by its number, so that one vector minimum finds the most promising.
  struct Frame {
    int32_t ranks[kFan];
    T bounds[kFan];
    const Node* node;
  };
  static constexpr int32_t kDone = INT32_MAX;

  static KP_INLINE auto key_of(T distance, int32_t index) {
    return Ball ? Keys::key(index, bit_cast<Bits<T>>(distance)) : Keys::key(ordered_bits(distance), index);
  }
  static KP_INLINE int32_t rank_of(Bits<T> major) {
    return Ball ? lesser<Bits<T>>(major, INT32_MAX) : major >> (8 * sizeof(T) - 32);
  }

  template <int kBytes, class IndexAt>
  KP_INLINE void offer_block(const T* query, const T* columns, int64_t stride, int32_t count,
                             int32_t first_index, IndexAt index_at) {
    const auto block = block_distances<kBytes>(query, dims_, manhattan_, columns, stride);
    const T limit = Ball ? radius_squared_ : bit_cast<T>(Keys::major(keys_.bar()));
    uint32_t near =
        block.where([=](auto d, int) KP_INLINE_LAMBDA { return Ball ? d < limit : ~(d > limit); });
    if (count < kBlock) near &= (1u << count) - 1;
    if (!near) return;
    T distances[kBlock];
    block.store(distances);
    for (; near; near &= near - 1) {
      const int i = __builtin_ctz(near);
      if (!Ball || index_at(i) >= first_index) keys_.template add<kBytes>(key_of(distances[i], index_at(i)));
    }
  }

  template <int kBytes>
  KP_INLINE void enter(Frame& frame, int32_t n, const T* query) {
    const Node& node = *(frame.node = &targets_.tree->node(n));
    targets_.tree->template box_distances<kBytes>(n, query, manhattan_).store(frame.bounds);
    int32_t ranks[kFan];
#pragma omp simd
    for (int c = 0; c < kFan; ++c) {
      const int32_t rank = Ball ? node.lowest[c] : rank_of(ordered_bits(frame.bounds[c]));
      const bool open = (c < node.children) & (!Ball | (frame.bounds[c] < radius_squared_));
      ranks[c] = open ? (rank & -kFan) | c : kDone;
    }
    std::copy_n(ranks, kFan, frame.ranks);
  }

  // Offers the targets from `first_index` on, depth first, leaving out boxes that cannot hold a smaller key.
  template <int kBytes>
  KP_INLINE void walk(const T* query, int32_t first_index) {
    const KdTree<T>& tree = *targets_.tree;
    Frame frames[kMaxNodeDepth];
    enter<kBytes>(frames[0], 0, query);
    for (Frame* frame = frames;;) {
      const auto first = load_vec<4>(frame->ranks), second = load_vec<4>(frame->ranks + 4);
      const int32_t best = least_lane(vec_min(first, second));
      if (best == kDone || (best & -kFan) > rank_of(Keys::major(keys_.bar()))) {
        if (frame == frames) return;
        --frame;
        continue;
      }
      store_vec(frame->ranks, first == best ? kDone : first);
      store_vec(frame->ranks + 4, second == best ? kDone : second);
      const Node& node = *frame->node;
      const int c = best & (kFan - 1);
      if (key_of(frame->bounds[c], node.lowest[c]) >= keys_.bar()) continue;
      if (node.below[c]) {
        enter<kBytes>(*++frame, node.below[c], query);
        continue;
      }
      for (int32_t at = node.bounds[c]; at < node.bounds[c + 1]; at += kBlock) {
        const int32_t* indices = tree.indices() + at;
        offer_block<kBytes>(query, tree.columns() + at, tree.stride(), node.bounds[c + 1] - at, first_index,
                            [=](int i) KP_INLINE_LAMBDA { return indices[i]; });
      }
    }
  }

  const Targets<T>& targets_;
  const int64_t dims_;
  const bool manhattan_;
  const T radius_squared_;
  const int32_t keep_;
  Keys keys_;
};

// Building costs about as much as a hundred scans, and boxes prune less with every dimension.
bool tree_pays(Method method, int64_t queries, int64_t targets, int64_t dims) {
  if (dims == 0 || method == Method::BruteForce) return false;
  return method == Method::Tree || (queries >= 96 && dims <= 32 && targets > int64_t{128} << dims / 2);
}

template <class T, bool Ball>
void search_cloud(const Search<T>& job, int64_t cloud) {
  const int64_t dims = job.targets.dims, first_row = cloud * job.queries.capacity;
  const auto pad = [&](int64_t begin, int64_t end) {
    std::fill(job.distances + begin, job.distances + end, T{0});
    std::fill(job.indices + begin, job.indices + end, Ball ? -1 : 0);
  };
  const int32_t length = job.targets.length(cloud), count = length ? job.queries.length(cloud) : 0;
  pad((first_row + count) * job.k, (first_row + job.queries.capacity) * job.k);
  if (count == 0) return;

  const bool with_tree = tree_pays(job.method, count, length, dims);
  const T* queries = job.queries.cloud(cloud);
  const Targets<T> targets(job.targets.cloud(cloud), length, dims, Ball || !with_tree, with_tree);
  // Once a tree outgrows the L2 cache, successive queries should search neighbouring places.
  std::optional<KdTree<T>> query_tree;
  const int32_t* order = nullptr;
  if (with_tree && queries == job.targets.cloud(cloud) && count == length) {
    order = targets.tree->indices();
  } else if (with_tree && length > (1 << 16)) {
    order = query_tree.emplace(queries, count, dims, 1024).indices();
  }

  // A task is about 100 microseconds of work, so that a tiny search wakes no thread.
  const int64_t effort = 64 * job.k + (with_tree ? 1024 : length) * (dims + 1);
  const int64_t per_task = greater<int64_t>((1 << 20) / effort, 1);
  parallel_tasks(ceil_div(count, per_task), [&](int64_t task) {
    Searcher<T, Ball> searcher(job, targets);
    vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
      for (int64_t i = task * per_task; i < lesser<int64_t>((task + 1) * per_task, count); ++i) {
        const int64_t query = order ? order[i] : i, row = (first_row + query) * job.k;
        const int32_t filled =
            searcher.template answer<kBytes>(queries + query * dims, job.distances + row, job.indices + row);
        pad(row + filled, row + job.k);
      }
    });
  });
}

}  // namespace

template <class T>
void search_cpu(const Search<T>& job, Workspace& workspace) {
  if (workspace.measuring()) return;
  for_each_cloud(
      job.queries.count,
      [&](int64_t cloud) { return job.queries.length(cloud) + job.targets.length(cloud) / 8; },
      [&](int64_t cloud) { (job.ball ? search_cloud<T, true> : search_cloud<T, false>)(job, cloud); });
}

template void search_cpu(const Search<float>&, Workspace&);
template void search_cpu(const Search<double>&, Workspace&);

}  // namespace kp::points
