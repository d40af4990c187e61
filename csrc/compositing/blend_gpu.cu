// A group of lanes takes a pixel and reads its slots side by side. The distance of an empty slot is never
// read.
#include "common/gpu.cuh"
#include "compositing/blend.h"

namespace kp::compositing {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr double kLog2E = 1.4426950408889634;

// Calls body<T, slots that a lane has in flight>(grid, log2 of the lanes in a group).
template <class Body>
void dispatch_layout(const Fragments& fragments, const Body& body) {
  const int batch = fragments.slots <= 32 ? 4 : 8;
  int shift = 0;
  while (shift < 5 && batch << shift < fragments.slots) ++shift;
  const Grid grid{blocks_for(fragments.pixels, kThreads >> shift), kThreads};
  dispatch<float, double>(fragments.dtype, [&]<class T>() {
    if (batch == 4) return body.template operator()<T, 4>(grid, shift);
    body.template operator()<T, 8>(grid, shift);
  });
}

// odds / (1 + odds). An exact float division takes its slow path for the zero of every empty slot.
template <class T>
KP_DEVICE T coverage(T odds) {
  const T bounded = odds > T(1e30) ? T(1e30) : odds;
  if constexpr (std::is_same_v<T, float>) {
    return __fdividef(bounded, 1 + bounded);
  } else {
    return bounded / (1 + bounded);
  }
}

// One lane's share of a pixel's slots.
template <class T, int kBatch>
struct Lane {
  int group, member;
  int64_t pixel, begin, end;
  T odds[kBatch];  // exp(-dist / sigma) for the batch loaded last, and 0 for its empty slots

  KP_DEVICE Lane(const Fragments& fragments, int group_shift, int64_t thread)
      : group(1 << group_shift),
        member(thread & (group - 1)),
        pixel(thread >> group_shift),
        begin(pixel * fragments.slots + member),
        end(lesser(pixel + 1, fragments.pixels) * fragments.slots) {}

  KP_DEVICE int left_from(int64_t first) const { return lesser<int64_t>(end - first, kBatch * group); }

  KP_DEVICE void load(const Fragments& fragments, int64_t first, T log2_rate) {
    const int left = left_from(first);
    const int* signs = reinterpret_cast<const int*>(fragments.faces + first) + 1;
    const T* dists = static_cast<const T*>(fragments.dists) + first;
    int sign[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) sign[b] = b * group < left ? __ldg(signs + 2 * b * group) : -1;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) odds[b] = sign[b] >= 0 ? __ldg(dists + b * group) : T(INFINITY);
#pragma unroll
    for (int b = 0; b < kBatch; ++b) odds[b] = exp2(odds[b] * log2_rate);
  }

  // What all the pixel's slots together let through. The whole wave calls this.
  KP_DEVICE T through(const Fragments& fragments, T log2_rate) {
    T product = 1;
    for (int64_t first = begin; first < end; first += kBatch * group) {
      load(fragments, first, log2_rate);
      for (int b = 0; b < kBatch; ++b) product *= 1 + odds[b];
    }
    for (int step = 1; step < group; step *= 2) product *= shuffle_xor(product, step);
    return 1 / product;
  }
};

template <class T, int kBatch>
__global__ __launch_bounds__(kThreads) void blend(Fragments fragments, int group_shift, T log2_rate,
                                                  const T* __restrict__ rgb, int64_t rgb_stride,
                                                  Pack<T, 4>* __restrict__ rgba) {
  for (int64_t thread = grid_thread(); (thread - lane_index()) >> group_shift < fragments.pixels;
       thread += grid_threads()) {
    Lane<T, kBatch> lane(fragments, group_shift, thread);
    const bool writes = lane.member == 0 && lane.pixel < fragments.pixels;
    Pack<T, 4> result;
    for (int c = 0; c < 3; ++c) result[c] = writes ? rgb[lane.pixel * rgb_stride + c] : 0;
    result[3] = 1 - lane.through(fragments, log2_rate);
    if (writes) rgba[lane.pixel] = result;
  }
}

template <class T, int kBatch>
__global__ __launch_bounds__(kThreads) void blend_backward(Fragments fragments, int group_shift, T log2_rate,
                                                           const T* __restrict__ grad_rgba,
                                                           T* __restrict__ grad_dists) {
  for (int64_t thread = grid_thread(); (thread - lane_index()) >> group_shift < fragments.pixels;
       thread += grid_threads()) {
    Lane<T, kBatch> lane(fragments, group_shift, thread);
    const T grad = lane.pixel < fragments.pixels ? grad_rgba[4 * lane.pixel + 3] : 0;
    const T scale = lane.through(fragments, log2_rate) * (log2_rate * T(1 / kLog2E)) * grad;
    for (int64_t first = lane.begin; first < lane.end; first += kBatch * lane.group) {
      if (fragments.slots > kBatch * lane.group) lane.load(fragments, first, log2_rate);
      const int left = lane.left_from(first);
      T* to = grad_dists + first;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const T gradient = scale * coverage(lane.odds[b]);
        if (b * lane.group < left) to[b * lane.group] = lane.odds[b] == 0 ? 0 : gradient;
      }
    }
  }
}

}  // namespace

void blend_gpu(const Fragments& fragments, const void* rgb, int64_t rgb_stride, void* rgba, Stream stream) {
  dispatch_layout(fragments, [&]<class T, int kBatch>(Grid grid, int shift) {
    launch(blend<T, kBatch>, grid, stream, fragments, shift, static_cast<T>(-kLog2E / fragments.sigma),
           static_cast<const T*>(rgb), rgb_stride, static_cast<Pack<T, 4>*>(rgba));
  });
}

void blend_backward_gpu(const Fragments& fragments, const void* grad_rgba, void* grad_dists, Stream stream) {
  dispatch_layout(fragments, [&]<class T, int kBatch>(Grid grid, int shift) {
    launch(blend_backward<T, kBatch>, grid, stream, fragments, shift,
           static_cast<T>(-kLog2E / fragments.sigma), static_cast<const T*>(grad_rgba),
           static_cast<T*>(grad_dists));
  });
}

}  // namespace kp::compositing
