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

// fmin and fmax. On the CPU they are selects, because the library's would keep a loop from vectorising.
template <class T>
KP_INLINE T min_number(T a, T b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return fmin(a, b);
#else
  return a != a ? b : lesser(a, b);
#endif
}

template <class T>
KP_INLINE T max_number(T a, T b) {
  return -min_number(-a, -b);
}

template <class T>
struct Ray {
  T q[2], direction[3], inverse[3], inverse_length;
  T enter[3], leave[3];  // each axis's slab
  T tmin, tmax;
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

  KP_INLINE Ray<T> trace(T x, T y) const {
    Ray<T> ray;
    ray.q[0] = (x - centre[0]) * inverse_focal[0];
    ray.q[1] = (y - centre[1]) * inverse_focal[1];
    T v[3];
    for (int a = 0; a < 3; ++a) v[a] = rotation[0][a] * ray.q[0] + rotation[1][a] * ray.q[1] + rotation[2][a];
    ray.inverse_length = 1 / std::sqrt(v[0] * v[0] + v[1] * v[1] + v[2] * v[2]);
    for (int a = 0; a < 3; ++a) {
      ray.direction[a] = v[a] * ray.inverse_length;
      ray.inverse[a] = 1 / ray.direction[a];
      const T low = (-1 - origin[a]) * ray.inverse[a], high = (1 - origin[a]) * ray.inverse[a];
      ray.enter[a] = min_number(low, high);
      ray.leave[a] = max_number(low, high);
    }
    ray.tmin = max_number(T{0}, max_number(max_number(ray.enter[0], ray.enter[1]), ray.enter[2]));
    ray.tmax = min_number(min_number(ray.leave[0], ray.leave[1]), ray.leave[2]);
    return ray;
  }
};

// A pixel's inputs to the backward pass; backward() turns them into its share of the results.
template <class T>
struct Pixel {
  T x, y, gp[3], gd[3], gt[2];

  // Calls add(index of the sum, term), and leaves the gradient of the coordinates in x and y.
  template <class Add>
  KP_INLINE void backward(const Camera<T>& camera, Add add) {
    const Ray<T> ray = camera.trace(x, y);
    through_bound(ray, ray.enter, ray.tmin, gt[0], (ray.tmin > 0) & (ray.tmin < T(INFINITY)));
    through_bound(ray, ray.leave, ray.tmax, gt[1], std::fabs(ray.tmax) < T(INFINITY));
    const T along = ray.direction[0] * gd[0] + ray.direction[1] * gd[1] + ray.direction[2] * gd[2];
    x = y = 0;
    for (int a = 0; a < 3; ++a) {
      const T gv = (gd[a] - ray.direction[a] * along) * ray.inverse_length;
      add(a, ray.q[0] * gv);
      add(3 + a, ray.q[1] * gv);
      add(6 + a, gv);
      add(9 + a, gp[a]);
      x += camera.rotation[0][a] * gv;
      y += camera.rotation[1][a] * gv;
    }
    x *= camera.inverse_focal[0];
    y *= camera.inverse_focal[1];
  }

 private:
  // The lowest axis whose slab gave t takes its gradient.
  KP_INLINE void through_bound(const Ray<T>& ray, const T (&slabs)[3], T t, T gradient, bool open) {
    for (int a = 0; a < 3; ++a) {
      const bool gave = open & (slabs[a] == t);
      const T scaled = gradient * ray.inverse[a], moment = scaled * t;
      gp[a] -= gave ? scaled : 0;
      gd[a] -= gave ? moment : 0;
      open = open & !gave;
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
