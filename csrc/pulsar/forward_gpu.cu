#include "common/gpu.cuh"
#include "pulsar/blending.h"
#include "pulsar/camera.h"
#include "pulsar/tiles.h"

namespace kp::pulsar {
namespace {

using namespace gpu;

constexpr int kSphereThreads = 256, kRankedTogether = 4;

// A block renders a tile, one pixel to a thread, and each wave a patch of it 8 pixels wide. Smaller tiles
// would spend longer reading bit sets, and larger ones waiting at barriers.
constexpr int kTileWidth = 32, kTileHeight = 16, kTileThreads = kTileWidth * kTileHeight, kPatchWidth = 8;
constexpr int kStaged = 256;  // spheres in shared memory at a time
using GpuTiles = Tiles<kTileWidth, kTileHeight>;

// One block. The status is 1 if the values are in range or else 0, and then the shortest focal length.
template <class T>
__global__ void __launch_bounds__(kSphereThreads)
    decode_views(Scene<T> scene, Options options, Prepared<T> out) {
  // Each wave finds the extremes for itself.
  T shortest = INFINITY, longest = 0;
  for (int64_t image = lane_index(); image < scene.batch; image += kWave) {
    shortest = lesser(shortest, focal_length(scene, image));
    longest = greater(longest, focal_length(scene, image));
  }
  shortest = wave_reduce(shortest, [](T a, T b) { return lesser(a, b); });
  longest = wave_reduce(longest, [](T a, T b) { return greater(a, b); });
  bool valid = true;
  for (int64_t image = threadIdx.x; image < scene.batch; image += kSphereThreads) {
    valid &= decode_view(scene, options, image, longest, out.views[image]);
  }
  valid = __syncthreads_and(valid);
  if (threadIdx.x == 0) {
    out.status[0] = valid;
    out.status[1] = shortest;
  }
}

template <class T>
__global__ void __launch_bounds__(kSphereThreads) write_keys(Scene<T> scene, Prepared<T> out) {
  const uint32_t spheres = scene.spheres;
  for (int64_t slot = grid_thread(); slot < scene.batch * spheres; slot += grid_threads()) {
    if (!write_key(scene, uint32_t(slot) / spheres, uint32_t(slot) % spheres, out.keys)) out.status[0] = 0;
  }
}

template <class T>
__global__ void assert_valid(const T* status) {
  KP_DEVICE_CHECK(threadIdx.x > 0 || status[0] != 0,
                  "pulsar: a radius, an opacity, a camera or a depth limit is out of range");
}

// A sphere's rank is the number of spheres before it. A wave counts them for kRankedTogether spheres.
template <class T>
__global__ void __launch_bounds__(kSphereThreads)
    rank_by_pairs(Scene<T> scene, const Key<T>* all_keys, int64_t* order) {
  const int spheres = scene.spheres, groups = ceil_div(spheres, kRankedTogether);
  for (int64_t job = grid_thread() / kWave; job < scene.batch * groups; job += grid_threads() / kWave) {
    const int64_t image = job / groups;
    const int first = (job - image * groups) * kRankedTogether;
    const Key<T>* keys = all_keys + image * spheres;
    Key<T> own[kRankedTogether];
    int before[kRankedTogether] = {};
#pragma unroll
    for (int i = 0; i < kRankedTogether; ++i) own[i] = keys[lesser(first + i, spheres - 1)];
#pragma unroll 8
    for (int other = lane_index(); other < spheres; other += kWave) {
      const Key<T> key = keys[other];
#pragma unroll
      for (int i = 0; i < kRankedTogether; ++i) before[i] += key < own[i] + (other < first + i);
    }
#pragma unroll
    for (int i = 0; i < kRankedTogether; ++i) {
      const int rank = wave_sum(before[i]);
      if (lane_index() == 0 && first + i < spheres) order[image * spheres + rank] = first + i;
    }
  }
}

// A wave takes consecutive ranks, so its ballot for a strip is a piece of that strip's bit set.
template <class T>
__global__ void __launch_bounds__(kSphereThreads)
    index_spheres(Scene<T> scene, Rendering<T> out, GpuTiles tiles) {
  using Piece = std::conditional_t<kWave == 64, uint64_t, uint32_t>;
  const int64_t padded = 64 * tiles.words;
  for (int64_t item = grid_thread(); item < scene.batch * padded; item += grid_threads()) {
    const int64_t image = item / padded, rank = item - image * padded;
    Box box = {};
    if (rank < scene.spheres) {
      const int64_t index = out.order[image * scene.spheres + rank];
      out.ranks[image * scene.spheres + index] = rank;
      box = bounds(scene, scene.views[image], project(scene, image, index, rank));
    }
    const Box strips = tiles.strips_of(box);
    for (int first = 0; first < tiles.strips(); first += kWave) {
      Piece piece = 0;
#pragma unroll 8
      for (int lane = 0; lane < kWave; ++lane) {
        const int strip = first + lane;
        const LaneMask meets = ballot(((strips.x0 <= strip) & (strip < strips.x1)) |
                                      ((strips.y0 <= strip) & (strip < strips.y1)));
        if (lane == lane_index()) piece = meets;
      }
      const int strip = first + lane_index();
      if (strip < tiles.strips()) reinterpret_cast<Piece*>(tiles.strip(image, strip))[rank / kWave] = piece;
    }
  }
}

// Turns a tile's bit sets into ranks, in order. The whole block calls it, and each thread reads a word at a
// time.
class RankReader {
 public:
  KP_DEVICE RankReader(const GpuTiles::Tile& tile, int words)
      : column_(tile.column), row_(tile.row), words_(words), next_word_(threadIdx.x) {
    fetch();
  }

  // Writes up to kStaged ranks and returns their number, which is 0 at the end. They are there after a
  // barrier.
  KP_DEVICE int read(int32_t* ranks, int (&wave_counts)[2][kTileThreads / kMinWave]) {
    int count = 0;
    while (count < kStaged && (pending_ > 0 || next_word_ - int(threadIdx.x) < words_)) {
      if (pending_ == 0) {
        // The two rows take turns, so that one barrier a round is enough.
        advance(wave_counts[next_word_ / kTileThreads % 2]);
      }
      const int taken = lesser(pending_, kStaged - count);
      for (; bits_ != 0 && place_ < taken; bits_ &= bits_ - 1) {
        ranks[count + place_++] =
            64 * (next_word_ - kTileThreads) + __ffsll(static_cast<long long>(bits_)) - 1;
      }
      place_ -= taken;
      pending_ -= taken;
      count += taken;
    }
    return count;
  }

 private:
  // The words are asked for a round before they are used.
  KP_DEVICE void fetch() {
    next_column_ = next_word_ < words_ ? column_[next_word_] : 0;
    next_row_ = next_word_ < words_ ? row_[next_word_] : 0;
  }

  KP_DEVICE void advance(int* wave_counts) {
    constexpr int kWaves = kTileThreads / kWave;
    const auto plus = [](int a, int b) { return a + b; };
    bits_ = next_column_ & next_row_;
    next_word_ += kTileThreads;
    fetch();
    const int own = __popcll(bits_);
    // In a sparse scene no word holds two bits, and a ballot does the work of a scan.
    const int through =
        any_lane(own > 1) ? wave_scan(own, plus) : count_lanes(ballot(own) & lanes_below()) + own;
    if (lane_index() == kWave - 1) wave_counts[wave_index()] = through;
    __syncthreads();
    // Both totals are at most 2^15, so one sum gives that of all waves and that of the earlier ones.
    const uint32_t count = wave_counts[lane_index() % kWaves];
    const uint32_t totals =
        wave_sum(lane_index() % kWaves < wave_index() ? count << 16 | count : count, kWaves);
    pending_ = totals & 0xffff;
    place_ = (totals >> 16) + through - own;
  }

  const uint64_t *column_, *row_;
  int words_, next_word_;
  uint64_t next_column_, next_row_, bits_ = 0;
  int pending_ = 0;  // bits left in the whole block
  int place_ = 0;    // of this thread's first bit among them
};

// A job is one tile and kChannels of its channels. The first of a tile's jobs also writes all else.
template <class T, int kChannels, bool kTracks>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 2 : 1)
    render_tiles(Scene<T> scene, Rendering<T> out, GpuTiles tiles, int64_t first_tile) {
  __shared__ Sphere<T> spheres[kStaged];
  __shared__ Box boxes[kStaged];
  alignas(16) __shared__ T colours[kStaged][kChannels];
  __shared__ int32_t ranks[kStaged];
  __shared__ int wave_counts[2][kTileThreads / kMinWave];

  const GpuTiles::Tile tile = tiles[first_tile + blockIdx.x];
  const View<T> view = scene.views[tile.image];
  const int first_channel = blockIdx.y * kChannels;
  const int channels = out.count_hits ? 0 : lesser(kChannels, scene.channels - first_channel);

  constexpr int kPatchHeight = kWave / kPatchWidth, kPatchColumns = kTileWidth / kPatchWidth;
  const int patch_x = tile.box.x0 + wave_index() % kPatchColumns * kPatchWidth;
  const int patch_y = tile.box.y0 + wave_index() / kPatchColumns * kPatchHeight;
  const Box patch{patch_x, patch_y, patch_x + kPatchWidth, patch_y + kPatchHeight};
  const int x = patch_x + lane_index() % kPatchWidth, y = patch_y + lane_index() / kPatchWidth;
  const bool inside = x < scene.width && y < scene.height, tracks = kTracks && inside && first_channel == 0;
  const int64_t pixel = scene.pixel_at(tile.image, x, y);

  Blend<T> blend = start_blend(view, T(x), T(y), inside);
  T mixture[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    mixture[c] = out.background && c < channels ? out.background[first_channel + c] : 1;
  }
  Tracker<T> tracker;
  if (tracks) tracker.start(view, info_of(out, pixel), out.tracked);

  RankReader reader(tile, tiles.words);
  while (const int count = reader.read(ranks, wave_counts)) {
    __syncthreads();
    // Projecting again is cheaper than storing every projection and fetching it.
    if (const int i = threadIdx.x; i < count) {
      const int64_t first = tile.image * scene.spheres, index = out.order[first + ranks[i]];
      const T* colour = scene.colours + (first + index) * scene.channels + first_channel;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) colours[i][c] = c < channels ? colour[c] : 0;
      const Sphere<T> sphere = project(scene, tile.image, index, ranks[i]);
      spheres[i] = sphere;
      boxes[i] = bounds(scene, scene.views[tile.image], sphere);
    }
    __syncthreads();
    for (int first = 0; first < count && any_lane(blend.open); first += kWave) {
      const int own = first + lane_index();
      using Bits = std::conditional_t<kWave == 64, uint64_t, uint32_t>;
      for (Bits near = ballot(own < count && !(boxes[own] & patch).empty()); near != 0; near &= near - 1) {
        const int i = first + first_lane(near);
        const Sphere<T> sphere = spheres[i];
        const auto track = [&](bool taken, const Hit<T>& hit) {
          if (!tracks || !taken) return;
          tracker.add(info_of(out, pixel), out.tracked, blend.hits - 1, sphere, hit.depth, hit.exponent);
        };
        blend_sphere(view, sphere, colours[i], kChannels, out.max_hits, blend, mixture, track);
      }
    }
    if (!__syncthreads_or(blend.open)) break;
  }

  if (!inside) return;
  if (first_channel == 0) finish_blend(out, pixel, blend.shift, blend.total, blend.hits, blend.stop);
  if (tracks) tracker.finish(info_of(out, pixel), blend.shift, blend.total);
  const T scale = 1 / blend.total;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    if (c < channels) out.image[pixel * scene.channels + first_channel + c] = mixture[c] * scale;
  }
}

template <class T, int kChannels>
void launch_tiles(const Scene<T>& scene, const Rendering<T>& out, const GpuTiles& tiles, Stream stream) {
  const auto kernel = out.info ? render_tiles<T, kChannels, true> : render_tiles<T, kChannels, false>;
  const unsigned jobs = out.count_hits ? 1 : ceil_div(scene.channels, kChannels);
  for (int64_t first = 0; first < tiles.count(scene.batch);) {
    const unsigned blocks = blocks_for(tiles.count(scene.batch) - first, 1);
    launch(kernel, {{blocks, jobs}, kTileThreads}, stream, scene, out, tiles, first);
    first += blocks;
  }
}

}  // namespace

template <class T>
Verdict prepare_gpu(const Scene<T>& scene, const Options& options, const Prepared<T>& out, Stream stream) {
  launch(decode_views<T>, {1, kSphereThreads}, stream, scene, options, out);
  launch(write_keys<T>, {blocks_for(scene.batch * scene.spheres, kSphereThreads), kSphereThreads}, stream,
         scene, out);
  if (is_capturing(stream)) {
    launch(assert_valid<T>, {1, kMaxWave}, stream, out.status);
    return {true, INFINITY};
  }
  T status[2];
  copy_to_host(status, out.status, sizeof status, stream);
  return {status[0] != 0, status[1]};
}

template <class T>
void render_gpu(const Scene<T>& scene, const Rendering<T>& given, Workspace& workspace, Stream stream) {
  const GpuTiles tiles(scene, workspace);
  int64_t* order = workspace.take<int64_t>(given.order ? 0 : scene.batch * scene.spheres);
  if (workspace.measuring()) return;
  Rendering<T> out = given;
  if (!given.order) {
    const int64_t waves = scene.batch * ceil_div(scene.spheres, kRankedTogether);
    const unsigned blocks = blocks_for(waves * device_info(stream).wave_size, kSphereThreads);
    launch(rank_by_pairs<T>, {blocks, kSphereThreads}, stream, scene, given.keys, order);
    out.order = order;
  }
  const unsigned blocks = blocks_for(scene.batch * tiles.words * 64, kSphereThreads);
  launch(index_spheres<T>, {blocks, kSphereThreads}, stream, scene, out, tiles);
  if constexpr (std::is_same_v<T, float>) {
    if (scene.channels > 4 && !out.count_hits) return launch_tiles<T, 16>(scene, out, tiles, stream);
  }
  launch_tiles<T, 4>(scene, out, tiles, stream);
}

template Verdict prepare_gpu(const Scene<float>&, const Options&, const Prepared<float>&, Stream);
template Verdict prepare_gpu(const Scene<double>&, const Options&, const Prepared<double>&, Stream);
template void render_gpu(const Scene<float>&, const Rendering<float>&, Workspace&, Stream);
template void render_gpu(const Scene<double>&, const Rendering<double>&, Workspace&, Stream);

}  // namespace kp::pulsar
