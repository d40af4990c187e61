// The derivatives of geometry.h and blending.h. One source for CPU and GPU.
#pragma once

#include "pulsar/geometry.h"

namespace kp::pulsar {

// What a sphere's gradient needs to know of a pixel, beside the incoming gradient.
template <class V>
struct alignas(greater<size_t>(sizeof(V), 16)) PixelSummary {
  V shift, inverse_total;
  V response;  // the incoming gradient times the pixel's colour
  Int<V> stop;
};

template <class T>
KP_INLINE PixelSummary<T> summarise(const Scene<T>& scene, const Backward<T>& grads, int64_t pixel) {
  const int32_t stop = grads.stops[pixel];
  if (stop == 0) return {};
  T response = 0;
  for (int64_t i = pixel * scene.channels; i < (pixel + 1) * scene.channels; ++i) {
    response = mul_add(grads.grad_image[i], grads.image[i], response);
  }
  return {grads.sums[2 * pixel], grads.sums[2 * pixel + 1], response, stop};
}

// Backward keeps the largest stop in each square of this side, to skip where a sphere was never reached.
inline constexpr int kCell = 32;

struct Cells {
  int32_t* stops;
  int columns, rows;

  template <class T>
  Cells(const Scene<T>& scene, Workspace& workspace)
      : columns(ceil_div(scene.width, kCell)), rows(ceil_div(scene.height, kCell)) {
    stops = workspace.take<int32_t>(scene.batch * rows * columns);
  }

  KP_INLINE int32_t& stop(int64_t image, int column, int row) const {
    return stops[(image * rows + row) * columns + column];
  }

  // Calls visit(part) for the parts of the box where a sphere of this rank may have been blended.
  template <class Visit>
  KP_INLINE void for_each_reached(int64_t image, const Box& box, int32_t rank, const Visit& visit) const {
    const Box cells = box.tiles(kCell, kCell);
    for (int row = cells.y0; row < cells.y1; ++row) {
      for (int column = cells.x0; column < cells.x1; ++column) {
        if (rank < stop(image, column, row)) visit(box & Box::of_tile(column, row, kCell, kCell));
      }
    }
  }
};

// The gradient of a Sphere's fields, and of the lens by way of the rays.
template <class V>
struct SphereGradient {
  V centre[3] = {}, inverse_reach = {}, depth = {}, radius = {}, opacity = {}, lens = {};
};

// Adds a pixel's part for `channels` channels. The sum is linear, so they may be split between calls,
// provided that only one of them has the pixel's response.
template <class V, class T>
KP_INLINE void add_pixel(const View<T>& view, const Sphere<T>& sphere, const T* colour, int channels,
                         V column, V row, const PixelSummary<V>& pixel, const V* incoming,
                         SphereGradient<V>& sum, V* colour_sum) {
  const Mask<V> reached = sphere.rank < pixel.stop;
  if (!any(reached)) return;
  const Ray<V> ray = ray_through(view, column, row);
  const Approach<V> a = approach(view, sphere, ray);
  if (!any(reached & a.hits)) return;
  const Hit<V> hit = hit_of(view, sphere, a);
  const Mask<V> counts = reached & a.hits & (hit.closeness > 0);

  const V share = two_to(hit.exponent - pixel.shift) * pixel.inverse_total;
  const V weight = share * sphere.opacity * hit.closeness;
  V response = {};
  KP_UNROLL
  for (int c = 0; c < channels; ++c) {
    response = mul_add(incoming[c], colour[c], response);
    colour_sum[c] += counts ? incoming[c] * weight : V{};
  }
  // From here on, by_x is the gradient of x. They are all zero where the hit does not count.
  const V by_cover = counts ? (response - pixel.response) * share : V{};
  sum.opacity += by_cover * hit.closeness * (1 + hit.exponent * T(kLn2));
  const V by_closeness = hit.forced ? V{} : by_cover * sphere.opacity;
  const V by_depth = by_cover * hit.closeness * (-sphere.opacity * sphere.slope * T(kLn2));
  const V cosine = 1 - 2 * view.bend * a.chord_squared;
  sum.depth += by_depth * cosine;
  sum.radius -= by_depth * hit.bulge;

  // Twice the gradient of bulge^2, and twice that of chord^2.
  const V by_bulge = hit.bulge > 0 ? -sphere.radius * by_depth * reciprocal(hit.bulge) : V{};
  const V by_chord = -4 * view.bend * sphere.depth * by_depth -
                     by_bulge * (sphere.inverse_reach * sphere.inverse_reach) * cosine -
                     (hit.chord > 0 ? by_closeness * sphere.inverse_reach * reciprocal(hit.chord) : V{});
  sum.inverse_reach -= by_bulge * sphere.inverse_reach * a.chord_squared * (1 - view.bend * a.chord_squared) +
                       by_closeness * hit.chord;
  for (int i = 0; i < 3; ++i) sum.centre[i] += by_chord * a.gap[i];

  // A longer lens turns the ray towards the axis.
  const V x = ray.direction[0], y = ray.direction[1];
  const V turn = a.gap[2] * (x * x + y * y) - (1 + ray.direction[2]) * (a.gap[0] * x + a.gap[1] * y);
  sum.lens -= by_chord * turn * ray.inverse_length;
}

// The gradient of what the user passed.
enum InputField { kPosition = 0, kRadius = 3, kOpacity, kLens, kInputFields };

// The chain rule through project(). It is linear in `sum`.
template <class V, class T>
KP_INLINE void to_inputs(const View<T>& view, const Sphere<T>& sphere, const SphereGradient<V>& sum,
                         V (&inputs)[kInputFields]) {
  const V by_log_reach = -sum.inverse_reach * sphere.inverse_reach;
  const T centre[3] = {sphere.centre[0], sphere.centre[1], sphere.centre[2] + 4 * view.bend};
  const V outward = sum.centre[0] * centre[0] + sum.centre[1] * centre[1] + sum.centre[2] * centre[2];
  const V by_log_scale = outward + by_log_reach;
  V by_c[3];
  if (view.orthographic()) {
    by_c[0] = sum.centre[0] * view.frame.lens;
    by_c[1] = sum.centre[1] * view.frame.lens;
    by_c[2] = sum.depth;
    inputs[kLens] = by_log_scale * reciprocal(view.frame.lens);
  } else {
    const T scale = reciprocal(sphere.depth);
    for (int i = 0; i < 3; ++i)
      by_c[i] = sum.centre[i] * scale + (sum.depth - by_log_scale * scale) * centre[i];
    inputs[kLens] = sum.lens;
  }
  const auto& axes = view.frame.axes;
  for (int i = 0; i < 3; ++i)
    inputs[kPosition + i] = by_c[0] * axes[0][i] + by_c[1] * axes[1][i] + by_c[2] * axes[2][i];
  inputs[kRadius] = sum.radius + by_log_reach * reciprocal(sphere.radius);
  inputs[kOpacity] = sum.opacity;
}

template <class T>
KP_INLINE void write_inputs(const Backward<T>& grads, int64_t slot, const T (&inputs)[kInputFields]) {
  for (int i = 0; i < 3; ++i) grads.positions[3 * slot + i] = inputs[kPosition + i];
  grads.radii[slot] = inputs[kRadius];
  if (grads.opacities) grads.opacities[slot] = inputs[kOpacity];
}

}  // namespace kp::pulsar
