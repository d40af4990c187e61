// Each thread finds the bins of a batch of elements with vector instructions, and then adds to its own table.
#include "common/cpu.h"
#include "histogram/histogram.h"

namespace kp::histogram {
namespace {

constexpr int kBatch = 128;
constexpr int64_t kMinShare = 1 << 14;
// Small tables are kept in several copies, so that a run of equal values is not one chain of additions.
constexpr int kCopies = 4, kMaxCopiedBins = 1024;

template <class T, class K>
KP_INLINE void guess_bins(const Locator<K> locator, const T* x, int count, int* __restrict bins) {
  int doubts = 0;
  for (int i = 0; i < count; ++i) {
    const auto guess = locator.nearest_threshold(static_cast<K>(x[i]));
    bins[i] = guess.nearest - (guess.beyond < 0);
    doubts |= locator.doubtful(guess);
  }
  if (!doubts) return;
  for (int i = 0; i < count; ++i) bins[i] = locator.nearest_threshold(static_cast<K>(x[i])).nearest;
  for (int i = 0; i < count; ++i) bins[i] = locator.settle(static_cast<K>(x[i]), bins[i]);
}

template <class T>
void locate(const Locator<Key<T>>& locator, const T* x, int count, int* __restrict bins) {
  using K = Key<T>;
  if (!locator.guesses()) {
    for (int start = 0; start < count; start += 8) {
      K keys[8];
      int found[8];
      for (int i = 0; i < 8; ++i) keys[i] = static_cast<K>(x[lesser(start + i, count - 1)]);
      locator.template search<8>(keys, found);
      __builtin_memcpy(bins + start, found, sizeof found);
    }
    return;
  }
  vectorized([&]<int>() KP_INLINE_LAMBDA { guess_bins(locator, x, count, bins); });
}

template <class K>
Locator<K> prepare(const Edges& edges, K* thresholds) {
  for (int i = 0; i <= edges.bins; ++i) thresholds[i] = Locator<K>::threshold(edges, i, true);
  auto locator = Locator<K>::between(thresholds, edges.bins, thresholds[0], thresholds[edges.bins]);
  for (int i = 0; i <= edges.bins; ++i)
    locator.slack = greater(locator.slack, locator.deviation(i, thresholds[i]));
  return locator;
}

// `find_bins(context, first, count, bins)` hides the dtype of the elements.
template <class Weight>
void accumulate(const Problem& problem, int64_t copies, Workspace::Chunk<uint64_t> memory,
                const void* context, void (*find_bins)(const void*, int64_t, int, int*)) {
  // Integer sums wrap.
  using Sum = std::conditional_t<std::is_floating_point_v<Weight>, double, uint64_t>;
  const Weight* weights = static_cast<const Weight*>(problem.weights);
  const int64_t slots = problem.edges.bins + 2;  // one at each end takes what is dropped
  const int64_t shares = memory.count / (copies * slots), share_size = ceil_div(problem.size, shares);
  Sum* tables = reinterpret_cast<Sum*>(memory.data);

  parallel_tasks(shares, [&](int64_t share) {
    __builtin_memset(tables + share * copies * slots, 0, copies * slots * sizeof(Sum));
    Sum* table[kCopies];
    for (int i = 0; i < kCopies; ++i) table[i] = tables + (share * copies + i % copies) * slots + 1;
    const int64_t end = lesser((share + 1) * share_size, problem.size);
    for (int64_t first = share * share_size; first < end; first += kBatch) {
      const int count = lesser<int64_t>(kBatch, end - first);
      int bins[kBatch];
      find_bins(context, first, count, bins);
      int i = 0;
      for (; i + kCopies <= count; i += kCopies) {
        for (int k = 0; k < kCopies; ++k) table[k][bins[i + k]] += weight_at(weights, first + i + k);
      }
      for (; i < count; ++i) table[0][bins[i]] += weight_at(weights, first + i);
    }
  });
  parallel_for(problem.edges.bins, kMinShare, [&](int64_t begin, int64_t end) {
    for (int64_t bin = begin; bin < end; ++bin) {
      Sum sum = 0;
      for (int64_t i = 0; i < shares * copies; ++i) sum += tables[i * slots + 1 + bin];
      static_cast<Total<Weight>*>(problem.totals)[bin] = sum;
    }
  });
}

}  // namespace

void fill_histogram_cpu(const Problem& problem, Workspace& workspace) {
  const int64_t bins = problem.edges.bins;
  const int64_t copies = bins <= kMaxCopiedBins ? kCopies : 1, per_share = copies * (bins + 2);
  const int64_t shares = lesser<int64_t>(thread_count(), problem.size / greater(kMinShare, bins));
  dispatch_numbers(problem.dtype, [&]<class T>() {
    Key<T>* thresholds = workspace.take<Key<T>>(bins + 1);
    const auto memory = workspace.take_up_to<uint64_t>(per_share, shares * per_share);
    if (workspace.measuring()) return;
    struct Input {
      Locator<Key<T>> locator;
      const T* x;
    } const input{prepare(problem.edges, thresholds), static_cast<const T*>(problem.x)};
    const auto find_bins = [](const void* context, int64_t first, int count, int* found) {
      const Input& input = *static_cast<const Input*>(context);
      locate(input.locator, input.x + first, count, found);
    };
    dispatch_weights(problem,
                     [&]<class Weight>() { accumulate<Weight>(problem, copies, memory, &input, find_bins); });
  });
}

}  // namespace kp::histogram
