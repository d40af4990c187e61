// A group of up to eight lanes takes a pixel, each lane with its own pack of channels, so that a group reads
// a point's row as one 128-byte line. Wider features take several passes.
#include "common/gpu.cuh"
#include "compositing/composite.h"

namespace kp::compositing {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kMaxGroupShift = 3;
constexpr int kBatch = 4;  // slots whose loads are in flight together

template <class T>
using Channels = Pack<T, kPack>;

struct Layout {
  int group_shift = 0;
  Divider by_area, by_row;

  explicit Layout(const Scene& scene) : by_area(scene.area()), by_row(scene.width) {
    while (group_shift < kMaxGroupShift && 1 << group_shift < scene.packs()) ++group_shift;
  }

  KP_INLINE int group() const { return 1 << group_shift; }
  Grid grid(const Scene& scene) const {
    return {blocks_for(scene.images * scene.area(), kThreads / group()), kThreads};
  }
};

template <class T, class Index>
struct Pixel {
  int64_t image, position, row, column;
  const Index* indices;
  const T* alphas;
  bool real;  // lanes past the last pixel see empty slots, and so stay in step with their wave

  KP_DEVICE Pixel(const Scene& scene, const Layout& layout, int64_t pixel)
      : real(pixel < scene.images * scene.area()) {
    const auto in_batch = layout.by_area(real ? pixel : 0), in_image = layout.by_row(in_batch.remainder);
    image = in_batch.quotient, position = in_batch.remainder, row = in_image.quotient,
    column = in_image.remainder;
    indices = scene.indices.at<Index>(image, row, column);
    alphas = scene.alphas.at<T>(image, row, column);
  }

  // Slots from `first` on; those that do not exist are empty.
  KP_DEVICE void load(const Scene& scene, int64_t first, Index (&point)[kBatch], T (&alpha)[kBatch]) const {
    bool in_range = true;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const bool exists = real && first + b < scene.slots;
      point[b] = exists ? __ldg(indices + (first + b) * scene.indices.depth_stride) : -1;
      alpha[b] = exists ? __ldg(alphas + (first + b) * scene.alphas.depth_stride) : 0;
      in_range &= point[b] < scene.points;
    }
    KP_DEVICE_CHECK(in_range,
                    scene.weighting == Weighting::Over    ? "alpha_composite: pointsidx is out of range"
                    : scene.weighting == Weighting::Plain ? "weighted_sum: pointsidx is out of range"
                                                          : "norm_weighted_sum: pointsidx is out of range");
  }
};

template <class T, class Index>
KP_DEVICE void gather(const Channels<T>* __restrict__ table, int64_t packs, int64_t pack,
                      const Index (&point)[kBatch], Channels<T> (&features)[kBatch]) {
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    features[b] = {};
    if (point[b] >= 0 && pack < packs) features[b] = table[point[b] * packs + pack];
  }
}

template <class T>
__global__ void make_table(Scene scene, Divider by_packs, Channels<T>* table) {
  for (int64_t i = grid_thread(); i < scene.table_packs(); i += grid_threads()) {
    const auto [point, pack] = by_packs(i);
    table[i] = scene.feature_pack<T>(point, pack);
  }
}

template <class T>
__global__ void store_gradient(Scene scene, Divider by_packs, const Channels<T>* __restrict__ tables,
                               int64_t copies, T* gradient) {
  for (int64_t i = grid_thread(); i < scene.table_packs(); i += grid_threads()) {
    const auto [point, pack] = by_packs(i);
    scene.store_gradient_pack(tables, copies, point, pack, gradient);
  }
}

template <class T, class Index>
__global__ __launch_bounds__(kThreads) void composite(Scene scene, Layout layout,
                                                      const Channels<T>* __restrict__ table,
                                                      T* __restrict__ out) {
  const int64_t packs = scene.packs();
  for (int64_t thread = grid_thread(); thread >> layout.group_shift < scene.images * scene.area();
       thread += grid_threads()) {
    const Pixel<T, Index> pixel(scene, layout, thread >> layout.group_shift);
    for (int64_t pack = thread & (layout.group() - 1); pack < packs; pack += layout.group()) {
      Front<T> front;
      T sums[kPack] = {};
      for (int64_t first = 0; first < scene.slots; first += kBatch) {
        Index point[kBatch];
        T alpha[kBatch];
        Channels<T> features[kBatch];
        pixel.load(scene, first, point, alpha);
        gather(table, packs, pack, point, features);
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (point[b] < 0) continue;
          const T weight = front.step(scene.weighting, alpha[b]);
          for (int j = 0; j < kPack; ++j) sums[j] += weight * features[b][j];
        }
      }
      const T scale = normaliser(scene.weighting, front.total);
      for (int j = 0; j < kPack; ++j) {
        const int64_t channel = pack * kPack + j;
        if (channel < scene.channels)
          out[(pixel.image * scene.channels + channel) * scene.area() + pixel.position] = sums[j] * scale;
      }
    }
  }
}

template <class T>
KP_DEVICE void add_pack(Channels<T>* to, Channels<T> values) {
  if constexpr (std::is_same_v<T, float>) {
    atomic_add(to->values, values);
  } else {
    for (int j = 0; j < kPack; ++j) atomic_add(to->values + j, values[j]);
  }
}

// Atomics on one address queue up. So the first sweep also looks for the point that most of the wave names,
// and the second adds up that point's share in registers. Blocks also spread over `copies` tables, for few
// points.
template <class T, class Index>
__global__ __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 1) void composite_backward(
    Scene scene, Layout layout, Planes grad, const Channels<T>* __restrict__ table, T* grad_alphas,
    Channels<T>* grad_tables, int copies) {
  const int64_t packs = scene.packs(), area = scene.area();
  const int group = layout.group(), member = threadIdx.x & (group - 1);
  Channels<T>* grad_table = grad_tables + blockIdx.x % copies * scene.table_packs();
  for (int64_t thread = grid_thread(); (thread - lane_index()) >> layout.group_shift < scene.images * area;
       thread += grid_threads()) {
    const Pixel<T, Index> pixel(scene, layout, thread >> layout.group_shift);
    const bool writes = grad_alphas && pixel.real && member == 0;
    T* slots = grad_alphas + pixel.image * scene.slots * area + pixel.position;
    const T* grads = grad.at<T>(pixel.image, pixel.row, pixel.column);
    const auto load_grad = [&](int64_t pack) {
      Channels<T> g;
      for (int j = 0; j < kPack; ++j) {
        g[j] = pack * kPack + j < scene.channels ? __ldg(grads + (pack * kPack + j) * grad.depth_stride) : 0;
      }
      return g;
    };

    Back<T> back;
    Index popular = -1;
    int votes = group;
    for (int64_t pass = 0; pass == 0 || (grad_alphas && pass < packs); pass += group) {
      const Channels<T> g = load_grad(pass + member);
      back.behind = back.total = 0;
      for (int64_t first = round_up(scene.slots, kBatch) - kBatch; first >= 0; first -= kBatch) {
        Index point[kBatch];
        T alpha[kBatch];
        Channels<T> features[kBatch];
        pixel.load(scene, first, point, alpha);
        gather(table, grad_alphas ? packs : 0, pass + member, point, features);
#pragma unroll
        for (int b = kBatch - 1; b >= 0; --b) {
          const Index candidate = shuffle(point[b], static_cast<int>(first + b) * 11 & (kWave - 1));
          const int count = count_lanes(ballot(point[b] == candidate && candidate >= 0));
          if (count > votes) votes = count, popular = candidate;

          T s = 0;
          for (int j = 0; j < kPack; ++j) s += g[j] * features[b][j];
          for (int step = 1; step < group; step *= 2) s += shuffle_xor(s, step);
          const T ahead = point[b] < 0 ? 0 : back.step(scene.weighting, alpha[b], s);
          if (writes && first + b < scene.slots) {
            T& slot = slots[(first + b) * area];
            slot = pass == 0 ? ahead : slot + ahead;
          }
        }
      }
    }

    const T scale = normaliser(scene.weighting, back.total);
    for (int64_t pass = 0; pass == 0 || (grad_tables && pass < packs); pass += group) {
      const int64_t pack = pass + member;
      const bool adds = grad_tables && pack < packs,
                 finishes = writes && pass == 0 && scene.weighting != Weighting::Plain;
      const Channels<T> g = load_grad(pack);
      Channels<T> kept = {};
      Front<T> front;
      for (int64_t first = 0; first < scene.slots; first += kBatch) {
        Index point[kBatch];
        T alpha[kBatch], ahead[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b)
          ahead[b] = finishes && first + b < scene.slots ? slots[(first + b) * area] : 0;
        pixel.load(scene, first, point, alpha);
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (point[b] < 0) continue;
          if (finishes)
            slots[(first + b) * area] = back.finish(scene.weighting, ahead[b], front.transmittance, scale);
          const T weight = front.step(scene.weighting, alpha[b]) * scale;
          Channels<T> share;
          for (int j = 0; j < kPack; ++j) share[j] = weight * g[j];
          if (point[b] == popular) {
            for (int j = 0; j < kPack; ++j) kept[j] += share[j];
          } else if (adds) {
            add_pack(grad_table + point[b] * packs + pack, share);
          }
        }
      }
      if (popular < 0) continue;
      for (int step = group; step < kWave; step *= 2) {
        for (int j = 0; j < kPack; ++j) kept[j] += shuffle_xor(kept[j], step);
      }
      if (adds && lane_index() < group) add_pack(grad_table + popular * packs + pack, kept);
    }
  }
}

Grid table_grid(const Scene& scene) { return {blocks_for(scene.table_packs(), kThreads), kThreads}; }

}  // namespace

void composite_gpu(const Scene& scene, void* image, Workspace& workspace, Stream stream) {
  dispatch_scene(scene, [&]<class T, class Index>() {
    Channels<T>* table = workspace.take<Channels<T>>(scene.table_packs());
    if (workspace.measuring()) return;
    const Layout layout(scene);
    launch(make_table<T>, table_grid(scene), stream, scene, Divider(scene.packs()), table);
    launch(composite<T, Index>, layout.grid(scene), stream, scene, layout, table, static_cast<T*>(image));
  });
}

void composite_backward_gpu(const Scene& scene, const Planes& grad, const Gradients& out,
                            Workspace& workspace, Stream stream) {
  constexpr int64_t kMaxCopies = 64, kPacksInAllCopies = 1 << 17;
  const Layout layout(scene);
  const int copies = lesser<int64_t>(
      kMaxCopies,
      1 + lesser<int64_t>(layout.grid(scene).blocks.x / 16, kPacksInAllCopies / (scene.table_packs() + 1)));
  dispatch_scene(scene, [&]<class T, class Index>() {
    Channels<T>* table = out.alphas ? workspace.take<Channels<T>>(scene.table_packs()) : nullptr;
    Channels<T>* grad_tables =
        out.features ? workspace.take<Channels<T>>(copies * scene.table_packs()) : nullptr;
    if (workspace.measuring()) return;
    const Divider by_packs(scene.packs());
    if (table) launch(make_table<T>, table_grid(scene), stream, scene, by_packs, table);
    if (grad_tables) fill_bytes(grad_tables, 0, copies * scene.table_packs() * sizeof(Channels<T>), stream);
    launch(composite_backward<T, Index>, layout.grid(scene), stream, scene, layout, grad, table,
           static_cast<T*>(out.alphas), grad_tables, copies);
    if (grad_tables) {
      launch(store_gradient<T>, table_grid(scene), stream, scene, by_packs, grad_tables, copies,
             static_cast<T*>(out.features));
    }
  });
}

}  // namespace kp::compositing
