// Farthest-point sampling. Picks depend on each other, so what counts is the latency of one pick.
#include <algorithm>

#include "points/tree.cuh"

namespace kp::points {
namespace {

constexpr int kMaxThreads = kTeam * kTeam;

// One cloud's share of a job.
template <class T>
struct Picks {
  const T* points;
  int64_t* indices;
  int length;
  int count;
  uint32_t start;

  __device__ Picks(const Sampling<T>& job, int64_t cloud)
      : points(job.clouds.cloud(cloud)),
        indices(job.indices + cloud * job.k),
        length(cloud_length(job.clouds, cloud)) {
    const int64_t wanted = job.counts ? job.counts[cloud] : job.k;
    KP_DEVICE_CHECK(0 <= wanted && wanted <= job.k, "sample_farthest_points: K is out of range");
    count = wanted < length ? static_cast<int>(wanted) : length;
    const int64_t first = job.starts && count > 0 ? job.starts[cloud] : 0;
    KP_DEVICE_CHECK(count == 0 || (0 <= first && first < length),
                    "sample_farthest_points: a start index is outside its cloud");
    start = static_cast<uint32_t>(first);
  }

  // Writes the first pick and the padding. For one whole block.
  __device__ void begin(int64_t k) const {
    if (threadIdx.x == 0 && count > 0) indices[0] = start;
    for (int64_t slot = count + threadIdx.x; slot < k; slot += blockDim.x) indices[slot] = -1;
  }
};

// The block's smallest key, in every thread, for one barrier. Successive calls must alternate
// between two `board`s, since a team may post its next key while another still reads this one.
template <class T>
KP_DEVICE Key<T> block_min(Key<T> key, Key<T>* board) {
  key = team_min(key);
  if (team_lane() == 0) board[threadIdx.x / kTeam] = key;
  __syncthreads();
  return team_min(team_lane() < blockDim.x / kTeam ? board[team_lane()] : Key<T>::last());
}

// Small clouds in up to three dimensions: one block keeps the whole cloud in registers.
constexpr int kResidentThreads = 512;

template <class T, int PerThread>
__global__ void __launch_bounds__(kResidentThreads) sample_resident(Sampling<T> job) {
  __shared__ Key<T> boards[2][kTeam];
  const Picks<T> picks(job, blockIdx.x);
  const int dims = static_cast<int>(job.clouds.dims);
  picks.begin(job.k);
  Point<T> own[PerThread];
  T gaps[PerThread];
#pragma unroll
  for (int i = 0; i < PerThread; ++i) {
    const int index = i * blockDim.x + threadIdx.x;
    own[i] = index < picks.length ? load_point(picks.points, dims, index) : Point<T>{};
    gaps[i] = first_gap<T>(index < picks.length && own[i].finite());
  }
  uint32_t latest = picks.start;
  for (int step = 1; step < picks.count; ++step) {
    const Point<T> pick = load_point(picks.points, dims, latest);
    T widest = -1;
    int where = 0;
#pragma unroll
    for (int i = 0; i < PerThread; ++i) {
      gaps[i] = fmin(gaps[i], distance(pick, own[i]));
      if (gaps[i] > widest) widest = gaps[i], where = i;
    }
    const auto key = Key<T>::farthest_first(widest, where * blockDim.x + threadIdx.x);
    latest = block_min(key, boards[step % 2]).index;
    if (threadIdx.x == 0) picks.indices[step] = latest;
  }
}

// Large clouds in up to three dimensions. Each thread of one block looks after a bucket of
// consecutive leaves, and a bucket is read only if the pick is nearer to its box than its widest
// gap. Neighbouring buckets belong to different teams, which update them side by side.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) sample_buckets(Sampling<T> job, Tree<T> tree, T* all_gaps) {
  constexpr int kInFlight = 16 / sizeof(T);
  __shared__ Key<T> key_boards[2][kTeam];
  __shared__ Point<T> point_boards[2][kTeam];
  __shared__ Point<T> farthest_points[kMaxThreads];  // of each bucket
  const int64_t cloud = blockIdx.x;
  const Picks<T> picks(job, cloud);
  picks.begin(job.k);
  if (picks.count < 2) return;
  const Point<T>* sorted = tree.points + cloud * tree.capacity;
  T* gaps = all_gaps + cloud * tree.capacity;
  const int lane = team_lane(), team = team_index();
  const int leaves = boxes_at(0, picks.length);
  const int bucket_leaves = (leaves - 1) / kMaxThreads + 1;
  const auto first_leaf = [&](int owner) { return (owner * kTeam + team) * bucket_leaves; };

  Box<T> box = Box<T>::empty();
  for (int leaf = first_leaf(lane); leaf < min(first_leaf(lane) + bucket_leaves, leaves); ++leaf) {
    box.include(tree.boxes[cloud * tree.boxes_per_cloud + leaf]);
  }
  // The filler of a last leaf gets gap 0 and has kNoIndex, which makes it Key::last().
#pragma unroll 4
  for (int at = threadIdx.x; at < leaves * kTeam; at += kMaxThreads) {
    gaps[at] = first_gap<T>(load_whole(sorted + at).finite());
  }
  __syncthreads();
  Key<T> bucket_key = Key<T>::last(), team_key = Key<T>::last();
  Point<T> pick = load_point(picks.points, job.clouds.dims, picks.start);

  for (int step = 1; step < picks.count; ++step) {
    uint32_t reached =
        team_vote(step == 1 ? first_leaf(lane) < leaves
                            : distance(pick, box.nearest_to(pick)) < bit_cast<T>(~bucket_key.distance));
    const bool changed = reached != 0;
    for (; reached; reached &= reached - 1) {
      const int owner = first_lane(reached);
      const int end = min(first_leaf(owner) + bucket_leaves, leaves);
      Key<T> key = Key<T>::last();
      uint32_t where = 0;
      for (int first = first_leaf(owner); first < end; first += kInFlight) {
        // Past the end the last leaf repeats, so that no branch stands between the loads.
        const auto place = [&](int i) -> uint32_t { return min(first + i, end - 1) * kTeam + lane; };
        Point<T> p[kInFlight];
        T before[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) p[i] = load_whole(sorted + place(i)), before[i] = gaps[place(i)];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const T gap = fmin(before[i], distance(pick, p[i]));
          if (gap < before[i]) gaps[place(i)] = gap;
          const auto candidate = Key<T>::farthest_first(gap, p[i].index);
          if (candidate < key) key = candidate, where = place(i);
        }
      }
      const Key<T> best = team_min(key);
      if (key.index == best.index) farthest_points[team * kTeam + owner] = load_whole(sorted + where);
      if (lane == owner) bucket_key = best;
    }
    if (changed) {
      team_key = team_min(bucket_key);
      gpu::sync_wave();
    }
    // Two boards, as in block_min. A team without buckets posts Key::last() from lane 0.
    if (bucket_key.index == team_key.index && (team_key.index != kNoIndex || lane == 0)) {
      key_boards[step % 2][team] = team_key;
      if (team_key.index != kNoIndex) point_boards[step % 2][team] = farthest_points[threadIdx.x];
    }
    __syncthreads();
    const Key<T> posted = key_boards[step % 2][lane];
    const uint32_t latest = team_min(posted).index;
    pick = point_boards[step % 2][first_lane(team_vote(posted.index == latest))];
    if (threadIdx.x == 0) picks.indices[step] = latest;
  }
}

// Any dimension: every point is read for every pick, from a transposed copy made on the way.
template <class T>
struct Sweep {
  T* columns;       // (count, dims, capacity)
  T* gaps;          // (count, capacity)
  Key<T>* partial;  // (2, count, blocks): each block's farthest point, from launch to launch
  int blocks;       // for each cloud
};

// Makes picks [first_step, end_step). A cloud spread over several blocks takes a launch for each.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sample_sweeping(Sampling<T> job, Sweep<T> sweep, int first_step, int end_step) {
  __shared__ Key<T> boards[2][kTeam];
  const int64_t cloud = blockIdx.x / sweep.blocks;
  const int block = blockIdx.x % sweep.blocks;
  const Picks<T> picks(job, cloud);
  const int64_t dims = job.clouds.dims, capacity = job.clouds.capacity;
  T* columns = sweep.columns + cloud * dims * capacity;
  T* gaps = sweep.gaps + cloud * capacity;
  const auto partial = [&](int step) {
    return sweep.partial + (step % 2 * job.clouds.count + cloud) * sweep.blocks;
  };
  const int first = block * blockDim.x + threadIdx.x, stride = sweep.blocks * blockDim.x;

  uint32_t latest = picks.start;
  if (first_step == 0) {
    if (block == 0) picks.begin(job.k);
    for (int index = first; index < picks.length; index += stride) {
      bool finite = true;
      for (int64_t d = 0; d < dims; ++d) {
        const T value = picks.points[index * dims + d];
        columns[d * capacity + index] = value;
        finite &= isfinite(value);
      }
      gaps[index] = first_gap<T>(finite);
    }
  } else if (first_step < picks.count) {
    const Key<T> key = threadIdx.x < sweep.blocks ? partial(first_step)[threadIdx.x] : Key<T>::last();
    latest = block_min(key, boards[(first_step + 1) % 2]).index;
  }
  for (int step = first_step; step < min(end_step, picks.count); ++step) {
    if (first == 0) picks.indices[step] = latest;
    if (step + 1 == picks.count) break;
    const T* pick = picks.points + latest * dims;
    Key<T> key = Key<T>::last();
    for (int index = first; index < picks.length; index += stride) {
      const T before = gaps[index];
      T sum = 0;
#pragma unroll 4
      for (int64_t d = 0; d < dims; ++d) {
        sum += distance_term(pick[d] - columns[d * capacity + index], false);
      }
      if (sum < before) gaps[index] = sum;
      const auto candidate = Key<T>::farthest_first(fmin(before, sum), index);
      if (candidate < key) key = candidate;
    }
    key = block_min(key, boards[step % 2]);
    latest = key.index;
    if (sweep.blocks > 1 && threadIdx.x == 0) partial(step + 1)[block] = key;
  }
}

int whole_teams(int64_t threads) { return kTeam * std::max<int64_t>(1, ceil_div(threads, kTeam)); }

template <class T>
void sweep_clouds(const Sampling<T>& job, Workspace& workspace, Stream stream) {
  const Clouds<T>& clouds = job.clouds;
  Sweep<T> sweep{};
  // A launch for each pick costs about as much as one block reading 2^17 coordinates.
  const int64_t useful = std::min(ceil_div(clouds.capacity, kMaxThreads), 256 / clouds.count);
  sweep.blocks = clouds.capacity * clouds.dims > (1 << 17) && useful > 1 ? useful : 1;
  sweep.columns = workspace.take<T>(clouds.count * clouds.dims * clouds.capacity);
  sweep.gaps = workspace.take<T>(clouds.count * clouds.capacity);
  sweep.partial = workspace.take<Key<T>>(2 * clouds.count * sweep.blocks);
  if (workspace.measuring()) return;
  const int threads = std::min(whole_teams(clouds.capacity), kMaxThreads);
  const int steps = static_cast<int>(std::clamp<int64_t>(clouds.capacity, 1, job.k));
  const int per_launch = sweep.blocks > 1 ? 1 : steps;
  for (int step = 0; step < steps; step += per_launch) {
    launch_blocks(sample_sweeping<T>, clouds.count * sweep.blocks, threads, stream, job, sweep, step,
                  step + per_launch);
  }
}

}  // namespace

template <class T>
void sample_gpu(const Sampling<T>& job, Workspace& workspace, Stream stream) {
  const Clouds<T>& clouds = job.clouds;
  const bool automatic = job.method == Method::Automatic;
  // The first picks reach every bucket, and one block is too little for that on a huge cloud.
  const bool few_of_many = automatic && clouds.capacity > 4096 * job.k;
  if (clouds.dims > 3 || clouds.capacity == 0 || job.method == Method::BruteForce || few_of_many) {
    return sweep_clouds(job, workspace, stream);
  }
  constexpr int kFew = 4, kMany = 64 / sizeof(T);
  if (automatic && clouds.capacity <= kMany * kResidentThreads) {
    if (workspace.measuring()) return;
    const bool few = clouds.capacity <= 1024;
    return launch_blocks(few ? sample_resident<T, kFew> : sample_resident<T, kMany>, clouds.count,
                         whole_teams(ceil_div(clouds.capacity, few ? kFew : kMany)), stream, job);
  }
  CurveOrder<T> curve(clouds, workspace);
  const Tree<T> tree = allocate_tree(clouds, workspace);
  T* gaps = workspace.take<T>(clouds.count * tree.capacity);
  if (workspace.measuring()) return;
  build_tree(clouds, curve.sort(stream), tree, stream);
  launch_blocks(sample_buckets<T>, clouds.count, kMaxThreads, stream, job, tree, gaps);
}

template void sample_gpu(const Sampling<float>&, Workspace&, Stream);
template void sample_gpu(const Sampling<double>&, Workspace&, Stream);

}  // namespace kp::points
