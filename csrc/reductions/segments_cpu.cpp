// Segment reductions and the CSR product. Each task is an equal stretch of the merged sequence (see Split),
// so no distribution of lengths starves a thread, and the thread count changes no result.
#include "reductions/fold_cpu.h"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

void require_valid_offsets(bool valid, const Segments& segments) {
  KP_CHECK(valid, segments.is_csr ? KP_BAD_INDPTR : KP_BAD_OFFSETS);
}

Split find_split(const Segments& segments, int64_t steps) {
  const int64_t first_row = segments.offsets[0], covered = segments.offsets[segments.count] - first_row;
  steps = lesser(steps, covered + segments.count);
  const int64_t ended =
      partition_point(greater<int64_t>(0, steps - covered), lesser(steps, segments.count),
                      [&](int64_t segment) { return segments.end_mark(segment, first_row) < steps; });
  return {ended, first_row + steps - ended};
}

// A source folds rows [begin, end) of a strip of columns into `values`.
template <class T>
struct SingleColumn {
  static constexpr bool kSingle = true;
  const T* data;

  template <class Monoid, class Value>
  KP_INLINE void fold(const Monoid& monoid, int64_t begin, int64_t end, int64_t, int64_t,
                      Value* values) const {
    values[0] = fold_run(monoid, data + begin, end - begin, 0);
  }
};

template <class T>
struct ManyColumns {
  static constexpr bool kSingle = false;
  const T* data;
  int64_t stride;

  template <class Monoid, class Value>
  KP_INLINE void fold(const Monoid& monoid, int64_t begin, int64_t end, int64_t column, int64_t width,
                      Value* values) const {
    fold_rows(monoid, data + begin * stride + column, end - begin, stride, width, 0, values);
  }
};

template <class T, class Index>
struct CsrProducts {
  static constexpr bool kSingle = true;
  CsrEntries<T, Index> entries;

  template <class Monoid, class Value>
  KP_INLINE void fold(const Monoid&, int64_t begin, int64_t end, int64_t, int64_t, Value* values) const {
    const auto product = [this](int64_t k) KP_INLINE_LAMBDA {
      return static_cast<Value>(entries.data[k]) * static_cast<Value>(entries.x[checked_column(entries, k)]);
    };
    Value even = 0, odd = 0;
    for (; begin + 4 <= end; begin += 4) {
      prefetch_ahead(entries.indices + begin);
      prefetch_ahead(entries.data + begin);
      even += product(begin) + product(begin + 1);
      odd += product(begin + 2) + product(begin + 3);
    }
    for (int i = 0; i < 3 && begin + i < end; ++i) even += product(begin + i);
    values[0] = even + odd;
  }
};

// The part of the work that one task does. `head` gets what it adds to the first segment that ends in it, and
// `tail` what it adds to the one that is still open at its end.
template <class Monoid, class Source, class Out, class Value>
KP_INLINE void reduce_stretch(const Monoid monoid, const Source source, const Segments segments,
                              const SegmentOutput<Out> out, Split begin, Split end, int64_t column,
                              int64_t columns, Value* head, Value* tail) {
  const int64_t width = Source::kSingle ? 1 : columns;
  Value values[Source::kSingle ? 1 : kMaxStrip];
  int64_t row = begin.row;
  for (int64_t segment = begin.segment;; ++segment) {
    const bool open = segment == end.segment;
    const int64_t next = open ? end.row : segments.offsets[segment + 1];
    require_valid_offsets(row <= next && next <= end.row, segments);
    source.fold(monoid, row, next, column, width, values);
    if (__builtin_expect(open || segment == begin.segment, 0)) {
      __builtin_memcpy(open ? tail : head, values, width * sizeof(Value));
      if (open) return;
    } else {
      for (int64_t i = 0; i < width; ++i) out.store(monoid, segment, column + i, values[i], next - row);
    }
    row = next;
  }
}

// `stretch(begin, end, column, width, head, tail)` is reduce_stretch. This part is compiled once for all
// sources.
template <class Monoid, class Out, class Value = typename Monoid::Value>
void reduce_segments(Monoid monoid, const Segments& segments, SegmentOutput<Out> out, Workspace& workspace,
                     const void* context,
                     void (*stretch)(const void*, Split, Split, int64_t, int64_t, Value*, Value*)) {
  const int64_t widest = lesser(out.width, kMaxStrip);
  const int64_t length = greater<int64_t>(kTaskSize / widest, 256);
  const int64_t tasks = greater<int64_t>(1, ceil_div(segments.rows + segments.count, length));
  Split* splits = workspace.take<Split>(tasks + 1);
  const auto partials =
      workspace.take_up_to<Value>(2 * tasks * lesser<int64_t>(widest, 16), 2 * tasks * widest);
  if (workspace.measuring()) return;
  const int64_t strip = partials.count / (2 * tasks);
  Value *heads = partials.data, *tails = heads + tasks * strip;

  const int64_t first_row = segments.offsets[0], last_row = segments.offsets[segments.count];
  require_valid_offsets(0 <= first_row && first_row <= last_row && last_row <= segments.rows, segments);
  splits[0] = {0, first_row};
  for (int64_t column = 0; column < out.width; column += strip) {
    const int64_t width = lesser(strip, out.width - column);
    parallel_tasks(tasks, [&](int64_t task) {
      const Split begin = find_split(segments, task * length),
                  end = find_split(segments, (task + 1) * length);
      require_valid_offsets(begin.segment <= end.segment && begin.row <= end.row, segments);
      splits[task + 1] = end;
      stretch(context, begin, end, column, width, heads + task * strip, tails + task * strip);
    });

    // The carry is wide, since a huge segment passes it through every task in turn.
    using Carry = std::conditional_t<std::is_same_v<Monoid, Sum<float>>, Sum<double>, Monoid>;
    typename Carry::Value carry[kMaxStrip];
    for (int64_t i = 0; i < width; ++i) carry[i] = Carry::identity();
    for (int64_t task = 0; task < tasks; ++task) {
      if (const int64_t segment = splits[task].segment; segment != splits[task + 1].segment) {
        const int64_t rows = segments.offsets[segment + 1] - segments.offsets[segment];
        for (int64_t i = 0; i < width; ++i) {
          out.store(monoid, segment, column + i, Value(Carry::combine(carry[i], heads[task * strip + i])),
                    rows);
          carry[i] = Carry::identity();
        }
      }
      for (int64_t i = 0; i < width; ++i) carry[i] = Carry::combine(carry[i], tails[task * strip + i]);
    }
  }
}

template <bool kVectorises, class Monoid, class Source, class Out>
void reduce_source(Monoid monoid, Source source, const Segments& segments, SegmentOutput<Out> out,
                   Workspace& workspace) {
  using Value = typename Monoid::Value;
  const auto stretch = [&](Split begin, Split end, int64_t column, int64_t width, Value* head, Value* tail) {
    const auto body = [&]<int>() KP_INLINE_LAMBDA {
      reduce_stretch(monoid, source, segments, out, begin, end, column, width, head, tail);
    };
    if constexpr (kVectorises) {
      vectorized(body);
    } else {
      body.template operator()<16>();
    }
  };
  reduce_segments<Monoid, Out, Value>(monoid, segments, out, workspace, &stretch,
                                      [](const void* context, auto... arguments) {
                                        (*static_cast<decltype(&stretch)>(context))(arguments...);
                                      });
}

}  // namespace

void reduce_segments_cpu(const SegmentReduction& problem, Workspace& workspace) {
  dispatch_segments(problem, [&]<class T>(auto monoid, const T* input, auto out) {
    if (problem.width == 1)
      return reduce_source<true>(monoid, SingleColumn<T>{input}, problem.segments, out, workspace);
    reduce_source<true>(monoid, ManyColumns<T>{input, problem.width}, problem.segments, out, workspace);
  });
}

void multiply_csr_cpu(const CsrProduct& problem, Workspace& workspace) {
  dispatch_csr(problem, [&]<class T, class Index>(auto monoid, CsrEntries<T, Index> entries, auto out) {
    reduce_source<false>(monoid, CsrProducts<T, Index>{entries}, problem.segments, out, workspace);
  });
}

}  // namespace kp::reductions
