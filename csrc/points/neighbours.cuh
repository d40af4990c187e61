// How a team collects one query's neighbours. The sorted list lives in the query's own output row,
// so k has no limit; candidates wait in shared memory and are merged into it 32 at a time.
#pragma once

#include "points/device.cuh"

namespace kp::points {

template <class T>
struct Row {
  T* distances;
  int64_t* indices;

  __device__ Key<T> load(int slot) const {
    return {static_cast<uint32_t>(indices[slot]), bit_cast<Bits<T>>(distances[slot])};
  }
  __device__ void store(int slot, Key<T> key) const {
    distances[slot] = bit_cast<T>(key.distance);
    indices[slot] = key.index;
  }
  __device__ void pad(int filled, int64_t k, int index) const {
#pragma unroll 1
    for (int64_t slot = filled + team_lane(); slot < k; slot += kTeam) {
      distances[slot] = 0;
      indices[slot] = index;
    }
  }
};

template <class T>
KP_DEVICE Row<T> output_row(const Search<T>& job, int64_t row) {
  return {job.distances + row * job.k, job.indices + row * job.k};
}

// One step of a sorting network across the team: the lane with `bit` clear keeps the smaller key.
template <class T>
KP_DEVICE Key<T> exchange(Key<T> key, int partner_mask, int bit) {
  const Key<T> other = team_swap(key, partner_mask);
  return (other < key) == ((team_lane() & bit) == 0) ? other : key;
}

// Sorts each group of `width` lanes whose keys rise and then fall, or the reverse.
template <class T>
KP_DEVICE Key<T> sort_bitonic(Key<T> key, int width = kTeam) {
#pragma unroll
  for (int gap = width / 2; gap > 0; gap /= 2) key = exchange(key, gap, gap);
  return key;
}

// Merges the keys of the first `count` lanes into a row of `filled` sorted keys, and keeps the first `total`.
// Returns the last one kept.
template <class T>
KP_DEVICE Key<T> merge_into_row(Row<T> row, int filled, int total, Key<T> carry, int count) {
  const int lane = team_lane();
  Key<T> held = lane < filled ? row.load(lane) : Key<T>::last();
#pragma unroll
  for (int width = 2; width <= kTeam; width *= 2) {
    carry = sort_bitonic(exchange(carry, width - 1, width / 2), width / 2);
    if (width >= 4 && width >= count) break;
  }
  for (int first = 0;; first += kTeam) {
    const int slot = first + lane;
    const bool more = first + kTeam < total;
    const Key<T> next = slot + kTeam < filled ? row.load(slot + kTeam) : Key<T>::last();
    Key<T> kept = carry;
    if (first < filled) {
      const Key<T> mirrored = team_read(carry, kTeam - 1 - lane);
      const bool enters = mirrored < held;
      kept = held;
      if (team_vote(enters)) {
        kept = sort_bitonic(enters ? mirrored : held);
        if (more) carry = sort_bitonic(enters ? held : mirrored);
      }
    }
    if (slot < total) row.store(slot, kept);
    if (!more) return team_read(kept, total - 1 - first);
    held = next;
  }
}

// The state of one query, the same in all lanes. `queue` is 32 keys of shared memory.
template <class T>
struct Neighbours {
  Key<T> bar = Key<T>::last();  // only a smaller key can still enter the row
  int filled = 0;
  int waiting = 0;

  // Each lane offers one key, or Key::last() for none. The row keeps the `keep` smallest.
  __device__ void offer(Key<T> key, Row<T> row, int keep, Key<T>* queue) {
    const bool enters = key < bar;
    const uint32_t votes = team_vote(enters);
    if (!votes) return;
    if (keep == 1) {
      bar = team_min(key);
      filled = 1;
      if (team_lane() == 0) row.store(0, bar);
      return;
    }
    const int place = waiting + votes_below(votes);
    if (enters && place < kTeam) queue[place] = key;
    waiting += __popc(votes);
    // A short row is merged early, since a few candidates already lower its bar a lot.
    if (waiting < min(kTeam, keep + 8)) return;
    flush(row, keep, queue);
    if (enters && place >= kTeam) queue[place - kTeam] = key;
  }

  __device__ void flush(Row<T> row, int keep, const Key<T>* queue) {
    const int taken = min(waiting, kTeam);
    if (taken == 0) return;
    gpu::sync_wave();
    const Key<T> key = team_lane() < taken ? queue[team_lane()] : Key<T>::last();
    gpu::sync_wave();
    const int total = min(filled + taken, keep);
    const Key<T> last_kept = merge_into_row(row, filled, total, key, taken);
    if (total == keep) bar = last_kept;
    filled = total;
    waiting -= taken;
  }

  // For a ball query that meets its targets in index order: hits go straight to the row.
  __device__ void append(bool hit, Key<T> key, Row<T> row, int keep) {
    const uint32_t votes = team_vote(hit);
    const int slot = filled + votes_below(votes);
    if (hit && slot < keep) row.store(slot, key);
    filled = min(filled + __popc(votes), keep);
  }
};

// Brute force for any number of dimensions.
template <class T>
void search_tiled(const Search<T>& job, Workspace& workspace, Stream stream);

}  // namespace kp::points
