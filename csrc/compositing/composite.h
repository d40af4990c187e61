// Weighted sums of point features along each pixel's slots.
//
// Features come as (C, P), where one point's channels lie far apart. Kernels first copy them into a table
// with a row for each point, padded to a whole number of four-channel packs, so that a slot costs one cache
// line rather than C. Their gradients are summed in such a table too.
#pragma once

#include "common/types.h"
#include "common/workspace.h"

namespace kp::compositing {

inline constexpr int kPack = 4;

enum class Weighting { Plain, Normalised, Over };

// An (N, depth, H, W) tensor with any strides: rasterisers keep a pixel's slots together and permute.
struct Planes {
  const void* data;
  int64_t image_stride, depth_stride, row_stride, column_stride;

  template <class T>
  KP_INLINE const T* at(int64_t image, int64_t row, int64_t column) const {
    return static_cast<const T*>(data) + image * image_stride + row * row_stride + column * column_stride;
  }
};

struct Scene {
  Weighting weighting;
  DType dtype, index_dtype;
  int64_t images, slots, height, width, channels, points;
  Planes indices, alphas;
  const void* features;
  int64_t channel_stride, point_stride;

  KP_INLINE int64_t area() const { return height * width; }
  KP_INLINE int64_t packs() const { return ceil_div(channels, kPack); }
  KP_INLINE int64_t table_packs() const { return points * packs(); }

  template <class T>
  KP_INLINE Pack<T, kPack> feature_pack(int64_t point, int64_t pack) const {
    Pack<T, kPack> values;
    for (int j = 0; j < kPack; ++j) {
      const int64_t channel = pack * kPack + j;
      values[j] = channel < channels
                      ? static_cast<const T*>(features)[channel * channel_stride + point * point_stride]
                      : 0;
    }
    return values;
  }

  // Adds up a pack over the copies of the gradient's table, into a contiguous (C, P) tensor.
  template <class T>
  KP_INLINE void store_gradient_pack(const Pack<T, kPack>* tables, int64_t copies, int64_t point,
                                     int64_t pack, T* gradient) const {
    T sums[kPack] = {};
    for (int64_t copy = 0; copy < copies; ++copy) {
      const Pack<T, kPack> values = tables[copy * table_packs() + point * packs() + pack];
      for (int j = 0; j < kPack; ++j) sums[j] += values[j];
    }
    for (int j = 0; j < kPack; ++j) {
      if (pack * kPack + j < channels) gradient[(pack * kPack + j) * points + point] = sums[j];
    }
  }
};

// Contiguous, and null when not wanted.
struct Gradients {
  void *alphas, *features;
};

// A pixel's state while its valid slots are visited from front to back.
template <class T>
struct Front {
  T transmittance = 1, total = 0;

  // The slot's weight before normalisation.
  KP_INLINE T step(Weighting weighting, T alpha) {
    const T weight = alpha * transmittance;
    if (weighting == Weighting::Over) transmittance *= 1 - alpha;
    total += alpha;
    return weight;
  }
};

inline constexpr double kLeastTotal = 1e-4;

template <class T>
KP_INLINE T normaliser(Weighting weighting, T total) {
  return weighting == Weighting::Normalised ? 1 / greater(total, T(kLeastTotal)) : 1;
}

// The gradient of the alphas takes two sweeps and divides by no alpha. With s = g . f, the sweep from back to
// front leaves s - behind in each slot; the one from front to back passes that through finish().
template <class T>
struct Back {
  T behind = 0, total = 0, weighted = 0;

  KP_INLINE T step(Weighting weighting, T alpha, T s) {
    const T ahead = s - behind;
    if (weighting == Weighting::Over) behind = alpha * s + (1 - alpha) * behind;
    total += alpha;
    weighted += alpha * s;
    return ahead;
  }

  // `scale` is the normaliser. While the total is under its floor, the normaliser is a constant.
  KP_INLINE T finish(Weighting weighting, T ahead, T transmittance, T scale) const {
    const bool divides = weighting == Weighting::Normalised && total >= T(kLeastTotal);
    return (divides ? ahead - weighted * scale : ahead) * transmittance * scale;
  }
};

template <class Body>
void dispatch_scene(const Scene& scene, const Body& body) {
  dispatch<float, double>(scene.dtype, [&]<class T>() {
    if (scene.index_dtype == DType::Int32) return body.template operator()<T, int32_t>();
    body.template operator()<T, int64_t>();
  });
}

void composite_cpu(const Scene& scene, void* image, Workspace& workspace);
void composite_gpu(const Scene& scene, void* image, Workspace& workspace, Stream stream);
void composite_backward_cpu(const Scene& scene, const Planes& grad, const Gradients& out,
                            Workspace& workspace);
void composite_backward_gpu(const Scene& scene, const Planes& grad, const Gradients& out,
                            Workspace& workspace, Stream stream);

}  // namespace kp::compositing
