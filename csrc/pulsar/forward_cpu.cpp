#include <vector>

#include "pulsar/blending.h"
#include "pulsar/camera.h"
#include "pulsar/patch.h"
#include "pulsar/tiles.h"

namespace kp::pulsar {
namespace {

constexpr int kTile = 32;
using CpuTiles = Tiles<kTile, kTile>;

// In rank order. One cache line, in float.
template <class T>
struct Splat {
  Sphere<T> sphere;
  Box box;
};

// Projects 64 ranks, and writes their word of every strip.
template <class T>
void index_word(const Scene<T>& scene, const Rendering<T>& out, const CpuTiles& tiles, Splat<T>* splats,
                int64_t image, int64_t word, std::vector<uint64_t>& toggles) {
  const int64_t first = image * scene.spheres, end = lesser(64 * word + 64, scene.spheres);
  for (int64_t rank = 64 * word; rank < end; ++rank) {
    const int64_t index = out.order[first + rank];
    __builtin_prefetch(scene.positions + 3 * (first + index));
    __builtin_prefetch(scene.radii + first + index);
    if (scene.opacities) __builtin_prefetch(scene.opacities + first + index);
    out.ranks[first + index] = rank;
  }
  // A sphere's bit is switched on at its first strip, and off after its last.
  toggles.assign(tiles.strips() + 1, 0);
  for (int64_t rank = 64 * word; rank < end; ++rank) {
    const Sphere<T> sphere = project(scene, image, out.order[first + rank], rank);
    const Box box = bounds(scene, scene.views[image], sphere), strips = tiles.strips_of(box);
    splats[first + rank] = {sphere, box};
    for (int edge : {strips.x0, strips.x1, strips.y0, strips.y1}) toggles[edge] ^= uint64_t{1} << rank % 64;
  }
  uint64_t bits = 0;
  for (int strip = 0; strip < tiles.strips(); ++strip)
    tiles.strip(image, strip)[word] = bits ^= toggles[strip];
}

template <class T, int kBytes>
class TileRenderer {
  using P = Patch<T, kBytes>;
  using V = typename P::V;
  static constexpr int kColumns = kTile / P::kWidth, kPatches = kTile * kTile / P::kLanes;

 public:
  // `mixtures` has room for a tile's channels.
  KP_INLINE TileRenderer(const Scene<T>& scene, const Rendering<T>& out, const CpuTiles::Tile& tile,
                         T* mixtures)
      : scene_(scene),
        out_(out),
        view_(scene.views[tile.image]),
        tile_(tile),
        box_(tile.box & Box{0, 0, scene.width, scene.height}),
        channels_(out.count_hits ? 0 : scene.channels),
        mixtures_(reinterpret_cast<V*>(mixtures)) {}

  KP_INLINE void run(const Splat<T>* splats, int64_t words) {
    for_each_patch(box_, [&](int column, int row, int patch) KP_INLINE_LAMBDA { start(column, row, patch); });
    const T* colours = scene_.colours + tile_.image * scene_.spheres * scene_.channels;
    for (int64_t word = 0; word < words && any_open();) {
      // Spheres are taken in batches, so that their cache misses overlap.
      const Splat<T>* batch[128];
      int count = 0;
      for (; word < words && count < 64; ++word) {
        for (uint64_t bits = tile_.column[word] & tile_.row[word]; bits; bits &= bits - 1) {
          __builtin_prefetch(batch[count++] = splats + 64 * word + __builtin_ctzll(bits));
        }
      }
      const auto colour_of = [&](int i) {
        return colours + int64_t{batch[i]->sphere.index} * scene_.channels;
      };
      for (int i = 0; i < count; ++i) __builtin_prefetch(colour_of(i));
      for (int i = 0; i < count; ++i) add(*batch[i], colour_of(i));
    }
    for_each_patch(box_,
                   [&](int column, int row, int patch) KP_INLINE_LAMBDA { finish(column, row, patch); });
  }

 private:
  template <class Visit>
  KP_INLINE void for_each_patch(const Box& box, const Visit& visit) {
    const Box patches = box.tiles(P::kWidth, P::kHeight);
    for (unsigned row = patches.y0; int(row) < patches.y1; ++row) {
      for (unsigned column = patches.x0; int(column) < patches.x1; ++column) {
        visit(column, row, row % (kTile / P::kHeight) * kColumns + column % kColumns);
      }
    }
  }

  // Calls visit(lane, pixel) for the lanes of the mask.
  template <class Visit>
  KP_INLINE void for_each_lane(int column, int row, Mask<V> mask, const Visit& visit) {
#pragma GCC unroll 1
    for (int lane = 0; lane < P::kLanes; ++lane) {
      if (mask[lane]) visit(lane, scene_.pixel_at(tile_.image, P::x(column, lane), P::y(row, lane)));
    }
  }

  KP_INLINE Mask<V> inside(int column, int row) const {
    return (P::xs(column) < T(scene_.width)) & (P::ys(row) < T(scene_.height));
  }

  KP_INLINE bool any_open() {
    Mask<V> open = {};
    for_each_patch(box_, [&](int, int, int patch) KP_INLINE_LAMBDA { open |= blends_[patch].open; });
    return any(open);
  }

  KP_INLINE void start(int column, int row, int patch) {
    blends_[patch] = start_blend(view_, P::xs(column), P::ys(row), inside(column, row));
    for (int c = 0; c < channels_; ++c) {
      mixtures_[patch * channels_ + c] = spread<V>(out_.background ? out_.background[c] : T(1));
    }
    if (!out_.info) return;
    for_each_lane(column, row, inside(column, row), [&](int lane, int64_t pixel) {
      trackers_[patch][lane].start(view_, info_of(out_, pixel), out_.tracked);
    });
  }

  KP_INLINE void add(const Splat<T>& splat, const T* colour) {
    const Sphere<T> sphere = splat.sphere;
    for_each_patch(splat.box & box_, [&](int column, int row, int patch) KP_INLINE_LAMBDA {
      Blend<V>& blend = blends_[patch];
      const auto track = [&](Mask<V> taken, const Hit<V>& hit) KP_INLINE_LAMBDA {
        if (!out_.info) return;
        const V depth = hit.depth, exponent = hit.exponent;
        for_each_lane(column, row, taken, [&](int lane, int64_t pixel) {
          trackers_[patch][lane].add(info_of(out_, pixel), out_.tracked, blend.hits[lane] - 1, sphere,
                                     depth[lane], exponent[lane]);
        });
      };
      blend_sphere(view_, sphere, colour, channels_, out_.max_hits, blend, mixtures_ + patch * channels_,
                   track);
    });
  }

  KP_INLINE void finish(int column, int row, int patch) {
    const Blend<V>& blend = blends_[patch];
    for_each_lane(column, row, inside(column, row), [&](int lane, int64_t pixel) {
      const T shift = blend.shift[lane], total = blend.total[lane];
      const T scale = finish_blend(out_, pixel, shift, total, blend.hits[lane], blend.stop[lane]);
      for (int c = 0; c < channels_; ++c) {
        out_.image[pixel * channels_ + c] = mixtures_[patch * channels_ + c][lane] * scale;
      }
      if (out_.info) trackers_[patch][lane].finish(info_of(out_, pixel), shift, total);
    });
  }

  const Scene<T> scene_;
  const Rendering<T> out_;
  const View<T> view_;
  const CpuTiles::Tile tile_;
  const Box box_;
  const int channels_;
  V* const mixtures_;
  Blend<V> blends_[kPatches];
  Tracker<T> trackers_[kPatches][P::kLanes];
};

}  // namespace

template <class T>
Verdict prepare_cpu(const Scene<T>& scene, const Options& options, const Prepared<T>& out) {
  T shortest = INFINITY, longest = 0;
  for (int64_t image = 0; image < scene.batch; ++image) {
    shortest = lesser(shortest, focal_length(scene, image));
    longest = greater(longest, focal_length(scene, image));
  }
  bool valid = true;
  for (int64_t image = 0; image < scene.batch; ++image) {
    valid &= decode_view(scene, options, image, longest, out.views[image]);
  }
  parallel_for(scene.batch * scene.spheres, 4096, [&](int64_t begin, int64_t end) {
    for (uint32_t slot = begin; slot < end; ++slot) {
      const uint32_t image = slot / uint32_t(scene.spheres), index = slot % uint32_t(scene.spheres);
      if (!write_key(scene, image, index, out.keys)) __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
    }
  });
  return {valid, shortest};
}

template <class T>
void render_cpu(const Scene<T>& scene, const Rendering<T>& out, Workspace& workspace) {
  const CpuTiles tiles(scene, workspace);
  Splat<T>* splats = workspace.take<Splat<T>>(scene.batch * scene.spheres);
  const int64_t tile_values = int64_t{kTile * kTile} * scene.channels;
  T* mixtures = workspace.take<T>(thread_count() * tile_values);
  if (workspace.measuring()) return;

  parallel_for(scene.batch * tiles.words, 16, [&](int64_t begin, int64_t end) {
    std::vector<uint64_t> toggles;
    for (int64_t i = begin; i < end; ++i)
      index_word(scene, out, tiles, splats, i / tiles.words, i % tiles.words, toggles);
  });
  parallel_tasks(tiles.count(scene.batch), [&](int64_t number) {
    const CpuTiles::Tile tile = tiles[number];
    T* own_mixtures = mixtures + thread_index() * tile_values;
    vectorized([&]<int kBytes>() KP_INLINE_LAMBDA {
      TileRenderer<T, kBytes>(scene, out, tile, own_mixtures)
          .run(splats + tile.image * scene.spheres, tiles.words);
    });
  });
}

template Verdict prepare_cpu(const Scene<float>&, const Options&, const Prepared<float>&);
template Verdict prepare_cpu(const Scene<double>&, const Options&, const Prepared<double>&);
template void render_cpu(const Scene<float>&, const Rendering<float>&, Workspace&);
template void render_cpu(const Scene<double>&, const Rendering<double>&, Workspace&);

}  // namespace kp::pulsar
