// Gradients, which hand each row its segment's value. Blocks take equal shares of the rows' elements, and
// search for their segments.
#include "reductions/search.cuh"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;
constexpr int kItems = 4;
constexpr int kWordsPerBlock = 8192;  // enough to pay for the block's two long searches

// A receiver takes a thread's batch: item i is word `first + i * kThreads`, and exists if i * kThreads <
// left. The words of rows that no segment covers are zero.
template <class Word>
struct Copy {
  Word* output;

  KP_DEVICE void operator()(int64_t first, int left, const Word* words, const bool*) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * kThreads < left) (output + first)[i * kThreads] = words[i];
    }
  }
};

template <class T, class Index>
struct CsrAdjoint {
  CsrEntries<T, Index> entries;
  T *grad_data, *grad_x;

  KP_DEVICE void operator()(int64_t first, int left, const T* grads, const bool* covered) const {
    Index columns[kItems] = {};
    T weights[kItems] = {}, factors[kItems] = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (covered[i]) columns[i] = gpu::load_streaming(entries.indices + first + i * kThreads);
      if (covered[i] && grad_x) weights[i] = gpu::load_streaming(entries.data + first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (!covered[i]) continue;
      KP_DEVICE_CHECK(columns[i] >= 0 && columns[i] < entries.x_size, "csr_matvec: " KP_BAD_INDICES);
      if (grad_data) factors[i] = entries.x[columns[i]];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (covered[i] && grad_x) gpu::atomic_add(grad_x + columns[i], grads[i] * weights[i]);
      if (i * kThreads < left && grad_data) grad_data[first + i * kThreads] = grads[i] * factors[i];
    }
  }
};

template <class Word, class Receiver>
__global__ void __launch_bounds__(kThreads)
    spread(Segments segments, int64_t width, gpu::Divider by_width, const Word* input, Receiver receive) {
  const int64_t first = int64_t{blockIdx.x} * kWordsPerBlock;
  const int words = lesser<int64_t>(segments.rows * width - first, kWordsPerBlock);
  const gpu::Divider::Result origin = by_width(first);
  __shared__ int64_t begun[2];  // how many offsets are at most the first row, and the last
  if (const int side = gpu::wave_index(); side < 2) {
    const int64_t row = side == 0 ? origin.quotient : by_width(first + words - 1).quotient;
    const int64_t count = partition_point<gpu::kWave>(0, segments.count + 1,
                                                      [&](int64_t i) { return segments.offsets[i] <= row; });
    if (gpu::lane_index() == 0) begun[side] = count;
  }
  __syncthreads();
  const int64_t next = begun[0];

  // `start_of(i)` is the row, counted from the block's first, at which segment `next + i` starts.
  const auto walk = [&]<class Count>(Count starts, auto start_of) {
#pragma unroll 1
    for (int batch = threadIdx.x; batch < words; batch += kThreads * kItems) {
      int rows[kItems];
      int64_t columns[kItems] = {};
      Count passed[kItems] = {};
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        rows[i] = batch + i * kThreads;
        if (width == 1) continue;
        const auto [row, column] = by_width(origin.remainder + rows[i]);
        rows[i] = row, columns[i] = column;
      }
      // The searches run in step, so that their loads overlap.
      for (Count span = starts; span > 0; span /= 2) {
        const Count step = (span + 1) / 2;
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          if (start_of(passed[i] + step - 1) <= rows[i]) passed[i] += step;
        }
      }
      Word loaded[kItems] = {};
      bool covered[kItems];
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const uint64_t segment = next - 1 + passed[i];
        covered[i] = segment < segments.count && i * kThreads < words - batch;
        if (covered[i]) loaded[i] = input[segment * width + columns[i]];
      }
      receive(first + batch, words - batch, loaded, covered);
    }
  };

  const int64_t starts = greater<int64_t>(begun[1] - next, 0);
  const auto start_of = [&](int64_t i) {
    return static_cast<int>(segments.offsets[next + i] - origin.quotient);
  };
  if (starts > kWordsPerBlock) return walk(starts, start_of);  // only with many empty segments
  __shared__ uint16_t staged[kWordsPerBlock];
#pragma unroll 4
  for (int i = threadIdx.x; i < starts; i += kThreads) staged[i] = start_of(i);
  __syncthreads();
  walk(static_cast<unsigned>(starts), [&](unsigned i) { return int{staged[i]}; });
}

template <class Word, class Receiver>
void launch_spread(const Segments& segments, int64_t width, const Word* input, Receiver receiver,
                   Stream stream) {
  const unsigned blocks = gpu::exact_blocks(ceil_div(segments.rows * width, kWordsPerBlock));
  gpu::launch(spread<Word, Receiver>, {blocks, kThreads}, stream, segments, width, gpu::Divider(width), input,
              receiver);
}

}  // namespace

void spread_segments_gpu(const SegmentSpread& problem, Stream stream) {
  dispatch_words(problem, [&]<class Word>() {
    launch_spread(problem.segments, problem.row_bytes / sizeof(Word), static_cast<const Word*>(problem.input),
                  Copy<Word>{static_cast<Word*>(problem.output)}, stream);
  });
}

void differentiate_csr_gpu(const CsrGradients& problem, Stream stream) {
  dispatch_csr_gradients(problem, [&]<class T, class Index>(CsrEntries<T, Index> entries, const T* grad,
                                                            T* grad_data, T* grad_x) {
    launch_spread(problem.product.segments, 1, grad, CsrAdjoint<T, Index>{entries, grad_data, grad_x},
                  stream);
  });
}

}  // namespace kp::reductions
