// Reductions along one axis, for any (outer, length, inner).
//
// Each result has `parts` threads, which take its rows in turn. Neighbouring threads hold neighbouring
// columns and then neighbouring rows, so loads are contiguous however narrow the array is. When that leaves
// too few threads, the axis is also cut into chunks, whose results a second launch reduces in the same way.
// Many short columns, and contiguous rows of some length, each have a kernel that wastes less on them.
// The limits between them were measured on an H100.
#include "common/gpu.cuh"
#include "reductions/axis.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // loads that a thread has in flight
// Enough to fill a large GPU once, and several times. They are fixed, so that the order of additions is too.
constexpr int64_t kResidentThreads = 1 << 17, kWantedThreads = 1 << 20;
constexpr int64_t kMaxChunks = 65535;  // the limit of a grid's second axis

// The fold of N elements whose indices are `step` apart. Folding each batch by itself keeps the chain of
// roundings short.
template <int N, class Monoid, class T>
KP_DEVICE typename Monoid::Value fold_batch(const Monoid& monoid, const T* elements, int64_t, int) {
  typename Monoid::Value value = monoid.lift(elements[0], 0);
#pragma unroll
  for (int i = 1; i < N; ++i) value = Monoid::combine(value, monoid.lift(elements[i], 0));
  return value;
}

// Finding the extreme and then its place takes half the instructions of carrying an index along.
template <int N, class V, class T>
KP_DEVICE typename ArgExtreme<V>::Value fold_batch(const ArgExtreme<V>& monoid, const T* elements,
                                                   int64_t first, int step) {
  const V best = fold_batch<N>(monoid.order, elements, 0, 0);
  int found = N - 1;
#pragma unroll
  for (int i = N - 2; i >= 0; --i) {
    const V key = monoid.order.lift(elements[i], 0);
    if (key == best || key != key) found = i;
  }
  return {best, first + found * step};
}

// A monoid over the Values that the first launch left.
template <class Monoid>
struct OfPartials : Monoid {
  KP_INLINE typename Monoid::Value lift(typename Monoid::Value value, int64_t) const { return value; }
};

// The fold over each `parts` neighbouring threads, which the first of them gets. The whole block must call
// it.
template <class Monoid, class Value>
KP_DEVICE Value fold_neighbours(Value value, int parts, Value* exchange) {
  const auto combine = [](Value a, Value b) { return Monoid::combine(a, b); };
  value = gpu::wave_reduce(value, combine, lesser(parts, gpu::kWave));
  if (const int waves = parts / gpu::kWave; waves > 1) {
    if (gpu::lane_index() == 0) exchange[gpu::wave_index()] = value;
    __syncthreads();
    if (gpu::wave_index() & (waves - 1)) return value;
    value = exchange[gpu::wave_index() + (gpu::lane_index() & (waves - 1))];
    value = gpu::wave_reduce(value, combine, waves);
  }
  return value;
}

// How many chunks to cut `rounds` rounds of loads into, to have `wanted` threads where one chunk has
// `threads`.
int64_t chunks_for(int64_t rounds, int64_t threads, int64_t wanted) {
  // A second launch costs as much as a few rounds of loads, and gains less the fuller the GPU already is.
  return rounds <= (threads >= kResidentThreads / 2 ? 16 : 2) ? 1 : lesser(wanted / threads, rounds);
}

// ---- Any layout

struct Layout {
  Axis axis;
  gpu::Divider by_inner;
  int width;  // a unit of work is `width` columns, each shared by `parts` threads
  int parts;  // a power of two
  int64_t chunks, chunk_length;

  KP_INLINE int units_per_block() const { return kThreads / (width * parts); }
  KP_INLINE int64_t blocks() const { return ceil_div(ceil_div(axis.columns(), width), units_per_block()); }
};

Layout lay_out(Axis axis, int element_bytes, int64_t max_chunks) {
  // A small array costs its rounds of loads rather than their bytes, and a block to each column takes fewest.
  const int width = axis.size() <= 1 << 15 && axis.length >= kThreads ? 1 : lesser<int64_t>(axis.inner, 32);
  int parts = 1;
  while (width * parts * 2 <= kThreads && parts * kBatch < axis.length) {
    // Once a wave reads contiguous memory, or little enough for the L1 cache, more parts only lengthen the
    // final exchange.
    const bool gathers = width * parts >= 16 || (width > 1 && axis.length * element_bytes <= 96 * parts);
    if (gathers && axis.columns() * parts >= kResidentThreads / 2 && axis.length / parts <= 256) break;
    parts *= 2;
  }
  // More threads than fit at once even out the end of a long launch, and only add partials to a short one.
  const int64_t wanted = axis.size() < 1 << 25 ? kResidentThreads : kWantedThreads / 2;
  const int64_t chunks = chunks_for(axis.length / (parts * kBatch), axis.columns() * parts, wanted);
  const int64_t chunk_length =
      round_up(ceil_div(axis.length, greater<int64_t>(1, lesser(chunks, max_chunks))), parts * kBatch);
  return {axis, gpu::Divider(axis.inner), width, parts, ceil_div(axis.length, chunk_length), chunk_length};
}

// Without the second bound the compiler saves registers by waiting for each load of a batch in turn.
template <class Monoid, class T, class Out>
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
  gpu::join_chain();

  for (int64_t first_column = int64_t{blockIdx.x} * units * width; first_column < axis.columns();
       first_column += int64_t{gridDim.x} * units * width) {
    const int64_t column = first_column + unit * width + threadIdx.x % width;
    const bool active = unit < units && column < axis.columns();
    const auto [outer, inner] = layout.by_inner(column);
    Value value = Monoid::identity();
    if (active) {
      int64_t row = first_row + part;
      const T* next = input + (outer * axis.length + row) * axis.inner + inner;
      // Narrow elements need longer batches to have as many bytes in flight.
      constexpr int kLongBatch = sizeof(T) <= 2 ? 2 * kBatch : kBatch;
      T batch[kLongBatch];
      const auto take = [&]<int kCount>() {
#pragma unroll
        for (int i = 0; i < kCount; ++i) batch[i] = next[i * stride];
        value = Monoid::combine(value, fold_batch<kCount>(monoid, batch, row, parts));
        row += kCount * parts, next += kCount * stride;
      };
      while (row + (kLongBatch - 1) * parts < end_row) take.template operator()<kLongBatch>();
      if (kLongBatch > kBatch && row + (kBatch - 1) * parts < end_row) take.template operator()<kBatch>();
      const int left = end_row - row;
      if (left > 0) {
#pragma unroll
        for (int i = 0; i < kBatch - 1; ++i) {
          if (int(i * parts) < left) batch[i] = next[i * stride];
        }
#pragma unroll
        for (int i = 0; i < kBatch - 1; ++i) {
          if (int(i * parts) >= left) break;
          value = Monoid::combine(value, monoid.lift(batch[i], row + i * parts));
        }
      }
    }

    if (width == 1) {
      value = fold_neighbours<Monoid>(value, parts, exchange);
      if (parts > gpu::kWave) __syncthreads();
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
        partials[column * layout.chunks + blockIdx.y] = value;
      } else {
        output[column] = static_cast<Out>(monoid.finish(value));
      }
    }
  }
}

// ---- Many short columns: a thread takes several, so that it has enough loads in flight

// combine() for elements that come in order, which spares comparing their indices.
template <class Monoid, class Value>
KP_DEVICE Value append(Value value, Value later, bool is_first) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return Monoid::combine(value, later);
  } else {
    return is_first || (!(later.key <= value.key) && value.key == value.key) ? later : value;
  }
}

template <class T>
constexpr int kShortColumns = sizeof(T) <= 2   ? 8
                              : sizeof(T) == 4 ? 4
                                               : 2;

bool is_short(Axis axis, int64_t element_bytes) {
  if (axis.length <= 4) return axis.columns() >= kResidentThreads / 2;
  if (axis.columns() < 2 * kResidentThreads) return false;
  // With few inner columns a wave's loads are scattered over its slabs, which must then stay in the L1 cache.
  if (axis.inner == 1) return axis.length <= (element_bytes == 8 ? 6 : 12);
  return axis.length <= (element_bytes == 1 ? 7 : axis.inner < 8 ? 10 : 12);
}

// `step` is kThreads divided by `axis.inner`.
template <class Monoid, class T, class Out>
__global__ void __launch_bounds__(kThreads, gpu::resident_blocks(kThreads, 4))
    reduce_short(Monoid monoid, Axis axis, gpu::Divider by_inner, gpu::Divider::Result step, const T* input,
                 Out* output) {
  constexpr int kColumns = kShortColumns<T>, kRows = sizeof(T) <= 2 ? 2 : 4;
  const int64_t first = int64_t{blockIdx.x} * (kColumns * kThreads) + threadIdx.x;
  const int left = lesser<int64_t>(axis.columns() - first, kColumns * kThreads), length = axis.length;
  if (left <= 0) return;
  const int64_t slab = length * axis.inner;
  auto [outer, inner] = by_inner(first);
  const T* next[kColumns] = {input + outer * slab + inner};
#pragma unroll
  for (int j = 1; j < kColumns; ++j) {
    inner += step.remainder;
    const bool wraps = inner >= axis.inner;
    if (wraps) inner -= axis.inner;
    // A column past the end reads its neighbour again.
    next[j] = next[j - 1];
    if (j * kThreads < left)
      next[j] += step.quotient * slab + step.remainder + (wraps ? slab - axis.inner : 0);
  }

  typename Monoid::Value values[kColumns];
#pragma unroll
  for (auto& value : values) value = Monoid::identity();
#pragma unroll 1
  for (int row = 0; row < length; row += kRows) {
    T batch[kRows][kColumns];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row + i >= length) break;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) batch[i][j] = *next[j], next[j] += axis.inner;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row + i >= length) break;
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        values[j] = append<Monoid>(values[j], monoid.lift(batch[i][j], row + i), row + i == 0);
    }
  }
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    if (j * kThreads < left) output[first + j * kThreads] = static_cast<Out>(monoid.finish(values[j]));
  }
}

// ---- Contiguous rows

constexpr int kMaxRowThreads = 1024;
constexpr int kPacks = 4;  // loads that a thread has in flight
constexpr int kMinRowPacks = 8;
template <class T>
constexpr int kPackSize = lesser<int>(16 / sizeof(T), 8);

struct RowLayout {
  Axis axis;
  int log_parts;
  int64_t chunks, chunk_length;
};

RowLayout lay_out_rows(Axis axis, int pack_size, int64_t max_chunks) {
  const int64_t batches = ceil_div(axis.length, pack_size * kPacks);
  // Large blocks pay only where they save the second launch, and all fit at once.
  const int large = axis.outer * kMaxRowThreads <= kResidentThreads ? kMaxRowThreads : kMaxRowThreads / 2;
  const int most = axis.outer * large <= kResidentThreads && batches <= 2 * large ? large : kThreads;
  int parts = 4;
  while (parts < lesser<int64_t>(most, batches) && (parts < 32 || axis.outer * parts < kWantedThreads))
    parts *= 2;
  // With threads to spare, fewer of them waste less on a last round that is nearly empty.
  while (parts > 32 && axis.outer * parts >= 4 * kResidentThreads && batches % parts && batches < 3 * parts)
    parts /= 2;
  const int64_t chunks =
      lesser(chunks_for(ceil_div(batches, parts), axis.outer * parts, kWantedThreads / 2), max_chunks);
  const int64_t chunk_length =
      round_up(ceil_div(axis.length, greater<int64_t>(chunks, 1)), parts * pack_size * kPacks);
  return {axis, __builtin_ctz(parts), ceil_div(axis.length, chunk_length), chunk_length};
}

template <class Monoid, class T, class Out>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    reduce_rows(Monoid monoid, RowLayout layout, const T* input, typename Monoid::Value* partials,
                Out* output) {
  using Value = typename Monoid::Value;
  constexpr int kSize = kPackSize<T>;
  __shared__ Value exchange[kMaxRowThreads / gpu::kWave];
  gpu::join_chain();
  const int parts = 1 << layout.log_parts, part = threadIdx.x & (parts - 1);
  const int64_t row = gpu::grid_thread() >> layout.log_parts, first = blockIdx.y * layout.chunk_length;
  const int64_t count = row < layout.axis.outer ? lesser(layout.chunk_length, layout.axis.length - first) : 0;
  const T* data = input + row * layout.axis.length + first;

  // Whole aligned packs, and single elements from before and after them.
  const int head = lesser<int64_t>(count, -reinterpret_cast<uintptr_t>(data) / sizeof(T) % kSize);
  const auto* packs = reinterpret_cast<const Pack<T, kSize>*>(data + head);
  const int64_t pack_count = uint64_t(count - head) / kSize;
  const int singles = count - pack_count * kSize;
  const auto place_of = [&](int single) { return single < head ? single : single + pack_count * kSize; };
  T single = part < singles ? data[place_of(part)] : T{};

  Value value = Monoid::identity();
#pragma unroll 1
  for (int64_t pack = part; pack < pack_count; pack += kPacks * parts) {
    const int left = lesser<int64_t>(pack_count - pack, kPacks * parts);
    Pack<T, kSize> loaded[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * parts < left) loaded[i] = packs[pack + i * parts];
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t index = first + head + (pack + i * parts) * kSize;
      if (i * parts < left)
        value = Monoid::combine(value, fold_batch<kSize>(monoid, &loaded[i][0], index, 1));
    }
  }
#pragma unroll 1
  for (int next = part; next < singles; next += parts) {
    if (next > part) single = data[place_of(next)];
    value = Monoid::combine(value, monoid.lift(single, first + place_of(next)));
  }

  value = fold_neighbours<Monoid>(value, parts, exchange);
  if (part > 0 || count == 0) return;
  if (layout.chunks > 1) {
    partials[row * layout.chunks + blockIdx.y] = value;
  } else {
    output[row] = static_cast<Out>(monoid.finish(value));
  }
}

template <class Monoid, class T, class Out>
void reduce(Monoid monoid, Axis axis, const T* input, Out* output, Workspace& workspace, Stream stream) {
  using Value = typename Monoid::Value;
  if (is_short(axis, sizeof(T))) {
    if (workspace.measuring()) return;
    const unsigned blocks = gpu::exact_blocks(ceil_div(axis.columns(), kShortColumns<T> * kThreads));
    const gpu::Divider::Result step{kThreads / axis.inner, kThreads % axis.inner};
    return gpu::launch(reduce_short<Monoid, T, Out>, {blocks, kThreads}, stream, monoid, axis,
                       gpu::Divider(axis.inner), step, input, output);
  }
  const bool by_rows = axis.inner == 1 && axis.length >= kMinRowPacks * kPackSize<T>;
  int64_t chunks = by_rows ? lay_out_rows(axis, kPackSize<T>, kMaxChunks).chunks
                           : lay_out(axis, sizeof(T), kMaxChunks).chunks;
  const auto partials = workspace.take_up_to<Value>(0, chunks > 1 ? chunks * axis.columns() : 0);
  if (workspace.measuring()) return;

  const auto grid = [](const Layout& layout) {
    // Blocks with little to do take several units each.
    const int64_t blocks = lesser(layout.blocks(), 4 * kWantedThreads / kThreads);
    return gpu::Grid{dim3(blocks, layout.chunks), kThreads};
  };
  const bool capped = chunks > 1 && partials.count < chunks * axis.columns();
  const int64_t max_chunks = capped ? partials.count / axis.columns() : kMaxChunks;
  if (by_rows) {
    const RowLayout first = lay_out_rows(axis, kPackSize<T>, max_chunks);
    const int threads = greater(1 << first.log_parts, kThreads / 2);
    chunks = first.chunks;
    const dim3 blocks(gpu::exact_blocks(ceil_div(axis.outer << first.log_parts, threads)), chunks);
    gpu::launch(reduce_rows<Monoid, T, Out>, {blocks, dim3(threads)}, stream, monoid, first, input,
                partials.data, output);
  } else {
    const Layout first = lay_out(axis, sizeof(T), max_chunks);
    chunks = first.chunks;
    gpu::launch(reduce_columns<Monoid, T, Out>, grid(first), stream, monoid, first, input, partials.data,
                output);
  }
  if (chunks == 1) return;
  const Layout second = lay_out({axis.columns(), chunks, 1}, sizeof(Value), 1);
  gpu::launch_chained(reduce_columns<OfPartials<Monoid>, Value, Out>, grid(second), stream,
                      OfPartials<Monoid>{monoid}, second, partials.data, static_cast<Value*>(nullptr),
                      output);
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
