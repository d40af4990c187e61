// Reductions and scans along one axis. Tasks are cut by the shape alone, so the thread count changes no
// result.
#include "reductions/axis.h"
#include "reductions/fold_cpu.h"

namespace kp::reductions {
namespace {

// Cuts the array into pieces: strips of columns, and chunks of the axis if it is long.
struct Pieces {
  Axis axis;
  int64_t strip, chunk_length, chunks;

  Pieces(Axis axis, int64_t max_chunks) : axis(axis), strip(lesser(axis.inner, kMaxStrip)) {
    const int64_t natural = greater<int64_t>(kTaskSize / strip, 256);
    chunk_length = greater(natural, ceil_div(axis.length, greater<int64_t>(max_chunks, 1)));
    chunks = ceil_div(axis.length, chunk_length);
  }

  // The same rows and columns in each of the slices from `outer` to `outer_end`.
  struct Piece {
    int64_t outer, outer_end, chunk, row, rows, column, width;
  };

  template <class Body>
  void for_each(const Body& body) const {
    const int64_t strips = ceil_div(axis.inner, strip);
    const int64_t slices = greater<int64_t>(kTaskSize / (axis.length * axis.inner), 1);
    const int64_t tasks = ceil_div(axis.outer, slices) * chunks * strips;
    parallel_for(tasks, 2, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t outer = task / (strips * chunks) * slices, chunk = task / strips % chunks;
        const int64_t row = chunk * chunk_length, column = task % strips * strip;
        body(Piece{outer, lesser(outer + slices, axis.outer), chunk, row,
                   lesser(chunk_length, axis.length - row), column, lesser(strip, axis.inner - column)});
      }
    });
  }

  // Where a piece's first total goes in an (outer, chunks, inner) array.
  int64_t slot(int64_t outer, const Piece& piece) const {
    return (outer * chunks + piece.chunk) * axis.inner + piece.column;
  }
};

template <class Value>
Workspace::Chunk<Value> take_totals(Axis axis, Workspace& workspace) {
  const int64_t chunks = Pieces(axis, axis.length).chunks;
  return workspace.take_up_to<Value>(0, chunks > 1 ? chunks * axis.columns() : 0);
}

template <class Monoid, class Value>
Value fold_pairwise(const Value* values, int64_t count, int64_t stride) {
  if (count == 1) return values[0];
  const int64_t half = count / 2;
  return Monoid::combine(fold_pairwise<Monoid>(values, half, stride),
                         fold_pairwise<Monoid>(values + half * stride, count - half, stride));
}

template <class Monoid, class T, class Out>
void reduce(Monoid monoid, Axis axis, const T* input, Out* output, Workspace& workspace) {
  using Value = typename Monoid::Value;
  const auto totals = take_totals<Value>(axis, workspace);
  if (workspace.measuring()) return;
  const Pieces pieces(axis, totals.count / axis.columns());

  pieces.for_each([&](const Pieces::Piece piece) {
    vectorized([&]<int>() KP_INLINE_LAMBDA {
      const Monoid local = monoid;  // which no store can then alias
      const int64_t length = axis.length, inner = axis.inner;
      if (inner == 1 && length < 8) {
        for (int64_t outer = piece.outer; outer < piece.outer_end; ++outer) {
          Value value = local.lift(input[outer * length], 0);
          for (int i = 1; i < 7 && i < length; ++i) {
            value = Monoid::combine(value, local.lift(input[outer * length + i], i));
          }
          output[outer] = static_cast<Out>(local.finish(value));
        }
        return;
      }
      Value values[kMaxStrip];
      for (int64_t outer = piece.outer; outer < piece.outer_end; ++outer) {
        const T* data = input + (outer * length + piece.row) * inner + piece.column;
        if (inner == 1) {
          values[0] = fold_run(local, data, piece.rows, piece.row);
        } else {
          fold_rows(local, data, piece.rows, inner, piece.width, piece.row, values);
        }
        const int64_t slot = pieces.slot(outer, piece);
        if (pieces.chunks > 1) {
          __builtin_memcpy(totals.data + slot, values, piece.width * sizeof(Value));
        } else {
          for (int64_t i = 0; i < piece.width; ++i)
            output[slot + i] = static_cast<Out>(local.finish(values[i]));
        }
      }
    });
  });
  if (pieces.chunks == 1) return;
  parallel_for(axis.columns(), kTaskSize / pieces.chunks, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Value* column = totals.data + i / axis.inner * pieces.chunks * axis.inner + i % axis.inner;
      output[i] = static_cast<Out>(monoid.finish(fold_pairwise<Monoid>(column, pieces.chunks, axis.inner)));
    }
  });
}

// Scans a piece of one slice, starting from `values`.
template <class Array, class Value>
KP_INLINE void walk(const Array array, int64_t place, int64_t stride, int64_t rows, int64_t width,
                    Value* __restrict values) {
  using Monoid = typename Array::Monoid;
  if (width == 1) {
    Value value = values[0];
    for (int64_t row = 0; row < rows; ++row, place += stride) {
      value = Monoid::combine(value, array.load(place));
      array.store(place, value);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row, place += stride) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      values[i] = Monoid::combine(values[i], array.load(place + i));
      array.store(place + i, values[i]);
    }
  }
}

template <class Array>
void scan(Array array, Axis axis, bool reverse, Workspace& workspace) {
  using Monoid = typename Array::Monoid;
  using Value = typename Array::Value;
  // Only sums are cut into chunks: a chunk's product may overflow although a zero precedes it. Chunks are
  // read twice, so they are used only where slices and strips would leave threads idle.
  constexpr bool kSums = std::is_same_v<Monoid, Sum<Value>>;
  const bool chunked = kSums && axis.outer * ceil_div(axis.inner, kMaxStrip) < 4;
  const auto totals = chunked ? take_totals<Value>(axis, workspace) : Workspace::Chunk<Value>{};
  if (workspace.measuring()) return;
  const Pieces pieces(axis, totals.count / axis.columns());
  const int64_t stride = reverse ? -axis.inner : axis.inner;
  const auto start = [=](int64_t outer, int64_t row, int64_t column) {
    return (outer * axis.length + (reverse ? axis.length - 1 - row : row)) * axis.inner + column;
  };

  if constexpr (kSums) {
    if (pieces.chunks > 1) {
      pieces.for_each([&](const Pieces::Piece piece) {
        Value values[kMaxStrip];
        const int64_t lowest =
            start(piece.outer, reverse ? piece.row + piece.rows - 1 : piece.row, piece.column);
        if (axis.inner == 1) {
          values[0] = fold_run(Monoid{}, array.input + lowest, piece.rows, 0);
        } else {
          fold_rows(Monoid{}, array.input + lowest, piece.rows, axis.inner, piece.width, 0, values);
        }
        __builtin_memcpy(totals.data + pieces.slot(piece.outer, piece), values, piece.width * sizeof(Value));
      });
      for (int64_t outer = 0; outer < axis.outer; ++outer) {
        Value* slice = totals.data + outer * pieces.chunks * axis.inner;
        for (int64_t i = axis.inner; i < pieces.chunks * axis.inner; ++i) {
          slice[i] = Monoid::combine(slice[i - axis.inner], slice[i]);
        }
      }
    }
  }
  pieces.for_each([&](const Pieces::Piece piece) {
    vectorized([&]<int>() KP_INLINE_LAMBDA {
      Value values[kMaxStrip];
      for (int64_t outer = piece.outer; outer < piece.outer_end; ++outer) {
        if (piece.chunk > 0) {
          __builtin_memcpy(values, totals.data + pieces.slot(outer, piece) - axis.inner,
                           piece.width * sizeof(Value));
        } else {
          values[0] = Monoid::identity();
          for (int64_t i = 1; i < piece.width; ++i) values[i] = Monoid::identity();
        }
        walk(array, start(outer, piece.row, piece.column), stride, piece.rows, piece.width, values);
      }
    });
  });
}

}  // namespace

void reduce_axis_cpu(const AxisReduction& problem, Workspace& workspace) {
  dispatch<float, double, int32_t, int64_t>(problem.dtype, [&]<class T>() {
    dispatch_fold<T, true>(problem.fold, [&]<class Out>(auto monoid) {
      reduce(monoid, problem.axis, static_cast<const T*>(problem.input), static_cast<Out*>(problem.output),
             workspace);
    });
  });
}

void scan_axis_cpu(const AxisScan& problem, Workspace& workspace) {
  // float32 accumulates in double, as in torch: one long chain of float additions would drift.
  dispatch_scan<double>(problem, [&](auto array) { scan(array, problem.axis, problem.reverse, workspace); });
}

}  // namespace kp::reductions
