// Reductions and scans along one axis of a contiguous array.
#pragma once

#include "common/workspace.h"
#include "reductions/monoids.h"

namespace kp::reductions {

// The array seen as (outer, length, inner), to be folded along the middle axis.
struct Axis {
  int64_t outer, length, inner;

  KP_INLINE int64_t columns() const { return outer * inner; }
  KP_INLINE int64_t size() const { return outer * length * inner; }
};

// No size is zero in any of these.
struct AxisReduction {
  Axis axis;
  Fold fold;
  DType dtype;
  const void* input;
  void* output;  // (outer, inner)
};

struct AxisScan {
  Axis axis;
  Fold fold;  // Sum or Prod
  bool reverse;
  DType dtype;
  const void* input;
  // If given, of the input's shape and dtype: output[i] = scales[i] * output[i - 1] + input[i].
  const void* scales;
  void* output;
};

void reduce_axis_cpu(const AxisReduction& problem, Workspace& workspace);
void reduce_axis_gpu(const AxisReduction& problem, Workspace& workspace, Stream stream);
void reduce_axis_cub(const AxisReduction& problem, Workspace& workspace, Stream stream);  // inner == 1

void scan_axis_cpu(const AxisScan& problem, Workspace& workspace);
void scan_axis_gpu(const AxisScan& problem, Workspace& workspace, Stream stream);
void scan_axis_cub(const AxisScan& problem, Workspace& workspace, Stream stream);  // flat and forward

// What a scan reads and writes. It runs under `Monoid`.
template <class M, class In, class Out>
struct ScannedArray {
  using Monoid = M;
  using Value = typename Monoid::Value;
  using Element = In;
  static constexpr bool kReadsValues = std::is_same_v<In, Value>;
  const In* input;
  Out* output;

  KP_INLINE ScannedArray from(int64_t i) const { return {input + i, output + i}; }
  KP_INLINE Element fetch(int64_t i) const { return input[i]; }
  KP_INLINE Value load(int64_t i) const { return static_cast<Value>(input[i]); }
  KP_INLINE void store(int64_t i, Value value) const { output[i] = static_cast<Out>(value); }
};

template <class T, class V>
struct Recurrence {
  using Monoid = Affine<V>;
  using Value = typename Monoid::Value;
  using Element = Value;
  static constexpr bool kReadsValues = false;
  const T *scales, *shifts;
  T* output;

  KP_INLINE Recurrence from(int64_t i) const { return {scales + i, shifts + i, output + i}; }
  KP_INLINE Element fetch(int64_t i) const { return {scales[i], shifts[i]}; }
  KP_INLINE Value load(int64_t i) const { return fetch(i); }
  KP_INLINE void store(int64_t i, Value value) const { output[i] = static_cast<T>(value.shift); }
};

// Calls body(array) with one of the two above. Floats accumulate in at least the precision of `Float`.
template <class Float, class Body>
void dispatch_scan(const AxisScan& problem, const Body& body) {
  dispatch_numbers(problem.dtype, [&]<class T>() {
    using V = std::conditional_t<std::is_same_v<Acc<T>, float>, Float, Acc<T>>;
    const T* input = static_cast<const T*>(problem.input);
    auto* output = static_cast<Total<T>*>(problem.output);
    if (problem.scales) {
      if constexpr (std::is_floating_point_v<T>) {
        body(Recurrence<T, V>{static_cast<const T*>(problem.scales), input, output});
      }
    } else if (problem.fold == Fold::Sum) {
      body(ScannedArray<Sum<V>, T, Total<T>>{input, output});
    } else if constexpr (!std::is_integral_v<T> || sizeof(T) == 8) {  // the binding widens the rest
      body(ScannedArray<Product<V>, T, Total<T>>{input, output});
    }
  });
}

}  // namespace kp::reductions
