// Reductions over segments of rows, their adjoint, and the CSR product, which is a segment sum of products.
#pragma once

#include "common/workspace.h"
#include "reductions/monoids.h"

#define KP_BAD_OFFSETS "offsets must be non-decreasing and within the rows of data"
#define KP_BAD_INDPTR "indptr must be non-decreasing and within the entries of data"
#define KP_BAD_INDICES "indices must lie in [0, len(x))"

namespace kp::reductions {

// int32 or int64. Offsets are few next to elements, so a branch is cheaper than a second set of kernels.
struct Offsets {
  const void* data;
  bool wide;

  KP_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Work is divided along the merged sequence: the covered rows in order, with an end mark after each segment.
// A place in it is the number of end marks passed and the next row.
struct Split {
  int64_t segment, row;
};

struct Segments {
  Offsets offsets;  // count + 1, not yet checked
  int64_t count;
  int64_t rows;
  bool is_csr;  // chooses the words of errors

  // The place of a segment's end mark in the merged sequence. It wraps if the offset is absurd.
  KP_INLINE int64_t end_mark(int64_t segment, int64_t first_row) const {
    return static_cast<uint64_t>(offsets[segment + 1]) - first_row + segment;
  }
};

struct SegmentReduction {
  Segments segments;
  int64_t width;  // at least 1
  Fold fold;      // Sum, Mean, Min or Max
  DType dtype;
  const void* input;  // (rows, width)
  void* output;       // (count, width)
};

struct CsrProduct {
  Segments segments;
  DType dtype;
  const void *indices, *data, *x;  // indices have the dtype of the offsets
  int64_t x_size;
  void* y;
};

// Copies row s of the input to every row of segment s, and zeroes the rows of no segment. It serves
// gradients, so its offsets have been checked; bad ones would still keep it within bounds.
struct SegmentSpread {
  Segments segments;
  int64_t row_bytes;  // even, and not zero
  const void* input;
  void* output;
};

// The gradients of a CSR product whose indices have been checked. Either output may be null. The dtype is
// float32 or float64, and `grad_x` starts at zero.
struct CsrGradients {
  CsrProduct product;  // whose `y` is the incoming gradient
  void *grad_data, *grad_x;
};

void reduce_segments_cpu(const SegmentReduction& problem, Workspace& workspace);
void reduce_segments_gpu(const SegmentReduction& problem, Workspace& workspace, Stream stream);
void reduce_segments_cub(const SegmentReduction& problem, Workspace& workspace, Stream stream);  // width == 1

void multiply_csr_cpu(const CsrProduct& problem, Workspace& workspace);
void multiply_csr_gpu(const CsrProduct& problem, Workspace& workspace, Stream stream);

void differentiate_csr_cpu(const CsrGradients& problem);
void differentiate_csr_gpu(const CsrGradients& problem, Stream stream);

void spread_segments_cpu(const SegmentSpread& problem);
void spread_segments_gpu(const SegmentSpread& problem, Stream stream);

template <class Out>
struct SegmentOutput {
  Out* data;
  int64_t width;
  bool mean;

  // `value` is the fold of the segment's `length` rows.
  template <class Monoid, class Value, class Length>
  KP_INLINE void store(const Monoid& monoid, int64_t segment, int64_t column, Value value,
                       Length length) const {
    if constexpr (std::is_floating_point_v<Value> && std::is_same_v<Monoid, Sum<Value>>) {
      if (mean) value /= static_cast<Value>(length);
    }
    data[segment * width + column] = static_cast<Out>(length > 0 ? monoid.finish(value) : Value{0});
  }
};

// Calls body(monoid, input, output), all typed.
template <class Body>
void dispatch_segments(const SegmentReduction& problem, const Body& body) {
  dispatch_numbers(problem.dtype, [&]<class T>() {
    dispatch_fold<T, false>(problem.fold, [&]<class Out>(auto monoid) {
      body(monoid, static_cast<const T*>(problem.input),
           SegmentOutput<Out>{static_cast<Out*>(problem.output), problem.width, problem.fold == Fold::Mean});
    });
  });
}

template <class T, class Index>
struct CsrEntries {
  const Index* indices;
  const T *data, *x;
  int64_t x_size;
};

// For the host.
template <class T, class Index>
inline int64_t checked_column(const CsrEntries<T, Index>& entries, int64_t k) {
  const int64_t column = entries.indices[k];
  KP_CHECK(static_cast<uint64_t>(column) < static_cast<uint64_t>(entries.x_size), KP_BAD_INDICES);
  return column;
}

// Calls body(monoid, entries, output), all typed.
template <class Body>
void dispatch_csr(const CsrProduct& problem, const Body& body) {
  dispatch_floats(problem.dtype, [&]<class T>() {
    dispatch<int32_t, int64_t>(problem.segments.offsets.wide ? DType::Int64 : DType::Int32,
                               [&]<class Index>() {
                                 body(Sum<Acc<T>>{},
                                      CsrEntries<T, Index>{static_cast<const Index*>(problem.indices),
                                                           static_cast<const T*>(problem.data),
                                                           static_cast<const T*>(problem.x), problem.x_size},
                                      SegmentOutput<T>{static_cast<T*>(problem.y), 1, false});
                               });
  });
}

// Calls body(entries, grad, grad_data, grad_x), all typed.
template <class Body>
void dispatch_csr_gradients(const CsrGradients& problem, const Body& body) {
  dispatch_csr(problem.product, [&]<class T, class Index>(auto, CsrEntries<T, Index> entries, auto grad) {
    if constexpr (!kIsHalf<T>) {
      body(entries, static_cast<const T*>(grad.data), static_cast<T*>(problem.grad_data),
           static_cast<T*>(problem.grad_x));
    }
  });
}

// Calls body<Word>() with the widest word in which the rows can be copied.
template <class Body>
void dispatch_words(const SegmentSpread& problem, const Body& body) {
  const auto fits = [&](int64_t bytes) {
    return problem.row_bytes % bytes == 0 && is_aligned(problem.input, bytes);
  };
  if (fits(16)) return body.template operator()<Pack<uint64_t, 2>>();
  if (fits(8)) return body.template operator()<uint64_t>();
  if (fits(4)) return body.template operator()<uint32_t>();
  body.template operator()<uint16_t>();
}

}  // namespace kp::reductions
