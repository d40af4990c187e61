// The `cub` backend. Each pair of dtype and fold costs seconds to compile, so it keeps to three dtypes, and
// to float32 for products and indices.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_segmented_reduce.cuh>

#include "common/cub.cuh"
#include "reductions/axis.h"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

constexpr int kThreads = 256;

template <class Body>
void dispatch_cub(DType dtype, const Body& body) {
  dispatch<float, double, int64_t>(dtype, body);
}

template <class Monoid>
struct Combine {
  using Value = typename Monoid::Value;
  KP_INLINE Value operator()(Value left, Value right) const { return Monoid::combine(left, right); }
};

// CUB loads whole vectors only from plain pointers, so here the minimum cannot reverse its elements' order.
template <class T>
struct MinOrMax {
  bool minimum;
  KP_INLINE T operator()(T left, T right) const {
    return left != left || (minimum ? left < right : left > right) ? left : right;
  }
};

// Calls body(operation, identity) for every fold but the two that give an index.
template <class T, class Body>
void dispatch_operation(Fold fold, const Body& body) {
  if (fold == Fold::Sum || fold == Fold::Mean) return body(cuda::std::plus<>{}, T{0});
  if constexpr (std::is_same_v<T, float>) {
    if (fold == Fold::Prod) return body(Combine<Product<T>>{}, T{1});
  }
  body(MinOrMax<T>{fold == Fold::Min}, Extreme<T>(fold == Fold::Min).finish(Extreme<T>::identity()));
}

// One iterator type for given offsets and for even ones, so that both share their kernels.
struct SegmentStart {
  Offsets offsets;
  int64_t length;
  KP_INLINE int64_t operator()(int64_t segment) const {
    return offsets.data ? offsets[segment] : segment * length;
  }
};

template <class Function>
auto tabulate(Function function) {
  return thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0), function);
}

template <class In, class Out, class Operation, class Value>
void reduce_each(In input, Out output, int64_t count, SegmentStart start, Operation operation, Value identity,
                 Workspace& workspace, Stream stream) {
  gpu::run_cub(workspace, [&](void* memory, size_t& bytes) {
    return cub::DeviceSegmentedReduce::Reduce(memory, bytes, input, output, count, tabulate(start),
                                              tabulate(start) + 1, operation, identity, gpu::native(stream));
  });
}

template <class In, class Out, class Operation, class Value>
void reduce_rows(In input, Out output, Axis axis, Operation operation, Value identity, Workspace& workspace,
                 Stream stream) {
  if (axis.outer > 1) {
    return reduce_each(input, output, axis.outer, {{}, axis.length}, operation, identity, workspace, stream);
  }
  gpu::run_cub(workspace, [&](void* memory, size_t& bytes) {
    return cub::DeviceReduce::Reduce(memory, bytes, input, output, axis.length, operation, identity,
                                     gpu::native(stream));
  });
}

template <class T>
struct IndexedElement {
  ArgExtreme<T> monoid;
  const T* data;
  KP_INLINE typename ArgExtreme<T>::Value operator()(int64_t i) const { return monoid.lift(data[i], i); }
};

template <class Value>
__global__ void keep_indices(const Value* extremes, Axis axis, int64_t* indices) {
  for (int64_t row = gpu::grid_thread(); row < axis.outer; row += gpu::grid_threads()) {
    indices[row] = extremes[row].index - row * axis.length;
  }
}

// CUB trusts its offsets.
__global__ void check_offsets(Segments segments) {
  for (int64_t i = gpu::grid_thread(); i <= segments.count; i += gpu::grid_threads()) {
    const int64_t floor = i > 0 ? segments.offsets[i - 1] : 0;
    KP_DEVICE_CHECK(floor <= segments.offsets[i] && segments.offsets[i] <= segments.rows,
                    "segment_reduce: " KP_BAD_OFFSETS);
  }
}

// Divides means, and zeroes empty segments.
template <class T>
__global__ void finish_segments(Segments segments, SegmentOutput<T> out) {
  for (int64_t i = gpu::grid_thread(); i < segments.count; i += gpu::grid_threads()) {
    out.store(Sum<T>{}, i, 0, out.data[i], segments.offsets[i + 1] - segments.offsets[i]);
  }
}

}  // namespace

void reduce_axis_cub(const AxisReduction& problem, Workspace& workspace, Stream stream) {
  const Axis axis = problem.axis;
  if (problem.fold != Fold::ArgMin && problem.fold != Fold::ArgMax) {
    return dispatch_cub(problem.dtype, [&]<class T>() {
      dispatch_operation<T>(problem.fold, [&](auto operation, T identity) {
        reduce_rows(static_cast<const T*>(problem.input), static_cast<T*>(problem.output), axis, operation,
                    identity, workspace, stream);
      });
    });
  }
  using Monoid = ArgExtreme<float>;
  const IndexedElement<float> element{{Extreme<float>(problem.fold == Fold::ArgMin)},
                                      static_cast<const float*>(problem.input)};
  Monoid::Value* extremes = workspace.take<Monoid::Value>(axis.outer);
  reduce_rows(tabulate(element), extremes, axis, Combine<Monoid>{}, Monoid::identity(), workspace, stream);
  if (workspace.measuring()) return;
  gpu::launch(keep_indices<Monoid::Value>, {gpu::blocks_for(axis.outer, kThreads), kThreads}, stream,
              extremes, axis, static_cast<int64_t*>(problem.output));
}

void reduce_segments_cub(const SegmentReduction& problem, Workspace& workspace, Stream stream) {
  const Segments& segments = problem.segments;
  const gpu::Grid grid{gpu::blocks_for(segments.count + 1, kThreads), kThreads};
  if (!workspace.measuring()) gpu::launch(check_offsets, grid, stream, segments);
  if (segments.count == 0) return;
  dispatch_cub(problem.dtype, [&]<class T>() {
    T* output = static_cast<T*>(problem.output);
    dispatch_operation<T>(problem.fold, [&](auto operation, T identity) {
      reduce_each(static_cast<const T*>(problem.input), output, segments.count, {segments.offsets, 0},
                  operation, identity, workspace, stream);
    });
    if (workspace.measuring() || problem.fold == Fold::Sum) return;
    gpu::launch(finish_segments<T>, grid, stream, segments,
                SegmentOutput<T>{output, 1, problem.fold == Fold::Mean});
  });
}

void scan_axis_cub(const AxisScan& problem, Workspace& workspace, Stream stream) {
  dispatch_cub(problem.dtype, [&]<class T>() {
    const auto scan = [&](auto operation) {
      gpu::run_cub(workspace, [&](void* memory, size_t& bytes) {
        return cub::DeviceScan::InclusiveScan(memory, bytes, static_cast<const T*>(problem.input),
                                              static_cast<T*>(problem.output), operation, problem.axis.length,
                                              gpu::native(stream));
      });
    };
    if (problem.fold == Fold::Sum) return scan(cuda::std::plus<>{});
    if constexpr (std::is_same_v<T, float>) scan(Combine<Product<T>>{});
  });
}

}  // namespace kp::reductions
