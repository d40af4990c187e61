// The ways of folding many values into one, shared by the CPU and GPU kernels.
//
// A monoid has a `Value` type, `identity()` and an associative `combine(left, right)`. Those that reductions
// use also `lift` an element and its index into a Value, and `finish` a Value into the result.
#pragma once

#include <limits>

#include "common/types.h"

namespace kp::reductions {

// The numbers are part of the operators' schemas; Python's twin is kernels_py.folds.
enum class Fold { Sum, Prod, Min, Max, ArgMin, ArgMax, Mean };

// Integers are combined as unsigned ones, because they must wrap on overflow.
template <class V>
using Wrapping = std::conditional_t<std::is_integral_v<V>, uint64_t, V>;

template <class V>
struct Plain {
  using Value = V;
  template <class T>
  KP_INLINE V lift(T element, int64_t) const {
    return static_cast<V>(element);
  }
  template <class Values>  // one, or a vector of them
  KP_INLINE Values finish(Values values) const {
    return values;
  }
};

template <class V>
struct Sum : Plain<V> {
  static KP_INLINE V identity() { return 0; }
  static KP_INLINE V combine(V left, V right) { return Wrapping<V>(left) + Wrapping<V>(right); }
};

template <class V>
struct Product : Plain<V> {
  static KP_INLINE V identity() { return 1; }
  static KP_INLINE V combine(V left, V right) { return Wrapping<V>(left) * Wrapping<V>(right); }
};

// The maximum, with NaN above everything. It gives the minimum too, by reversing the order on the way in and
// out, which halves the number of kernels.
template <class V>
struct Extreme {
  using Value = V;
  V reverser;

  explicit Extreme(bool minimum) : reverser(minimum ? -1 : std::is_integral_v<V> ? 0 : 1) {}

  static KP_INLINE V identity() {
    using Limits = std::numeric_limits<V>;
    return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  }
  static KP_INLINE V combine(V left, V right) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<V, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
      return left;
    }
#endif
    const V larger = left > right ? left : right;
    return left != left ? left : larger;
  }
  template <class T>
  KP_INLINE V lift(T element, int64_t) const {
    return finish(static_cast<V>(element));
  }
  template <class Values>
  KP_INLINE Values finish(Values values) const {
    if constexpr (std::is_integral_v<V>) {
      return values ^ reverser;
    } else {
      return values * reverser;
    }
  }
};

// The index of the extreme: the lowest one among ties, and NaNs tie with each other.
template <class V>
struct ArgExtreme {
  struct Value {
    V key;
    int64_t index;
  };
  Extreme<V> order;

  static KP_INLINE Value identity() { return {Extreme<V>::identity(), INT64_MAX}; }
  static KP_INLINE Value combine(Value left, Value right) {
    const bool left_reaches = left.key >= right.key || left.key != left.key;
    const bool right_reaches = right.key >= left.key || right.key != right.key;
    return left_reaches && (!right_reaches || left.index < right.index) ? left : right;
  }
  template <class T>
  KP_INLINE Value lift(T element, int64_t index) const {
    return {order.lift(element, index), index};
  }
  KP_INLINE int64_t finish(Value value) const { return value.index; }
};

// Composes the maps u -> scale * u + shift, left one first, which turns a linear recurrence into a scan.
template <class V>
struct Affine {
  struct Value {
    V scale, shift;
  };

  static KP_INLINE Value identity() { return {1, 0}; }
  static KP_INLINE Value combine(Value left, Value right) {
    // A product of many scales may overflow where the recurrence, which only multiplies zeros by them, would
    // not.
    return {left.scale * right.scale, left.shift == 0 ? right.shift : left.shift * right.scale + right.shift};
  }
};

// The type in which elements of type T are compared, and the type of their sum or product.
template <class T>
using Key = std::conditional_t<std::is_integral_v<T> && sizeof(T) <= 4, int32_t, Acc<T>>;
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, int64_t, T>;

// Calls body<Out>(monoid) with what folds elements of type T into results of type Out. Segments have only
// sums and extremes; `kAllFolds` adds the rest.
template <class T, bool kAllFolds, class Body>
void dispatch_fold(Fold fold, const Body& body) {
  if (fold == Fold::Sum || fold == Fold::Mean) {
    body.template operator()<Total<T>>(Sum<Acc<T>>{});
  } else if (fold == Fold::Min || fold == Fold::Max) {
    body.template operator()<T>(Extreme<Key<T>>(fold == Fold::Min));
  } else if constexpr (kAllFolds) {
    if (fold == Fold::Prod) return body.template operator()<Total<T>>(Product<Acc<T>>{});
    body.template operator()<int64_t>(ArgExtreme<Key<T>>{Extreme<Key<T>>(fold == Fold::ArgMin)});
  }
}

}  // namespace kp::reductions
