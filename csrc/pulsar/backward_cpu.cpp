#include "pulsar/camera.h"
#include "pulsar/gradient.h"
#include "pulsar/patch.h"

namespace kp::pulsar {
namespace {

// Rows that are summed apart. One running float sum over a sphere that fills an 8K image would be 2% off.
constexpr int kBand = 32;

// The image as patches, each a PixelSummary followed by the incoming gradient, so that one is read in one
// piece.
template <class T, int kBytes>
struct Patches {
  using P = Patch<T, kBytes>;
  using V = typename P::V;

  V* vectors;
  int64_t columns, rows, stride;

  KP_INLINE Patches(const Scene<T>& scene, T* memory)
      : vectors(reinterpret_cast<V*>(memory)),
        columns(ceil_div(scene.width, P::kWidth)),
        rows(ceil_div(scene.height, P::kHeight)),
        stride(sizeof(PixelSummary<V>) / sizeof(V) + scene.channels) {}

  KP_INLINE int64_t values(int64_t batch) const { return batch * rows * columns * stride * P::kLanes; }
  KP_INLINE PixelSummary<V>& summary(int64_t image, int column, int row) const {
    return *reinterpret_cast<PixelSummary<V>*>(vectors + ((image * rows + row) * columns + column) * stride);
  }
  KP_INLINE static V* incoming(PixelSummary<V>& summary) { return reinterpret_cast<V*>(&summary + 1); }

  template <class Visit>
  KP_INLINE void for_each(int64_t image, const Box& box, const Visit& visit) const {
    const Box patches = box.tiles(P::kWidth, P::kHeight);
    for (int row = patches.y0; row < patches.y1; ++row) {
      for (int column = patches.x0; column < patches.x1; ++column)
        visit(column, row, summary(image, column, row));
    }
  }
};

template <class T, int kBytes>
KP_INLINE int32_t summarise_cell(const Scene<T>& scene, const Backward<T>& grads,
                                 const Patches<T, kBytes>& patches, int64_t image, const Box& cell) {
  using P = Patch<T, kBytes>;
  int32_t stop = 0;
  patches.for_each(image, cell,
                   [&](int column, int row, PixelSummary<typename P::V>& patch) KP_INLINE_LAMBDA {
                     patch = PixelSummary<typename P::V>();
#pragma GCC unroll 1
                     for (int lane = 0; lane < P::kLanes; ++lane) {
                       const int x = P::x(column, lane), y = P::y(row, lane);
                       if (x >= scene.width || y >= scene.height) continue;
                       const int64_t pixel = scene.pixel_at(image, x, y);
                       const PixelSummary<T> one = summarise(scene, grads, pixel);
                       patch.shift[lane] = one.shift;
                       patch.inverse_total[lane] = one.inverse_total;
                       patch.response[lane] = one.response;
                       patch.stop[lane] = one.stop;
                       stop = greater(stop, one.stop);
                       for (int c = 0; c < scene.channels; ++c) {
                         patches.incoming(patch)[c][lane] = grads.grad_image[pixel * scene.channels + c];
                       }
                     }
                   });
  return stop;
}

template <class T, int kBytes>
KP_INLINE CameraSums differentiate(const Scene<T>& scene, const Backward<T>& grads, const Cells& cells,
                                   const Patches<T, kBytes>& patches, int64_t image, int64_t begin,
                                   int64_t end, T* scratch) {
  using P = Patch<T, kBytes>;
  using V = typename P::V;
  const View<T> view = scene.views[image];
  V* colour_sum = reinterpret_cast<V*>(scratch);
  CameraSums camera = {};
  Sphere<T> next = {};
  Box next_box = {};
  for (int64_t index = begin - 1; index < end; ++index) {
    const int64_t slot = image * scene.spheres + index;
    const Sphere<T> sphere = next;
    const Box box = next_box;
    // Spheres lie anywhere in the image, so the next one's first patches are fetched during this one.
    if (index + 1 < end) {
      next = project(scene, image, index + 1, grads.ranks[slot + 1]);
      next_box = bounds(scene, view, next);
      const Box corner = next_box & Box{0, 0, next_box.x0 + 8, next_box.y0 + 8};
      patches.for_each(image, corner, [&](int, int, PixelSummary<V>& patch) KP_INLINE_LAMBDA {
        for (int line = 0; line < 8 * kBytes; line += 64)
          __builtin_prefetch(reinterpret_cast<char*>(&patch) + line);
      });
    }
    if (index < begin) continue;

    const T* colour = scene.colours + slot * scene.channels;
    T* grad_colour = grads.colours + slot * scene.channels;
    T inputs[kInputFields] = {};
    int top = box.y0 / P::kHeight * P::kHeight;
    for (bool first = true; first || top < box.y1; first = false, top += kBand) {
      SphereGradient<V> sum;
      for (int c = 0; c < scene.channels; ++c) colour_sum[c] = V{};
      const Box band = box & Box{0, top, scene.width, top + kBand};
      cells.for_each_reached(image, band, sphere.rank, [&](const Box& part) KP_INLINE_LAMBDA {
        patches.for_each(image, part, [&](int column, int row, PixelSummary<V>& patch) KP_INLINE_LAMBDA {
          add_pixel(view, sphere, colour, scene.channels, P::xs(column), P::ys(row), patch,
                    patches.incoming(patch), sum, colour_sum);
        });
      });
      for (int c = 0; c < scene.channels; ++c)
        grad_colour[c] = (first ? 0 : grad_colour[c]) + P::sum(colour_sum[c]);
      if (box.empty()) break;
      V lanes[kInputFields];
      to_inputs(view, sphere, sum, lanes);
      for (int field = 0; field < kInputFields; ++field) inputs[field] += P::sum(lanes[field]);
    }
    write_inputs(grads, slot, inputs);
    if (grads.cameras) camera.add_sphere(view, scene.positions + 3 * slot, inputs + kPosition, inputs[kLens]);
  }
  return camera;
}

}  // namespace

template <class T>
void backward_cpu(const Scene<T>& scene, const Backward<T>& grads, Workspace& workspace) {
  // The split does not depend on the number of threads, so neither does the camera's gradient.
  const int64_t share = lesser<int64_t>(scene.spheres / 256 + 1, 1024),
                shares = ceil_div(scene.spheres, share);
  const int64_t scratch_size = round_up(int64_t{scene.channels} * kWidestVector, 64) / sizeof(T);
  const Cells cells(scene, workspace);
  T* patches = workspace.take<T>(Patches<T, kWidestVector>(scene, nullptr).values(scene.batch));
  T* scratch = workspace.take<T>(thread_count() * scratch_size);
  CameraSums* camera_sums = workspace.take<CameraSums>(scene.batch * shares);
  if (workspace.measuring()) return;

  parallel_for(scene.batch * cells.rows, 2, [&](int64_t begin, int64_t end) {
    vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t image = i / cells.rows, row = i % cells.rows;
        for (int column = 0; column < cells.columns; ++column) {
          const Box cell = Box::of_tile(column, row, kCell, kCell) & Box{0, 0, scene.width, scene.height};
          cells.stop(image, column, row) =
              summarise_cell<T, kBytes>(scene, grads, {scene, patches}, image, cell);
        }
      }
    });
  });
  parallel_tasks(scene.batch * shares, [&](int64_t task) {
    const int64_t begin = task % shares * share, end = lesser(begin + share, scene.spheres);
    T* own_scratch = scratch + thread_index() * scratch_size;
    vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
      camera_sums[task] = differentiate<T, kBytes>(scene, grads, cells, {scene, patches}, task / shares,
                                                   begin, end, own_scratch);
    });
  });
  for (int64_t image = 0; grads.cameras && image < scene.batch; ++image) {
    CameraSums sums = {};
    for (int64_t i = 0; i < shares; ++i) sums = sums + camera_sums[image * shares + i];
    for (int i = 0; i < scene.camera_size; ++i) {
      grads.cameras[image * scene.camera_size + i] = camera_gradient(scene, image, sums, i);
    }
  }
}

template void backward_cpu(const Scene<float>&, const Backward<float>&, Workspace&);
template void backward_cpu(const Scene<double>&, const Backward<double>&, Workspace&);

}  // namespace kp::pulsar
