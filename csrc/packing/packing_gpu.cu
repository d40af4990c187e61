// Both directions are as a rule one gather. Blocks share the output equally, whatever the segments' lengths,
// and each thread stores aligned 16-byte chunks. Loads are in units: the widest type that divides a row and
// its address.
//
// The starts are checked by the kernel that uses them, so another block may meet a bad one before the
// assertion fires. The sources below therefore never point outside the input, whatever the starts hold.
#include "common/gpu.cuh"
#include "packing/packing.h"

namespace kp::packing {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kChunksPerThread = 4, kChunkBytes = 16;

// From some output position on, `length` units come from `offset` in the input, or are zero if it is
// negative.
struct Run {
  int64_t offset, length;
};

struct PadSource {
  static constexpr bool kPads = true;
  Batch batch;
  int64_t row_units;
  Divider by_segment;

  KP_DEVICE void enter_tile(int64_t, int64_t) {}

  KP_DEVICE Run at(int64_t position) const {
    const auto [segment, within] = by_segment(position);
    const int64_t start = batch.starts[segment], end = batch.end_of(segment);
    const int64_t filled = batch.is_ordered(start, end) ? lesser(end - start, batch.max_size) * row_units : 0;
    if (within < filled) return {start * row_units + within, filled - within};
    return {-1, batch.max_size * row_units - within};
  }
};

struct UnpadSource {
  static constexpr bool kPads = false;
  Batch batch;
  int64_t row_units;
  int64_t low = 0, high = 0;  // the segments that begin inside the tile are among [low, high)

  KP_DEVICE bool begins_by(int64_t segment, int64_t position) const {
    return segment < batch.segments && batch.starts[segment] * row_units <= position;
  }

  // The first segment in [from, to) that begins after `position`. Each round the block probes kThreads
  // starts.
  KP_DEVICE int64_t search_together(int64_t from, int64_t to, int64_t position) const {
    while (from < to) {
      const int64_t step = ceil_div(to - from, kThreads), probe = from + (threadIdx.x + 1) * step - 1;
      from += step * __syncthreads_count(probe < to && begins_by(probe, position));
      to = lesser(to, from + step - 1);
    }
    return from;
  }

  KP_DEVICE void enter_tile(int64_t first, int64_t last) {
    low = search_together(0, batch.segments, first);
    high = low + __syncthreads_count(begins_by(low + threadIdx.x, last));
    if (high == low + kThreads) high = search_together(high, batch.segments, last);
  }

  KP_DEVICE Run at(int64_t position) const {
    int64_t next = low;
    for (int64_t bound = high; next < bound;) {
      const int64_t middle = (next + bound) / 2;
      if (batch.starts[middle] * row_units <= position) {
        next = middle + 1;
      } else {
        bound = middle;
      }
    }
    const int64_t segment = next - 1, room = batch.max_size * row_units;
    const int64_t length = batch.end_of(segment) * row_units - position;
    const int64_t within = segment < 0 ? -1 : position - batch.starts[segment] * row_units;
    if (within < 0 || within >= room) return {-1, length};
    return {segment * room + within, lesser(length, room - within)};
  }
};

template <bool kPads>
KP_DEVICE void check_segment(const Batch& batch, int64_t start, int64_t end) {
  KP_DEVICE_CHECK(batch.is_ordered(start, end),
                  kPads ? "packed_to_padded: first_idxs must be non-decreasing and within the packed rows"
                        : "padded_to_packed: first_idxs must be non-decreasing and within the packed rows");
  KP_DEVICE_CHECK(
      batch.fits(end - start),
      kPads ? "packed_to_padded: a segment has more rows than room; pass truncate=True to drop the rest"
            : "padded_to_packed: a segment has more rows than room; pass truncate=True to drop the rest");
}

template <bool kPads>
KP_DEVICE void check_starts(const Batch& batch) {
  for (int64_t i = grid_thread(); i < batch.segments; i += grid_threads()) {
    check_segment<kPads>(batch, batch.starts[i], batch.end_of(i));
  }
}

template <class Unit, class Source>
__global__ __launch_bounds__(kThreads) void gather(Source source, const Unit* __restrict__ input,
                                                   Unit* __restrict__ output, int64_t total) {
  constexpr int kUnits = kChunkBytes / sizeof(Unit), kStride = kThreads * kUnits,
                kTile = kStride * kChunksPerThread;
  using Chunk = Pack<Unit, kUnits>;
  for (int64_t tile = int64_t{blockIdx.x} * kTile; tile < total; tile += int64_t{gridDim.x} * kTile) {
    source.enter_tile(tile, tile + kTile - 1);
    const int64_t first = tile + threadIdx.x * kUnits;
    // Three loops, so that all of a thread's loads are in flight together.
    Run runs[kChunksPerThread];
    Chunk chunks[kChunksPerThread] = {};
#pragma unroll
    for (int c = 0; c < kChunksPerThread; ++c) runs[c] = source.at(lesser(first + c * kStride, total - 1));
#pragma unroll
    for (int c = 0; c < kChunksPerThread; ++c) {
      const int64_t position = first + c * kStride;
      if (position >= total) break;
      Run run = runs[c];
      if (kUnits == 1 || run.length >= kUnits) {
        if (run.offset < 0) continue;
#pragma unroll
        for (int u = 0; u < kUnits; ++u) chunks[c][u] = input[run.offset + u];
      } else {
        // The chunk straddles runs, or the end. Rare unless segments are tiny, so it stays out of registers.
#pragma unroll 1
        for (int64_t p = position; p < lesser(position + kUnits, total); ++p) {
          if (run.length <= 0) run = source.at(p);
          output[p] = run.offset < 0 ? Unit{} : input[run.offset++];
          --run.length;
        }
      }
    }
#pragma unroll
    for (int c = 0; c < kChunksPerThread; ++c) {
      const int64_t position = first + c * kStride;
      if (position + kUnits <= total && (kUnits == 1 || runs[c].length >= kUnits)) {
        *reinterpret_cast<Chunk*>(output + position) = chunks[c];
      }
    }
  }
  check_starts<Source::kPads>(source.batch);
}

// For short segments, where most chunks would straddle runs: walks the padded tensor one unit at a time, in
// either direction. That needs no search, but unpacking this way leaves truncated rows unwritten.
template <class Unit>
inline constexpr int kWalkUnits = sizeof(Unit) < 16 ? 8 : 4;

template <class Unit, bool kPads>
__global__ __launch_bounds__(kThreads) void walk(PadSource source, const Unit* __restrict__ input,
                                                 Unit* __restrict__ output) {
  constexpr int kUnits = kWalkUnits<Unit>, kTile = kThreads * kUnits;
  const Batch& batch = source.batch;
  const int64_t total = batch.segments * batch.max_size * source.row_units;
  for (int64_t first = int64_t{blockIdx.x} * kTile + threadIdx.x; first < total;
       first += int64_t{gridDim.x} * kTile) {
    int64_t packed[kUnits];
    Unit units[kUnits] = {};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) packed[u] = source.at(lesser(first + u * kThreads, total - 1)).offset;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (packed[u] >= 0) units[u] = input[kPads ? packed[u] : lesser(first + u * kThreads, total - 1)];
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      const int64_t padded = first + u * kThreads;
      if (padded < total && (kPads || packed[u] >= 0)) output[kPads ? padded : packed[u]] = units[u];
    }
  }
  if (!kPads) {
    const int64_t uncovered = lesser(greater<int64_t>(batch.starts[0], 0), batch.rows) * source.row_units;
    for (int64_t i = grid_thread(); i < uncovered; i += grid_threads()) output[i] = Unit{};
  }
  check_starts<kPads>(batch);
}

constexpr int kSegmentUnits = 4;  // for each thread; 8 to 24 were no faster on an H100

// For long, mostly full segments of unaligned rows: a block takes a tile of one padded segment, so it needs
// two starts and no search. Like walk(), it cannot unpack truncated rows.
template <class Unit, bool kPads>
__global__ __launch_bounds__(kThreads) void by_segment(Batch batch, int64_t row_units,
                                                       const Unit* __restrict__ input,
                                                       Unit* __restrict__ output) {
  constexpr int kUnits = kSegmentUnits, kTile = kThreads * kUnits;
  const int64_t start = batch.starts[blockIdx.y], end = batch.end_of(blockIdx.y);
  check_segment<kPads>(batch, start, end);
  const int64_t room = batch.max_size * row_units, tile = int64_t{blockIdx.x} * kTile;
  const int64_t packed = start * row_units + tile + threadIdx.x,
                padded = blockIdx.y * room + tile + threadIdx.x;
  const int loads =
      lesser<int64_t>(greater<int64_t>(lesser(end - start, batch.max_size) * row_units - tile, 0), kTile) -
      threadIdx.x;
  const int stores = kPads ? lesser<int64_t>(room - tile, kTile) - threadIdx.x : loads;
  const Unit* from = input + (kPads ? packed : padded);
  Unit* to = output + (kPads ? padded : packed);
  Unit units[kUnits];
#pragma unroll
  for (int u = 0; u < kUnits; ++u) units[u] = u * kThreads < loads ? from[u * kThreads] : Unit{};
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    if (u * kThreads < stores) to[u * kThreads] = units[u];
  }
  if (!kPads && blockIdx.y == 0) {
    for (int64_t i = grid_thread(); i < start * row_units; i += grid_threads()) output[i] = Unit{};
  }
}

template <class Unit, bool kPads>
void move_units(const Batch& batch, const void* input, void* output, Stream stream) {
  const int64_t row_units = batch.row_bytes / sizeof(Unit), padded_rows = batch.segments * batch.max_size;
  const int64_t total = (kPads ? padded_rows : batch.rows) * row_units;
  const auto grid = [&](int64_t units, int64_t per_thread) {
    return Grid{greater(blocks_for(units, kThreads * per_thread), blocks_for(batch.segments, kThreads * 8)),
                kThreads};
  };
  const auto* from = static_cast<const Unit*>(input);
  auto* to = static_cast<Unit*>(output);
  const PadSource padding{batch, row_units, Divider(batch.max_size * row_units)};

  // Measured on an H100. Whole chunks never straddle, so walking gains only the search that unpacking saves.
  const int64_t segment_bytes = batch.max_size * batch.row_bytes;
  const bool pays = sizeof(Unit) == kChunkBytes ? !kPads : segment_bytes <= (kPads ? 384 : 1024);
  const bool mostly_full = batch.segments > 0 && batch.rows <= padded_rows && padded_rows <= 4 * batch.rows;
  if (pays && (kPads || (mostly_full && !batch.truncate))) {
    return launch(walk<Unit, kPads>, grid(padded_rows * row_units, kWalkUnits<Unit>), stream, padding, from,
                  to);
  }
  if constexpr (sizeof(Unit) == 4) {
    const int64_t per_segment = ceil_div(batch.max_size * row_units, kThreads * kSegmentUnits);
    const bool fits_grid = batch.segments <= 65535 && per_segment < 1 << 22;
    if (mostly_full && fits_grid && (kPads ? segment_bytes >= 256 << 10 : !batch.truncate)) {
      const Grid by_tile{dim3(per_segment, batch.segments), kThreads};
      return launch(by_segment<Unit, kPads>, by_tile, stream, batch, row_units, from, to);
    }
  }
  const Grid tiles = grid(total, kChunksPerThread * kChunkBytes / sizeof(Unit));
  if constexpr (kPads) {
    launch(gather<Unit, PadSource>, tiles, stream, padding, from, to, total);
  } else {
    launch(gather<Unit, UnpadSource>, tiles, stream, UnpadSource{batch, row_units}, from, to, total);
  }
}

template <bool kPads>
void move(const Batch& batch, const void* input, void* output, Stream stream) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(input) | batch.row_bytes;
  if (bits % 16 == 0) return move_units<uint4, kPads>(batch, input, output, stream);
  if (bits % 4 == 0) return move_units<uint32_t, kPads>(batch, input, output, stream);
  if (bits % 2 == 0) return move_units<uint16_t, kPads>(batch, input, output, stream);
  move_units<uint8_t, kPads>(batch, input, output, stream);
}

}  // namespace

void pad_gpu(const Batch& batch, const void* packed, void* padded, Stream stream) {
  move<true>(batch, packed, padded, stream);
}

void unpad_gpu(const Batch& batch, const void* padded, void* packed, Stream stream) {
  move<false>(batch, padded, packed, stream);
}

}  // namespace kp::packing
