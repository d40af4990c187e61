// Passes a carry from block to block within one launch.
//
// A tile learns what precedes it from a tree with kWave children to a node. Each tile posts its own total,
// and the last tile under a node posts that node's. A tile then joins the elder siblings of its ancestors,
// one wave to a level. Unlike a look-back that stops at whichever prefix happens to be ready, this is always
// the same sum.
#pragma once

#include "reductions/block_scan.cuh"

namespace kp::reductions {

// Atomic among the blocks of one device, and ordering nothing else.
KP_DEVICE uint64_t load_relaxed(const uint64_t* address) {
#if defined(__HIP__)
  return __hip_atomic_load(address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#else
  uint64_t word;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
#endif
}

KP_DEVICE void store_relaxed(uint64_t* address, uint64_t word) {
#if defined(__HIP__)
  __hip_atomic_store(address, word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#else
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" : : "l"(address), "l"(word) : "memory");
#endif
}

// A posted Carry. Each word holds 32 bits of the value beside the flags, so no fence is needed to read it.
template <class Value>
struct Post {
  static constexpr int kWords = sizeof(Value) / 4;
  static constexpr uint64_t kReady = uint64_t{1} << 32, kRestarts = uint64_t{1} << 33;
  uint64_t words[kWords];

  KP_DEVICE void write(Carry<Value> carry) {
    const auto pieces = bit_cast<Pack<uint32_t, kWords>>(carry.value);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      store_relaxed(words + i, pieces[i] | kReady | (carry.restarts ? kRestarts : 0));
  }

  KP_DEVICE Carry<Value> await() const {
    Pack<uint32_t, kWords> pieces;
    uint64_t shared_bits;
    do {
      shared_bits = ~uint64_t{0};
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint64_t word = load_relaxed(words + i);
        pieces[i] = static_cast<uint32_t>(word);
        shared_bits &= word;
      }
    } while (!(shared_bits & kReady));
    return {bit_cast<Value>(pieces), (shared_bits & kRestarts) != 0};
  }
};

// Room for the tree over `tiles`, whichever the wave size, and for the counter that hands them out.
inline int64_t posts_for(int64_t tiles) { return tiles + tiles / (gpu::kMinWave - 1) + 2; }

template <class Value>
__global__ void zero_posts(Post<Value>* posts, int64_t count) {
  gpu::join_chain();
  if (gpu::grid_thread() < count) posts[gpu::grid_thread()] = {};
}

// The tiles' kernel follows with launch_chained(), and so does not wait for this until it looks back.
template <class Value>
void clear_posts(Post<Value>* posts, int64_t tiles, Stream stream) {
  constexpr int kThreads = 256;
  const int64_t count = posts_for(tiles);
  gpu::launch(zero_posts<Value>, {gpu::exact_blocks(ceil_div(count, kThreads)), kThreads}, stream, posts,
              count);
}

// A tile waits for earlier ones, which must therefore have started. CUDA starts blocks in order.
template <class Value>
KP_DEVICE unsigned claim_tile(Post<Value>* posts) {
#if defined(__HIP__)
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = posts ? atomicAdd(reinterpret_cast<unsigned*>(posts), 1u) : blockIdx.x;
  __syncthreads();
  return ticket;
#else
  return blockIdx.x;
#endif
}

// The join of all tiles before this one. The tile's own total is taken from the last thread.
// With kOftenRestarts, a tile first asks the one before it, whose restart would spare it the rest.
template <class Monoid, int kThreads, bool kOftenRestarts, class Value>
KP_DEVICE Carry<Value> look_back(Post<Value>* posts, unsigned tile, Carry<Value> total) {
  constexpr int kLevels = kThreads / gpu::kWave;
  __shared__ Carry<Value> by_level[kLevels];
  gpu::join_chain();
  ++posts;  // past the counter
  if (threadIdx.x == kThreads - 1) posts[tile].write(total);

  const Post<Value>* previous = posts + tile - 1;
  const int lane = gpu::lane_index();
  unsigned node = tile, nodes = gridDim.x;
  bool completes_parent = node % gpu::kWave == gpu::kWave - 1;
  for (int level = 0; level < gpu::wave_index(); ++level) {
    posts += nodes;
    node /= gpu::kWave;
    nodes /= gpu::kWave;
    completes_parent &= node % gpu::kWave == gpu::kWave - 1;
  }
  int elders = node % gpu::kWave;
  Carry<Value> carry{Monoid::identity(), false};
  if (kOftenRestarts && elders > 0 && !completes_parent) {
    if (const Carry<Value> last = previous->await(); gpu::all_lanes(last.restarts)) carry = last, elders = 0;
  }
  if (elders > 0) {
    if (lane < elders || completes_parent) carry = posts[node - elders + lane].await();
    carry = scan_wave<Monoid>(carry.value, gpu::ballot(carry.restarts), 1);
    if (completes_parent && lane == gpu::kWave - 1) posts[nodes + node / gpu::kWave].write(carry);
  }
  if (lane == greater(elders - 1, 0)) by_level[gpu::wave_index()] = carry;
  __syncthreads();

  carry = by_level[kLevels - 1];
#pragma unroll
  for (int level = kLevels - 2; level >= 0; --level) carry = join<Monoid>(carry, by_level[level]);
  return carry;
}

}  // namespace kp::reductions
