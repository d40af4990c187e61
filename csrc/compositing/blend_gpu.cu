// A group of lanes takes a pixel and reads its slots side by side. The distance of an empty slot is never
// read.
#include "common/gpu.cuh"
#include "compositing/blend.h"

namespace kp::compositing {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // slots that a lane has in flight

int group_shift_for(int64_t slots) {
  int shift = 0;
  while (shift < 5 && (shift < 2 ? 2 : kBatch) << shift < slots) ++shift;
  return shift;
}

// exp(-dist / sigma) for the lane's slots from `first` on, and 0 for the empty ones.
template <class T>
KP_DEVICE void load_odds(const Fragments& fragments, int64_t first, int64_t end, int group, T rate,
                         T (&odds)[kBatch]) {
  const int left = lesser<int64_t>(end - first, kBatch * group);
  const int* signs = reinterpret_cast<const int*>(fragments.faces + first) + 1;
  const T* dists = static_cast<const T*>(fragments.dists) + first;
  int sign[kBatch];
#pragma unroll
  for (int b = 0; b < kBatch; ++b) sign[b] = b * group < left ? __ldg(signs + 2 * b * group) : -1;
#pragma unroll
  for (int b = 0; b < kBatch; ++b) odds[b] = sign[b] >= 0 ? __ldg(dists + b * group) : T(INFINITY);
#pragma unroll
  for (int b = 0; b < kBatch; ++b) odds[b] = exp(odds[b] * rate);
}

// Calls body(pixel, lane in the group, what gets through, odds of the lane's last batch).
template <class T, class Body>
KP_DEVICE void for_each_pixel(const Fragments& fragments, int group_shift, T rate, Body body) {
  const int group = 1 << group_shift, member = threadIdx.x & (group - 1);
  for (int64_t thread = grid_thread(); (thread - lane_index()) >> group_shift < fragments.pixels;
       thread += grid_threads()) {
    const int64_t pixel = thread >> group_shift, end = lesser(pixel + 1, fragments.pixels) * fragments.slots;
    T odds[kBatch], product = 1;
    for (int64_t first = pixel * fragments.slots + member; first < end; first += kBatch * group) {
      load_odds(fragments, first, end, group, rate, odds);
      for (int b = 0; b < kBatch; ++b) product *= 1 + odds[b];
    }
    for (int step = 1; step < group; step *= 2) product *= shuffle_xor(product, step);
    if (pixel < fragments.pixels) body(pixel, member, 1 / product, odds);
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void blend(Fragments fragments, int group_shift, T rate,
                                                  const T* __restrict__ rgb, int64_t rgb_stride,
                                                  Pack<T, 4>* __restrict__ rgba) {
  for_each_pixel(fragments, group_shift, rate, [&](int64_t pixel, int member, T through, T(&)[kBatch]) {
    const T* colour = rgb + pixel * rgb_stride;
    if (member == 0) rgba[pixel] = {colour[0], colour[1], colour[2], 1 - through};
  });
}

template <class T>
__global__ __launch_bounds__(kThreads) void blend_backward(Fragments fragments, int group_shift, T rate,
                                                           const T* __restrict__ grad_rgba,
                                                           T* __restrict__ grad_dists) {
  const int group = 1 << group_shift;
  for_each_pixel(fragments, group_shift, rate, [&](int64_t pixel, int member, T through, T(&odds)[kBatch]) {
    const T scale = grad_rgba[4 * pixel + 3] * through * rate;
    const int64_t end = (pixel + 1) * fragments.slots;
    for (int64_t first = end - fragments.slots + member; first < end; first += kBatch * group) {
      if (fragments.slots > kBatch * group) load_odds(fragments, first, end, group, rate, odds);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const T covered = odds[b] > T(1e30) ? 1 : odds[b] / (1 + odds[b]);
        if (first + b * group < end) grad_dists[first + b * group] = odds[b] == 0 ? 0 : scale * covered;
      }
    }
  });
}

}  // namespace

void blend_gpu(const Fragments& fragments, const void* rgb, int64_t rgb_stride, void* rgba, Stream stream) {
  const int shift = group_shift_for(fragments.slots);
  dispatch<float, double>(fragments.dtype, [&]<class T>() {
    launch(blend<T>, {blocks_for(fragments.pixels, kThreads >> shift), kThreads}, stream, fragments, shift,
           static_cast<T>(-1 / fragments.sigma), static_cast<const T*>(rgb), rgb_stride,
           static_cast<Pack<T, 4>*>(rgba));
  });
}

void blend_backward_gpu(const Fragments& fragments, const void* grad_rgba, void* grad_dists, Stream stream) {
  const int shift = group_shift_for(fragments.slots);
  dispatch<float, double>(fragments.dtype, [&]<class T>() {
    launch(blend_backward<T>, {blocks_for(fragments.pixels, kThreads >> shift), kThreads}, stream, fragments,
           shift, static_cast<T>(-1 / fragments.sigma), static_cast<const T*>(grad_rgba),
           static_cast<T*>(grad_dists));
  });
}

}  // namespace kp::compositing
