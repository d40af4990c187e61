// Images are cut into spans of a fixed length, so that sums do not depend on the number of threads.
#include "common/cpu.h"
#include "rays/rays.h"

namespace kp::rays {
namespace {

constexpr int kSpan = 512;
constexpr int64_t kGrainPixels = 4096;

template <class T>
struct Span {
  int64_t image, first;  // `first` counts pixels over the whole batch
  int count;
  const T* coords;
  T grid[2 * kSpan];

  KP_INLINE Span(const Views& views, int64_t index) {
    const int64_t spans = ceil_div(views.pixels(), kSpan), start = index % spans * kSpan;
    image = index / spans;
    first = image * views.pixels() + start;
    count = lesser<int64_t>(kSpan, views.pixels() - start);
    coords = views.pixelcoords ? static_cast<const T*>(views.pixelcoords) + 2 * first : grid;
    if (views.pixelcoords) return;
    for (int done = 0, x = start % views.width, y = start / views.width; done < count; x = 0, ++y) {
      const int run = lesser<int64_t>(count - done, views.width - x);
      T* row = grid + 2 * done;
      for (int i = 0; i < run; ++i) row[2 * i] = x + i, row[2 * i + 1] = y;
      done += run;
    }
  }
};

template <class T, class Body>
void for_each_span(const Views& views, const Body& body) {
  if (views.pixels() == 0) return;
  const int64_t grain = kGrainPixels / lesser<int64_t>(views.pixels(), kSpan);
  parallel_for(views.images * ceil_div(views.pixels(), kSpan), grain, [&](int64_t begin, int64_t end) {
    vectorized([&]<int>() KP_INLINE_LAMBDA {
      for (int64_t index = begin; index < end; ++index) body(index, Span<T>(views, index));
    });
  });
}

template <class T>
KP_INLINE void trace_span(const Camera<T> camera, int count, const T* __restrict coords, T* __restrict raypos,
                          T* __restrict raydir, T* __restrict tminmax) {
  for (int64_t i = 0; i < count; ++i) {
    const Ray<T> ray = camera.trace(coords[2 * i], coords[2 * i + 1]);
    for (int a = 0; a < 3; ++a) raypos[3 * i + a] = camera.origin[a], raydir[3 * i + a] = ray.direction[a];
    tminmax[2 * i] = ray.tmin, tminmax[2 * i + 1] = ray.tmax;
  }
}

// Terms are stored and then added up, because a compiler does not vectorise twelve running sums well.
template <class T>
KP_INLINE void backward_span(const Camera<T> camera, int count, const T* __restrict coords,
                             const T* __restrict gp, const T* __restrict gd, const T* __restrict gt,
                             T* __restrict grad_coords, double* sums) {
  T terms[kSums][kSpan + 16];  // padded, or the rows would share cache sets
  for (int64_t i = 0; i < count; ++i) {
    Pixel<T> pixel{coords[2 * i],
                   coords[2 * i + 1],
                   {gp[3 * i], gp[3 * i + 1], gp[3 * i + 2]},
                   {gd[3 * i], gd[3 * i + 1], gd[3 * i + 2]},
                   {gt[2 * i], gt[2 * i + 1]}};
    pixel.backward(camera, [&](int sum, T term) KP_INLINE_LAMBDA { terms[sum][i] = term; });
    grad_coords[2 * i] = pixel.x, grad_coords[2 * i + 1] = pixel.y;
  }
  constexpr int kLanes = 32 / sizeof(T);
  for (int s = 0; s < kSums; ++s) {
    store_vec(terms[s] + count, Vec<T, kLanes>{});
    Vec<T, kLanes> lanes{};
    for (int i = 0; i < count; i += kLanes) lanes += load_vec<kLanes>(terms[s] + i);
    double sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
    sums[s] = sum;
  }
}

}  // namespace

void trace_cpu(const Views& views, const Rays& rays) {
  dispatch<float, double>(views.dtype, [&]<class T>() {
    for_each_span<T>(views, [&](int64_t, const Span<T>& span) KP_INLINE_LAMBDA {
      trace_span(Camera<T>(views, span.image), span.count, span.coords,
                 static_cast<T*>(rays.raypos) + 3 * span.first, static_cast<T*>(rays.raydir) + 3 * span.first,
                 static_cast<T*>(rays.tminmax) + 2 * span.first);
    });
  });
}

void trace_backward_cpu(const Views& views, const RayGradients& in, const ViewGradients& out,
                        Workspace& workspace) {
  const int64_t spans = ceil_div(views.pixels(), kSpan);
  double* partial = workspace.take<double>(views.images * spans * kSums);
  if (workspace.measuring()) return;
  dispatch<float, double>(views.dtype, [&]<class T>() {
    static T zeros[3 * kSpan];
    for_each_span<T>(views, [&](int64_t index, const Span<T>& span) KP_INLINE_LAMBDA {
      const auto part = [&](const void* all, int channels) {
        return all ? static_cast<const T*>(all) + channels * span.first : zeros;
      };
      T unwanted[2 * kSpan];
      T* grad_coords = out.pixelcoords ? static_cast<T*>(out.pixelcoords) + 2 * span.first : unwanted;
      backward_span(Camera<T>(views, span.image), span.count, span.coords, part(in.raypos, 3),
                    part(in.raydir, 3), part(in.tminmax, 2), grad_coords, partial + index * kSums);
    });
    for (int64_t image = 0; image < views.images; ++image) {
      double sums[kSums] = {};
      for (int64_t span = image * spans; span < (image + 1) * spans; ++span) {
        for (int s = 0; s < kSums; ++s) sums[s] += partial[span * kSums + s];
      }
      store_camera_gradients<T>(views, image, sums, out);
    }
  });
}

}  // namespace kp::rays
