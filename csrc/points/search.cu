// Nearest-neighbour and ball search in up to three dimensions, one team to a query.
#include "points/neighbours.cuh"
#include "points/tree.cuh"

namespace kp::points {
namespace {

constexpr int kTeams = 4;
constexpr int kThreads = kTeams * kTeam;
// A ball query goes on scanning in index order while one target in this many is a hit: a wide
// ball fills its row sooner that way than by visiting every leaf that it covers.
constexpr int kDenseBall = 64;

enum class Goal { Euclidean, Manhattan, Ball };

// A lane's child of a node: the least key below it, and its place in the order of visits.
template <class T>
struct alignas(16) Child {
  Key<T> bound;
  uint32_t rank;
};

// Calls visit(leaf) for every leaf whose bound is below `bar`, depth first and the lowest rank first.
// rate(box) gives a Child.
template <class T, class Rate, class Visit>
KP_DEVICE void walk(const Tree<T>& tree, int64_t cloud, int length, const Key<T>& bar, Rate rate,
                    Visit visit) {
  __shared__ Child<T> path[kMaxLevels - 1][kThreads];
  const Box<T>* boxes = tree.boxes + (cloud + 1) * tree.boxes_per_cloud - boxes_at(tree.top, tree.capacity);
  int level = tree.top;
  uint32_t first = 0;  // the number of the node's first child within its level
  Child<T> own;
  // The lane whose child comes next, which is then struck off; -1 if none is left.
  const auto choose = [&] {
    const uint32_t claim = own.bound < bar ? own.rank : ~0u, best = team_min(claim);
    if (best == ~0u) return -1;
    const int lane = first_lane(team_vote(claim == best));
    if (lane == team_lane()) own.rank = ~0u;
    return lane;
  };
  while (true) {
    const uint32_t child = first + team_lane(), last = boxes_at(level, length) - 1;
    const Box<T>* box = boxes + min(child, last);
    own = rate(Box<T>{load_whole(&box->low), load_whole(&box->high)});
    if (child > last) own.rank = ~0u;
    int lane = choose();
    if (level == 0) {
      for (; lane >= 0; lane = choose()) visit(first + lane);
    }
    for (; lane < 0; lane = choose()) {
      if (level == tree.top) return;
      own = path[level][threadIdx.x];
      boxes += boxes_at(level++, tree.capacity);
      first = first / (kTeam * kTeam) * kTeam;
    }
    path[--level][threadIdx.x] = own;
    boxes -= boxes_at(level, tree.capacity);
    first = (first + lane) * kTeam;
  }
}

// Without a tree (null `tree.points`) this scans every target. `query_order` may be null.
template <class T, Goal kGoal>
__global__ void KP_RESIDENT_BLOCKS(kThreads, sizeof(T) == 4 ? 8 : 4)
    search_each(Search<T> job, int blocks, Tree<T> tree, const uint32_t* query_order) {
  constexpr bool Ball = kGoal == Goal::Ball, manhattan = kGoal == Goal::Manhattan;
  __shared__ Key<T> queues[kTeams][kTeam];
  Key<T>* queue = queues[team_index()];
  const int lane = team_lane();
  const int64_t cloud = blockIdx.x / blocks;
  int index = blockIdx.x % blocks * kTeams + team_index();
  if (index >= job.queries.capacity) return;
  const int length = cloud_length(job.targets, cloud);
  const bool valid = index < cloud_length(job.queries, cloud);
  if (valid && query_order) index = query_order[cloud * job.queries.capacity + index];
  const Row<T> row = output_row(job, cloud * job.queries.capacity + index);
  if (!valid || length == 0) return row.pad(0, job.k, Ball ? -1 : 0);

  const int dims = static_cast<int>(job.targets.dims);
  const int keep = job.k < length ? static_cast<int>(job.k) : length;
  const T* targets = job.targets.cloud(cloud);
  const Point<T> query = load_point(job.queries.cloud(cloud), dims, index);
  // A ball ranks its hits by index alone, so they all take the distance 0 until the end.
  const auto key_of = [&](const Point<T>& p) {
    const T d = distance(query, p, manhattan);
    if (Ball) return d < job.radius_squared ? Key<T>{p.index, 0} : Key<T>::last();
    return Key<T>::nearest_first(d, p.index);
  };
  Neighbours<T> found;

  int scanned = 0;
  while (scanned < length && (!Ball || found.filled < keep)) {
    if (tree.points && (!Ball || scanned >= int64_t{kDenseBall} * (found.filled + 1))) break;
    const int at = scanned + lane;
    const Key<T> key = at < length ? key_of(load_point(targets, dims, at)) : Key<T>::last();
    if (Ball) {
      found.append(key.index != kNoIndex, key, row, keep);
    } else {
      found.offer(key, row, keep, queue);
    }
    scanned += kTeam;
  }

  if (scanned < length && found.filled < keep) {
    const Point<T>* sorted = tree.points + cloud * tree.capacity + lane;
    const auto rate = [&](const Box<T>& box) -> Child<T> {
      const Point<T> nearest = box.nearest_to(query);
      if (Ball) return {key_of(nearest), nearest.index};
      // Boxes overlap, so several may hold the query: prefer the one centred on it.
      const T score = distance(query, nearest, manhattan) + distance(query, box.centre(), manhattan) / 16;
      return {key_of(nearest), bit_cast<uint32_t>(fminf(static_cast<float>(score), kLargest<float>))};
    };
    // A leaf's filler may enter a row that is not full yet, but every real point displaces it.
    walk(tree, cloud, length, found.bar, rate, [&](uint32_t leaf) {
      Key<T> key = key_of(load_whole(sorted + leaf * kTeam));
      if (Ball && key.index < static_cast<uint32_t>(scanned)) key = Key<T>::last();
      found.offer(key, row, keep, queue);
    });
  }
  found.flush(row, keep, queue);

  if (Ball) {
    gpu::sync_wave();
    for (int slot = lane; slot < found.filled; slot += kTeam) {
      row.distances[slot] = distance(query, load_point(targets, dims, row.indices[slot]));
    }
  }
  row.pad(found.filled, job.k, Ball ? -1 : 0);
}

template <class T>
bool tree_pays(const Search<T>& job) {
  if (job.method != Method::Automatic) return job.method == Method::Tree;
  const int64_t targets = job.targets.capacity;
  const double pairs = static_cast<double>(job.queries.count * job.queries.capacity) * targets;
  // On an H100, scans draw level with the tree at 8 clouds of 1024 by 1024, and at 32 of 512 by 512.
  return targets > 2048 || (targets > 512 && pairs > 8e6);
}

}  // namespace

template <class T>
void search_gpu(const Search<T>& job, Workspace& workspace, Stream stream) {
  const Clouds<T>&queries = job.queries, &targets = job.targets;
  if (targets.dims > 3) return search_tiled(job, workspace, stream);

  Tree<T> tree{};
  const uint32_t* query_order = nullptr;
  if (targets.capacity > 0 && tree_pays(job)) {
    const bool same_cloud = queries.points == targets.points && queries.lengths == targets.lengths &&
                            queries.capacity == targets.capacity;
    // Once a tree outgrows the L2 cache, neighbouring teams should search neighbouring places.
    const bool sort_queries = !same_cloud && targets.capacity > (1 << 21);
    CurveOrder<T> target_curve(targets, workspace);
    CurveOrder<T> query_curve(sort_queries ? queries : Clouds<T>{}, workspace);
    tree = allocate_tree(targets, workspace);
    if (workspace.measuring()) return;
    const uint32_t* target_order = target_curve.sort(stream);
    build_tree(targets, target_order, tree, stream);
    if (same_cloud) query_order = target_order;
    if (sort_queries) query_order = query_curve.sort(stream);
  }
  if (workspace.measuring()) return;
  const int blocks = ceil_div(queries.capacity, kTeams);
  const auto kernel = job.ball        ? search_each<T, Goal::Ball>
                      : job.manhattan ? search_each<T, Goal::Manhattan>
                                      : search_each<T, Goal::Euclidean>;
  launch_blocks(kernel, queries.count * blocks, kThreads, stream, job, blocks, tree, query_order);
}

template void search_gpu(const Search<float>&, Workspace&, Stream);
template void search_gpu(const Search<double>&, Workspace&, Stream);

}  // namespace kp::points
