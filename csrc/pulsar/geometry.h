// Where a sphere falls on the image, and what one pixel's ray sees of it. One source for CPU and GPU.
//
// Both projections reduce to the distance (the chord) between a sphere's `centre` and a pixel's ray. In
// perspective these are unit vectors; orthographic, they are points of the sensor, in pixels. A unit vector
// is stored with 1 taken from z, so that a long lens keeps its precision.
#pragma once

#include "pulsar/arithmetic.h"
#include "pulsar/pulsar.h"

namespace kp::pulsar {

template <class T>
struct alignas(16) Sphere {
  T centre[3];
  T reach_squared;  // of the chord at the rim
  T inverse_reach;
  T depth;  // of the centre
  T radius, opacity;
  T slope;          // the view's, times the opacity
  T best_exponent;  // at the nearest point, were the sphere opaque
  int32_t index;    // -1 if it is not visible
  int32_t rank;

  KP_INLINE T near() const { return depth - radius; }
};

template <class T>
KP_INLINE Sphere<T> project(const Scene<T>& scene, int64_t image, int32_t index, int32_t rank) {
  const View<T>& view = scene.views[image];
  const int64_t slot = image * scene.spheres + index;
  T offset[3], c[3];
  for (int i = 0; i < 3; ++i) offset[i] = scene.positions[3 * slot + i] - view.frame.eye[i];
  for (int i = 0; i < 3; ++i) {
    const T* axis = view.frame.axes[i];
    c[i] = mul_add(offset[0], axis[0], mul_add(offset[1], axis[1], product(offset[2], axis[2])));
  }
  const T sideways = mul_add(c[0], c[0], product(c[1], c[1])),
          distance = std::sqrt(mul_add(c[2], c[2], sideways));
  const T scale = view.orthographic() ? view.frame.lens : reciprocal(distance);

  Sphere<T> sphere;
  sphere.centre[0] = product(c[0], scale);
  sphere.centre[1] = product(c[1], scale);
  sphere.centre[2] = view.orthographic() ? 0 : product(-sideways * scale, reciprocal(distance + c[2]));
  sphere.depth = view.orthographic() ? c[2] : distance;
  sphere.radius = scene.radii[slot];
  sphere.opacity = scene.opacities ? scene.opacities[slot] : 1;
  const T reach = sphere.radius * scale;
  sphere.reach_squared = reach * reach;
  sphere.inverse_reach = reciprocal(reach);
  sphere.slope = view.slope * sphere.opacity;
  sphere.best_exponent = product(view.max_depth - sphere.near(), view.slope);
  const bool in_range = view.min_depth <= sphere.near() && sphere.near() <= view.max_depth;
  sphere.index = in_range && c[2] >= T(1e-6) * distance ? index : -1;
  sphere.rank = rank;
  return sphere;
}

// Writes a sphere's depth key, and returns whether its radius and opacity are valid.
template <class T>
KP_INLINE bool write_key(const Scene<T>& scene, int64_t image, int32_t index, Key<T>* keys) {
  const Sphere<T> sphere = project(scene, image, index, 0);
  // Positive floats order as their bits do, and torch sorts integers faster.
  keys[image * scene.spheres + index] = bit_cast<Key<T>>(sphere.index < 0 ? T(INFINITY) : sphere.near());
  return sphere.radius > T(1e-6) && sphere.opacity >= 0 && sphere.opacity <= 1;
}

// The pixels with x0 <= x < x1 and y0 <= y < y1.
struct alignas(16) Box {
  int x0, y0, x1, y1;

  KP_INLINE bool empty() const { return x0 >= x1 || y0 >= y1; }
  KP_INLINE int64_t area() const { return empty() ? 0 : int64_t{x1 - x0} * (y1 - y0); }
  KP_INLINE Box operator&(const Box& other) const {
    return {greater(x0, other.x0), greater(y0, other.y0), lesser(x1, other.x1), lesser(y1, other.y1)};
  }

  // The tiles that these pixels lie in, and the pixels of one tile. Coordinates are not negative.
  KP_INLINE Box tiles(unsigned width, unsigned height) const {
    return {int(x0 / width), int(y0 / height), int((x1 + width - 1) / width),
            int((y1 + height - 1) / height)};
  }
  KP_INLINE static Box of_tile(int column, int row, int width, int height) {
    return {column * width, row * height, (column + 1) * width, (row + 1) * height};
  }
};

// In perspective, the chord (in pixels) within which a pixel counts as a sphere's central one.
inline constexpr double kCentralChord = 0.75;

// Holds every pixel that the sphere hits, with room for rounding. All zeros if there is none.
template <class T>
KP_INLINE Box bounds(const Scene<T>& scene, const View<T>& view, const Sphere<T>& sphere) {
  int begin[2], end[2];
  for (int axis = 0; axis < 2; ++axis) {
    const T along = sphere.centre[axis], reach = root(sphere.reach_squared);
    const T slack = T(4e-6) * (std::abs(sphere.centre[0]) + std::abs(sphere.centre[1]) + reach);
    T low = -INFINITY, high = INFINITY;
    if (view.orthographic()) {
      low = along - greater(reach, T(1)) - slack;
      high = along + reach + slack;
    } else {
      // The hits form a cone. These are the slopes of the two planes through the other axis that touch it.
      const T chord = greater(reach, T(kCentralChord) * view.pixel) * T(1.001) + slack,
              z = 1 + sphere.centre[2];
      const T sine = chord < T(1.4) ? chord * root(1 - chord * chord / 4) : 2;
      const T cosine = root(positive_part(along * along + z * z - sine * sine));
      const T low_run = z * cosine + along * sine, high_run = z * cosine - along * sine;
      if (cosine > 0 && low_run > 0)
        low = view.frame.lens * (along * cosine - z * sine) * reciprocal(low_run);
      if (cosine > 0 && high_run > 0)
        high = view.frame.lens * (along * cosine + z * sine) * reciprocal(high_run);
    }
    const T origin = axis ? view.origin_y : view.origin_x, size = axis ? scene.height : scene.width;
    const T margin = T(0.01);
    begin[axis] = int(lesser(positive_part(low - origin + (1 - margin)), size));
    end[axis] = int(lesser(positive_part(high - origin + (1 + margin)), size));
  }
  const Box box{begin[0], begin[1], end[0], end[1]};
  return sphere.index < 0 || box.empty() ? Box{} : box;
}

template <class V>
struct Ray {
  V direction[3];
  V inverse_length;  // before it was normalised; 0 orthographic
};

template <class V, class T>
KP_INLINE Ray<V> ray_through(const View<T>& view, V column, V row) {
  const V x = column + view.origin_x, y = row + view.origin_y;
  if (view.orthographic()) return {{x, y, V{}}, V{}};
  const T lens = view.frame.lens;
  const V sideways = mul_add(x, x, product(y, y)), length = root(mul_add(lens, lens, sideways));
  const V shared = reciprocal(length * (length + lens)), inverse_length = shared * (length + lens);
  return {{product(x, inverse_length), product(y, inverse_length), product(-sideways, shared)},
          inverse_length};
}

template <class V>
struct Approach {
  V gap[3];  // from the ray to the centre
  V chord_squared;
  Mask<V> central, hits;
};

template <class V, class T>
KP_INLINE Approach<V> approach(const View<T>& view, const Sphere<T>& sphere, const Ray<V>& ray) {
  Approach<V> a;
  for (int i = 0; i < 3; ++i) a.gap[i] = sphere.centre[i] - ray.direction[i];
  a.chord_squared = mul_add(a.gap[0], a.gap[0], mul_add(a.gap[1], a.gap[1], product(a.gap[2], a.gap[2])));
  if (view.orthographic()) {
    const T low = -1e-6, high = 1 + 1e-6;
    a.central = (a.gap[0] > low) & (a.gap[0] < high) & (a.gap[1] > low) & (a.gap[1] < high);
  } else {
    a.central = a.chord_squared < T(kCentralChord * kCentralChord) * view.pixel * view.pixel;
  }
  a.hits = (a.chord_squared <= sphere.reach_squared) | a.central;
  return a;
}

template <class V>
struct Hit {
  V chord;
  V closeness;
  Mask<V> forced;  // to a closeness of 1, which keeps a sphere smaller than a pixel visible
  V bulge;         // how far the surface stands before the ray's closest point to the centre, in radii
  V depth;
  V exponent;
};

template <class V, class T>
KP_INLINE Hit<V> hit_of(const View<T>& view, const Sphere<T>& sphere, const Approach<V>& a) {
  Hit<V> hit;
  hit.chord = root(a.chord_squared);
  const V offset = product(hit.chord, sphere.inverse_reach);  // in radii
  hit.forced = sphere.reach_squared < view.pixel * view.pixel ? a.central : Mask<V>{};
  hit.closeness = hit.forced ? spread<V>(T(1)) : positive_part(1 - offset);
  // With t the centre's distance, the ray passes it at t chord sqrt(1 - chord^2 / 4), after t (1 - chord^2 /
  // 2).
  const V narrowing = mul_add(-view.bend, a.chord_squared, T(1));
  hit.bulge = root(positive_part(mul_add(-offset * offset, narrowing, T(1))));
  const V closest = mul_add(-2 * view.bend * sphere.depth, a.chord_squared, sphere.depth);
  hit.depth = mul_add(-sphere.radius, hit.bulge, closest);
  hit.exponent = product(view.max_depth - hit.depth, sphere.slope);
  return hit;
}

}  // namespace kp::pulsar
