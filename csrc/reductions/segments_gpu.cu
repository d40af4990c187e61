// Segment reductions and the CSR product, balanced by elements.
//
// The merged sequence of rows and end marks (see Split) is cut into tiles of equal length, one to a block, so
// neither a huge segment nor a million empty ones can load one block more than another. A block reduces the
// segments that lie within its tile, and leaves the two that cross its edges to `finish_crossing_segments`.
// Where rows are single elements and tiles few, they look back to each other instead, which saves a launch.
// The order of every addition follows from the offsets alone, so results repeat bit for bit.
#include "reductions/look_back.cuh"
#include "reductions/search.cuh"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;
// Odd, so that threads reading their own consecutive items hit different shared-memory banks.
constexpr int kManyItems = 15, kFewItems = 7;
template <int kMaxWidth>
constexpr int kFinishThreads = kMaxWidth == 1 ? 256 : 1024;
constexpr int kSearchLanes = 8;
// Up to about one resident wave of blocks, each searching for itself is cheaper than a launch.
constexpr int64_t kMaxSelfSearchingBlocks = 768;
constexpr int64_t kMaxLookingBackBlocks = 512;

template <class Value>
struct Tiling {
  Segments segments;
  int64_t tiles;
  int log_width;
  int length;                     // the rows or end marks in a tile
  int64_t first_column, columns;  // the strip of columns that this launch covers
  int64_t column_groups;
  bool splits_known;
  Split* splits;       // tiles + 1
  Value* heads;        // (tiles, columns): what a tile adds to the first segment that ends in it
  Value* tails;        // (tiles, columns): what it adds to the segment that is still open at its end
  Post<Value>* posts;  // in place of those three
};

__device__ __attribute__((noinline)) void fail_on_offsets(bool is_csr) {
  KP_DEVICE_CHECK(!is_csr, "csr_matvec: " KP_BAD_INDPTR);
  KP_DEVICE_CHECK(false, "segment_reduce: " KP_BAD_OFFSETS);
}

KP_DEVICE void require_valid_offsets(bool valid, const Segments& segments) {
  if (__builtin_expect(valid, 1)) return;
  fail_on_offsets(segments.is_csr);
  __builtin_unreachable();
}

// Where the merged sequence stands after `steps` steps. The whole wave must call it.
template <int kLanes>
KP_DEVICE Split find_split(const Segments& segments, int64_t steps) {
  const int64_t first_row = segments.offsets[0], last_row = segments.offsets[segments.count];
  steps = lesser(steps, segments.rows + segments.count);
  const int64_t if_even = double(steps) * segments.count / double(segments.rows + segments.count + 1);
  const int64_t ended = partition_point_near<kLanes>(
      if_even, greater<int64_t>(0, steps - segments.rows), lesser(steps, segments.count),
      [&](int64_t segment) { return segments.end_mark(segment, first_row) < steps; });
  require_valid_offsets(0 <= first_row && first_row <= last_row && last_row <= segments.rows, segments);
  return {ended, lesser(first_row + steps - ended, last_row)};
}

__global__ void __launch_bounds__(kThreads)
    find_splits(Segments segments, int64_t tiles, int length, Split* splits) {
  gpu::join_chain();
  const int64_t tile = gpu::grid_thread() / kSearchLanes;
  const Split split = find_split<kSearchLanes>(segments, lesser(tile, tiles) * length);
  if (tile <= tiles && threadIdx.x % kSearchLanes == 0) splits[tile] = split;
}

// A source starts the loads of a thread's items with fetch(), and turns them into Values with finish(). Work
// in between overlaps the wait. Item i exists if i * kStride < left; rows of one element are dealt out to the
// threads in turn, so that a wave reads contiguous memory, and wider rows kItems at a time.
template <class T, int kWidest, bool kSmall = false>
struct DenseRows {
  static constexpr bool kLooksBack = kSmall;
  static constexpr int kItems = kSmall ? kFewItems : kManyItems;
  static constexpr int kMaxWidth = kWidest, kStride = kMaxWidth == 1 ? kThreads : 1;
  static constexpr int kResidentBlocks = kSmall || sizeof(Acc<T>) > 4 ? 4 : 6;
  const T* data;
  int64_t width;

  struct Fetched {
    T elements[kItems];
  };

  KP_DEVICE void fetch(int64_t row, int64_t column, int left, Fetched& fetched) const {
    const int64_t step = kMaxWidth == 1 ? kStride : width;
    const T* next = data + (kMaxWidth == 1 ? row : row * width + column);
#pragma unroll
    for (int i = 0; i < kItems; ++i, next += step) {
      if (i * kStride < left) fetched.elements[i] = *next;
    }
  }

  template <class Monoid, class Value>
  KP_DEVICE void finish(const Monoid& monoid, const Fetched& fetched, int left,
                        Value (&items)[kItems]) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      items[i] = monoid.lift(fetched.elements[i], 0);
      // Missing elements are zeros, which only a sum can ignore.
      if (!std::is_same_v<Monoid, Sum<Value>> && i * kStride >= left) items[i] = Monoid::identity();
    }
  }
};

template <class T, class Index>
struct CsrProducts {
  static constexpr bool kLooksBack = false;
  static constexpr int kItems = kManyItems, kMaxWidth = 1, kStride = kThreads;
  static constexpr int kResidentBlocks = sizeof(T) + sizeof(Index) > 8 ? 3 : 4;
  CsrEntries<T, Index> entries;

  struct Fetched {
    Index columns[kItems];
    T weights[kItems];
  };

  KP_DEVICE void fetch(int64_t entry, int64_t, int left, Fetched& fetched) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * kStride >= left) continue;
      // The matrix is read once; it should not push x out of the caches.
      fetched.columns[i] = gpu::load_streaming(entries.indices + entry + i * kStride);
      fetched.weights[i] = gpu::load_streaming(entries.data + entry + i * kStride);
    }
  }

  template <class Monoid, class Value>
  KP_DEVICE void finish(const Monoid&, const Fetched& fetched, int left, Value (&items)[kItems]) const {
    using Unsigned = std::make_unsigned_t<Index>;
    Unsigned highest = 0;
#pragma unroll
    for (Index column : fetched.columns) highest = greater<Unsigned>(highest, column);
    KP_DEVICE_CHECK(left <= 0 || (Index(highest) >= 0 && Index(highest) < entries.x_size),
                    "csr_matvec: " KP_BAD_INDICES);
    T factors[kItems] = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * kStride < left) factors[i] = entries.x[fetched.columns[i]];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      items[i] = static_cast<Value>(fetched.weights[i]) * static_cast<Value>(factors[i]);
  }
};

// The ends of the segments that finish in one tile, in shared memory.
template <int kItems>
struct TileEnds {
  // ends[s + 1] is the row, counted within the tile, before which its segment s ends.
  uint16_t ends[kThreads * kItems + 1];
  // A byte for each row that starts a segment, 16 to a row of threads: plain stores, where bits need atomics.
  uint4 restart_bytes[kThreads];

  KP_DEVICE void clear() {
    restart_bytes[threadIdx.x] = make_uint4(0, 0, 0, 0);
    if (threadIdx.x == 0) ends[0] = 0;
  }

  // Whether they all lie within the tile's rows.
  template <class Index>
  KP_DEVICE bool read(const Index* offsets, int finished, int64_t first_row, int rows) {
    constexpr int kBatch = 3;
    bool valid = true;
#pragma unroll 1
    for (int batch = threadIdx.x; batch < finished; batch += kBatch * kThreads) {
      Index loaded[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * kThreads < finished - batch) loaded[i] = (offsets + batch)[i * kThreads];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * kThreads >= finished - batch) break;
        const uint64_t relative = static_cast<uint64_t>(loaded[i]) - first_row;
        valid &= relative <= static_cast<unsigned>(rows);
        const unsigned end = lesser<unsigned>(relative, kThreads * kItems - 1);
        ends[batch + i * kThreads + 1] = end;
        reinterpret_cast<uint8_t*>(restart_bytes)[end + end / kItems * (16 - kItems)] = 1;
      }
    }
    return valid;
  }

  KP_DEVICE uint32_t restarts(int thread_row) const {
    // The multiplication gathers the low bits of four bytes into one nibble.
    const auto nibble = [](uint32_t bytes) { return bytes * 0x10204080u >> 28; };
    const uint4 bytes = restart_bytes[thread_row];
    return nibble(bytes.x) | nibble(bytes.y) << 4 | nibble(bytes.z) << 8 | nibble(bytes.w) << 12;
  }
};

// Scans a thread's own items in place, restarting at each item whose bit is set.
template <class Monoid, class Value, int kItems>
KP_DEVICE Carry<Value> scan_items(Value (&items)[kItems], uint32_t restarts) {
#pragma unroll
  for (int i = 1; i < kItems; ++i) {
    if (!(restarts >> i & 1)) items[i] = Monoid::combine(items[i - 1], items[i]);
  }
  return {items[kItems - 1], restarts != 0};
}

// Folds what came before the thread into those of its scanned items that precede its first restart.
template <class Monoid, class Value, int kItems>
KP_DEVICE void prepend(Value before, Value (&items)[kItems], uint32_t restarts) {
  const uint32_t continuing = ~restarts & (restarts - 1);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (continuing >> i & 1) items[i] = Monoid::combine(before, items[i]);
  }
}

template <class Monoid, class Source, class Out>
__global__ void __launch_bounds__(kThreads, gpu::resident_blocks(kThreads, Source::kResidentBlocks))
    reduce_tiles(Monoid monoid, Source source, Tiling<typename Monoid::Value> tiling,
                 SegmentOutput<Out> out) {
  using Value = typename Monoid::Value;
  constexpr bool kSingle = Source::kMaxWidth == 1;
  constexpr int kItems = Source::kItems;
  __shared__ Value values[kThreads * kItems];
  __shared__ TileEnds<kItems> marks;
  __shared__ Split found[2];

  const Segments& segments = tiling.segments;
  if constexpr (Source::kLooksBack) {
    tiling.splits = nullptr, tiling.splits_known = false;
  } else {
    tiling.posts = nullptr;
  }
  if constexpr (kSingle) {  // Known values save a third of the instructions.
    tiling.log_width = tiling.first_column = 0;
    tiling.columns = tiling.column_groups = out.width = 1;
  }
  const int width = 1 << tiling.log_width, length = (kThreads >> tiling.log_width) * kItems;
  const int thread_row = threadIdx.x >> tiling.log_width, thread_rows = kThreads >> tiling.log_width;
  const int thread_column = threadIdx.x & (width - 1);
  const unsigned groups = tiling.column_groups;
  const unsigned block = claim_tile(tiling.posts);
  const int64_t tile = block / groups, column = int64_t{block % groups} * width + thread_column;
  const bool has_column = column < tiling.columns;

  marks.clear();
  if constexpr (Source::kLooksBack) {
    // Where the rows lie if the lengths are even. Their trip from memory then overlaps that of the search.
    const int64_t likely = float(tile * length) * segments.rows / float(segments.rows + segments.count + 1);
    if (const int64_t row = likely + threadIdx.x * kItems; row < segments.rows)
      gpu::prefetch(source.data + row);
  }
  // The first blocks search for themselves rather than wait for `find_splits`. One at least must wait, so
  // that the next launch follows both.
  const bool ahead = tiling.splits_known && tiling.first_column == 0 &&
                     block < lesser<unsigned>(kMaxSelfSearchingBlocks, gridDim.x - 1);
  if (!ahead && !tiling.posts) gpu::join_chain();
  if (tiling.splits_known && !ahead) {
    if (threadIdx.x < 2) found[threadIdx.x] = tiling.splits[tile + threadIdx.x];
  } else if (const int side = gpu::wave_index(); side < 2) {
    const Split split = find_split<gpu::kWave>(segments, (tile + side) * length);
    if (gpu::lane_index() == 0) {
      found[side] = split;
      if (tiling.splits && !ahead && column == 0 && (side == 1 || tile == 0))
        tiling.splits[tile + side] = split;
    }
  }
  __syncthreads();
  const Split begin = found[0], end = found[1];
  const uint64_t row_count = end.row - begin.row, end_count = end.segment - begin.segment;
  require_valid_offsets(int64_t(row_count | end_count) >= 0 && row_count + end_count <= length, segments);
  const int rows = row_count, finished = end_count;

  const int first_item = kSingle ? threadIdx.x : thread_row * kItems;
  const int left = has_column ? rows - first_item : 0;
  typename Source::Fetched fetched{};
  source.fetch(begin.row + first_item, tiling.first_column + column, left, fetched);
  const auto read_ends = [&]<class Index>(const Index* offsets) {
    return marks.read(offsets + begin.segment + 1, finished, begin.row, rows);
  };
  bool valid = segments.offsets.wide ? read_ends(static_cast<const int64_t*>(segments.offsets.data))
                                     : read_ends(static_cast<const int32_t*>(segments.offsets.data));
  require_valid_offsets(valid, segments);
  const int64_t opening_row = Source::kLooksBack ? segments.offsets[begin.segment] : 0;
  Value items[kItems];
  source.finish(monoid, fetched, left, items);

  // A tile within one segment needs only its total, for which any arrangement of the items will do.
  Value* mine = values + threadIdx.x * kItems;
  uint32_t restarts = 0;
  if (finished > 0) {
    if constexpr (kSingle) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) values[i * kThreads + threadIdx.x] = items[i];
    }
    __syncthreads();
    if constexpr (kSingle) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) items[i] = mine[i];
    }
    restarts = marks.restarts(thread_row);
  }
  const Carry<Value> own = scan_items<Monoid>(items, restarts);
  const Carry<Value> before = scan_block_exclusive<Monoid, kThreads, Source::kMaxWidth>(own, width);
  Value inherited = Monoid::identity();
  if (tiling.posts) {
    inherited = look_back<Monoid, kThreads, true>(tiling.posts, tile, join<Monoid>(before, own)).value;
  } else if (thread_row == thread_rows - 1 && has_column && tiling.splits) {
    tiling.tails[tile * tiling.columns + column] = join<Monoid>(before, own).value;
  }
  if (finished == 0) return;

  prepend<Monoid>(before.value, items, restarts);
#pragma unroll
  for (int i = 0; i < kItems; ++i) mine[i] = items[i];
  __syncthreads();

  if (!has_column) return;
  out.data += begin.segment * out.width + tiling.first_column + column;
#pragma unroll 1
  for (int s = thread_row; s < finished; s += thread_rows) {
    const int count = marks.ends[s + 1] - marks.ends[s];
    const unsigned last = greater(marks.ends[s + 1] - 1, 0);
    valid &= count >= 0;
    const Value value = values[last + (last / kItems * (width - 1) + thread_column) * kItems];
    if (s == 0 && tile > 0) {
      const Value head = count > 0 ? value : Monoid::identity();
      if constexpr (Source::kLooksBack) {
        out.store(monoid, 0, 0, Monoid::combine(inherited, head), begin.row + count - opening_row);
      } else {
        tiling.heads[tile * tiling.columns + column] = head;
      }
    } else {
      out.store(monoid, s, 0, value, count);
    }
  }
  require_valid_offsets(valid, segments);
}

// Writes the first segment that ends in each tile but the first: a segmented scan over the tails,
// one tile to a row of threads.
template <class Monoid, int kMaxWidth, class Out>
__global__ void __launch_bounds__(kFinishThreads<kMaxWidth>)
    finish_crossing_segments(Monoid monoid, Tiling<typename Monoid::Value> tiling, SegmentOutput<Out> out) {
  using Value = typename Monoid::Value;
  const Segments& segments = tiling.segments;
  if constexpr (kMaxWidth == 1) tiling.log_width = 0, tiling.columns = tiling.column_groups = 1;
  const int width = 1 << tiling.log_width;
  const int thread_row = threadIdx.x >> tiling.log_width;
  const int thread_rows = kFinishThreads<kMaxWidth> >> tiling.log_width;
  const unsigned groups = tiling.column_groups;
  const int64_t first_tile = int64_t{blockIdx.x / groups} * thread_rows;
  const int64_t column = int64_t{blockIdx.x % groups} * width + (threadIdx.x & (width - 1));
  const int64_t tile = lesser(first_tile + thread_row, tiling.tiles - 1);
  const Value* tails = tiling.tails + lesser(column, tiling.columns - 1);

  gpu::join_chain();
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
  for (int64_t earlier = opening_step / tiling.length + thread_row; earlier < first_tile;
       earlier += thread_rows) {
    share = Monoid::combine(share, tails[earlier * tiling.columns]);
  }
  __shared__ Value inherited[kMaxWidth];
  const auto scan = [&](Carry<Value> carry) {
    return scan_block_exclusive<Monoid, kFinishThreads<kMaxWidth>, kMaxWidth>(carry, width);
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
  const int length = tiling.length = (kThreads >> tiling.log_width) * Source::kItems;
  tiling.tiles = greater<int64_t>(1, ceil_div(segments.rows + segments.count, length));
  const int64_t all_groups = ceil_div(out.width, width);

  // A cap on temporary memory narrows the strip of columns that one launch covers.
  int64_t strip = out.width;
  const bool looks_back = Source::kLooksBack && tiling.tiles > 1;
  const bool finishes_apart = tiling.tiles > 1 && !looks_back;
  if (looks_back) tiling.posts = workspace.take<Post<Value>>(posts_for(tiling.tiles));
  if (finishes_apart) {
    const int64_t per_group = 2 * tiling.tiles * width;
    tiling.splits = workspace.take<Split>(tiling.tiles + 1);
    const auto partials = workspace.take_up_to<Value>(per_group, all_groups * per_group);
    strip = partials.count / per_group * width;
    tiling.heads = partials.data;
  }
  if (workspace.measuring()) return;

  if (looks_back) clear_posts(tiling.posts, tiling.tiles, stream);
  if (finishes_apart) {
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
    gpu::launch_chained(reduce_tiles<Monoid, Source, Out>,
                        {gpu::exact_blocks(tiling.tiles * tiling.column_groups), kThreads}, stream, monoid,
                        source, tiling, out);
    if constexpr (!Source::kLooksBack) {
      if (!finishes_apart) continue;
      const int64_t blocks =
          ceil_div(tiling.tiles, kFinishThreads<Source::kMaxWidth> / width) * tiling.column_groups;
      gpu::launch_chained(finish_crossing_segments<Monoid, Source::kMaxWidth, Out>,
                          {gpu::exact_blocks(blocks), kFinishThreads<Source::kMaxWidth>}, stream, monoid,
                          tiling, out);
    }
  }
}

}  // namespace

void reduce_segments_gpu(const SegmentReduction& problem, Workspace& workspace, Stream stream) {
  dispatch_segments(problem, [&]<class T>(auto monoid, const T* input, auto out) {
    const int64_t steps = problem.segments.rows + problem.segments.count;
    if (problem.width == 1 && steps <= kMaxLookingBackBlocks * kThreads * kFewItems) {
      reduce_segments(monoid, DenseRows<T, 1, true>{input, 1}, problem.segments, out, workspace, stream);
    } else if (problem.width == 1) {
      reduce_segments(monoid, DenseRows<T, 1>{input, 1}, problem.segments, out, workspace, stream);
    } else {
      reduce_segments(monoid, DenseRows<T, kMaxBlockWidth>{input, problem.width}, problem.segments, out,
                      workspace, stream);
    }
  });
}

void multiply_csr_gpu(const CsrProduct& problem, Workspace& workspace, Stream stream) {
  dispatch_csr(problem, [&]<class T, class Index>(auto monoid, CsrEntries<T, Index> entries, auto out) {
    reduce_segments(monoid, CsrProducts<T, Index>{entries}, problem.segments, out, workspace, stream);
  });
}

}  // namespace kp::reductions
