// What differs between CUDA and HIP, so that one kernel source serves both. No torch header.
#pragma once

#include "common/types.h"

#if defined(__HIP__)
// KP_GPU(MemsetAsync) is hipMemsetAsync or cudaMemsetAsync.
#define KP_GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define KP_GPU(name) cuda##name
// <assert.h> hides this declaration under NDEBUG.
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned int,
                                                  const char*) noexcept __attribute__((noreturn));
#endif

#define KP_DEVICE __device__ inline __attribute__((always_inline))

// Stops the kernel on a bad value. Start the message with the operator's name.
#define KP_DEVICE_CHECK(condition, message)                                                          \
  do {                                                                                               \
    if (__builtin_expect(!(condition), 0)) __assert_fail(message, __FILE__, __LINE__, "kernels_py"); \
  } while (false)

namespace kp::gpu {

// ---- Host side

inline void check(KP_GPU(Error_t) status) {
  if (status != KP_GPU(Success)) fail_runtime({"GPU error: ", KP_GPU(GetErrorString)(status)});
}

inline KP_GPU(Stream_t) native(Stream stream) { return static_cast<KP_GPU(Stream_t)>(stream.handle); }

struct DeviceInfo {
  int multiprocessors;
  int wave_size;
  int max_threads_per_multiprocessor;
  int max_shared_bytes;  // for one block; launch() asks for it when a kernel needs more than the default
  int l2_bytes;
  bool chains_launches;  // see launch_chained()
};

// Asked once for each device.
const DeviceInfo& device_info(Stream stream);

inline void fill_bytes(void* memory, int byte, int64_t count, Stream stream) {
  if (count > 0) check(KP_GPU(MemsetAsync)(memory, byte, count, native(stream)));
}

// While a graph is being captured, the host cannot wait for a result.
inline bool is_capturing(Stream stream) {
  KP_GPU(StreamCaptureStatus) status;
  check(KP_GPU(StreamIsCapturing)(native(stream), &status));
  return status != KP_GPU(StreamCaptureStatusNone);
}

// Waits for the stream.
inline void copy_to_host(void* to, const void* from, int64_t bytes, Stream stream) {
  check(KP_GPU(MemcpyAsync)(to, from, bytes, KP_GPU(MemcpyDeviceToHost), native(stream)));
  check(KP_GPU(StreamSynchronize)(native(stream)));
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
};

// Blocks for a kernel that strides over `count` items. HIP limits a grid to 2^32 threads.
inline unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>(lesser<int64_t>(ceil_div(count, per_block), (1 << 22) - 1));
}

// For a kernel that has one block for each piece of work.
inline unsigned exact_blocks(int64_t blocks) {
  KP_CHECK(blocks <= INT32_MAX, "the input is too large for one launch");
  return static_cast<unsigned>(blocks);
}

// Launches and checks. An empty grid does nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
#if !defined(__HIP__)
  if (grid.shared_bytes > 32 << 10) {
    // Always the most that there is: another thread may be about to launch the same kernel with more.
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    const int most = device_info(stream).max_shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    if (attributes.maxDynamicSharedSizeBytes < most) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
  }
#endif
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, native(stream)>>>(arguments...);
  check(KP_GPU(GetLastError)());
}

// As launch(), but the kernel may start while the one before it still runs, which hides about 2 microseconds.
// Each of its threads must call join_chain() before it touches what that one reads or writes.
template <class... Parameters, class... Arguments>
void launch_chained(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
#if !defined(__HIP__)
  if (device_info(stream).chains_launches && grid.blocks.x > 0 && grid.shared_bytes <= 32 << 10) {
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, native(stream), &early, 1};
    return check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }
#endif
  launch(kernel, grid, stream, arguments...);
}

// Division by a number that is fixed for a launch, at a tenth of the cost of a 64-bit `/`.
class Divider {
 public:
  explicit Divider(int64_t divisor)
      : divisor_(divisor), inverse_(UINT64_MAX / greater<int64_t>(divisor, 1)) {}

  struct Result {
    int64_t quotient, remainder;
  };

  // For value >= 0, where the estimate is at most one too small.
  KP_DEVICE Result operator()(int64_t value) const {
    const int64_t estimate = __umul64hi(value, inverse_), rest = value - estimate * divisor_;
    return rest < divisor_ ? Result{estimate, rest} : Result{estimate + 1, rest - divisor_};
  }

 private:
  int64_t divisor_;
  uint64_t inverse_;
};

// ---- Device side. Every lane of a wave must reach a wave function, and blocks are one-dimensional.

// Lanes in a wave (warp). Right in device code only: the host asks device_info(), or allows for both limits.
#if defined(__HIP__) && (defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__))
inline constexpr int kWave = 64;
#else
inline constexpr int kWave = 32;
#endif
inline constexpr int kMinWave = 32, kMaxWave = 64;

// For __launch_bounds__: the wanted blocks to a multiprocessor, or as many as this architecture can hold. HIP
// reads that bound as waves to a SIMD unit instead, and is left to itself.
constexpr int resident_blocks(int threads, int wanted) {
#if defined(__CUDA_ARCH__)
  constexpr int kArch = __CUDA_ARCH__;
  return lesser(wanted, (kArch == 750                                    ? 1024
                         : kArch == 800 || kArch == 900 || kArch == 1000 ? 2048
                                                                         : 1536) /
                            threads);
#else
  return 1;
#endif
}

// Lets the next kernel start, and waits for the end of the one before. See launch_chained().
KP_DEVICE void join_chain() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" : : : "memory");
#endif
}

using LaneMask = uint64_t;

KP_DEVICE int lane_index() { return threadIdx.x % kWave; }
KP_DEVICE int wave_index() { return threadIdx.x / kWave; }
KP_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
KP_DEVICE int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

KP_DEVICE LaneMask lanes_below() { return (LaneMask{1} << lane_index()) - 1; }
KP_DEVICE int count_lanes(LaneMask mask) { return kWave == 32 ? __popc(uint32_t(mask)) : __popcll(mask); }

// -1 for an empty mask.
KP_DEVICE int first_lane(LaneMask mask) {
  return (kWave == 32 ? __ffs(int(mask)) : __ffsll(static_cast<long long>(mask))) - 1;
}

KP_DEVICE int last_lane(LaneMask mask) {
  return kWave == 32 ? 31 - __clz(int(mask)) : 63 - __clzll(static_cast<long long>(mask));
}

#if defined(__HIP__)
#define KP_WAVE_CALL(name, ...) __##name(__VA_ARGS__)
#else
#define KP_WAVE_CALL(name, ...) __##name##_sync(0xffffffffu, __VA_ARGS__)
#endif

KP_DEVICE LaneMask ballot(bool predicate) { return KP_WAVE_CALL(ballot, predicate); }
KP_DEVICE bool any_lane(bool predicate) { return KP_WAVE_CALL(any, predicate); }
KP_DEVICE bool all_lanes(bool predicate) { return KP_WAVE_CALL(all, predicate); }

// Orders shared-memory accesses among the lanes of a wave.
KP_DEVICE void sync_wave() {
#if defined(__HIP__)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  __syncwarp();
#endif
}

namespace detail {

template <class T, class Move>
KP_DEVICE T by_words(T value, Move move) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int& word : words) word = move(word);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

}  // namespace detail

// Shuffles take any trivially copyable type. `width` splits the wave into groups that shuffle apart.
template <class T>
KP_DEVICE T shuffle(T value, int lane, int width = kWave) {
  return detail::by_words(value, [=](int word) { return KP_WAVE_CALL(shfl, word, lane, width); });
}

template <class T>
KP_DEVICE T shuffle_up(T value, int delta, int width = kWave) {
  return detail::by_words(value, [=](int word) { return KP_WAVE_CALL(shfl_up, word, delta, width); });
}

template <class T>
KP_DEVICE T shuffle_down(T value, int delta, int width = kWave) {
  return detail::by_words(value, [=](int word) { return KP_WAVE_CALL(shfl_down, word, delta, width); });
}

template <class T>
KP_DEVICE T shuffle_xor(T value, int mask, int width = kWave) {
  return detail::by_words(value, [=](int word) { return KP_WAVE_CALL(shfl_xor, word, mask, width); });
}

// Every lane gets its group's result. `combine` must be commutative.
template <class T, class Combine>
KP_DEVICE T wave_reduce(T value, Combine combine, int width = kWave) {
#pragma unroll
  for (int step = width / 2; step > 0; step /= 2) value = combine(value, shuffle_xor(value, step));
  return value;
}

template <class T>
KP_DEVICE T wave_sum(T value, int width = kWave) {
  return wave_reduce(value, [](T a, T b) { return a + b; }, width);
}

// Inclusive scan across the wave.
template <class T, class Combine>
KP_DEVICE T wave_scan(T value, Combine combine) {
#pragma unroll
  for (int step = 1; step < kWave; step *= 2) {
    const T before = shuffle_up(value, step);
    if (lane_index() >= step) value = combine(before, value);
  }
  return value;
}

// For a scalar that is read once, and should not push others out of the caches.
template <class T>
KP_DEVICE T load_streaming(const T* address) {
  using Bits = std::conditional_t<sizeof(T) == 2, short, std::conditional_t<sizeof(T) == 4, int, long long>>;
#if defined(__HIP__)
  return bit_cast<T>(__builtin_nontemporal_load(reinterpret_cast<const Bits*>(address)));
#else
  return bit_cast<T>(__ldcs(reinterpret_cast<const Bits*>(address)));
#endif
}

// A hint that the address will be read soon.
KP_DEVICE void prefetch(const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Returns the old value. For float, double and 32- and 64-bit integers; half types accumulate in float.
template <class T>
KP_DEVICE T atomic_add(T* address, std::type_identity_t<T> value) {
  if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(value));
  } else {
    return atomicAdd(address, value);
  }
}

// Adds four floats at a 16-byte aligned global address: one instruction from compute capability 9.0 on.
KP_DEVICE void atomic_add(float* address, Pack<float, 4> values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  atomicAdd(reinterpret_cast<float4*>(address), make_float4(values[0], values[1], values[2], values[3]));
#else
  for (int i = 0; i < 4; ++i) atomicAdd(address + i, values[i]);
#endif
}

}  // namespace kp::gpu
