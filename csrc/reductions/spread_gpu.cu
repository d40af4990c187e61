// The adjoint of the segment sum. Blocks take equal shares of the output, and search for their segments.
#include "common/gpu.cuh"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;
constexpr int kItems = 8;
constexpr int kRounds = 4;  // so that a block's two long searches are paid for by more output
constexpr int kWordsPerBlock = kThreads * kItems * kRounds;

// How many offsets are at most `row`: one more than its segment's number. A whole wave searches together.
KP_DEVICE int64_t count_begun(const Segments& segments, int64_t row) {
  int64_t low = 0, high = segments.count + 1;
  while (low < high) {
    const int64_t stride = (high - low) / (gpu::kWave + 1) + 1;
    const int64_t probe = low + (gpu::lane_index() + 1) * stride - 1;
    low += gpu::count_lanes(gpu::ballot(probe < high && segments.offsets[probe] <= row)) * stride;
    high = lesser(high, low + stride - 1);
  }
  return low;
}

template <class Word>
__global__ void __launch_bounds__(kThreads)
    spread(Segments segments, int64_t width, gpu::Divider by_width, const Word* input, Word* output) {
  const int64_t first = int64_t{blockIdx.x} * kWordsPerBlock;
  const int64_t last = lesser(first + kWordsPerBlock, segments.rows * width) - 1;
  __shared__ int64_t bounds[2];
  if (gpu::wave_index() < 2) {
    const int64_t begun = count_begun(segments, by_width(gpu::wave_index() ? last : first).quotient);
    if (gpu::lane_index() == 0) bounds[gpu::wave_index()] = begun;
  }
  __syncthreads();

  for (int64_t start = first + threadIdx.x; start <= last; start += kThreads * kItems) {
    gpu::Divider::Result places[kItems];
    int64_t begun[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      places[i] = by_width(lesser(start + i * kThreads, last));
      begun[i] = bounds[0];
    }
    // The searches run in step, so that their loads overlap.
    for (int64_t span = bounds[1] - bounds[0]; span > 0; span /= 2) {
      const int64_t step = (span + 1) / 2;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (segments.offsets[begun[i] + step - 1] <= places[i].quotient) begun[i] += step;
      }
    }
    Word words[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      words[i] = Word{};
      if (begun[i] > 0 && begun[i] <= segments.count) {
        words[i] = input[(begun[i] - 1) * width + places[i].remainder];
      }
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (start + i * kThreads <= last) output[start + i * kThreads] = words[i];
    }
  }
}

}  // namespace

void spread_segments_gpu(const SegmentSpread& problem, Stream stream) {
  dispatch_words(problem, [&]<class Word>() {
    const int64_t width = problem.row_bytes / sizeof(Word);
    const unsigned blocks = gpu::exact_blocks(ceil_div(problem.segments.rows * width, kWordsPerBlock));
    gpu::launch(spread<Word>, {blocks, kThreads}, stream, problem.segments, width, gpu::Divider(width),
                static_cast<const Word*>(problem.input), static_cast<Word*>(problem.output));
  });
}

}  // namespace kp::reductions
