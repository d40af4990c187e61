// Blocks count in shared memory and add to the result once. Bins that do not fit there are split into
// windows, each with its own blocks; only when there are too many does every element go to global memory.
#include "common/gpu.cuh"
#include "histogram/histogram.h"

namespace kp::histogram {
namespace {

constexpr int kThreads = 1024;
constexpr int kPrepareThreads = 256;
constexpr int kMaxPrepareBlocks = 128;
constexpr int kMaxWindows = 6;

struct Largest {
  template <class K>
  KP_DEVICE K operator()(K a, K b) const {
    return greater(a, b);
  }
};

// Writes the thresholds, zeroes the result, and leaves each block's largest deviation in `slacks`.
template <class K>
__global__ void __launch_bounds__(kPrepareThreads)
    prepare(Edges edges, K* thresholds, K* slacks, int64_t* totals) {
  gpu::join_chain();
  const auto locator = Locator<K>::between(thresholds, edges.bins, Locator<K>::threshold(edges, 0),
                                           Locator<K>::threshold(edges, edges.bins));
  K slack = 0;
  for (int64_t i = gpu::grid_thread(); i <= edges.bins; i += gpu::grid_threads()) {
    const K threshold = thresholds[i] = Locator<K>::threshold(edges, i, true);
    slack = greater(slack, locator.deviation(i, threshold));
    if (i < edges.bins) totals[i] = 0;
  }
  __shared__ K by_wave[kPrepareThreads / gpu::kWave];
  slack = gpu::wave_reduce(slack, Largest{});
  if (gpu::lane_index() == 0) by_wave[gpu::wave_index()] = slack;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (K other : by_wave) slack = greater(slack, other);
  slacks[blockIdx.x] = slack;
}

template <class T, class Weight>
struct Counting {
  const T* x;
  const Weight* weights;
  int64_t size;
  Key<T>* thresholds;
  const Key<T>* slacks;
  int slack_count;
  int bins;
  int window, windows;  // a window of 0 bins means global memory
  Total<Weight>* totals;
};

// A block sees fewer than 2^32 elements, so 32 bits hold its counts.
template <class Weight>
using Tally = std::conditional_t<std::is_same_v<Weight, Unweighted>, unsigned, Total<Weight>>;

template <class T, class Weight>
__global__ void __launch_bounds__(kThreads) count(Counting<T, Weight> job) {
  using K = Key<T>;
  constexpr bool kCounts = std::is_same_v<Weight, Unweighted>;
  // Weighted kernels are bound by their atomics, so they keep to short loads and little code.
  constexpr int kPack = lesser<int>(16 / sizeof(T), kCounts ? 8 : 2);
  constexpr int kLoads = kCounts ? lesser(16 / kPack, 4) : 2;
  extern __shared__ uint64_t shared_memory[];
  Tally<Weight>* tallies = reinterpret_cast<Tally<Weight>*>(shared_memory);

  // The windows of one share of the elements run side by side, so that all but one read it from the cache.
  const int first_bin = blockIdx.x % job.windows * job.window;
  const unsigned window = job.window ? lesser(job.window, job.bins - first_bin) : job.bins;
  const int64_t thread = int64_t{blockIdx.x / job.windows} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x / job.windows} * kThreads;
  for (int i = threadIdx.x; i < job.window; i += kThreads) tallies[i] = 0;
  gpu::join_chain();
  auto locator = Locator<K>::between(job.thresholds, job.bins, job.thresholds[0], job.thresholds[job.bins]);
  for (int i = gpu::lane_index(); i < job.slack_count; i += gpu::kWave) {
    locator.slack = greater(locator.slack, job.slacks[i]);
  }
  locator.slack = gpu::wave_reduce(locator.slack, Largest{});
  __syncthreads();

  // Apart from counts in shared memory, atomics on one address are slow, so runs of one bin are merged first.
  unsigned run_bin = window;
  Tally<Weight> run = 0;
  const auto end_run = [&] {
    if (run_bin >= window) return;
    if (job.window) {
      gpu::atomic_add(tallies + run_bin, run);
    } else {
      gpu::atomic_add(job.totals + run_bin, run);
    }
  };
  const auto add = [&]<int kCount>(const Pack<T, kCount>& elements, int64_t first) {
    K keys[kCount];
    int bins[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = static_cast<K>(elements[i]);
    if (locator.guesses()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto guess = locator.nearest_threshold(keys[i]);
        bins[i] = locator.doubtful(guess) ? locator.settle(keys[i], guess.nearest)
                                          : guess.nearest - (guess.beyond < 0);
      }
    } else {
      locator.template search<kCount>(keys, bins);
    }
    if (kCounts && job.window) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (const unsigned bin = bins[i] - first_bin; bin < window) gpu::atomic_add(tallies + bin, 1);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (const unsigned bin = bins[i] - first_bin; bin != run_bin) {
        end_run();
        run_bin = bin;
        run = 0;
      }
      run += weight_at(job.weights, first + i);
    }
  };

  // Whole rounds of aligned packs, and then single elements from before and after them. A short input
  // goes all singly, since its few rounds would leave most blocks idle.
  const int64_t head = lesser<int64_t>(job.size, -reinterpret_cast<uintptr_t>(job.x) % 16 / sizeof(T));
  const auto* packs = reinterpret_cast<const Pack<T, kPack>*>(job.x + head);
  const int64_t rounds = job.size < 4 * threads ? 0 : (job.size - head) / (kPack * kLoads * kThreads);
  const int64_t pack_count = rounds * (kLoads * kThreads);
  for (int64_t pack = (thread - threadIdx.x) * kLoads + threadIdx.x; pack < pack_count;
       pack += threads * kLoads) {
    Pack<T, kPack> loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = packs[pack + i * kThreads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) add(loaded[i], head + (pack + i * kThreads) * kPack);
  }
  for (int64_t i = thread; i < job.size - pack_count * kPack; i += threads) {
    const int64_t place = i < head ? i : i + pack_count * kPack;
    add(Pack<T, 1>{job.x[place]}, place);
  }
  end_run();

  if (!job.window) return;
  __syncthreads();
  for (unsigned i = threadIdx.x; i < window; i += kThreads) {
    if (tallies[i] != 0) gpu::atomic_add(job.totals + first_bin + i, tallies[i]);
  }
}

template <class T, class Weight>
void fill(const Problem& problem, Workspace& workspace, Stream stream) {
  using K = Key<T>;
  const int bins = problem.edges.bins;
  const int prepare_blocks = lesser<int64_t>(ceil_div(bins + 1, 2 * kPrepareThreads), kMaxPrepareBlocks);
  K* thresholds = workspace.take<K>(bins + 1);
  K* slacks = workspace.take<K>(prepare_blocks);
  if (workspace.measuring()) return;
  gpu::launch(prepare<K>, {unsigned(prepare_blocks), kPrepareThreads}, stream, problem.edges, thresholds,
              slacks, static_cast<int64_t*>(problem.totals));

  const gpu::DeviceInfo& device = gpu::device_info(stream);
  // Many edges of a half type repeat and must be searched, which needs room for them in the L1 cache.
  const int room = kIsHalf<T> ? device.max_shared_bytes / 4 * 3 : device.max_shared_bytes;
  int windows = ceil_div(bins, room / sizeof(Tally<Weight>));
  // With few elements to a bin, clearing and merging the blocks' tables would be most of the work.
  const bool shared = windows <= kMaxWindows && (bins <= 4 * kThreads || problem.size >= int64_t{64} * bins);
  if (!shared) windows = 1;
  const int window = shared ? ceil_div(bins, windows) : 0;
  const size_t shared_bytes = window * sizeof(Tally<Weight>);
  const int resident = device.multiprocessors * (shared_bytes > 32 << 10 ? 1 : 2);
  const int64_t shares = greater(lesser<int64_t>(ceil_div(problem.size, 2 * kThreads), resident / windows),
                                 ceil_div(problem.size, int64_t{1} << 31));
  const Counting<T, Weight> job{static_cast<const T*>(problem.x),
                                static_cast<const Weight*>(problem.weights),
                                problem.size,
                                thresholds,
                                slacks,
                                prepare_blocks,
                                bins,
                                window,
                                windows,
                                static_cast<Total<Weight>*>(problem.totals)};
  gpu::launch_chained(count<T, Weight>, {unsigned(shares * windows), kThreads, shared_bytes}, stream, job);
}

}  // namespace

void fill_histogram_gpu(const Problem& problem, Workspace& workspace, Stream stream) {
  dispatch_numbers(problem.dtype, [&]<class T>() {
    dispatch_weights(problem, [&]<class Weight>() { fill<T, Weight>(problem, workspace, stream); });
  });
}

}  // namespace kp::histogram
