// Arithmetic on V: one pixel's number on a GPU, or a vector of neighbouring pixels' numbers on the CPU.
//
// Backward must find the very hits and weights that forward found, and a GPU compiler fuses a multiplication
// into an addition in one kernel and not in another. So in the code that they share, every product that
// reaches an addition is written with mul_add() or product(), which leave the compiler no choice.
#pragma once

#include <cmath>

#include "common/types.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define KP_UNROLL _Pragma("unroll")
#else
#define KP_UNROLL
#endif

namespace kp::pulsar {

template <class V>
inline constexpr bool kIsScalar = std::is_arithmetic_v<V>;

template <class V>
using Mask = decltype(V{} < V{});

template <class V>
using Int = std::conditional_t<kIsScalar<V>, int32_t, Mask<V>>;

template <class V, class T>
KP_INLINE V spread(T value) {
  return value - V{};
}

KP_INLINE bool any(bool mask) { return mask; }

#if !defined(__CUDACC__) && !defined(__HIP__)
template <class M>
  requires(!kIsScalar<M>)
KP_INLINE bool any(M mask) {
  typedef char Bytes __attribute__((vector_size(16)));
  Bytes halves[2] = {};
  __builtin_memcpy(halves, &mask, sizeof mask);
  return __builtin_ia32_pmovmskb128(halves[0] | halves[1]);
}
#endif

template <class A, class B, class C>
KP_INLINE auto mul_add(A a, B b, C c) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return std::fma(a, b, c);
#else
  return a * b + c;  // The CPU kernels are compiled with -ffp-contract=off.
#endif
}

template <class A, class B>
KP_INLINE auto product(A a, B b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return std::fma(a, b, A{0});
#else
  return a * b;
#endif
}

template <class V>
KP_INLINE V positive_part(V value) {
  return value > 0 ? value : V{};
}

// In float on a GPU, the next three are one instruction each, and right to two units in the last place.
#if defined(__CUDA_ARCH__)
#define KP_PULSAR_INSTRUCTION(ptx, amdgcn, value)                  \
  if constexpr (std::is_same_v<V, float>) {                        \
    asm(ptx ".approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value)); \
    return value;                                                  \
  } else
#elif defined(__HIP_DEVICE_COMPILE__)
#define KP_PULSAR_INSTRUCTION(ptx, amdgcn, value) \
  if constexpr (std::is_same_v<V, float>) {       \
    return __builtin_amdgcn_##amdgcn(value);      \
  } else
#else
#define KP_PULSAR_INSTRUCTION(ptx, amdgcn, value)
#endif

template <class V>
KP_INLINE V reciprocal(V value) {
  KP_PULSAR_INSTRUCTION("rcp", rcpf, value) { return 1 / value; }
}

template <class V>
KP_INLINE V root(V value) {
  KP_PULSAR_INSTRUCTION("sqrt", sqrtf, value) {
    if constexpr (kIsScalar<V>) {
      return std::sqrt(value);
    } else {
      V result;
      for (unsigned lane = 0; lane < sizeof(V) / sizeof(value[0]); ++lane)
        result[lane] = std::sqrt(value[lane]);
      return result;
    }
  }
}

// Exactly 1 at 0.
template <class V>
KP_INLINE V two_to(V value) {
  KP_PULSAR_INSTRUCTION("ex2", exp2f, value) {
    if constexpr (kIsScalar<V>) {
      return std::exp2(value);
    } else if constexpr (sizeof(value[0]) == 8) {
      for (unsigned lane = 0; lane < sizeof(V) / 8; ++lane) value[lane] = std::exp2(value[lane]);
      return value;
    } else {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. Taylor's series does the rest.
      const V bounded = value < 127 ? value : spread<V>(127.f), rounded = bounded + 0x1.8p23f;
      const V x = bounded - (rounded - 0x1.8p23f), x2 = x * x;
      const V high = (9.61812911e-3f + 1.33335581e-3f * x) + 1.54035304e-4f * x2;
      const V series = (1 + 0.693147181f * x) + x2 * ((0.240226507f + 5.55041087e-2f * x) + x2 * high);
      const V power = bit_cast<V>((bit_cast<Int<V>>(rounded) + 127) << 23);
      // Nothing this small shows beside the other weights, and subnormal numbers are slow.
      return value > -90 ? series * power : V{};
    }
  }
}

#undef KP_PULSAR_INSTRUCTION

inline constexpr double kLn2 = 0.693147180559945309;

}  // namespace kp::pulsar
