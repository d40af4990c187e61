// Work goes by strips of a row. A strip is swept one slot at a time, so that indices and alphas are read in
// long runs, and the next slot's points are fetched while this one's are used. The kernels wait on those
// scattered rows, not on arithmetic, so one SSE2 copy of each is enough.
#include <cstring>

#include "common/cpu.h"
#include "compositing/composite.h"

namespace kp::compositing {
namespace {

constexpr int kStrip = 128;    // pixels
constexpr int kPassPacks = 8;  // packs of channels in one sweep
constexpr int64_t kGrainPacks = 1 << 14;

template <class T>
using Channels = Vec<T, kPack>;

int64_t strip_count(const Scene& scene) {
  return scene.images * scene.height * ceil_div(scene.width, kStrip);
}

int64_t strip_grain(const Scene& scene) {
  return kGrainPacks / (lesser<int64_t>(scene.width, kStrip) * scene.slots * scene.packs() + 1);
}

template <class T, class Index>
struct Strip {
  const Scene scene;
  int64_t image, row, column;
  int count;

  Strip(const Scene& whole, int64_t index) : scene(whole) {
    const int64_t per_row = ceil_div(scene.width, kStrip);
    image = index / per_row / scene.height, row = index / per_row % scene.height,
    column = index % per_row * kStrip;
    count = lesser<int64_t>(kStrip, scene.width - column);
  }

  // The strip's first value in one plane of a contiguous (N, depth, H, W) tensor.
  T* in_plane(void* all, int64_t depth, int64_t plane) const {
    return static_cast<T*>(all) + ((image * depth + plane) * scene.height + row) * scene.width + column;
  }

  // Calls visit(pixel, alpha, the point's row of `table`) where the slot is valid.
  template <class Row, class Visit>
  KP_INLINE void sweep(int64_t slot, int64_t next_slot, Row* table, const Visit& visit) const {
    const Index* indices = scene.indices.at<Index>(image, row, column) + slot * scene.indices.depth_stride;
    const T* alphas = scene.alphas.at<T>(image, row, column) + slot * scene.alphas.depth_stride;
    const int64_t packs = scene.packs(), points = scene.points;
    const int64_t index_step = scene.indices.column_stride, alpha_step = scene.alphas.column_stride;
    const int64_t ahead =
        0 <= next_slot && next_slot < scene.slots ? (next_slot - slot) * scene.indices.depth_stride : 0;
    for (int i = 0, end = count; i < end; ++i, indices += index_step, alphas += alpha_step) {
      const int64_t point = *indices;
      if (point < 0) continue;
      KP_CHECK(point < points, "pointsidx holds ", point, ", but there are ", points, " points");
      if (table) {
        const uintptr_t next = reinterpret_cast<uintptr_t>(table) + indices[ahead] * (packs * sizeof(Row));
        __builtin_prefetch(reinterpret_cast<const void*>(next));
        if (packs * sizeof(Row) > 64) __builtin_prefetch(reinterpret_cast<const void*>(next + 64));
      }
      visit(i, *alphas, table + point * packs);
    }
  }

  void load_grad(const Planes& grad, int64_t first_pack, int packs, Channels<T>* to) const {
    for (int c = 0; c < packs * kPack; ++c) {
      const int64_t channel = first_pack * kPack + c;
      const T* from = grad.at<T>(image, row, column) + channel * grad.depth_stride;
      for (int i = 0; i < count; ++i)
        to[i * packs + c / kPack][c % kPack] = channel < scene.channels ? from[i * grad.column_stride] : 0;
    }
  }
};

// Calls body(first pack, number of packs) for each sweep. The number is a constant for colours, the usual
// case.
template <class Body>
KP_INLINE void for_each_pass(const Scene& scene, const Body& body) {
  if (scene.packs() == 1) return body(0, std::integral_constant<int, 1>{});
  for (int64_t first = 0; first < scene.packs(); first += kPassPacks)
    body(first, static_cast<int>(lesser<int64_t>(kPassPacks, scene.packs() - first)));
}

template <class Body>
void for_each_table_pack(const Scene& scene, const Body& body) {
  constexpr int64_t kPoints = 64;  // a tile whose rows and columns both stay in cache
  parallel_for(scene.points, kGrainPacks / (scene.packs() + 1), [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kPoints) {
      for (int64_t pack = 0; pack < scene.packs(); ++pack) {
        for (int64_t point = begin; point < lesser(begin + kPoints, end); ++point) body(point, pack);
      }
    }
  });
}

template <class T>
void make_table(const Scene& scene, Channels<T>* table) {
  for_each_table_pack(scene, [scene, table](int64_t point, int64_t pack) {
    store_vec(table + point * scene.packs() + pack, scene.feature_pack<T>(point, pack));
  });
}

template <class T, class Index>
void composite_strip(const Strip<T, Index>& strip, const Channels<T>* table, void* image) {
  const Scene& scene = strip.scene;
  const Weighting weighting = scene.weighting;
  for_each_pass(scene, [&](int64_t first_pack, auto packs) {
    Front<T> fronts[kStrip];
    Channels<T> sums[kStrip * kPassPacks];
    std::memset(sums, 0, strip.count * packs * sizeof(sums[0]));
    for (int64_t slot = 0; slot < scene.slots; ++slot) {
      strip.sweep(slot, slot + 1, table + first_pack, [&](int i, T alpha, const Channels<T>* features) {
        const T weight = fronts[i].step(weighting, alpha);
        for (int p = 0; p < packs; ++p) sums[i * packs + p] += weight * features[p];
      });
    }
    T scales[kStrip];
    for (int i = 0; i < strip.count; ++i) scales[i] = normaliser(weighting, fronts[i].total);
    for (int c = 0; c < packs * kPack && first_pack * kPack + c < scene.channels; ++c) {
      T* to = strip.in_plane(image, scene.channels, first_pack * kPack + c);
      for (int i = 0; i < strip.count; ++i) to[i] = sums[i * packs + c / kPack][c % kPack] * scales[i];
    }
  });
}

template <class T, class Index>
void alpha_gradient_strip(const Strip<T, Index>& strip, const Planes& grad, const Channels<T>* table,
                          void* out) {
  const Scene& scene = strip.scene;
  const Weighting weighting = scene.weighting;
  for (int64_t slot = 0; slot < scene.slots; ++slot)
    std::memset(strip.in_plane(out, scene.slots, slot), 0, strip.count * sizeof(T));
  Back<T> backs[kStrip];
  for_each_pass(scene, [&](int64_t first_pack, auto packs) {
    Channels<T> g[kStrip * kPassPacks];
    strip.load_grad(grad, first_pack, packs, g);
    for (int i = 0; i < strip.count; ++i) backs[i].behind = backs[i].total = 0;
    for (int64_t slot = scene.slots - 1; slot >= 0; --slot) {
      T* to = strip.in_plane(out, scene.slots, slot);
      strip.sweep(slot, slot - 1, table + first_pack, [&](int i, T alpha, const Channels<T>* features) {
        Channels<T> dot = g[i * packs] * features[0];
        for (int p = 1; p < packs; ++p) dot += g[i * packs + p] * features[p];
        to[i] += backs[i].step(weighting, alpha, (dot[0] + dot[2]) + (dot[1] + dot[3]));
      });
    }
  });
  if (weighting == Weighting::Plain) return;
  Front<T> fronts[kStrip];
  T scales[kStrip];
  for (int i = 0; i < strip.count; ++i) scales[i] = normaliser(weighting, backs[i].total);
  for (int64_t slot = 0; slot < scene.slots; ++slot) {
    T* to = strip.in_plane(out, scene.slots, slot);
    strip.sweep(slot, slot, static_cast<const char*>(nullptr), [&](int i, T alpha, const char*) {
      to[i] = backs[i].finish(weighting, to[i], fronts[i].transmittance, scales[i]);
      fronts[i].step(weighting, alpha);
    });
  }
}

template <class T, class Index>
void feature_gradient_strip(const Strip<T, Index>& strip, const Planes& grad, Channels<T>* table) {
  const Scene& scene = strip.scene;
  const Weighting weighting = scene.weighting;
  T totals[kStrip] = {};
  for (int64_t slot = 0; slot < scene.slots && weighting == Weighting::Normalised; ++slot) {
    strip.sweep(slot, slot, static_cast<const char*>(nullptr),
                [&](int i, T alpha, const char*) { totals[i] += alpha; });
  }
  for_each_pass(scene, [&](int64_t first_pack, auto packs) {
    Channels<T> g[kStrip * kPassPacks];
    strip.load_grad(grad, first_pack, packs, g);
    for (int i = 0; i < strip.count * packs; ++i) g[i] *= normaliser(weighting, totals[i / packs]);
    Front<T> fronts[kStrip];
    for (int64_t slot = 0; slot < scene.slots; ++slot) {
      strip.sweep(slot, slot + 1, table + first_pack, [&](int i, T alpha, Channels<T>* sums) {
        const T weight = fronts[i].step(weighting, alpha);
        for (int p = 0; p < packs; ++p) sums[p] += weight * g[i * packs + p];
      });
    }
  });
}

}  // namespace

void composite_cpu(const Scene& scene, void* image, Workspace& workspace) {
  dispatch_scene(scene, [&]<class T, class Index>() {
    Channels<T>* table = workspace.take<Channels<T>>(scene.table_packs());
    if (workspace.measuring()) return;
    make_table<T>(scene, table);
    parallel_for(strip_count(scene), strip_grain(scene), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) composite_strip(Strip<T, Index>(scene, i), table, image);
    });
  });
}

// Each thread sums the features' gradient in a table of its own, as far as the cap on memory allows. That
// needs no atomics, is as fast when all pixels name one point, and repeats bit for bit.
void composite_backward_cpu(const Scene& scene, const Planes& grad, const Gradients& out,
                            Workspace& workspace) {
  const int64_t strips = strip_count(scene), size = scene.table_packs();
  const int64_t work = scene.images * scene.area() * scene.slots * scene.packs();
  const int64_t wanted = out.features ? lesser<int64_t>(thread_count(), 1 + work / (size + kGrainPacks)) : 1;
  dispatch_scene(scene, [&]<class T, class Index>() {
    const auto tables = workspace.take_up_to<Channels<T>>(size, size * wanted);
    if (workspace.measuring()) return;
    if (out.alphas) {
      make_table<T>(scene, tables.data);
      parallel_for(strips, strip_grain(scene), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          alpha_gradient_strip(Strip<T, Index>(scene, i), grad, tables.data, out.alphas);
      });
    }
    if (!out.features || size == 0) return;
    const int64_t copies = tables.count / size;
    parallel_tasks(copies, [&](int64_t copy) {
      Channels<T>* table = tables.data + copy * size;
      std::memset(table, 0, size * sizeof(*table));
      for (int64_t i = strips * copy / copies; i < strips * (copy + 1) / copies; ++i) {
        feature_gradient_strip(Strip<T, Index>(scene, i), grad, table);
      }
    });
    const auto* sums = reinterpret_cast<const Pack<T, kPack>*>(tables.data);
    for_each_table_pack(
        scene, [scene, sums, copies, to = static_cast<T*>(out.features)](int64_t point, int64_t pack) {
          scene.store_gradient_pack(sums, copies, point, pack, to);
        });
  });
}

}  // namespace kp::compositing
