// Soft silhouettes. With x = dist / sigma, a valid slot lets 1 / (1 + exp(-x)) through. Kernels multiply the
// denominators and divide once; a product that overflows rightly gives 0.
#pragma once

#include "common/types.h"

namespace kp::compositing {

struct Fragments {
  DType dtype;
  int64_t pixels, slots;
  const int64_t* faces;
  const void* dists;
  double sigma;
};

// `rgb` has three adjacent values for each pixel, `rgb_stride` apart; `rgba` is contiguous.
void blend_cpu(const Fragments& fragments, const void* rgb, int64_t rgb_stride, void* rgba);
void blend_gpu(const Fragments& fragments, const void* rgb, int64_t rgb_stride, void* rgba, Stream stream);
void blend_backward_cpu(const Fragments& fragments, const void* grad_rgba, void* grad_dists);
void blend_backward_gpu(const Fragments& fragments, const void* grad_rgba, void* grad_dists, Stream stream);

}  // namespace kp::compositing
