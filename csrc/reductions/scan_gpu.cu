// Inclusive scans along one axis. Both kernels combine values in an order that the shape alone decides, so
// float results repeat bit for bit.
#include "reductions/axis.h"
#include "reductions/look_back.cuh"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;

// ---- Contiguous rows (inner == 1): one pass over the flat array, restarting at each row.

// Odd, so that threads reading their own consecutive items hit different shared-memory banks.
template <class Value>
constexpr int kItems = sizeof(Value) == 4   ? 31
                       : sizeof(Value) == 8 ? 15
                                            : 7;

constexpr int64_t kMaxShortRow = 128, kMaxShortRowsSize = 1 << 19;

// Tiles spend most of their time waiting for each other, so the speed depends on how many fit on a
// multiprocessor. Copies that bypass the registers raise that from 5 to 7: 81% to 86% of copy on an H100.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
template <class Array>
constexpr bool kCopiesDirectly = Array::kReadsValues && sizeof(typename Array::Value) <= 8;
#else
template <class Array>
constexpr bool kCopiesDirectly = false;
#endif

template <class T>
KP_DEVICE void start_copy(T* shared, const T* global) {
#if defined(__CUDA_ARCH__)
  const unsigned address = __cvta_generic_to_shared(shared);
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(global));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" : : "r"(address), "l"(global), "n"(sizeof(T)));
  }
#endif
}

template <class Array>
__global__ void __launch_bounds__(kThreads,
                                  gpu::resident_blocks(kThreads, !kCopiesDirectly<Array>              ? 4
                                                                 : sizeof(typename Array::Value) == 4 ? 7
                                                                                                      : 6))
    scan_rows(Array array, int64_t size, int64_t length, gpu::Divider by_length, bool reverse,
              Post<typename Array::Value>* posts) {
  using Monoid = typename Array::Monoid;
  using Value = typename Array::Value;
  constexpr int kCount = kItems<Value>, kTile = kThreads * kCount;
  alignas(16) __shared__ Value values[kTile];

  const unsigned tile = claim_tile(posts);
  const int64_t first = int64_t{tile} * kTile;
  // Item i of this thread is kThreads * i places on. A constant step makes those immediate offsets.
  const int left = lesser<int64_t>(size - first, kTile) - threadIdx.x;
  const auto in_direction = [&](auto move) {
    if (reverse) {
      move(array.from(size - 1 - first - threadIdx.x), std::integral_constant<int, -kThreads>{});
    } else {
      move(array.from(first + threadIdx.x), std::integral_constant<int, kThreads>{});
    }
  };

  if constexpr (kCopiesDirectly<Array>) {
    if (!reverse && first + kTile <= size && is_aligned(array.input, 16)) {
      const auto* packs = reinterpret_cast<const uint4*>(array.input + first);
#pragma unroll
      for (int i = 0; i < sizeof values / 16; i += kThreads) {
        if (i + threadIdx.x < sizeof values / 16)
          start_copy(reinterpret_cast<uint4*>(values) + i + threadIdx.x, packs + i + threadIdx.x);
      }
    } else {
      in_direction([&](Array part, auto step) {
#pragma unroll 8
        for (int i = 0; i * kThreads < left; ++i)
          start_copy(values + i * kThreads + threadIdx.x, part.input + i * step);
      });
    }
    asm volatile("cp.async.wait_all;" : : : "memory");
  } else {
    typename Array::Element elements[kCount] = {};
    in_direction([&](Array part, auto step) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i * kThreads < left) elements[i] = part.fetch(i * step);
      }
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i * kThreads + threadIdx.x] = static_cast<Value>(elements[i]);
  }
  uint32_t restarts = 0;
  if (length < size) {
    const int64_t column = by_length(first + threadIdx.x * kCount).remainder;
    const int gap = lesser<int64_t>(length, kCount);
    for (int i = column == 0 ? 0 : lesser<int64_t>(length - column, kCount); i < kCount; i += gap)
      restarts |= 1u << i;
  }
  __syncthreads();

  // The items are read twice rather than kept, because registers would limit how many tiles can wait at once.
  Value* mine = values + threadIdx.x * kCount;
  const auto advance = [&](Value value, int i) {
    return restarts >> i & 1 ? mine[i] : Monoid::combine(value, mine[i]);
  };
  Carry<Value> own{mine[0], restarts != 0};
#pragma unroll
  for (int i = 1; i < kCount; ++i) own.value = advance(own.value, i);
  Carry<Value> before = scan_block_exclusive<Monoid, kThreads, 1>(own, 1);
  if (posts)
    before = join<Monoid>(look_back<Monoid, kThreads, false>(posts, tile, join<Monoid>(before, own)), before);
  const uint32_t continuing = ~restarts & (restarts - 1);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    own.value = i == 0 ? mine[0] : advance(own.value, i);
    mine[i] = continuing >> i & 1 ? Monoid::combine(before.value, own.value) : own.value;
  }
  __syncthreads();

  in_direction([&](Array part, auto step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Value value = values[i * kThreads + threadIdx.x];
      if (i * kThreads < left) part.store(i * step, value);
    }
  });
}

template <class Value>
int64_t tiles_for(int64_t size) {
  return ceil_div(size, kThreads * kItems<Value>);
}

// A single tile needs no tree.
template <class Value>
Post<Value>* take_posts(int64_t size, Workspace& workspace) {
  const int64_t tiles = tiles_for<Value>(size);
  return tiles > 1 ? workspace.take<Post<Value>>(posts_for(tiles)) : nullptr;
}

// For a small array, where a tile's long walk would be most of the time: whole rows to a wave.
template <class Array>
__global__ void __launch_bounds__(kThreads) scan_short_rows(Array array, int size, int length, bool reverse) {
  using Monoid = typename Array::Monoid;
  const int lane = gpu::lane_index(), span = greater(gpu::kWave / length, 1) * length;
  const int first = int(gpu::grid_thread()) / gpu::kWave * span;
  const int left = lesser(span, size - first) - lane;
  const auto place = [&](int i) {
    const int step = first + lane + i * gpu::kWave;
    return reverse ? size - 1 - step : step;
  };
  constexpr int kRounds = kMaxShortRow / gpu::kWave;
  typename Array::Value values[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    values[i] = i * gpu::kWave < left ? array.load(place(i)) : Monoid::identity();
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (i * gpu::kWave >= span) break;
    values[i] = scan_wave<Monoid>(values[i], gpu::ballot(lane % length == 0), 1).value;
    if (i > 0) values[i] = Monoid::combine(gpu::shuffle(values[i - 1], gpu::kWave - 1), values[i]);
    if (i * gpu::kWave < left) array.store(place(i), values[i]);
  }
}

template <class Array, class Value>
void launch_rows(Array array, int64_t size, int64_t length, bool reverse, Post<Value>* posts, Stream stream) {
  if (length <= kMaxShortRow && size <= kMaxShortRowsSize) {
    const int wave = gpu::device_info(stream).wave_size;
    const int64_t blocks = ceil_div(size / length, greater<int64_t>(wave / length, 1) * (kThreads / wave));
    return gpu::launch(scan_short_rows<Array>, {unsigned(blocks), kThreads}, stream, array, int(size),
                       int(length), reverse);
  }
  const int64_t tiles = tiles_for<Value>(size);
  const gpu::Grid grid{gpu::exact_blocks(tiles), kThreads};
  const gpu::Divider by_length(length);
  if (tiles == 1)
    return gpu::launch(scan_rows<Array>, grid, stream, array, size, length, by_length, reverse, nullptr);
  clear_posts(posts, tiles, stream);
  gpu::launch_chained(scan_rows<Array>, grid, stream, array, size, length, by_length, reverse, posts);
}

// ---- Strided columns (inner > 1): a thread walks down one chunk of one column. Where the columns alone give
// too few threads, a first launch totals the chunks, and a row scan turns the totals into starting values.

constexpr int64_t kEnoughColumns = 1 << 15;
constexpr int64_t kWantedThreads = 1 << 19;
constexpr int64_t kMinChunkLength = 16;

struct Chunking {
  Axis axis;
  int64_t chunks, chunk_length;
  gpu::Divider by_inner, by_chunks;
  bool reverse;
};

// `totals` is (outer, inner, chunks). A thread has kBatch loads in flight.
template <class Array, int kBatch>
__global__ void __launch_bounds__(kThreads)
    scan_columns(Array array, Chunking chunking, bool only_totals, typename Array::Value* totals) {
  using Monoid = typename Array::Monoid;
  using Value = typename Array::Value;
  gpu::join_chain();
  const Axis& axis = chunking.axis;
  if (gpu::grid_thread() >= axis.columns() * chunking.chunks) return;
  const auto [strip, inner] = chunking.by_inner(gpu::grid_thread());
  const auto [outer, chunk] = chunking.by_chunks(strip);
  const int64_t first = chunk * chunking.chunk_length;
  const int64_t slot = (outer * axis.inner + inner) * chunking.chunks + chunk;
  const int64_t stride = chunking.reverse ? -axis.inner : axis.inner;
  int64_t place =
      (outer * axis.length + (chunking.reverse ? axis.length - 1 - first : first)) * axis.inner + inner;

  Value value = chunk > 0 && !only_totals ? totals[slot - 1] : Monoid::identity();
  for (int64_t left = lesser(chunking.chunk_length, axis.length - first); left > 0;
       left -= kBatch, place += kBatch * stride) {
    const int count = lesser<int64_t>(left, kBatch);
    typename Array::Element batch[kBatch];  // not yet converted, which would wait for each load in turn
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count) batch[i] = array.fetch(place + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= count) break;
      value = Monoid::combine(value, static_cast<Value>(batch[i]));
      if (!only_totals) array.store(place + i * stride, value);
    }
  }
  if (only_totals) totals[slot] = value;
}

constexpr int kTinyLength = 3, kTinyColumns = 4;

// Columns so short that a thread must take several to have enough loads in flight.
template <class Array>
__global__ void __launch_bounds__(kThreads)
    scan_tiny_columns(Array array, Axis axis, gpu::Divider by_inner, bool reverse) {
  using Monoid = typename Array::Monoid;
  const int64_t first = int64_t{blockIdx.x} * (kTinyColumns * kThreads) + threadIdx.x;
  const int64_t stride = reverse ? -axis.inner : axis.inner;
  const int left = lesser<int64_t>(axis.columns() - first, kTinyColumns * kThreads), length = axis.length;
  int64_t places[kTinyColumns];
  typename Array::Element batch[kTinyColumns][kTinyLength];
#pragma unroll
  for (int j = 0; j < kTinyColumns; ++j) {
    const auto [outer, inner] = by_inner(first + j * kThreads);
    places[j] = (outer * length + (reverse ? length - 1 : 0)) * axis.inner + inner;
#pragma unroll
    for (int i = 0; i < kTinyLength; ++i) {
      if (j * kThreads < left && i < length) batch[j][i] = array.fetch(places[j] + i * stride);
    }
  }
#pragma unroll
  for (int j = 0; j < kTinyColumns; ++j) {
    auto value = Monoid::identity();
#pragma unroll
    for (int i = 0; i < kTinyLength; ++i) {
      if (j * kThreads >= left || i >= length) break;
      value = Monoid::combine(value, static_cast<typename Array::Value>(batch[j][i]));
      array.store(places[j] + i * stride, value);
    }
  }
}

template <class Array>
void scan(Array array, Axis axis, bool reverse, Workspace& workspace, Stream stream) {
  using Value = typename Array::Value;
  if (axis.inner == 1 || axis.length == 1) {
    Post<Value>* posts = take_posts<Value>(axis.size(), workspace);
    if (!workspace.measuring()) launch_rows(array, axis.size(), axis.length, reverse, posts, stream);
    return;
  }

  const int64_t columns = axis.columns();
  if (axis.length <= kTinyLength && columns >= kWantedThreads / 2) {
    if (workspace.measuring()) return;
    const gpu::Grid grid{gpu::exact_blocks(ceil_div(columns, kTinyColumns * kThreads)), kThreads};
    return gpu::launch(scan_tiny_columns<Array>, grid, stream, array, axis, gpu::Divider(axis.inner),
                       reverse);
  }
  const bool chunked = columns < kEnoughColumns && axis.length > 8 * kMinChunkLength;
  const int64_t wanted =
      chunked ? lesser(kWantedThreads / columns, axis.length / kMinChunkLength) * columns : 0;
  Post<Value>* posts = take_posts<Value>(wanted, workspace);
  const auto totals = workspace.take_up_to<Value>(0, wanted);
  if (workspace.measuring()) return;

  const int64_t chunk_length =
      round_up(ceil_div(axis.length, greater<int64_t>(totals.count / columns, 1)), kMinChunkLength);
  const int64_t chunks = ceil_div(axis.length, chunk_length);
  const Chunking chunking{axis,   chunks, chunk_length, gpu::Divider(axis.inner), gpu::Divider(chunks),
                          reverse};
  // Few threads are spread over more multiprocessors, since their loads may be scattered.
  const unsigned threads = columns * chunks < kEnoughColumns / 4 ? 32 : kThreads;
  const gpu::Grid grid{gpu::exact_blocks(ceil_div(columns * chunks, threads)), threads};
  // A short batch leaves registers for more threads.
  const auto kernel = axis.length <= 8 ? scan_columns<Array, 4> : scan_columns<Array, 64 / sizeof(Value)>;
  if (chunks > 1) {
    gpu::launch(kernel, grid, stream, array, chunking, true, totals.data);
    launch_rows(ScannedArray<typename Array::Monoid, Value, Value>{totals.data, totals.data},
                columns * chunks, chunks, false, posts, stream);
  }
  gpu::launch_chained(kernel, grid, stream, array, chunking, false, totals.data);
}

}  // namespace

void scan_axis_gpu(const AxisScan& problem, Workspace& workspace, Stream stream) {
  dispatch_scan<float>(problem,
                       [&](auto array) { scan(array, problem.axis, problem.reverse, workspace, stream); });
}

}  // namespace kp::reductions
