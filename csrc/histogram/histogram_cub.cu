// The `cub` backend. CUB's bins are all half open, which is just what thresholds describe.
#include <cub/device/device_histogram.cuh>

#include "common/cub.cuh"
#include "histogram/histogram.h"

namespace kp::histogram {
namespace {

constexpr int kThreads = 256;

template <class K>
__global__ void write_thresholds(Edges edges, K* thresholds) {
  const int64_t i = gpu::grid_thread();
  if (i <= edges.bins) thresholds[i] = Locator<K>::threshold(edges, i, true);
}

__global__ void widen(const unsigned* counts, int bins, int64_t* totals) {
  if (const int64_t i = gpu::grid_thread(); i < bins) totals[i] = counts[i];
}

}  // namespace

void fill_histogram_cub(const Problem& problem, Workspace& workspace, Stream stream) {
  KP_CHECK(problem.size <= INT32_MAX, "CUB counts in 32 bits");
  dispatch<float>(problem.dtype, [&]<class T>() {
    const int bins = problem.edges.bins;
    const gpu::Grid grid{gpu::exact_blocks(ceil_div(bins + 1, kThreads)), kThreads};
    T* thresholds = workspace.take<T>(bins + 1);
    unsigned* counts = workspace.take<unsigned>(bins);
    if (!workspace.measuring()) gpu::launch(write_thresholds<T>, grid, stream, problem.edges, thresholds);
    gpu::run_cub(workspace, [&](void* memory, size_t& bytes) {
      return cub::DeviceHistogram::HistogramRange(memory, bytes, static_cast<const T*>(problem.x), counts,
                                                  bins + 1, thresholds, static_cast<int>(problem.size),
                                                  gpu::native(stream));
    });
    if (!workspace.measuring())
      gpu::launch(widen, grid, stream, counts, bins, static_cast<int64_t*>(problem.totals));
  });
}

}  // namespace kp::histogram
