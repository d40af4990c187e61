// Segment reductions and the CSR product, balanced by elements.
//
// The merged sequence of rows and end marks (see Split) is cut into
// tiles of equal length, one a block, so neither a huge segment nor a million empty ones can load
// one block more than another. A block reduces the segments that lie within its tile, and leaves
// the two that cross its edges to `finish_crossing_segments`. The order of every addition follows
// from the offsets alone, so results repeat bit for bit.
#include "reductions/block_scan.cuh"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;
// Odd, so that threads reading their own consecutive items hit different shared-memory banks.
constexpr int kItems = 15;
constexpr int kFinishThreads = 1024;
constexpr int kSearchLanes = 8;
// Up to about one resident wave of blocks, each searching for itself is cheaper than a launch.
constexpr int64_t kMaxSelfSearchingBlocks = 512;

template <class Value>
struct Tiling {
  Segments segments;
  int64_t tiles;
  int log_width;                  // a tile holds (kThreads >> log_width) * kItems rows or end marks
  int64_t first_column, columns;  // the strip of columns that this launch covers
  int64_t column_groups;
  bool splits_known;
  Split* splits;  // tiles + 1
  Value* heads;   // (tiles, columns): what a tile adds to the first segment that ends in it
  Value* tails;   // (tiles, columns): what it adds to the segment that is still open at its end
};

KP_INLINE constexpr int tile_length(int log_width) { return (kThreads >> log_width) * kItems; }

// One message for both operations would leave the user guessing which argument is at fault.
KP_DEVICE void require_valid_offsets(bool valid, const Segments& segments) {
  if (segments.is_csr) {
    KP_DEVICE_CHECK(valid, "csr_matvec: " KP_BAD_INDPTR);
  } else {
    KP_DEVICE_CHECK(valid, "segment_reduce: " KP_BAD_OFFSETS);
  }
}

// Where the merged sequence stands after `steps` steps. Groups of kSearchLanes lanes search
// together, since each round costs a trip to memory; the whole wave must call it.
KP_DEVICE Split find_split_together(const Segments& segments, int64_t steps) {
  const int64_t first_row = segments.offsets[0];
  const int64_t last_row = segments.offsets[segments.count];
  require_valid_offsets(0 <= first_row && first_row <= last_row && last_row <= segments.rows, segments);
  steps = lesser(steps, last_row - first_row + segments.count);

  const int lane = threadIdx.x % kSearchLanes;
  const int group_shift = gpu::lane_index() - lane;
  int64_t low = greater<int64_t>(0, steps - (last_row - first_row));
  int64_t high = lesser(steps, segments.count);
  while (gpu::ballot(low < high)) {
    const int64_t stride = (high - low) / (kSearchLanes + 1) + 1;
    const int64_t probe = low + (lane + 1) * stride - 1;
    const bool ended = probe < high && segments.end_mark(probe, first_row) < steps;
    // Counting only the leading votes keeps the range shrinking when offsets are out of order.
    const unsigned votes = gpu::ballot(ended) >> group_shift & ((1u << kSearchLanes) - 1);
    low += gpu::first_lane(~votes) * stride;
    high = lesser(high, low + stride - 1);
  }
  return {low, first_row + steps - low};
}

__global__ void __launch_bounds__(kThreads)
    find_splits(Segments segments, int64_t tiles, int length, Split* splits) {
  const int64_t tile = gpu::grid_thread() / kSearchLanes;
  const Split split = find_split_together(segments, lesser(tile, tiles) * length);
  if (tile <= tiles && threadIdx.x % kSearchLanes == 0) splits[tile] = split;
}

template <class T>
struct DenseRows {
  static constexpr int kMaxWidth = kMaxBlockWidth;
  static constexpr int kResidentBlocks = sizeof(T) > 4 || std::is_integral_v<T> ? 3 : 5;
  const T* data;
  int64_t width;

  // Loads rows `first + min(row + i * stride, last)`. Clamping instead of branching lets all the
  // loads leave before the first one returns.
  template <class Monoid, class Value>
  KP_DEVICE void load(const Monoid& monoid, int64_t first, int row, int stride, int last, int64_t column,
                      Value (&items)[kItems]) const {
    const T* origin = data + first * width + column;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      items[i] = monoid.lift(origin[lesser(row + i * stride, last) * width], 0);
    }
  }
};

template <class T, class Index>
struct CsrProducts {
  static constexpr int kMaxWidth = 1;
  static constexpr int kResidentBlocks = sizeof(T) + sizeof(Index) > 8 ? 3 : 4;
  CsrEntries<T, Index> entries;

  template <class Monoid, class Value>
  KP_DEVICE void load(const Monoid&, int64_t first, int row, int stride, int last, int64_t,
                      Value (&items)[kItems]) const {
    const auto [indices, data, x, x_size] = entries;
    Index columns[kItems];
    bool valid = true;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int entry = lesser(row + i * stride, last);
      // The matrix is read once; it should not push x out of the caches.
      columns[i] = gpu::load_streaming(indices + first + entry);
      items[i] = static_cast<Value>(gpu::load_streaming(data + first + entry));
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) valid &= columns[i] >= 0 && columns[i] < x_size;
    KP_DEVICE_CHECK(valid, "csr_matvec: " KP_BAD_INDICES);
#pragma unroll
    for (int i = 0; i < kItems; ++i) items[i] *= static_cast<Value>(x[columns[i]]);
  }
};

template <class Monoid, class Source, class Out>
__global__ void __launch_bounds__(kThreads, Source::kResidentBlocks)
    reduce_tiles(Monoid monoid, Source source, Tiling<typename Monoid::Value> tiling,
                 SegmentOutput<Out> out) {
  using Value = typename Monoid::Value;
  __shared__ Value values[kThreads * kItems];
  // ends[s + 1] is the row, counted within the tile, before which its segment s ends.
  __shared__ uint16_t ends[kThreads * kItems + 1];
  // A byte for each row that starts a segment, 16 a thread: plain stores, where bits need atomics.
  __shared__ uint4 restart_bytes[kThreads];
  __shared__ Split found[2];

  const Segments& segments = tiling.segments;
  const int log_width = Source::kMaxWidth == 1 ? 0 : tiling.log_width;
  const int width = 1 << log_width;
  const int length = tile_length(log_width);
  const int thread_row = threadIdx.x >> log_width;
  const int thread_rows = kThreads >> log_width;
  const int thread_column = threadIdx.x & (width - 1);
  const unsigned groups = Source::kMaxWidth == 1 ? 1 : tiling.column_groups;
  const int64_t tile = blockIdx.x / groups;
  const int64_t column = int64_t{blockIdx.x % groups} * width + thread_column;

  restart_bytes[threadIdx.x] = make_uint4(0, 0, 0, 0);
  if (threadIdx.x == 0) ends[0] = 0;
  if (tiling.splits_known) {
    if (threadIdx.x < 2) found[threadIdx.x] = tiling.splits[tile + threadIdx.x];
  } else if (threadIdx.x < gpu::kWave) {
    const int side = threadIdx.x / kSearchLanes % 2;
    const Split split = find_split_together(segments, (tile + side) * length);
    if (threadIdx.x == side * kSearchLanes) {
      found[side] = split;
      if (tiling.tiles > 1 && column < width && (side == 1 || tile == 0)) {
        tiling.splits[tile + side] = split;
      }
    }
  }
  __syncthreads();
  const Split begin = found[0];
  require_valid_offsets(begin.segment <= found[1].segment && begin.row <= found[1].row, segments);
  const int rows = found[1].row - begin.row;
  const int finished = found[1].segment - begin.segment;

  Value items[kItems];
  if (rows > 0) {
    source.load(monoid, begin.row, thread_row, thread_rows, rows - 1,
                tiling.first_column + lesser(column, tiling.columns - 1), items);
  }

  bool valid = true;
  constexpr int kBatch = 3;
  for (int batch = threadIdx.x; batch < finished; batch += kBatch * kThreads) {
    int64_t batch_ends[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch_ends[i] = segments.offsets[begin.segment + 1 + lesser(batch + i * kThreads, finished - 1)];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t relative = static_cast<uint64_t>(batch_ends[i]) - begin.row;
      valid &= relative <= static_cast<uint64_t>(rows);
      if (valid && batch + i * kThreads < finished) {
        const unsigned end = relative;
        ends[batch + i * kThreads + 1] = end;
        reinterpret_cast<uint8_t*>(restart_bytes)[end + end / kItems] = 1;
      }
    }
  }
  require_valid_offsets(valid, segments);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    values[i * kThreads + threadIdx.x] = thread_row + i * thread_rows < rows ? items[i] : Monoid::identity();
  }
  __syncthreads();

  // The multiplication gathers the low bits of four bytes into one nibble.
  const auto nibble = [](uint32_t bytes) { return bytes * 0x10204080u >> 28; };
  const uint4 bytes = restart_bytes[thread_row];
  const uint32_t restarts =
      nibble(bytes.x) | nibble(bytes.y) << 4 | nibble(bytes.z) << 8 | nibble(bytes.w) << 12;
  Value* mine = values + (thread_row * kItems << log_width) + thread_column;
#pragma unroll
  for (int i = 0; i < kItems; ++i) items[i] = mine[i << log_width];
  const Carry<Value> own = scan_items<Monoid>(items, restarts);
  const Carry<Value> before = scan_block_exclusive<Monoid, kThreads, Source::kMaxWidth>(own, width);

  const bool has_column = column < tiling.columns;
  if (thread_row == thread_rows - 1 && has_column && tiling.tiles > 1) {
    tiling.tails[tile * tiling.columns + column] = join<Monoid>(before, own).value;
  }
  if (finished == 0) return;

  prepend<Monoid>(before.value, items, restarts);
#pragma unroll
  for (int i = 0; i < kItems; ++i) mine[i << log_width] = items[i];
  __syncthreads();

  if (!has_column) return;
  for (int s = thread_row; s < finished; s += thread_rows) {
    const int end = ends[s + 1];
    const int count = end - ends[s];
    valid &= count >= 0;
    const Value value = count > 0 ? values[((end - 1) << log_width) + thread_column] : Monoid::identity();
    if (s == 0 && tile > 0) {
      tiling.heads[tile * tiling.columns + column] = value;
    } else {
      out.store(monoid, begin.segment + s, tiling.first_column + column, value, count);
    }
  }
  require_valid_offsets(valid, segments);
}

// Writes the first segment that ends in each tile but the first: a segmented scan over the tails,
// one tile to a row of threads.
template <class Monoid, class Out>
__global__ void __launch_bounds__(kFinishThreads)
    finish_crossing_segments(Monoid monoid, Tiling<typename Monoid::Value> tiling, SegmentOutput<Out> out) {
  using Value = typename Monoid::Value;
  const Segments& segments = tiling.segments;
  const int width = 1 << tiling.log_width;
  const int thread_row = threadIdx.x >> tiling.log_width;
  const int thread_rows = kFinishThreads >> tiling.log_width;
  const unsigned groups = tiling.column_groups;
  const int64_t first_tile = int64_t{blockIdx.x / groups} * thread_rows;
  const int64_t column = int64_t{blockIdx.x % groups} * width + (threadIdx.x & (width - 1));
  const int64_t tile = lesser(first_tile + thread_row, tiling.tiles - 1);
  const Value* tails = tiling.tails + lesser(column, tiling.columns - 1);

  const int64_t open_segment = tiling.splits[first_tile].segment;
  const int64_t segment = tiling.splits[tile].segment;
  const bool ends_here = segment != tiling.splits[tile + 1].segment;
  const Value tail = tails[tile * tiling.columns];
  if (open_segment == tiling.splits[lesser(first_tile + thread_rows, tiling.tiles)].segment) return;
  const bool writes = ends_here && tile > 0 && tile == first_tile + thread_row && column < tiling.columns;
  const Value head = writes ? tiling.heads[tile * tiling.columns + column] : Monoid::identity();
  const int64_t count = writes ? segments.offsets[segment + 1] - segments.offsets[segment] : 0;

  // The segment that is open on entry may have begun any number of tiles ago: all threads share
  // its tails. Each of them lies in no other block's share, so the total work stays linear.
  const int64_t opening_step = segments.offsets[open_segment] - segments.offsets[0] + open_segment;
  Value share = Monoid::identity();
#pragma unroll 8
  for (int64_t earlier = opening_step / tile_length(tiling.log_width) + thread_row; earlier < first_tile;
       earlier += thread_rows) {
    share = Monoid::combine(share, tails[earlier * tiling.columns]);
  }
  __shared__ Value inherited[kMaxBlockWidth];
  const auto scan = [&](Carry<Value> carry) {
    return scan_block_exclusive<Monoid, kFinishThreads, kMaxBlockWidth>(carry, width);
  };
  const Value other_shares = scan({share, false}).value;
  if (thread_row == thread_rows - 1) {
    inherited[threadIdx.x & (width - 1)] = Monoid::combine(other_shares, share);
  }
  __syncthreads();

  const Carry<Value> before =
      join<Monoid>(Carry<Value>{inherited[threadIdx.x & (width - 1)], false}, scan({tail, ends_here}));
  if (writes) {
    out.store(monoid, segment, tiling.first_column + column, Monoid::combine(before.value, head), count);
  }
}

template <class Monoid, class Source, class Out>
void reduce_segments(Monoid monoid, Source source, const Segments& segments, SegmentOutput<Out> out,
                     Workspace& workspace, Stream stream) {
  using Value = typename Monoid::Value;
  Tiling<Value> tiling{segments};
  while (1 << tiling.log_width < lesser<int64_t>(out.width, kMaxBlockWidth)) ++tiling.log_width;
  const int width = 1 << tiling.log_width;
  const int length = tile_length(tiling.log_width);
  tiling.tiles = greater<int64_t>(1, ceil_div(segments.rows + segments.count, length));
  const int64_t all_groups = ceil_div(out.width, width);

  // A cap on temporary memory narrows the strip of columns that one launch covers.
  int64_t strip = out.width;
  if (tiling.tiles > 1) {
    const int64_t per_group = 2 * tiling.tiles * width;
    tiling.splits = workspace.take<Split>(tiling.tiles + 1);
    const auto partials = workspace.take_up_to<Value>(per_group, all_groups * per_group);
    strip = partials.count / per_group * width;
    tiling.heads = partials.data;
  }
  if (workspace.measuring()) return;

  if (tiling.tiles > 1) {
    tiling.tails = tiling.heads + tiling.tiles * strip;
    tiling.splits_known = tiling.tiles * all_groups > kMaxSelfSearchingBlocks;
  }
  if (tiling.splits_known) {
    gpu::launch(find_splits,
                {gpu::exact_blocks(ceil_div(tiling.tiles + 1, kThreads / kSearchLanes)), kThreads}, stream,
                segments, tiling.tiles, length, tiling.splits);
  }
  for (; tiling.first_column < out.width; tiling.first_column += strip) {
    tiling.columns = lesser(strip, out.width - tiling.first_column);
    tiling.column_groups = ceil_div(tiling.columns, width);
    gpu::launch(reduce_tiles<Monoid, Source, Out>,
                {gpu::exact_blocks(tiling.tiles * tiling.column_groups), kThreads}, stream, monoid, source,
                tiling, out);
    if (tiling.tiles == 1) continue;
    const int64_t blocks = ceil_div(tiling.tiles, kFinishThreads / width) * tiling.column_groups;
    gpu::launch(finish_crossing_segments<Monoid, Out>, {gpu::exact_blocks(blocks), kFinishThreads}, stream,
                monoid, tiling, out);
  }
}

}  // namespace

void reduce_segments_gpu(const SegmentReduction& problem, Workspace& workspace, Stream stream) {
  dispatch_segments(problem, [&]<class T>(auto monoid, const T* input, auto out) {
    reduce_segments(monoid, DenseRows<T>{input, problem.width}, problem.segments, out, workspace, stream);
  });
}

void multiply_csr_gpu(const CsrProduct& problem, Workspace& workspace, Stream stream) {
  dispatch_csr(problem, [&]<class T, class Index>(auto monoid, CsrEntries<T, Index> entries, auto out) {
    reduce_segments(monoid, CsrProducts<T, Index>{entries}, problem.segments, out, workspace, stream);
  });
}

}  // namespace kp::reductions
