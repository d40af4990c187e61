// Camera rays through the cube [-1, 1]^3: what the kernels take, and the mathematics of one pixel.
#pragma once

#include <cmath>

#include "common/types.h"
#include "common/workspace.h"

namespace kp::rays {

struct Views {
  DType dtype;
  int64_t images, height, width;
  const void *viewpos, *viewrot, *focal, *princpt;
  const void* pixelcoords;  // null for the grid of whole numbers
  double volradius;

  KP_INLINE int64_t pixels() const { return height * width; }
};

struct Rays {
  void *raypos, *raydir, *tminmax;
};

// Any of them may be null, for zeros.
struct RayGradients {
  const void *raypos, *raydir, *tminmax;
};

struct ViewGradients {
  void *viewpos, *viewrot, *focal, *princpt;
  void* pixelcoords;  // null if not wanted
};

void trace_cpu(const Views& views, const Rays& rays);
void trace_gpu(const Views& views, const Rays& rays, Stream stream);
void trace_backward_cpu(const Views& views, const RayGradients& in, const ViewGradients& out,
                        Workspace& workspace);
void trace_backward_gpu(const Views& views, const RayGradients& in, const ViewGradients& out,
                        Workspace& workspace, Stream stream);

// The gradients of a camera follow from twelve sums over its pixels: q_i * gv_j at 3 i + j, then gp.
inline constexpr int kSums = 12;

// Below, T is float or double and V is T on a GPU, or a vector of T with a pixel in each lane on the CPU.

// fmin and fmax.
template <class V>
KP_INLINE V min_number(V a, V b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return fmin(a, b);
#else
  return a != a ? b : lesser(a, b);
#endif
}

template <class V>
KP_INLINE V max_number(V a, V b) {
  return -min_number(-a, -b);
}

template <class V>
KP_INLINE V inverse_sqrt(V value) {
  if constexpr (std::is_floating_point_v<V>) {
    return 1 / std::sqrt(value);
  } else {
    V root{};
    for (unsigned lane = 0; lane < sizeof value / sizeof value[0]; ++lane)
      root[lane] = std::sqrt(value[lane]);
    return 1 / root;
  }
}

template <class V>
struct Ray {
  V q[2], direction[3], inverse[3], inverse_length;
  V enter[3], leave[3];  // each axis's slab
  V tmin, tmax;
};

template <class T>
struct Camera {
  T origin[3], rotation[3][3], inverse_focal[2], centre[2];

  KP_INLINE Camera(const Views& views, int64_t image) {
    for (int a = 0; a < 3; ++a) {
      origin[a] = static_cast<const T*>(views.viewpos)[3 * image + a] / static_cast<T>(views.volradius);
      for (int b = 0; b < 3; ++b)
        rotation[a][b] = static_cast<const T*>(views.viewrot)[9 * image + 3 * a + b];
    }
    for (int k = 0; k < 2; ++k) {
      inverse_focal[k] = 1 / static_cast<const T*>(views.focal)[2 * image + k];
      centre[k] = static_cast<const T*>(views.princpt)[2 * image + k];
    }
  }

  template <class V>
  KP_INLINE Ray<V> trace(V x, V y) const {
    Ray<V> ray;
    ray.q[0] = (x - centre[0]) * inverse_focal[0];
    ray.q[1] = (y - centre[1]) * inverse_focal[1];
    V v[3];
    for (int a = 0; a < 3; ++a) v[a] = rotation[0][a] * ray.q[0] + rotation[1][a] * ray.q[1] + rotation[2][a];
    ray.inverse_length = inverse_sqrt(v[0] * v[0] + v[1] * v[1] + v[2] * v[2]);
    for (int a = 0; a < 3; ++a) {
      ray.direction[a] = v[a] * ray.inverse_length;
      ray.inverse[a] = 1 / ray.direction[a];
      const V low = (-1 - origin[a]) * ray.inverse[a], high = (1 - origin[a]) * ray.inverse[a];
      ray.enter[a] = min_number(low, high);
      ray.leave[a] = max_number(low, high);
    }
    const V entered = max_number(max_number(ray.enter[0], ray.enter[1]), ray.enter[2]);
    ray.tmin = entered > 0 ? entered : V{};
    ray.tmax = min_number(min_number(ray.leave[0], ray.leave[1]), ray.leave[2]);
    return ray;
  }
};

// A pixel's inputs to the backward pass.
template <class V>
struct Pixel {
  V x, y, gp[3], gd[3], gt[2];

  // Adds the pixel's terms to the sums, and leaves the gradient of its coordinates in x and y.
  template <class T>
  KP_INLINE void backward(const Camera<T>& camera, V (&sums)[kSums]) {
    const Ray<V> ray = camera.trace(x, y);
    const V none = V{} + T(NAN);
    through_bound(ray, ray.enter, ray.tmin > 0 ? ray.tmin : none, gt[0], none);
    through_bound(ray, ray.leave, ray.tmax, gt[1], none);
    const V along = ray.direction[0] * gd[0] + ray.direction[1] * gd[1] + ray.direction[2] * gd[2];
    x = y = V{};
    for (int a = 0; a < 3; ++a) {
      const V gv = (gd[a] - ray.direction[a] * along) * ray.inverse_length;
      sums[a] += ray.q[0] * gv;
      sums[3 + a] += ray.q[1] * gv;
      sums[6 + a] += gv;
      sums[9 + a] += gp[a];
      x += camera.rotation[0][a] * gv;
      y += camera.rotation[1][a] * gv;
    }
    x *= camera.inverse_focal[0];
    y *= camera.inverse_focal[1];
  }

 private:
  // The lowest axis whose slab gave t takes its gradient. Once taken, t becomes NaN and so matches no other.
  // The difference is never zero for an infinite t, which has no gradient.
  KP_INLINE void through_bound(const Ray<V>& ray, const V (&slabs)[3], V t, V gradient, V none) {
    for (int a = 0; a < 3; ++a) {
      const auto gave = slabs[a] - t == 0;
      const V scaled = gradient * ray.inverse[a];
      gp[a] -= gave ? scaled : V{};
      gd[a] -= gave ? scaled * t : V{};
      t = gave ? none : t;
    }
  }
};

template <class T>
KP_INLINE void store_camera_gradients(const Views& views, int64_t image, const double (&sums)[kSums],
                                      const ViewGradients& out) {
  const Camera<T> camera(views, image);
  for (int a = 0; a < 3; ++a) static_cast<T*>(out.viewpos)[3 * image + a] = sums[9 + a] / views.volradius;
  for (int i = 0; i < 9; ++i) static_cast<T*>(out.viewrot)[9 * image + i] = sums[i];
  for (int k = 0; k < 2; ++k) {
    double gq = 0, gq_times_q = 0;
    for (int a = 0; a < 3; ++a) {
      gq += camera.rotation[k][a] * sums[6 + a];
      gq_times_q += camera.rotation[k][a] * sums[3 * k + a];
    }
    static_cast<T*>(out.princpt)[2 * image + k] = -gq * camera.inverse_focal[k];
    static_cast<T*>(out.focal)[2 * image + k] = -gq_times_q * camera.inverse_focal[k];
  }
}

}  // namespace kp::rays
