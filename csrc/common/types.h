// Scalar types, dtype dispatch and small arithmetic helpers, for host and device code. No torch header.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/error.h"

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define KP_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define KP_INLINE inline __attribute__((always_inline))
#endif

namespace kp {

// Where GPU work goes: a cudaStream_t or hipStream_t, and the device that it belongs to.
struct Stream {
  void* handle;
  int device;
};

template <class T>
KP_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KP_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

KP_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
KP_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To, class From>
KP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// The two 16-bit floats are storage only: they convert to float, in which all arithmetic is done.
struct Half {
  uint16_t bits;

  Half() = default;
  KP_INLINE explicit Half(float value) {
#if defined(__CUDA_ARCH__)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__HIP_DEVICE_COMPILE__)
    bits = bit_cast<uint16_t>(static_cast<_Float16>(value));
#else
    // Selects rather than branches, so that loops vectorise. Adding 0.5 leaves a subnormal's digits, rounded
    // to nearest even, at the bottom of the mantissa.
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = ((word >> 16) & 0x8000) | (size >= 0x47800000 ? beyond : size < 0x38800000 ? subnormal : normal);
#endif
  }

  KP_INLINE operator float() const {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__HIP_DEVICE_COMPILE__)
    return bit_cast<_Float16>(bits);
#else
    const uint32_t size = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
    return bit_cast<float>((uint32_t{bits} & 0x8000) << 16 | (size < 0x400 ? subnormal : normal));
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  KP_INLINE explicit BFloat16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }
  KP_INLINE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The type in which values of type T are added up.
template <class T>
using Acc = std::conditional_t<kIsHalf<T>, float, std::conditional_t<std::is_integral_v<T>, int64_t, T>>;

// N values that move in one load or store. The address must be a multiple of their size.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
  KP_INLINE T& operator[](int i) { return values[i]; }
  KP_INLINE const T& operator[](int i) const { return values[i]; }
};

KP_INLINE bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

enum class DType { Bool, UInt8, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64, Other };

inline bool is_floating(DType dtype) { return dtype >= DType::Float16 && dtype != DType::Other; }

// The dtype as torch prints it, without the "torch." in front.
const char* name_of(DType dtype);

template <class T>
inline constexpr DType kDType = std::is_same_v<T, bool>       ? DType::Bool
                                : std::is_same_v<T, uint8_t>  ? DType::UInt8
                                : std::is_same_v<T, int8_t>   ? DType::Int8
                                : std::is_same_v<T, int16_t>  ? DType::Int16
                                : std::is_same_v<T, int32_t>  ? DType::Int32
                                : std::is_same_v<T, int64_t>  ? DType::Int64
                                : std::is_same_v<T, Half>     ? DType::Float16
                                : std::is_same_v<T, BFloat16> ? DType::BFloat16
                                : std::is_same_v<T, float>    ? DType::Float32
                                : std::is_same_v<T, double>   ? DType::Float64
                                                              : DType::Other;

// Calls body<T>() for the one of Types that `dtype` names:
//   dispatch<float, double>(dtype, [&]<class T>() { ... });
template <class... Types, class Body>
void dispatch(DType dtype, Body&& body) {
  const bool found = ((dtype == kDType<Types> && (body.template operator()<Types>(), true)) || ...);
  KP_CHECK(found, "there is no kernel for dtype ", name_of(dtype));
}

template <class Body>
void dispatch_floats(DType dtype, Body&& body) {
  dispatch<float, double, Half, BFloat16>(dtype, body);
}

// The dtypes that check_number gives.
template <class Body>
void dispatch_numbers(DType dtype, Body&& body) {
  dispatch<float, double, Half, BFloat16, uint8_t, int32_t, int64_t>(dtype, body);
}

}  // namespace kp
