// Enough of HIP to run a kernel on the host, one block at a time, with a coroutine for each thread.
// Waves have 64 lanes if __GFX9__ is defined, as in real device code, and otherwise 32. Each wave runs as far
// ahead of the next as barriers allow, and a wave function that not every lane reaches is an error.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host_gpu {

#if defined(__GFX9__)
inline constexpr int kLanes = 64;
#else
inline constexpr int kLanes = 32;
#endif

enum class Wait { Wave, Block, Finished };

struct Thread {
  void* stack_pointer;
  Wait wait;
  int offer;
  alignas(16) char stack[32 << 10];
};

inline std::vector<Thread> threads(1024);
inline std::function<void()> kernel;
inline void* scheduler;
inline int wave_offers[kLanes], block_votes;

// swapcontext() would make a system call at every switch.
__attribute__((naked, noinline)) static void switch_stack(void** save, void* restore) {
  asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

inline void wait_for(Wait wait, int offer) {
  Thread& thread = threads[threadIdx.x];
  thread.wait = wait;
  thread.offer = offer;
  switch_stack(&thread.stack_pointer, scheduler);
}

inline void start_thread() {
  kernel();
  wait_for(Wait::Finished, 0);
}

// Runs a wave up to the next barrier.
inline Wait run_wave(unsigned first) {
  for (;;) {
    for (threadIdx.x = first; threadIdx.x < first + kLanes; ++threadIdx.x) {
      switch_stack(&scheduler, threads[threadIdx.x].stack_pointer);
      if (threads[threadIdx.x].wait != threads[first].wait) throw std::logic_error("a wave diverged");
    }
    if (threads[first].wait != Wait::Wave) return threads[first].wait;
    for (int lane = 0; lane < kLanes; ++lane) wave_offers[lane] = threads[first + lane].offer;
  }
}

inline void run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    void** top = reinterpret_cast<void**>(std::end(threads[i].stack));
    top[-2] = reinterpret_cast<void*>(start_thread);
    threads[i].stack_pointer = top - 8;
  }
  for (Wait wait = Wait::Block; wait == Wait::Block;) {
    wait = run_wave(0);
    for (unsigned first = kLanes; first < blockDim.x; first += kLanes) {
      if (run_wave(first) != wait) throw std::logic_error("a wave missed a barrier");
    }
    block_votes =
        std::count_if(&threads[0], &threads[blockDim.x], [](const Thread& thread) { return thread.offer; });
  }
}

inline void run(dim3 blocks, dim3 block, std::function<void()> body) {
  gridDim = blocks;
  blockDim = block;
  kernel = body;
  for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) run_block();
  }
}

inline int lane() { return threadIdx.x % kLanes; }

// A source outside the lane's group of `width` gives the lane its own value.
inline int exchange(int value, int source, int width) {
  wait_for(Wait::Wave, value);
  return source >= 0 && source / width == lane() / width ? wave_offers[source] : value;
}

}  // namespace host_gpu

inline int __syncthreads_count(int vote) {
  host_gpu::wait_for(host_gpu::Wait::Block, vote);
  return host_gpu::block_votes;
}
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

inline unsigned long long __ballot(int vote) {
  host_gpu::wait_for(host_gpu::Wait::Wave, vote != 0);
  unsigned long long mask = 0;
  for (int lane = host_gpu::kLanes; lane-- > 0;) mask = mask << 1 | host_gpu::wave_offers[lane];
  return mask;
}
inline int __any(int vote) { return __ballot(vote) != 0; }
inline int __all(int vote) { return __ballot(!vote) == 0; }

inline int __shfl(int value, int lane, int width) {
  return host_gpu::exchange(value, host_gpu::lane() / width * width + lane % width, width);
}
inline int __shfl_up(int value, int by, int width) {
  return host_gpu::exchange(value, host_gpu::lane() - by, width);
}
inline int __shfl_down(int value, int by, int width) {
  return host_gpu::exchange(value, host_gpu::lane() + by, width);
}
inline int __shfl_xor(int value, int by, int width) {
  return host_gpu::exchange(value, host_gpu::lane() ^ by, width);
}

template <class T>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __clz __builtin_clz
#define __clzll __builtin_clzll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __umul64hi(a, b) uint64_t((static_cast<unsigned __int128>(a) * (b)) >> 64)
#define __assert_fail(...) __builtin_trap()
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_wave_barrier() __ballot(0)
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_sqrtf std::sqrt
#define __builtin_amdgcn_exp2f std::exp2

enum hipError_t { hipSuccess };
using hipStream_t = void*;
inline hipError_t hipGetLastError() { return hipSuccess; }
inline const char* hipGetErrorString(hipError_t) { return ""; }
inline hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

enum hipStreamCaptureStatus { hipStreamCaptureStatusNone };
inline hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  *status = hipStreamCaptureStatusNone;
  return hipSuccess;
}

enum hipMemcpyKind { hipMemcpyDeviceToHost };
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t count, hipMemcpyKind, hipStream_t) {
  std::memcpy(to, from, count);
  return hipSuccess;
}

inline hipError_t hipMemsetAsync(void* memory, int byte, size_t count, hipStream_t) {
  std::memset(memory, byte, count);
  return hipSuccess;
}
