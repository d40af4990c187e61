// Reductions along one axis, for any (outer, length, inner).
//
// Each result has `parts` threads, which take its rows in turn. Neighbouring threads hold neighbouring
// columns and then neighbouring rows, so loads are contiguous however narrow the array is. When that leaves
// too few threads, the axis is also cut into chunks, whose results a second launch reduces in the same way.
#include "common/gpu.cuh"
#include "reductions/axis.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // loads that a thread has in flight
// Enough to fill the largest GPUs several times. It is fixed, so that the order of additions is too.
constexpr int64_t kWantedThreads = 1 << 20;
constexpr int64_t kMaxChunks = 65535;  // the limit of a grid's second axis

struct Layout {
  Axis axis;
  gpu::Divider by_inner;
  int width;  // a unit of work is `width` columns, each shared by `parts` threads
  int parts;  // a power of two
  int64_t chunks, chunk_length;

  KP_INLINE int units_per_block() const { return kThreads / (width * parts); }
  KP_INLINE int64_t blocks() const { return ceil_div(ceil_div(axis.columns(), width), units_per_block()); }
};

Layout lay_out(Axis axis, int64_t max_chunks) {
  // With few columns and no chunks, narrower units give more threads. Eight still fill a 32-byte sector.
  const bool starved = axis.columns() < 2048 && max_chunks <= 1;
  const int width = axis.inner <= 32 ? axis.inner : starved ? 8 : 32;
  int parts = 1;
  while (width * parts * 2 <= kThreads && parts * kBatch < axis.length) {
    // Once a wave reads contiguous memory, more parts only lengthen the final exchange.
    const bool enough = axis.columns() * parts >= kWantedThreads && axis.length / parts <= 64;
    if (width * parts >= 16 && enough) break;
    parts *= 2;
  }
  int64_t chunks = lesser(kWantedThreads / (axis.columns() * parts), axis.length / (parts * 2 * kBatch));
  // A second launch costs as much as several rounds of loads, and gains less the fuller the GPU already is.
  const int64_t rounds = axis.length / (parts * kBatch);
  if (rounds <= (axis.columns() * parts >= kWantedThreads / 16 ? 16 : 4)) chunks = 1;
  const int64_t chunk_length =
      round_up(ceil_div(axis.length, greater<int64_t>(1, lesser(chunks, max_chunks))), parts * kBatch);
  return {axis, gpu::Divider(axis.inner), width, parts, ceil_div(axis.length, chunk_length), chunk_length};
}

// T is an element, or else a Value left by the first launch. Without the second bound the compiler saves
// registers by waiting for each load of a batch in turn.
template <class Monoid, class T, bool kLifts, class Out>
__global__ void __launch_bounds__(kThreads,
                                  gpu::resident_blocks(kThreads, sizeof(typename Monoid::Value) == 4 ? 6 : 4))
    reduce_columns(Monoid monoid, Layout layout, const T* input, typename Monoid::Value* partials,
                   Out* output) {
  using Value = typename Monoid::Value;
  __shared__ Value exchange[kThreads];
  const Axis& axis = layout.axis;
  const unsigned width = layout.width, parts = layout.parts;
  const unsigned units = layout.units_per_block();
  const unsigned part = threadIdx.x / width & (parts - 1), unit = threadIdx.x / (width * parts);
  const int64_t first_row = blockIdx.y * layout.chunk_length;
  const int64_t end_row = lesser(first_row + layout.chunk_length, axis.length);
  const int64_t stride = parts * axis.inner;
  const auto lift = [&](T element, int64_t row) {
    if constexpr (kLifts) {
      return monoid.lift(element, row);
    } else {
      return element;
    }
  };

  for (int64_t first_column = int64_t{blockIdx.x} * units * width; first_column < axis.columns();
       first_column += int64_t{gridDim.x} * units * width) {
    const int64_t column = first_column + unit * width + threadIdx.x % width;
    const bool active = unit < units && column < axis.columns();
    const auto [outer, inner] = layout.by_inner(column);
    Value value = Monoid::identity();
    if (active) {
      int64_t row = first_row + part;
      const T* next = input + (outer * axis.length + row) * axis.inner + inner;
      T batch[kBatch];
      for (; row + (kBatch - 1) * parts < end_row; row += kBatch * parts, next += kBatch * stride) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = next[i * stride];
        // Folding each batch by itself keeps the chain of roundings short.
        Value folded = lift(batch[0], row);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) folded = Monoid::combine(folded, lift(batch[i], row + i * parts));
        value = Monoid::combine(value, folded);
      }
      const int left = end_row - row;
      if (left > 0) {
#pragma unroll
        for (int i = 0; i < kBatch - 1; ++i) {
          if (int(i * parts) < left) batch[i] = next[i * stride];
        }
#pragma unroll
        for (int i = 0; i < kBatch - 1; ++i) {
          if (int(i * parts) >= left) break;
          value = Monoid::combine(value, lift(batch[i], row + i * parts));
        }
      }
    }

    if (width == 1 && parts <= gpu::kWave) {
      for (int step = parts / 2; step > 0; step /= 2)
        value = Monoid::combine(value, gpu::shuffle_xor(value, step));
    } else {
      for (unsigned step = parts / 2; step > 0; step /= 2) {
        // A slot is written once and read once, so only the next unit must wait for the readers.
        if (part >= step && part < 2 * step) exchange[threadIdx.x] = value;
        __syncthreads();
        if (active && part < step) value = Monoid::combine(value, exchange[threadIdx.x + step * width]);
      }
      if (parts > 1) __syncthreads();
    }

    if (active && part == 0) {
      if (layout.chunks > 1) {
        partials[(outer * layout.chunks + blockIdx.y) * axis.inner + inner] = value;
      } else {
        output[column] = static_cast<Out>(monoid.finish(value));
      }
    }
  }
}

template <class Monoid, class T, class Out>
void reduce(Monoid monoid, Axis axis, const T* input, Out* output, Workspace& workspace, Stream stream) {
  using Value = typename Monoid::Value;
  const int64_t wanted = lay_out(axis, kMaxChunks).chunks;
  const auto partials = workspace.take_up_to<Value>(0, wanted > 1 ? wanted * axis.columns() : 0);
  if (workspace.measuring()) return;

  const auto grid = [](const Layout& layout) {
    // Blocks with little to do take several units each.
    const int64_t blocks = lesser(layout.blocks(), 4 * kWantedThreads / kThreads);
    return gpu::Grid{dim3(blocks, layout.chunks), kThreads};
  };
  const bool capped = wanted > 1 && partials.count < wanted * axis.columns();
  const Layout first = lay_out(axis, capped ? partials.count / axis.columns() : kMaxChunks);
  gpu::launch(reduce_columns<Monoid, T, true, Out>, grid(first), stream, monoid, first, input, partials.data,
              output);
  if (first.chunks == 1) return;
  const Layout second = lay_out({axis.outer, first.chunks, axis.inner}, 1);
  gpu::launch(reduce_columns<Monoid, Value, false, Out>, grid(second), stream, monoid, second, partials.data,
              static_cast<Value*>(nullptr), output);
}

}  // namespace

void reduce_axis_gpu(const AxisReduction& problem, Workspace& workspace, Stream stream) {
  dispatch_numbers(problem.dtype, [&]<class T>() {
    dispatch_fold<T, true>(problem.fold, [&]<class Out>(auto monoid) {
      reduce(monoid, problem.axis, static_cast<const T*>(problem.input), static_cast<Out*>(problem.output),
             workspace, stream);
    });
  });
}

}  // namespace kp::reductions
