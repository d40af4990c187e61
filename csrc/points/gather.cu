// Moving rows by neighbour index: the gather, its adjoint, and the gradient of distances.
#include <algorithm>

#include "points/device.cuh"

namespace kp::points {
namespace {

constexpr int kThreads = 256;

// The row of the whole table that a slot names, or -1 for padding.
__device__ int64_t row_named(const Slots& slots, int64_t slot) {
  const int64_t cloud = slot / (slots.rows * slots.k);
  const int64_t length = slots.lengths ? slots.lengths[cloud] : slots.capacity;
  KP_DEVICE_CHECK(0 <= length && length <= slots.capacity, "knn_gather: a length is outside [0, M]");
  if (length < slots.k && slot % slots.k >= length) return -1;
  const int64_t index = slots.indices[slot];
  KP_DEVICE_CHECK(-1 <= index && index < slots.capacity, "knn_gather: an index is outside [-1, M)");
  return index < 0 ? -1 : cloud * slots.capacity + index;
}

// A block resolves `span` slots, then calls move(element of the slots, element of the table or -1)
// for all their elements, in memory order.
template <class Move>
KP_DEVICE void for_each_element(const Slots& slots, int span, uint32_t width, Move move) {
  __shared__ int64_t rows[kThreads];
  const int64_t first = int64_t{blockIdx.x} * span;
  const int64_t left = slots.count * slots.rows * slots.k - first;
  const uint32_t count = left < span ? static_cast<uint32_t>(left) : span;
  if (threadIdx.x < count) rows[threadIdx.x] = row_named(slots, first + threadIdx.x);
  __syncthreads();
#pragma unroll 4
  for (uint32_t element = threadIdx.x; element < count * width; element += kThreads) {
    const int64_t row = rows[element / width];
    move(first * width + element, row < 0 ? -1 : row * width + element % width);
  }
}

template <class Word>
__global__ void __launch_bounds__(kThreads)
    gather_rows(Slots slots, int span, uint32_t width, const Word* __restrict__ table,
                Word* __restrict__ out) {
  for_each_element(slots, span, width, [=](int64_t slot, int64_t source) {
    Word word{};
    if (source >= 0) word = table[source];
    out[slot] = word;
  });
}

template <class T>
KP_DEVICE void add_to(T* sum, T value) {
  gpu::atomic_add(sum, value);
}
KP_DEVICE void add_to(Pack<float, 4>* sums, Pack<float, 4> values) { gpu::atomic_add(sums->values, values); }

template <class T>
__global__ void __launch_bounds__(kThreads)
    scatter_rows(Slots slots, int span, uint32_t width, const T* __restrict__ values, T* table) {
  for_each_element(slots, span, width, [=](int64_t slot, int64_t target) {
    if (target >= 0) add_to(table + target, values[slot]);
  });
}

template <class Word>
void launch_over_slots(void (*kernel)(Slots, int, uint32_t, const Word*, Word*), const Slots& slots,
                       int64_t width, const void* from, void* to, Stream stream) {
  const int span = static_cast<int>(std::clamp<int64_t>(8 * kThreads / width, 1, kThreads));
  launch_blocks(kernel, ceil_div(slots.count * slots.rows * slots.k, span), kThreads, stream, slots, span,
                static_cast<uint32_t>(width), static_cast<const Word*>(from), static_cast<Word*>(to));
}

// One thread for each coordinate of each query.
template <class T>
__global__ void __launch_bounds__(kThreads) spread_gradient(DistanceGradient<T> job) {
  const int64_t dims = job.queries.dims;
  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = element / dims, cloud = row / job.queries.capacity;
  if (cloud >= job.queries.count) return;
  const int64_t length = cloud_length(job.targets, cloud);
  const bool valid = row % job.queries.capacity < cloud_length(job.queries, cloud);
  const int64_t slots = !valid ? 0 : job.k < length ? job.k : length;
  const int64_t column = cloud * job.targets.capacity * dims + element % dims;
  const T query = job.queries.points[element];
  T sum = 0;
  for (int64_t slot = row * job.k; slot < row * job.k + slots; ++slot) {
    const int64_t index = job.indices[slot];
    if (index < 0) continue;
    KP_DEVICE_CHECK(index < length, "knn_points backward: an index is outside its cloud");
    const T difference = query - job.targets.points[column + index * dims];
    const T share = job.incoming[slot] * slope(difference, job.manhattan);
    sum += share;
    gpu::atomic_add(job.of_targets + column + index * dims, -share);
  }
  job.of_queries[element] = sum;
}

}  // namespace

void gather_gpu(const Slots& slots, const void* table, int64_t row_bytes, void* out, Stream stream) {
  const auto alignment = reinterpret_cast<uintptr_t>(table) | reinterpret_cast<uintptr_t>(out) | row_bytes;
  if (alignment % 16 == 0) {
    launch_over_slots(gather_rows<uint4>, slots, row_bytes / 16, table, out, stream);
  } else if (alignment % 4 == 0) {
    launch_over_slots(gather_rows<uint32_t>, slots, row_bytes / 4, table, out, stream);
  } else if (alignment % 2 == 0) {
    launch_over_slots(gather_rows<uint16_t>, slots, row_bytes / 2, table, out, stream);
  } else {
    launch_over_slots(gather_rows<uint8_t>, slots, row_bytes, table, out, stream);
  }
}

template <class T>
void scatter_add_gpu(const Slots& slots, const T* values, int64_t width, T* table, Stream stream) {
  if (sizeof(T) == 4 && width % 4 == 0 && is_aligned(values, 16) && is_aligned(table, 16)) {
    return launch_over_slots(scatter_rows<Pack<float, 4>>, slots, width / 4, values, table, stream);
  }
  launch_over_slots(scatter_rows<T>, slots, width, values, table, stream);
}

template <class T>
void distance_gradient_gpu(const DistanceGradient<T>& job, Stream stream) {
  const int64_t elements = job.queries.count * job.queries.capacity * job.queries.dims;
  launch_blocks(spread_gradient<T>, ceil_div(elements, kThreads), kThreads, stream, job);
}

template void scatter_add_gpu(const Slots&, const float*, int64_t, float*, Stream);
template void scatter_add_gpu(const Slots&, const double*, int64_t, double*, Stream);
template void distance_gradient_gpu(const DistanceGradient<float>&, Stream);
template void distance_gradient_gpu(const DistanceGradient<double>&, Stream);

}  // namespace kp::points
