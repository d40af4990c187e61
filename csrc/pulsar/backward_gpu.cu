// A sphere's gradient is summed by a team of threads that suits the number of pixels that it reached: a few
// lanes, a wave or a block. The first kernel does the small ones, and queues the others.
#include "common/gpu.cuh"
#include "pulsar/camera.h"
#include "pulsar/gradient.h"

namespace kp::pulsar {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kSmallTeam = 4, kBlockTeam = 512;

// The kernels of the two smaller teams mostly wait for memory, so more waves help, at the price of registers.
constexpr int kTeamsThreads = 128;
template <class T, int kChannels>
constexpr int kResidentBlocks = sizeof(T) * kChannels == 16 ? 5 : 3;

// The most pixels for each class of sphere. A wave would take too long over a large one, unless there are so
// many that they fill the device; then it is the more efficient team.
enum Queue { kMedium, kLarge, kHuge, kQueues };
constexpr int kSmallPixels = 144, kMediumPixels = 4096, kLargePixels = 65536;
constexpr uint32_t kManyLarge = 4096;

constexpr int kCameraSpheres = 2048, kMaxCameraBlocks = 512;  // for a block, and for an image

template <class T>
struct Temporaries {
  Cells cells;
  PixelSummary<T>* pixels;
  uint32_t *lengths, *queues;  // of each Queue
  T* lens;                     // each sphere's gradient by the lens, if the camera's is wanted
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    summarise_cells(Scene<T> scene, Backward<T> grads, Temporaries<T> temp) {
  __shared__ int32_t wave_stops[kThreads / kMinWave];
  if (grid_thread() < kQueues) temp.lengths[grid_thread()] = 0;
  const Cells& cells = temp.cells;
  for (int64_t cell = blockIdx.x; cell < scene.batch * cells.rows * cells.columns; cell += gridDim.x) {
    const int64_t line = cell / cells.columns, image = line / cells.rows;
    const int x = (cell - line * cells.columns) * kCell + threadIdx.x % kCell;
    int32_t stop = 0;
#pragma unroll
    for (int step = 0; step < kCell; step += kThreads / kCell) {
      const int y = (line - image * cells.rows) * kCell + threadIdx.x / kCell + step;
      if (x >= scene.width || y >= scene.height) continue;
      const int64_t pixel = scene.pixel_at(image, x, y);
      const PixelSummary<T> summary = summarise(scene, grads, pixel);
      temp.pixels[pixel] = summary;
      stop = greater(stop, summary.stop);
    }
    stop = wave_reduce(stop, [](int32_t a, int32_t b) { return greater(a, b); });
    if (lane_index() == 0) wave_stops[wave_index()] = stop;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int wave = 1; wave < kThreads / kWave; ++wave) stop = greater(stop, wave_stops[wave]);
      cells.stops[cell] = stop;
    }
    __syncthreads();
  }
}

// The team's first thread gets the sums. Every team of a wave must call it.
template <int kTeam, class T, int kCount>
KP_DEVICE void team_sum(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) value = wave_sum(value, kTeam < kWave ? kTeam : kWave);
  if constexpr (kTeam > kWave) {
    __shared__ T partial[kCount][kTeam / kMinWave];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane_index() == 0) partial[i][wave_index()] = values[i];
    }
    __syncthreads();
    if (wave_index() == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = wave_sum(partial[i][lane_index() % (kTeam / kWave)], kTeam / kWave);
    }
    __syncthreads();
  }
}

template <class T>
struct Subject {
  int64_t image, slot;
  Sphere<T> sphere;
  Box box;

  KP_DEVICE Subject(const Scene<T>& scene, const Backward<T>& grads, uint32_t slot)
      : image(slot / uint32_t(scene.spheres)),
        slot(slot),
        sphere(project(scene, image, slot - image * scene.spheres, grads.ranks[slot])),
        box(bounds(scene, scene.views[image], sphere)) {}
};

template <class T, int kChannels>
struct PixelData {
  PixelSummary<T> summary;
  T incoming[kChannels];
};

// With `packs`, the channels lie in aligned fours.
template <int kChannels, class T>
KP_DEVICE PixelData<T, kChannels> load_pixel(const PixelSummary<T>* summary, const T* grad, int channels,
                                             bool packs) {
  PixelData<T, kChannels> data{*summary};
#pragma unroll
  for (int c = 0; c < kChannels; c += 4) {
    Pack<T, 4> four = {};
    if (packs && c < channels) four = *reinterpret_cast<const Pack<T, 4>*>(grad + c);
#pragma unroll
    for (int i = 0; i < 4; ++i) data.incoming[c + i] = !packs && c + i < channels ? grad[c + i] : four[i];
  }
  return data;
}

// The team moves over the sphere's box as a patch kPatchWidth wide, once for every kChannels channels.
template <int kChannels, int kTeam, int kPatchWidth, class T>
KP_DEVICE void differentiate(const Scene<T>& scene, const Backward<T>& grads, const Temporaries<T>& temp,
                             const Subject<T>& subject, bool writes) {
  const View<T> view = scene.views[subject.image];
  const int member = threadIdx.x % kTeam;
  writes &= member == 0;
  SphereGradient<T> sum;
  for (int first = 0; first < scene.channels; first += kChannels) {
    const int channels = lesser(kChannels, scene.channels - first);
    const int64_t colour_slot = subject.slot * scene.channels + first;
    T colour[kChannels], colour_sum[kChannels] = {};
#pragma unroll
    for (int c = 0; c < kChannels; ++c) colour[c] = c < channels ? scene.colours[colour_slot + c] : 0;
    const bool packs =
        kChannels > 4 && scene.channels % 4 == 0 && is_aligned(grads.grad_image, sizeof(Pack<T, 4>));

    const auto visit = [&](const Box& part) {
      const int64_t corner = scene.pixel_at(subject.image, 0, part.y0);
      const auto load = [&](int x, int y) {
        const int64_t pixel = corner + ((y - part.y0) * scene.width + x);
        return load_pixel<kChannels>(temp.pixels + pixel, grads.grad_image + pixel * scene.channels + first,
                                     channels, packs);
      };
      const int x0 = part.x0 + member % kPatchWidth;
      int x = x0, y = part.y0 + member / kPatchWidth;
      if (x >= part.x1 || y >= part.y1) return;
      // One loop, not two, so that the teams of a wave do not wait for each other at the end of every row.
      // Where registers allow, the next pixel is loaded during the work on this one.
      constexpr bool kLoadsAhead = sizeof(T) * kChannels == 16;
      PixelData<T, kChannels> next;
      if (kLoadsAhead) next = load(x, y);
      while (y < part.y1) {
        PixelData<T, kChannels> pixel = kLoadsAhead ? next : load(x, y);
        const T column = x, row = y;
        x += kPatchWidth;
        if (x >= part.x1) x = x0, y += kTeam / kPatchWidth;
        if (kLoadsAhead && y < part.y1) next = load(x, y);
        if (first > 0) pixel.summary.response = 0;
        add_pixel(view, subject.sphere, colour, kChannels, column, row, pixel.summary, pixel.incoming, sum,
                  colour_sum);
      }
    };
    if constexpr (kTeam == kSmallTeam) {
      visit(subject.box);
    } else {
      temp.cells.for_each_reached(subject.image, subject.box, subject.sphere.rank, visit);
    }
    team_sum<kTeam>(colour_sum);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (writes && c < channels) grads.colours[colour_slot + c] = colour_sum[c];
    }
  }
  T inputs[kInputFields] = {};
  if (!subject.box.empty()) to_inputs(scene.views[subject.image], subject.sphere, sum, inputs);
  team_sum<kTeam>(inputs);
  if (!writes) return;
  write_inputs(grads, subject.slot, inputs);
  if (grads.cameras) temp.lens[subject.slot] = inputs[kLens];
}

// One atomic addition serves a wave. A queue has room for `slots`.
template <class T>
KP_DEVICE void enqueue(const Temporaries<T>& temp, int64_t slots, Queue queue, uint32_t slot, bool wanted) {
  const LaneMask lanes = ballot(wanted);
  if (lanes == 0) return;
  const uint32_t first =
      shuffle(lane_index() == 0 ? atomic_add(temp.lengths + queue, count_lanes(lanes)) : 0, 0);
  if (wanted) temp.queues[queue * slots + first + count_lanes(lanes & lanes_below())] = slot;
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kTeamsThreads, (kResidentBlocks<T, kChannels>))
    differentiate_small(Scene<T> scene, Backward<T> grads, Temporaries<T> temp) {
  const int64_t slots = scene.batch * scene.spheres;
  const int member = threadIdx.x % kSmallTeam;
  for (int64_t item = grid_thread(); item < round_up(slots * kSmallTeam, kWave); item += grid_threads()) {
    const bool exists = item / kSmallTeam < slots;
    Subject<T> subject(scene, grads, exists ? item / kSmallTeam : 0);
    int64_t reached = 0;
    if (exists && subject.box.area() > kSmallPixels) {
      // Each member takes a band of the box.
      Box band = subject.box;
      const int height = ceil_div(band.y1 - band.y0, kSmallTeam);
      band.y0 += member * height;
      band.y1 = lesser(band.y1, band.y0 + height);
      temp.cells.for_each_reached(subject.image, band, subject.sphere.rank,
                                  [&](const Box& part) { reached += part.area(); });
    }
    if (!exists || subject.box.area() > kSmallPixels) subject.box = {};
    if (any_lane(reached > 0)) {
      reached = wave_sum(reached, kSmallTeam);
      const Queue own = reached <= kMediumPixels ? kMedium : reached <= kLargePixels ? kLarge : kHuge;
      for (int queue = 0; queue < kQueues; ++queue) {
        enqueue(temp, slots, Queue(queue), subject.slot, member == 0 && reached > 0 && own == queue);
      }
    }
    differentiate<kChannels, kSmallTeam, 2>(scene, grads, temp, subject, exists && reached == 0);
  }
}

// Team `team` of `teams` takes its share of its own queue, and of the large spheres if they fall to it.
template <int kChannels, int kTeam, int kPatchWidth, class T>
KP_DEVICE void drain(const Scene<T>& scene, const Backward<T>& grads, const Temporaries<T>& temp, Queue own,
                     int64_t team, int64_t teams) {
  const int64_t slots = scene.batch * scene.spheres;
  const uint32_t large = (temp.lengths[kLarge] >= kManyLarge) == (own == kMedium) ? temp.lengths[kLarge] : 0;
  for (int64_t place = team; place < large + temp.lengths[own]; place += teams) {
    const uint32_t slot = temp.queues[place < large ? kLarge * slots + place : own * slots + place - large];
    differentiate<kChannels, kTeam, kPatchWidth>(scene, grads, temp, Subject<T>(scene, grads, slot), true);
  }
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kTeamsThreads, (kResidentBlocks<T, kChannels>))
    differentiate_by_waves(Scene<T> scene, Backward<T> grads, Temporaries<T> temp) {
  drain<kChannels, kWave, 8>(scene, grads, temp, kMedium, grid_thread() / kWave, grid_threads() / kWave);
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kBlockTeam)
    differentiate_by_blocks(Scene<T> scene, Backward<T> grads, Temporaries<T> temp) {
  drain<kChannels, kBlockTeam, kCell>(scene, grads, temp, kHuge, blockIdx.x, gridDim.x);
}

struct CameraValues {
  double values[sizeof(CameraSums) / sizeof(double)];
};

// `blocks` blocks share an image's spheres.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_for_cameras(Scene<T> scene, Backward<T> grads, const T* lens, int blocks, CameraSums* partial) {
  for (int64_t job = blockIdx.x; job < scene.batch * blocks; job += gridDim.x) {
    const int64_t image = job / blocks, end = (image + 1) * scene.spheres;
    CameraSums sums = {};
    for (int64_t slot = image * scene.spheres + job % blocks * kThreads + threadIdx.x; slot < end;
         slot += blocks * kThreads) {
      sums.add_sphere(scene.views[image], scene.positions + 3 * slot, grads.positions + 3 * slot, lens[slot]);
    }
    auto values = bit_cast<CameraValues>(sums);
    team_sum<kThreads>(values.values);
    if (threadIdx.x == 0) partial[job] = bit_cast<CameraSums>(values);
  }
}

// A wave for an image, and then a lane for a parameter.
template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_cameras(Scene<T> scene, Backward<T> grads, int blocks, const CameraSums* partial) {
  for (int64_t image = grid_thread() / kWave; image < scene.batch; image += grid_threads() / kWave) {
    CameraSums sums = {};
    for (int block = lane_index(); block < blocks; block += kWave)
      sums = sums + partial[image * blocks + block];
    sums = wave_sum(sums);
    if (const int parameter = lane_index(); parameter < scene.camera_size) {
      grads.cameras[image * scene.camera_size + parameter] = camera_gradient(scene, image, sums, parameter);
    }
  }
}

template <class T, int kChannels>
void launch_spheres(const Scene<T>& scene, const Backward<T>& grads, const Temporaries<T>& temp,
                    Stream stream) {
  const int64_t slots = scene.batch * scene.spheres;
  const DeviceInfo& device = device_info(stream);
  const auto blocks = [&](int64_t threads, int per_block, int per_multiprocessor) {
    return lesser<unsigned>(blocks_for(threads, per_block), per_multiprocessor * device.multiprocessors);
  };
  launch(differentiate_small<T, kChannels>, {blocks_for(slots * kSmallTeam, kTeamsThreads), kTeamsThreads},
         stream, scene, grads, temp);
  // The queues' lengths stay on the device. Several blocks for each place there even out the load.
  launch(differentiate_by_waves<T, kChannels>,
         {blocks(slots * device.wave_size, kTeamsThreads, 60), kTeamsThreads}, stream, scene, grads, temp);
  if (scene.pixel_at(1, 0, 0) > kMediumPixels) {
    launch(differentiate_by_blocks<T, kChannels>, {blocks(slots, 1, 2), kBlockTeam}, stream, scene, grads,
           temp);
  }
}

}  // namespace

template <class T>
void backward_gpu(const Scene<T>& scene, const Backward<T>& grads, Workspace& workspace, Stream stream) {
  const int64_t slots = scene.batch * scene.spheres;
  const int camera_blocks = lesser<int64_t>(ceil_div(scene.spheres, kCameraSpheres), kMaxCameraBlocks);
  const Temporaries<T> temp{Cells(scene, workspace),
                            workspace.take<PixelSummary<T>>(scene.pixel_at(scene.batch, 0, 0)),
                            workspace.take<uint32_t>(kQueues), workspace.take<uint32_t>(kQueues * slots),
                            workspace.take<T>(grads.cameras ? slots : 0)};
  CameraSums* partial = workspace.take<CameraSums>(grads.cameras ? scene.batch * camera_blocks : 0);
  if (workspace.measuring()) return;

  const unsigned cells = blocks_for(scene.batch * temp.cells.rows * temp.cells.columns, 1);
  launch(summarise_cells<T>, {cells, kThreads}, stream, scene, grads, temp);
  constexpr int kManyChannels = std::is_same_v<T, float> ? 16 : 4;
  (scene.channels > 4 ? launch_spheres<T, kManyChannels> : launch_spheres<T, 4>)(scene, grads, temp, stream);
  if (!grads.cameras) return;
  launch(sum_for_cameras<T>, {blocks_for(scene.batch * camera_blocks, 1), kThreads}, stream, scene, grads,
         temp.lens, camera_blocks, partial);
  launch(differentiate_cameras<T>, {blocks_for(scene.batch, kThreads / kMaxWave), kThreads}, stream, scene,
         grads, camera_blocks, partial);
}

template void backward_gpu(const Scene<float>&, const Backward<float>&, Workspace&, Stream);
template void backward_gpu(const Scene<double>&, const Backward<double>&, Workspace&, Stream);

}  // namespace kp::pulsar
