// Moving rows by neighbour index on the CPU. One thread adds into each element, so gradients always repeat.
#include <cstring>

#include "common/cpu.h"
#include "points/points.h"

namespace kp::points {
namespace {

// Calls move(slot, row of the whole table or -1) for the slots of rows [begin, end) of the whole batch.
template <class Move>
KP_INLINE void for_each_slot(const Slots& slots, int64_t begin, int64_t end, Move move) {
  const int64_t k = slots.k, capacity = slots.capacity;
  for (int64_t row = begin; row < end;) {
    const int64_t cloud = row / slots.rows, length = slots.lengths ? slots.lengths[cloud] : capacity;
    for (const int64_t last = lesser(end, (cloud + 1) * slots.rows); row < last; ++row) {
      for (int64_t slot = 0; slot < k; ++slot) {
        const int64_t index = slot < length ? slots.indices[row * k + slot] : -1;
        KP_CHECK(-1 <= index && index < capacity, "index ", index, " is outside [-1, ", capacity, ")");
        move(row * k + slot, index < 0 ? -1 : cloud * capacity + index);
      }
    }
  }
}

constexpr int64_t kGrainElements = 1 << 15;

// Calls body(cloud, first column, end column), cutting wide rows where there are fewer clouds than threads.
template <class Body>
void for_each_strip(int64_t clouds, int64_t slots, int64_t width, const Body& body) {
  const int64_t strips = greater<int64_t>(1, lesser(thread_count() / clouds, width / 32));
  parallel_for(clouds * strips, kGrainElements * strips / (slots * width), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      body(i / strips, width * (i % strips) / strips, width * (i % strips + 1) / strips);
    }
  });
}

}  // namespace

void gather_cpu(const Slots& slots, const void* table, int64_t row_bytes, void* out) {
  parallel_for(slots.count * slots.rows, 4 * kGrainElements / (slots.k * row_bytes),
               [&](int64_t begin, int64_t end) {
                 const auto copy_rows = [&](auto bytes) {
                   for_each_slot(slots, begin, end, [=](int64_t slot, int64_t row) {
                     char* to = static_cast<char*>(out) + slot * bytes;
                     row < 0 ? std::memset(to, 0, bytes)
                             : std::memcpy(to, static_cast<const char*>(table) + row * bytes, bytes);
                   });
                 };
                 // Points in three dimensions are the common case, and too short for a call to memcpy.
                 row_bytes == 12 ? copy_rows(std::integral_constant<int64_t, 12>{}) : copy_rows(row_bytes);
               });
}

template <class T>
void scatter_add_cpu(const Slots& slots, const T* values, int64_t width, T* table) {
  for_each_strip(slots.count, slots.rows * slots.k, width, [&](int64_t cloud, int64_t first, int64_t end) {
    for_each_slot(slots, cloud * slots.rows, (cloud + 1) * slots.rows, [=](int64_t slot, int64_t row) {
      if (row < 0) return;
#pragma omp simd
      for (int64_t d = first; d < end; ++d) table[row * width + d] += values[slot * width + d];
    });
  });
}

template <class T>
void distance_gradient_cpu(const DistanceGradient<T>& job) {
  const int64_t dims = job.queries.dims, rows = job.queries.capacity;
  for_each_strip(job.queries.count, rows * job.k, dims, [&](int64_t cloud, int64_t first, int64_t end) {
    const int64_t length = job.targets.length(cloud);
    for (int64_t row = cloud * rows; row < cloud * rows + job.queries.length(cloud); ++row) {
      for (int64_t slot = row * job.k; slot < row * job.k + lesser(job.k, length); ++slot) {
        const int64_t index = job.indices[slot];
        if (index < 0) continue;
        KP_CHECK(index < length, "index ", index, " is outside its cloud of ", length, " points");
        const int64_t target = (cloud * job.targets.capacity + index) * dims;
        const T incoming = job.incoming[slot];
#pragma omp simd
        for (int64_t d = first; d < end; ++d) {
          const T share =
              incoming *
              slope(job.queries.points[row * dims + d] - job.targets.points[target + d], job.manhattan);
          job.of_queries[row * dims + d] += share;
          job.of_targets[target + d] -= share;
        }
      }
    }
  });
}

template void scatter_add_cpu(const Slots&, const float*, int64_t, float*);
template void scatter_add_cpu(const Slots&, const double*, int64_t, double*);
template void distance_gradient_cpu(const DistanceGradient<float>&);
template void distance_gradient_cpu(const DistanceGradient<double>&);

}  // namespace kp::points
