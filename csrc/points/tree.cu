// Builds the tree of tree.cuh. The sort is a merge sort of our own: it follows each cloud's length
// without the host knowing it, and a typical batch takes two or three launches.
#include "points/tree.cuh"

namespace kp::points {
namespace {

constexpr int kTileBits = 10;
constexpr int kTile = 1 << kTileBits;
constexpr int kAxisBits = 18;  // a code and a position in the tile share 64 bits
constexpr uint64_t kLastCode = (uint64_t{1} << 3 * kAxisBits) - 1;
constexpr int kMergeWays = 8;
constexpr int kThreads = 256;

// Where most of one axis lies, judged from 32 points without the extreme two.
template <class T>
struct Span {
  T centre, reach;
};

template <class T>
__device__ Span<T> typical_span(const T* points, int dims, int length, int axis) {
  const int lane = team_lane();
  // Golden-ratio steps, because even ones fall in step with the rows of scans and images.
  const int64_t sample = uint64_t{lane * 0x9e3779b9u} * length >> 32;
  const T value = axis < dims ? points[sample * dims + axis] : T{0};
  const uint32_t usable = team_vote(isfinite(value));
  if (!usable) return {0, 0};
  int rank = 0;
  for (int other = 0; other < kTeam; ++other) {
    const T seen = team_read(value, other);
    rank += (usable >> other & 1) && (seen < value || (seen == value && other < lane));
  }
  const auto ranked = [&](int wanted) {
    return team_read(value, first_lane(team_vote(rank == wanted) & usable));
  };
  const int count = __popc(usable);
  const int trim = count / 16;
  const T low = ranked(trim) / 2, high = ranked(count - 1 - trim) / 2;
  return {high + low, high - low};
}

// The cell of a coordinate given in units of the typical reach: linear within two units and
// logarithmic beyond, so that far outliers cannot squeeze the rest into one cell.
__device__ uint32_t cell_of(float offset) {
  const float size = fabsf(offset);
  const float scaled = size <= 2 ? size * 0.375f : fminf(0.75f + (log2f(size) - 1) / 128, 0.9999f);
  return static_cast<uint32_t>((1 + copysignf(scaled, offset)) * (1 << (kAxisBits - 1)));
}

// Position along the Hilbert curve, after Skilling, "Programming the Hilbert curve" (2004).
__device__ uint64_t hilbert_code(uint32_t x, uint32_t y, uint32_t z) {
  uint64_t gray = 0;
#pragma unroll
  for (int level = kAxisBits - 1; level >= 0; --level) {
    const uint32_t bit = 1u << level, finer = bit - 1;
    gray = gray << 3 | ((x & bit) ? 4 : 0) | ((y & bit) ? 2 : 0) | ((z & bit) ? 1 : 0);
    const auto turn = [&](uint32_t& axis) {
      const uint32_t exchanged = (axis & bit) ? 0 : (x ^ axis) & finer;
      x ^= (axis & bit) ? finer : exchanged;
      axis ^= exchanged;
    };
    if (x & bit) x ^= finer;
    turn(y);
    turn(z);
  }
  for (int shift = 1; shift < 64; shift *= 2) gray ^= gray >> shift;
  return gray;
}

// One block sorts one tile, with a bitonic network.
template <class T>
__global__ void __launch_bounds__(kTile / 2)
    sort_tiles(Clouds<T> clouds, int tiles, uint64_t* codes, uint32_t* order) {
  __shared__ uint64_t keys[kTile];
  __shared__ Span<T> spans[3];
  const int64_t cloud = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kTile;
  const int length = cloud_length(clouds, cloud);
  if (first >= length) return;
  const T* points = clouds.cloud(cloud);
  const int dims = static_cast<int>(clouds.dims);
  const int thread = threadIdx.x;

  if (thread < 3 * kTeam) {
    const Span<T> span = typical_span(points, dims, length, thread / kTeam);
    if (team_lane() == 0) spans[thread / kTeam] = span;
  }
  __syncthreads();
  // One scale for all axes keeps cells cubic.
  T reach = fmax(spans[0].reach, fmax(spans[1].reach, spans[2].reach));
  if (reach == 0) reach = 1;
  for (int slot = thread; slot < kTile; slot += kTile / 2) {
    uint64_t code = kLastCode;
    if (first + slot < length) {
      const Point<T> p = load_point(points, dims, first + slot);
      const auto cell = [&](T value, int axis) {
        return cell_of(static_cast<float>((value - spans[axis].centre) / reach));
      };
      if (p.finite()) code = hilbert_code(cell(p.x, 0), cell(p.y, 1), cell(p.z, 2));
    }
    keys[slot] = code << kTileBits | slot;
  }
  __syncthreads();

  for (int run = 2; run <= kTile; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      const int left = 2 * thread - (thread & (gap - 1));
      const uint64_t a = keys[left], b = keys[left + gap];
      if ((b < a) == ((left & run) == 0)) {
        keys[left] = b;
        keys[left + gap] = a;
      }
      // With a gap of up to 32, a team stays within its own 64 keys.
      if (gap > kTeam || (gap == 1 && run > kTeam)) {
        __syncthreads();
      } else {
        gpu::sync_wave();
      }
    }
  }
  for (int slot = thread; slot < kTile && first + slot < length; slot += kTile / 2) {
    const int64_t at = cloud * clouds.capacity + first + slot;
    codes[at] = keys[slot] >> kTileBits;
    order[at] = first + static_cast<uint32_t>(keys[slot] % kTile);
  }
}

// Merges each kMergeWays sorted runs of 2^run_bits. A thread finds its element's place by counting
// what precedes it in every run, with binary searches that advance together to overlap their loads.
template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_runs(Clouds<T> clouds, int blocks, int run_bits, const uint64_t* __restrict__ codes,
               const uint32_t* __restrict__ order, uint64_t* merged_codes, uint32_t* merged_order) {
  const int64_t cloud = blockIdx.x / blocks;
  const int position = blockIdx.x % blocks * kThreads + threadIdx.x;
  const int length = cloud_length(clouds, cloud);
  if (position >= length) return;
  const int own_way = (position >> run_bits) % kMergeWays;
  const int first = ((position >> run_bits) - own_way) << run_bits;
  const int64_t base = cloud * clouds.capacity;
  const uint64_t code = codes[base + position];

  uint32_t cursor[kMergeWays], end[kMergeWays];
  int place = position - (own_way << run_bits);
#pragma unroll
  for (int way = 0; way < kMergeWays; ++way) {
    const int64_t start = first + (int64_t{way} << run_bits);
    cursor[way] = static_cast<uint32_t>(start < length ? start : length);
    end[way] = way == own_way ? 0 : min(cursor[way] + (1u << run_bits), uint32_t(length));
    place -= cursor[way];
  }
  for (uint32_t step = 1u << run_bits; step > 0; step /= 2) {
#pragma unroll
    for (int way = 0; way < kMergeWays; ++way) {
      const uint32_t next = cursor[way] + step;
      const uint64_t probe = next <= end[way] ? codes[base + next - 1] : ~uint64_t{0};
      if (probe < code + (way < own_way)) cursor[way] = next;  // earlier runs win ties
    }
  }
#pragma unroll
  for (int way = 0; way < kMergeWays; ++way) place += cursor[way];
  merged_codes[base + place] = code;
  merged_order[base + place] = order[base + position];
}

// One team makes one box of `level`: from points, which it also lays out, or from the level below.
template <class T>
__global__ void __launch_bounds__(kThreads)
    bound_level(Clouds<T> clouds, int blocks, int level, int start, const uint32_t* order, Tree<T> tree) {
  const int64_t cloud = blockIdx.x / blocks;
  const int child = blockIdx.x % blocks * kThreads + threadIdx.x;
  const int length = cloud_length(clouds, cloud);
  if (child / kTeam >= boxes_at(level, length)) return;
  Box<T>* boxes = tree.boxes + cloud * tree.boxes_per_cloud + start;

  Box<T> box = Box<T>::empty();
  if (level == 0) {
    Point<T> p{static_cast<T>(NAN), 0, 0, kNoIndex};
    if (child < length)
      p = load_point(clouds.cloud(cloud), clouds.dims, order[cloud * clouds.capacity + child]);
    tree.points[cloud * tree.capacity + child] = p;
    if (p.finite()) box = {p, p};
    box.low.index = p.index;
  } else if (child < boxes_at(level - 1, length)) {
    box = boxes[child - boxes_at(level - 1, tree.capacity)];
  }
  for (int step = 1; step < kTeam; step *= 2) {
    const auto other = [&](auto value) { return team_swap(value, step); };
    box.include({{other(box.low.x), other(box.low.y), other(box.low.z), other(box.low.index)},
                 {other(box.high.x), other(box.high.y), other(box.high.z), 0}});
  }
  if (team_lane() == 0) boxes[child / kTeam] = box;
}

}  // namespace

template <class T>
CurveOrder<T>::CurveOrder(const Clouds<T>& clouds, Workspace& workspace) : clouds_(clouds) {
  for (int side = 0; side < 2; ++side) {
    codes_[side] = workspace.take<uint64_t>(clouds.count * clouds.capacity);
    order_[side] = workspace.take<uint32_t>(clouds.count * clouds.capacity);
  }
}

template <class T>
const uint32_t* CurveOrder<T>::sort(Stream stream) {
  const int tiles = ceil_div(clouds_.capacity, kTile);
  launch_blocks(sort_tiles<T>, clouds_.count * tiles, kTile / 2, stream, clouds_, tiles, codes_[0],
                order_[0]);
  const int blocks = ceil_div(clouds_.capacity, kThreads);
  int side = 0;
  for (int bits = kTileBits; int64_t{1} << bits < clouds_.capacity; bits += 3, side ^= 1) {
    static_assert(kMergeWays == 1 << 3);
    launch_blocks(merge_runs<T>, clouds_.count * blocks, kThreads, stream, clouds_, blocks, bits,
                  codes_[side], order_[side], codes_[side ^ 1], order_[side ^ 1]);
  }
  return order_[side];
}

template <class T>
Tree<T> allocate_tree(const Clouds<T>& clouds, Workspace& workspace) {
  Tree<T> tree{};
  tree.capacity = round_up(clouds.capacity, kTeam);
  while (boxes_at(tree.top, tree.capacity) > kTeam) ++tree.top;
  for (int level = 0; level <= tree.top; ++level) tree.boxes_per_cloud += boxes_at(level, tree.capacity);
  tree.points = workspace.take<Point<T>>(clouds.count * tree.capacity);
  tree.boxes = workspace.take<Box<T>>(clouds.count * tree.boxes_per_cloud);
  return tree;
}

template <class T>
void build_tree(const Clouds<T>& clouds, const uint32_t* order, const Tree<T>& tree, Stream stream) {
  for (int level = 0, start = 0; level <= tree.top; start += boxes_at(level++, tree.capacity)) {
    const int blocks = ceil_div(boxes_at(level, tree.capacity), kThreads / kTeam);
    launch_blocks(bound_level<T>, clouds.count * blocks, kThreads, stream, clouds, blocks, level, start,
                  order, tree);
  }
}

template class CurveOrder<float>;
template class CurveOrder<double>;
template Tree<float> allocate_tree(const Clouds<float>&, Workspace&);
template Tree<double> allocate_tree(const Clouds<double>&, Workspace&);
template void build_tree(const Clouds<float>&, const uint32_t*, const Tree<float>&, Stream);
template void build_tree(const Clouds<double>&, const uint32_t*, const Tree<double>&, Stream);

}  // namespace kp::points
