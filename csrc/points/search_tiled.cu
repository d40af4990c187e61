// Brute-force search in any dimension, tiled like a matrix product. A team holds 8 queries against
// 128 targets in registers and selects from there, so no distance matrix is ever stored.
#include <algorithm>

#include "points/neighbours.cuh"

namespace kp::points {
namespace {

constexpr int kTeams = 4;
constexpr int kThreads = kTeams * kTeam;
constexpr int kTeamQueries = 8;
constexpr int kLaneTargets = 4;
constexpr int kQueries = kTeams * kTeamQueries;
constexpr int kTargets = kTeam * kLaneTargets;
constexpr int kDims = 16;  // staged in shared memory at a time

template <class T, int Size>
struct alignas(16) Values {
  T at[Size];
};

// Coordinates of a tile by dimension. The padding spreads a transposing store over the banks.
template <class T, int Points>
using Stage = T[kDims][Points + 4];

template <class T, bool Manhattan>
KP_DEVICE void accumulate(const Stage<T, kQueries>& queries, const Stage<T, kTargets>& targets, int dims,
                          T (&sums)[kTeamQueries][kLaneTargets]) {
#pragma unroll 2
  for (int d = 0; d < dims; ++d) {
    const auto q = reinterpret_cast<const Values<T, kTeamQueries>*>(queries[d])[threadIdx.x / kTeam];
    const auto t = reinterpret_cast<const Values<T, kLaneTargets>*>(targets[d])[team_lane()];
#pragma unroll
    for (int i = 0; i < kTeamQueries; ++i) {
#pragma unroll
      for (int j = 0; j < kLaneTargets; ++j) {
        sums[i][j] += distance_term(q.at[i] - t.at[j], Manhattan);
      }
    }
  }
}

// With few queries the targets are cut into `parts`, each with output rows of its own, padded
// with -1, for join_parts to combine.
template <class T, bool Ball>
__global__ void KP_RESIDENT_BLOCKS(kThreads, sizeof(T) == 4 ? 4 : 2)
    search_tiles(Search<T> job, int blocks, int parts) {
  alignas(16) __shared__ Stage<T, kQueries> query_stage;
  alignas(16) __shared__ Stage<T, kTargets> target_stage;
  __shared__ Key<T> queues[kQueries][kTeam];
  const int part = blockIdx.x % parts;
  const int64_t cloud = blockIdx.x / parts / blocks;
  const int block_query = blockIdx.x / parts % blocks * kQueries;
  const int team_query = team_index() * kTeamQueries;
  const int query_count = cloud_length(job.queries, cloud);
  const int length = cloud_length(job.targets, cloud);
  const int keep = job.k < length ? static_cast<int>(job.k) : length;
  const int begin = static_cast<int>(int64_t{length} * part / parts);
  const int end = static_cast<int>(int64_t{length} * (part + 1) / parts);
  const int64_t dims = job.targets.dims;
  const T* queries = job.queries.cloud(cloud);
  const T* targets = job.targets.cloud(cloud);
  const int first_query = block_query + team_query;
  const auto row_of = [&](int i) {
    return output_row(job, (cloud * job.queries.capacity + first_query + i) * parts + part);
  };
  Neighbours<T> own;  // lane i keeps the state of the team's query i
  uint32_t searching = team_vote(team_lane() < kTeamQueries && first_query + team_lane() < query_count);

  for (int tile = begin; tile < end && !__syncthreads_and(searching == 0); tile += kTargets) {
    T sums[kTeamQueries][kLaneTargets] = {};
    for (int64_t first_dim = 0; first_dim < dims; first_dim += kDims) {
      const int staged = dims - first_dim < kDims ? static_cast<int>(dims - first_dim) : kDims;
      const int d = threadIdx.x % kDims;
      constexpr int kStep = kThreads / kDims;
      if (first_dim > 0) __syncthreads();
      if (d < staged) {
        // Past the end, the last point stands in; its distances are never used.
#pragma unroll
        for (int step = 0; step < kQueries; step += kStep) {
          const int place = step + threadIdx.x / kDims;
          const int query = min(block_query + place, query_count - 1);
          query_stage[d][place] = queries[query * dims + first_dim + d];
        }
        // A lane's targets lie side by side here, but 32 apart in the cloud.
#pragma unroll 8
        for (int step = 0; step < kTargets; step += kStep) {
          const int place = step + threadIdx.x / kDims;
          const int target = tile + place / kLaneTargets + place % kLaneTargets * kTeam;
          target_stage[d][place] = targets[min(target, end - 1) * dims + first_dim + d];
        }
      }
      __syncthreads();
      if (!searching) continue;
      if (!Ball && job.manhattan) {
        accumulate<T, true>(query_stage, target_stage, staged, sums);
      } else {
        accumulate<T, false>(query_stage, target_stage, staged, sums);
      }
    }

    uint32_t promising = 0;
#pragma unroll
    for (int i = 0; i < kTeamQueries; ++i) {
      const T limit = Ball ? job.radius_squared : bit_cast<T>(team_read(own.bar.distance, i));
      bool near = false;
#pragma unroll
      for (const T sum : sums[i]) near |= !(sum > limit);
      if (team_vote(near)) promising |= 1u << i;
    }
    for (promising &= searching; promising; promising &= promising - 1) {
      const int i = first_lane(promising);
      Neighbours<T> found = team_read(own, i);
#pragma unroll
      for (int j = 0; j < kLaneTargets; ++j) {
        T sum = sums[0][j];  // sums[i][j] would move the array out of registers
#pragma unroll
        for (int other = 1; other < kTeamQueries; ++other) sum = other == i ? sums[other][j] : sum;
        const int target = tile + j * kTeam + team_lane();
        const Key<T> key = target < end ? Key<T>::nearest_first(sum, target) : Key<T>::last();
        if (Ball) {
          found.append(target < end && sum < job.radius_squared, key, row_of(i), keep);
        } else {
          found.offer(key, row_of(i), keep, queues[team_query + i]);
        }
      }
      if (team_lane() == i) own = found;
      if (Ball && found.filled == keep) searching &= ~(1u << i);
    }
  }

#pragma unroll 1
  for (int i = 0; i < kTeamQueries && first_query + i < job.queries.capacity; ++i) {
    Neighbours<T> found = team_read(own, i);
    if (!Ball) found.flush(row_of(i), keep, queues[team_query + i]);
    row_of(i).pad(found.filled, job.k, Ball || parts > 1 ? -1 : 0);
  }
}

template <class T>
__global__ void __launch_bounds__(kTeam) join_parts(Search<T> job, Row<T> partial, int parts) {
  __shared__ Key<T> queue[kTeam];
  const Row<T> row = output_row(job, blockIdx.x);
  const int keep = static_cast<int>(job.k);
  const int slots = parts * keep;
  Neighbours<T> found;
  for (int first = 0; first < slots; first += kTeam) {
    const int slot = first + team_lane();
    Key<T> key = slot < slots ? partial.load(blockIdx.x * slots + slot) : Key<T>::last();
    if (key.index == kNoIndex) key = Key<T>::last();
    if (job.ball) {
      found.append(key.index != kNoIndex, key, row, keep);
    } else {
      found.offer(key, row, keep, queue);
    }
  }
  found.flush(row, keep, queue);
  row.pad(found.filled, job.k, job.ball ? -1 : 0);
}

}  // namespace

template <class T>
void search_tiled(const Search<T>& job, Workspace& workspace, Stream stream) {
  constexpr int64_t kBlocksToFillDevice = 512;
  const int blocks = ceil_div(job.queries.capacity, kQueries);
  const int64_t rows = job.queries.count * job.queries.capacity;
  // Cutting stops where the partial rows would be a large share of the work, or exceed 2^22 slots.
  const int parts = static_cast<int>(
      std::max<int64_t>(1, std::min({kBlocksToFillDevice / (job.queries.count * blocks),
                                     job.targets.capacity / std::max<int64_t>(2 * kTargets, 8 * job.k),
                                     (int64_t{1} << 22) / (rows * job.k)})));
  Search<T> tiles = job;
  if (parts > 1) {
    tiles.distances = workspace.take<T>(rows * parts * job.k);
    tiles.indices = workspace.take<int64_t>(rows * parts * job.k);
  }
  if (workspace.measuring()) return;
  launch_blocks(job.ball ? search_tiles<T, true> : search_tiles<T, false>, job.queries.count * blocks * parts,
                kThreads, stream, tiles, blocks, parts);
  if (parts > 1) {
    launch_blocks(join_parts<T>, rows, kTeam, stream, job, Row<T>{tiles.distances, tiles.indices}, parts);
  }
}

template void search_tiled(const Search<float>&, Workspace&, Stream);
template void search_tiled(const Search<double>&, Workspace&, Stream);

}  // namespace kp::points
