#include "common/gpu.cuh"
#include "rays/rays.h"

namespace kp::rays {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

// Cuts each image into spans of equal length, the last of which may be short.
struct Spans {
  int64_t length, per_image;
  Divider by_image, by_row;

  Spans(const Views& views, int64_t length)
      : length(length),
        per_image(ceil_div(views.pixels(), length)),
        by_image(per_image),
        by_row(views.width) {}
};

template <class T>
KP_DEVICE void load_coords(const Views& views, const Spans& spans, int64_t image, int64_t pixel, T& x, T& y) {
  if (views.pixelcoords) {
    const T* coords = static_cast<const T*>(views.pixelcoords) + 2 * (image * views.pixels() + pixel);
    x = __ldg(coords), y = __ldg(coords + 1);
  } else {
    const auto [row, column] = spans.by_row(pixel);
    x = static_cast<int>(column), y = static_cast<int>(row);
  }
}

constexpr int kForwardPixels = 4;  // for each lane

// A wave takes a span. Directions pass through shared memory, so that each store covers consecutive
// addresses.
template <class T>
__global__ __launch_bounds__(kThreads) void trace(Views views, Spans spans, Rays rays) {
  constexpr int kSpan = kWave * kForwardPixels, kWaves = kThreads / kWave;
  __shared__ T all_staged[kWaves][3 * kSpan];
  T* staged = all_staged[wave_index()];
  const int lane = lane_index();
  for (int64_t span = grid_thread() / kWave; span < views.images * spans.per_image;
       span += grid_threads() / kWave) {
    const auto [image, within] = spans.by_image(span);
    const int64_t start = within * kSpan, first = image * views.pixels() + start;
    const int count = lesser<int64_t>(kSpan, views.pixels() - start);
    T x[kForwardPixels], y[kForwardPixels];
#pragma unroll
    for (int p = 0; p < kForwardPixels; ++p) {
      load_coords(views, spans, image, start + lesser(p * kWave + lane, count - 1), x[p], y[p]);
    }
    const Camera<T> camera(views, image);
    T* raypos = static_cast<T*>(rays.raypos) + 3 * first;
    T* raydir = static_cast<T*>(rays.raydir) + 3 * first;
#pragma unroll
    for (int p = 0; p < kForwardPixels; ++p) {
      const int pixel = p * kWave + lane;
      if (pixel >= count) break;
      const Ray<T> ray = camera.trace(x[p], y[p]);
      static_cast<Pack<T, 2>*>(rays.tminmax)[first + pixel] = {ray.tmin, ray.tmax};
      for (int a = 0; a < 3; ++a) staged[3 * pixel + a] = ray.direction[a];
    }
    sync_wave();
    const auto origin_at = [&](int i) {
      return i % 3 == 0 ? camera.origin[0] : i % 3 == 1 ? camera.origin[1] : camera.origin[2];
    };
    constexpr int kPack = 16 / sizeof(T);
    if (count == kSpan && first % kPack == 0) {
#pragma unroll
      for (int step = 0; step < 3 * kForwardPixels / kPack; ++step) {
        const int i = (step * kWave + lane) * kPack;
        Pack<T, kPack> origins, directions;
        for (int j = 0; j < kPack; ++j) origins[j] = origin_at(i + j), directions[j] = staged[i + j];
        *reinterpret_cast<Pack<T, kPack>*>(raypos + i) = origins;
        *reinterpret_cast<Pack<T, kPack>*>(raydir + i) = directions;
      }
    } else {
      for (int i = lane; i < 3 * count; i += kWave) raypos[i] = origin_at(i), raydir[i] = staged[i];
    }
    sync_wave();
  }
}

// Thread s < kSums returns the block's total of sums[s]. The order is fixed, so results repeat bit for bit.
template <class T>
KP_DEVICE double block_total(const T (&sums)[kSums]) {
  __shared__ T by_wave[kThreads / kWave][kSums];
  __syncthreads();
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
    const T total = wave_sum(sums[s]);
    if (lane_index() == 0) by_wave[wave_index()][s] = total;
  }
  __syncthreads();
  double total = 0;
  for (int wave = 0; wave < kThreads / kWave && threadIdx.x < kSums; ++wave)
    total += by_wave[wave][threadIdx.x];
  return total;
}

template <int kCount, class T>
KP_DEVICE void load_or_zero(const void* all, int64_t pixel, T (&values)[kCount]) {
  for (int i = 0; i < kCount; ++i)
    values[i] = all ? __ldg(static_cast<const T*>(all) + kCount * pixel + i) : 0;
}

constexpr int kBackwardPixels = 2;  // that a thread has in flight

// A block takes a span and leaves its sums in `partial`.
template <class T>
__global__ __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 1) void trace_backward(Views views, Spans spans,
                                                                                   RayGradients in,
                                                                                   Pack<T, 2>* grad_coords,
                                                                                   double* partial) {
  for (int64_t span = blockIdx.x; span < views.images * spans.per_image; span += gridDim.x) {
    const auto [image, within] = spans.by_image(span);
    const int64_t start = within * spans.length, first = image * views.pixels() + start;
    const int count = lesser(spans.length, views.pixels() - start);
    const Camera<T> camera(views, image);
    T sums[kSums] = {};
    for (int i = threadIdx.x; i < count; i += kBackwardPixels * kThreads) {
      Pixel<T> pixels[kBackwardPixels];
#pragma unroll
      for (int p = 0; p < kBackwardPixels; ++p) {
        const int pixel = lesser(i + p * kThreads, count - 1);
        load_coords(views, spans, image, start + pixel, pixels[p].x, pixels[p].y);
        load_or_zero(in.raypos, first + pixel, pixels[p].gp);
        load_or_zero(in.raydir, first + pixel, pixels[p].gd);
        load_or_zero(in.tminmax, first + pixel, pixels[p].gt);
      }
#pragma unroll
      for (int p = 0; p < kBackwardPixels; ++p) {
        if (i + p * kThreads >= count) break;
        pixels[p].backward(camera, sums);
        if (grad_coords) grad_coords[first + i + p * kThreads] = {pixels[p].x, pixels[p].y};
      }
    }
    const double total = block_total(sums);
    if (threadIdx.x < kSums) partial[span * kSums + threadIdx.x] = total;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void finish_cameras(Views views, int64_t spans_per_image,
                                                           const double* __restrict__ partial,
                                                           ViewGradients out) {
  __shared__ double totals[kSums];
  for (int64_t image = blockIdx.x; image < views.images; image += gridDim.x) {
    double sums[kSums] = {};
    for (int64_t span = threadIdx.x; span < spans_per_image; span += kThreads) {
      for (int s = 0; s < kSums; ++s) sums[s] += partial[(image * spans_per_image + span) * kSums + s];
    }
    const double total = block_total(sums);
    if (threadIdx.x < kSums) totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x == 0) store_camera_gradients<T>(views, image, totals, out);
  }
}

}  // namespace

void trace_gpu(const Views& views, const Rays& rays, Stream stream) {
  const int wave = device_info(stream).wave_size;
  const Spans spans(views, wave * kForwardPixels);
  const Grid grid{blocks_for(views.images * spans.per_image, kThreads / wave), kThreads};
  dispatch<float, double>(views.dtype,
                          [&]<class T>() { launch(trace<T>, grid, stream, views, spans, rays); });
}

void trace_backward_gpu(const Views& views, const RayGradients& in, const ViewGradients& out,
                        Workspace& workspace, Stream stream) {
  // Long spans spread the cost of the block's sum; there must still be enough of them to even out the load.
  constexpr int64_t kStep = kBackwardPixels * kThreads, kWantedSpans = 4096;
  const Spans spans(views,
                    kStep * lesser<int64_t>(1 + views.images * views.pixels() / (kWantedSpans * kStep), 32));
  double* partial = workspace.take<double>(views.images * spans.per_image * kSums);
  if (workspace.measuring()) return;
  dispatch<float, double>(views.dtype, [&]<class T>() {
    launch(trace_backward<T>, {blocks_for(views.images * spans.per_image, 1), kThreads}, stream, views, spans,
           in, static_cast<Pack<T, 2>*>(out.pixelcoords), partial);
    launch(finish_cameras<T>, {blocks_for(views.images, 1), kThreads}, stream, views, spans.per_image,
           partial, out);
  });
}

}  // namespace kp::rays
