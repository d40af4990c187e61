// Runs the sphere renderer's GPU kernels on the host, for test_pulsar_waves.py.
#include <numeric>

#include "common/error.cpp"
#include "pulsar/backward_gpu.cu"
#include "pulsar/forward_gpu.cu"

const kp::gpu::DeviceInfo& kp::gpu::device_info(Stream) {
  static const DeviceInfo info{.multiprocessors = 1, .wave_size = kWave};
  return info;
}

namespace {

using namespace kp::pulsar;

template <class Kernel>
void with_dirty_workspace(const Kernel& kernel) {
  kp::Workspace measure;
  kernel(measure);
  std::vector<char> memory(measure.bytes_to_allocate(0), 0x55);
  kp::Workspace workspace(memory.data(), memory.size());
  kernel(workspace);
}

}  // namespace

// Returns the width of a wave. The arrays are in the order of the test's lists.
extern "C" __attribute__((visibility("default"))) int render_and_differentiate(const int* sizes,
                                                                               const double* limits,
                                                                               double** arrays, float* info) {
  const int batch = sizes[0], spheres = sizes[1], width = sizes[2], height = sizes[3],
            pixels = batch * width * height;
  std::vector<View<double>> views(batch);
  std::vector<int64_t> keys(batch * spheres), order(batch * spheres);
  std::vector<int32_t> ranks(batch * spheres), stops(pixels);
  std::vector<double> sums(2 * pixels);
  double status[2];

  const Scene<double> scene{batch,     spheres,   width,     height,    sizes[4],  sizes[5],
                            arrays[0], arrays[1], arrays[2], arrays[3], arrays[4], views.data()};
  const Options options{false, false, false, limits[0], limits[1], limits[2], 1e-6, limits[3]};
  const Verdict verdict = prepare_gpu(scene, options, {views.data(), keys.data(), status}, {});
  for (int first = 0; first < batch * spheres; first += spheres) {
    const auto begin = order.begin() + first, end = begin + spheres;
    std::iota(begin, end, 0);
    std::stable_sort(begin, end, [&](int64_t a, int64_t b) { return keys[first + a] < keys[first + b]; });
  }
  const int64_t* sorted = spheres < 1000 ? nullptr : order.data();
  const Rendering<double> out{arrays[5], keys.data(), sorted,      INT32_MAX,    sizes[6],    false,
                              arrays[7], info,        sums.data(), stops.data(), ranks.data()};
  with_dirty_workspace([&](kp::Workspace& workspace) { render_gpu(scene, out, workspace, {}); });
  const Backward<double> grads{arrays[6], out.image, out.sums,   out.stops,  out.ranks,
                               arrays[8], arrays[9], arrays[10], arrays[11], arrays[12]};
  with_dirty_workspace([&](kp::Workspace& workspace) { backward_gpu(scene, grads, workspace, {}); });
  return verdict.valid ? kp::gpu::kWave : 0;
}
