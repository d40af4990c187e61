// Nearest-neighbour and ball search in up to three dimensions, one team to a query.
#include "points/neighbours.cuh"
#include "points/tree.cuh"

namespace kp::points {
namespace {

constexpr int kTeams = 4;
// A ball query goes on scanning in index order while one target in this many is a hit: a wide
// ball fills its row sooner that way than by visiting every leaf that it covers.
constexpr int kDenseBall = 64;

// Calls visit(leaf) for every leaf whose bound is below `bar`, depth first and the most promising
// child first. `rate` gives a box's bound and its rank among its siblings.
template <class T, class Rate, class Visit>
KP_DEVICE void walk(const Box<T>* boxes, int capacity, int length, const Key<T>& bar, Rate rate,
                    Visit visit) {
  const int top = top_level(length);
  int level = top;
  int start = level_start(top, capacity);
  int parent = 0;
  uint32_t pending = 1u << top;  // a bit for each level: this lane's child there is still to do
  while (true) {
    const int child = parent * kTeam + team_lane();
    Key<T> bound = Key<T>::last();
    uint32_t rank = 0;
    if ((pending >> level & 1) && child < boxes_at(level, length)) {
      rate(boxes[start + child], bound, rank);
    }
    int chosen = -1;
    while (chosen < 0) {
      const uint32_t claim = bound < bar ? rank : ~0u;
      const uint32_t best = team_min(claim);
      if (best == ~0u) break;
      const int lane = first_lane(team_vote(claim == best));
      if (lane == team_lane()) bound = Key<T>::last();
      if (level == 0) {
        visit(parent * kTeam + lane);
      } else {
        chosen = lane;
      }
    }
    if (!(bound < bar)) pending &= ~(1u << level);
    if (chosen >= 0) {
      parent = parent * kTeam + chosen;
      pending |= 1u << --level;
      start -= boxes_at(level, capacity);
      continue;
    }
    do {
      if (level == top) return;
      start += boxes_at(level++, capacity);
      parent /= kTeam;
    } while (!team_vote(pending >> level & 1));
  }
}

// Without a tree (null `tree.points`) this scans every target. `query_order` may be null.
template <class T, bool Ball>
__global__ void __launch_bounds__(kTeams* kTeam, sizeof(T) == 4 ? 8 : 4)
    search_each(Search<T> job, int blocks, Tree<T> tree, const uint32_t* query_order) {
  __shared__ Key<T> queues[kTeams][kTeam];
  Key<T>* queue = queues[threadIdx.x / kTeam];
  const int lane = team_lane();
  const int64_t cloud = blockIdx.x / blocks;
  int index = blockIdx.x % blocks * kTeams + threadIdx.x / kTeam;
  if (index >= job.queries.capacity) return;
  const int length = cloud_length(job.targets, cloud);
  const bool valid = index < cloud_length(job.queries, cloud);
  if (valid && query_order) index = query_order[cloud * job.queries.capacity + index];
  const Row<T> row = output_row(job, cloud * job.queries.capacity + index);
  if (!valid || length == 0) return row.pad(0, job.k, Ball ? -1 : 0);

  const int dims = static_cast<int>(job.targets.dims);
  const int keep = job.k < length ? static_cast<int>(job.k) : length;
  const bool manhattan = !Ball && job.manhattan;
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
    const Point<T>* sorted = tree.points + cloud * job.targets.capacity;
    const auto rate = [&](const Box<T>& box, Key<T>& bound, uint32_t& rank) {
      const Point<T> nearest = box.nearest_to(query);
      bound = key_of(nearest);
      if (Ball) {
        rank = nearest.index;
      } else {
        // Boxes overlap, so several may hold the query: prefer the one centred on it.
        const T score = distance(query, nearest, manhattan) + distance(query, box.centre(), manhattan) / 16;
        rank = bit_cast<uint32_t>(fminf(static_cast<float>(score), kLargest<float>));
      }
    };
    walk(tree.boxes + cloud * tree.boxes_per_cloud, job.targets.capacity, length, found.bar, rate,
         [&](int leaf) {
           const int at = leaf * kTeam + lane;
           Key<T> key = at < length ? key_of(sorted[at]) : Key<T>::last();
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
  return targets > 8192 || (targets > 256 && pairs > 16e6);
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
  launch_blocks(job.ball ? search_each<T, true> : search_each<T, false>, queries.count * blocks,
                kTeams * kTeam, stream, job, blocks, tree, query_order);
}

template void search_gpu(const Search<float>&, Workspace&, Stream);
template void search_gpu(const Search<double>&, Workspace&, Stream);

}  // namespace kp::points
