// Gradients, which hand each row its segment's value. Threads take equal shares of the rows.
#include "reductions/fold_cpu.h"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

// Calls visit(segment, begin, end) for each segment's part of rows [row, end). Rows of no segment get -1.
template <class Visit>
void for_each_part(const Segments segments, int64_t row, int64_t end, const Visit& visit) {
  int64_t begun =
      partition_point(0, segments.count + 1, [&](int64_t i) { return segments.offsets[i] <= row; });
  for (; row < end; ++begun) {
    const bool past_all = begun > segments.count;
    const int64_t next = past_all ? end : greater(row, lesser(segments.offsets[begun], end));
    visit(past_all ? -1 : begun - 1, row, next);
    row = next;
  }
}

template <class Word>
void spread(const Segments& segments, int64_t width, const Word* input, Word* output) {
  parallel_for(segments.rows, kTaskSize / width, [=](int64_t first, int64_t last) {
    for_each_part(segments, first, last, [=](int64_t segment, int64_t begin, int64_t end) {
      if (segment < 0) {
        __builtin_memset(output + begin * width, 0, (end - begin) * width * sizeof(Word));
      } else if (width == 1) {
        const Word word = input[segment];
        for (int64_t row = begin; row < end; ++row) output[row] = word;
      } else {
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t i = 0; i < width; ++i) output[row * width + i] = input[segment * width + i];
        }
      }
    });
  });
}

template <class T, class Index>
void differentiate(const Segments& segments, CsrEntries<T, Index> entries, const T* grad, T* grad_data,
                   T* grad_x) {
  // One task adds up the gradient of x, in order; the other threads meanwhile share that of the data.
  const int64_t serial = grad_x ? 1 : 0, shared = grad_data ? ceil_div(segments.rows, kTaskSize) : 0;
  const auto work = [=](int64_t task) {
    if (task < serial) {
      return for_each_part(segments, 0, segments.rows, [=](int64_t row, int64_t begin, int64_t end) {
        if (row < 0) return;
        const T factor = grad[row];
        for (int64_t k = begin; k < end; ++k) grad_x[checked_column(entries, k)] += factor * entries.data[k];
      });
    }
    const int64_t first = (task - serial) * kTaskSize;
    for_each_part(segments, first, lesser(first + kTaskSize, segments.rows),
                  [=](int64_t row, int64_t begin, int64_t end) {
                    for (int64_t k = begin; k < end; ++k)
                      grad_data[k] = row < 0 ? 0 : grad[row] * entries.x[checked_column(entries, k)];
                  });
  };
  parallel_tasks(serial + shared, work);
}

}  // namespace

void spread_segments_cpu(const SegmentSpread& problem) {
  dispatch_words(problem, [&]<class Word>() {
    spread(problem.segments, problem.row_bytes / sizeof(Word), static_cast<const Word*>(problem.input),
           static_cast<Word*>(problem.output));
  });
}

void differentiate_csr_cpu(const CsrGradients& problem) {
  dispatch_csr_gradients(problem,
                         [&](auto... arguments) { differentiate(problem.product.segments, arguments...); });
}

}  // namespace kp::reductions
