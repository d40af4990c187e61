// How a pixel takes in its hits, nearest first, and what it finally writes. One source for CPU and GPU.
#pragma once

#include "pulsar/geometry.h"

namespace kp::pulsar {

// A running softmax: weights are kept relative to 2^shift, the largest exponent of positive weight so far.
template <class V>
struct Blend {
  Ray<V> ray;
  V shift, total;
  Int<V> hits, stop;
  Mask<V> open;  // still taking hits
};

template <class V, class T>
KP_INLINE Blend<V> start_blend(const View<T>& view, V column, V row, Mask<V> inside) {
  return {ray_through(view, column, row),
          spread<V>(view.background_exponent),
          spread<V>(T(1)),
          Int<V>{},
          Int<V>{},
          inside};
}

// Calls on_hit(mask, hit) if any pixel took the sphere in.
template <class V, class T, class OnHit>
KP_INLINE void blend_sphere(const View<T>& view, const Sphere<T>& sphere, const T* colour, int channels,
                            int max_hits, Blend<V>& blend, V* mixture, const OnHit& on_hit) {
  const Approach<V> a = approach(view, sphere, blend.ray);
  Mask<V> taken = a.hits & blend.open;
  if (!any(taken)) return;
  const Mask<V> negligible =
      taken & (two_to(sphere.best_exponent - blend.shift) < blend.total * view.stop_ratio);
  taken ^= negligible;

  const Hit<V> hit = hit_of(view, sphere, a);
  const V cover = sphere.opacity * hit.closeness, lead = hit.exponent - blend.shift;
  const Mask<V> leads = taken & (lead > 0) & (cover > 0);
  const V fade = two_to(lead > 0 ? -lead : lead), one = spread<V>(T(1));
  const V kept = leads ? fade : one, weight = cover * (leads ? one : fade);
  blend.shift = leads ? hit.exponent : blend.shift;
  blend.total = taken ? mul_add(blend.total, kept, weight) : blend.total;
  KP_UNROLL
  for (int c = 0; c < channels; ++c)
    mixture[c] = taken ? mul_add(mixture[c], kept, weight * colour[c]) : mixture[c];
  blend.hits = taken ? blend.hits + 1 : blend.hits;
  blend.stop = taken ? Int<V>{} + (sphere.rank + 1) : blend.stop;
  blend.open = (blend.open ^ negligible) & (blend.hits < max_hits);
  on_hit(taken, hit);
}

// Writes all of a pixel but its colour and its info, and returns the factor that normalises its mixture.
template <class T>
KP_INLINE T finish_blend(const Rendering<T>& out, int64_t pixel, T shift, T total, int hits, int stop) {
  if (out.count_hits) out.image[pixel] = hits;
  reinterpret_cast<Pack<T, 2>*>(out.sums)[pixel] = {shift, 1 / total};
  out.stops[pixel] = stop;
  return 1 / total;
}

// Fills one pixel's forward info: three numbers, then the nearest hits as (index, depth).
template <class T>
class Tracker {
 public:
  KP_INLINE void start(const View<T>& view, float* info, int tracked) {
    peak_ = view.background_exponent;
    last_near_ = -1;
    cutoff_ = INFINITY;
    for (int slot = 0; slot < tracked; ++slot) set(info, slot, -1, -1);
  }

  // `earlier` counts the pixel's hits before this one.
  KP_INLINE void add(float* info, int tracked, int earlier, const Sphere<T>& sphere, float depth,
                     T exponent) {
    peak_ = greater(peak_, exponent);
    last_near_ = sphere.near();
    if (depth > cutoff_) return;
    int slot = lesser(earlier, tracked);
    for (; slot > 0; --slot) {
      const int32_t other_index = bit_cast<int32_t>(info[1 + 2 * slot]);
      const float other_depth = info[2 + 2 * slot];
      if (other_depth < depth || (other_depth == depth && other_index < sphere.index)) break;
      if (slot < tracked) set(info, slot, other_index, other_depth);
    }
    if (slot < tracked) set(info, slot, sphere.index, depth);
    if (earlier + 1 >= tracked) cutoff_ = info[2 + 2 * tracked];
  }

  KP_INLINE void finish(float* info, T shift, T total) const {
    info[0] = peak_ * T(kLn2);
    info[1] = total * two_to(shift - peak_);
    info[2] = last_near_;
  }

 private:
  KP_INLINE static void set(float* info, int slot, int32_t index, float depth) {
    info[3 + 2 * slot] = bit_cast<float>(index);
    info[4 + 2 * slot] = depth;
  }

  T peak_, last_near_;
  float cutoff_;  // the farthest tracked depth, once every slot is taken
};

template <class T>
KP_INLINE float* info_of(const Rendering<T>& out, int64_t pixel) {
  return out.info + pixel * (3 + 2 * out.tracked);
}

}  // namespace kp::pulsar
