// Threads share pieces of a fixed length, so that sums do not depend on their number. A piece is worked
// through in spans that stay in the first-level cache.
#include <algorithm>

#include "common/cpu.h"
#include "rays/rays.h"

namespace kp::rays {
namespace {

constexpr int kSpan = 128;
constexpr int64_t kPiece = 16 * kSpan;

// A span's values with each channel apart, so that a vector holds one channel of several pixels.
template <class T, int kChannels>
struct Planes {
  static constexpr int kSlack = 32 / sizeof(T);
  T values[kChannels][kSpan + kSlack];

  // A null `all` stands for zeros. Zeros also follow the last pixel, to fill its vector.
  KP_INLINE void read(const void* all, int64_t first, int count) {
    if (!all) return void(__builtin_memset(values, 0, sizeof values));
    const T* __restrict from = static_cast<const T*>(all) + kChannels * first;
    for (int64_t i = 0; i < count; ++i) {
      for (int c = 0; c < kChannels; ++c) values[c][i] = from[kChannels * i + c];
    }
    for (int c = 0; c < kChannels; ++c) store_vec(values[c] + count, Vec<T, kSlack>{});
  }

  KP_INLINE void write(void* all, int64_t first, int count) const {
    T* __restrict to = static_cast<T*>(all) + kChannels * first;
    for (int64_t i = 0; i < count; ++i) {
      for (int c = 0; c < kChannels; ++c) to[kChannels * i + c] = values[c][i];
    }
  }
};

template <class T>
KP_INLINE void read_coords(const Views& views, int64_t image, int64_t start, int count,
                           Planes<T, 2>& coords) {
  if (views.pixelcoords) {
    coords.read(views.pixelcoords, image * views.pixels() + start, count);
  } else {
    for (int done = 0, x = start % views.width, y = start / views.width; done < count; x = 0, ++y) {
      const int run = lesser<int64_t>(count - done, views.width - x);
      for (int i = 0; i < run; ++i) coords.values[0][done + i] = x + i, coords.values[1][done + i] = y;
      done += run;
    }
  }
  // Repeating a real pixel keeps the spare lanes finite whenever the real ones are.
  for (T* plane : coords.values) store_vec(plane + count, Vec<T, Planes<T, 2>::kSlack>{} + plane[0]);
}

// Calls body<bytes in a vector>(piece, image, its first pixel, the end of its pixels).
template <class Body>
void for_each_piece(const Views& views, const Body& body) {
  if (views.pixels() == 0) return;
  const int64_t pieces = ceil_div(views.pixels(), kPiece);
  parallel_for(views.images * pieces, 2 * kPiece / lesser(views.pixels(), kPiece),
               [&](int64_t begin, int64_t end) {
                 vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
                   for (int64_t piece = begin; piece < end; ++piece) {
                     const int64_t start = piece % pieces * kPiece;
                     body.template operator()<kBytes>(piece, piece / pieces, start,
                                                      lesser(start + kPiece, views.pixels()));
                   }
                 });
               });
}

template <class T, int kLanes>
KP_INLINE void trace_piece(const Views& views, const Rays& rays, int64_t image, int64_t start, int64_t end) {
  const Camera<T> camera(views, image);
  Planes<T, 2> coords, bounds;
  Planes<T, 3> origins, directions;
  for (int a = 0; a < 3; ++a)
    std::fill_n(origins.values[a], lesser<int64_t>(kSpan, end - start), camera.origin[a]);
  for (; start < end; start += kSpan) {
    const int count = lesser<int64_t>(kSpan, end - start);
    read_coords(views, image, start, count, coords);
    for (int i = 0; i < count; i += kLanes) {
      const auto ray =
          camera.trace(load_vec<kLanes>(coords.values[0] + i), load_vec<kLanes>(coords.values[1] + i));
      for (int a = 0; a < 3; ++a) store_vec(directions.values[a] + i, ray.direction[a]);
      store_vec(bounds.values[0] + i, ray.tmin);
      store_vec(bounds.values[1] + i, ray.tmax);
    }
    const int64_t first = image * views.pixels() + start;
    origins.write(rays.raypos, first, count);
    directions.write(rays.raydir, first, count);
    bounds.write(rays.tminmax, first, count);
  }
}

// The sums always have 32 bytes of lanes, in one or two vectors, so that SSE2 and AVX2 give the same bits.
template <class T, int kLanes>
KP_INLINE void backward_piece(const Views& views, const RayGradients& in, void* grad_coords, int64_t image,
                              int64_t start, int64_t end, double* totals) {
  constexpr int kGroups = 32 / sizeof(T) / kLanes;
  const Camera<T> camera(views, image);
  Planes<T, 2> coords, gt;
  Planes<T, 3> gp, gd;
  Vec<T, kLanes> sums[kGroups][kSums] = {};
  for (; start < end; start += kSpan) {
    const int count = lesser<int64_t>(kSpan, end - start);
    const int64_t first = image * views.pixels() + start;
    read_coords(views, image, start, count, coords);
    gp.read(in.raypos, first, count);
    gd.read(in.raydir, first, count);
    gt.read(in.tminmax, first, count);
    for (int i = 0; i < count; i += kLanes) {
      const auto at = [i](const auto& planes, int c)
                          KP_INLINE_LAMBDA { return load_vec<kLanes>(planes.values[c] + i); };
      Pixel<Vec<T, kLanes>> pixel{at(coords, 0),
                                  at(coords, 1),
                                  {at(gp, 0), at(gp, 1), at(gp, 2)},
                                  {at(gd, 0), at(gd, 1), at(gd, 2)},
                                  {at(gt, 0), at(gt, 1)}};
      pixel.backward(camera, sums[i / kLanes % kGroups]);
      store_vec(coords.values[0] + i, pixel.x);
      store_vec(coords.values[1] + i, pixel.y);
    }
    if (grad_coords) coords.write(grad_coords, first, count);
  }
  for (int s = 0; s < kSums; ++s) {
    double total = 0;
    for (int lane = 0; lane < kGroups * kLanes; ++lane) total += sums[lane / kLanes][s][lane % kLanes];
    totals[s] = total;
  }
}

}  // namespace

void trace_cpu(const Views& views, const Rays& rays) {
  dispatch<float, double>(views.dtype, [&]<class T>() {
    for_each_piece(
        views, [&]<int kBytes>(int64_t, int64_t image, int64_t start, int64_t end)
                   KP_INLINE_LAMBDA { trace_piece<T, kBytes / sizeof(T)>(views, rays, image, start, end); });
  });
}

void trace_backward_cpu(const Views& views, const RayGradients& in, const ViewGradients& out,
                        Workspace& workspace) {
  const int64_t pieces = ceil_div(views.pixels(), kPiece);
  double* partial = workspace.take<double>(views.images * pieces * kSums);
  if (workspace.measuring()) return;
  dispatch<float, double>(views.dtype, [&]<class T>() {
    for_each_piece(
        views, [&]<int kBytes>(int64_t piece, int64_t image, int64_t start, int64_t end) KP_INLINE_LAMBDA {
          backward_piece<T, kBytes / sizeof(T)>(views, in, out.pixelcoords, image, start, end,
                                                partial + piece * kSums);
        });
    for (int64_t image = 0; image < views.images; ++image) {
      double sums[kSums] = {};
      for (int64_t piece = image * pieces; piece < (image + 1) * pieces; ++piece) {
        for (int s = 0; s < kSums; ++s) sums[s] += partial[piece * kSums + s];
      }
      store_camera_gradients<T>(views, image, sums, out);
    }
  });
}

}  // namespace kp::rays
