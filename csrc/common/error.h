// Host-side errors. The message is put together out of line, so a check costs one branch and no heavy header.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

namespace kp {

// A piece of a message: text or a number.
struct Text {
  enum class Kind { Chars, Integer, Real } kind;
  union {
    const char* chars;
    int64_t integer;
    double real;
  };

  Text(const char* value) : kind(Kind::Chars), chars(value) {}
  Text(double value) : kind(Kind::Real), real(value) {}
  template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
  Text(T value) : kind(Kind::Integer), integer(static_cast<int64_t>(value)) {}
};

// The caller's mistake, a bad value in an index tensor included. Python sees kernels_py.ArgumentError.
[[noreturn]] void fail_argument(std::initializer_list<Text> message);

// Any other failure. Python sees RuntimeError.
[[noreturn]] void fail_runtime(std::initializer_list<Text> message);

// Python sees torch.OutOfMemoryError.
[[noreturn]] void fail_allocation(std::initializer_list<Text> message);

}  // namespace kp

// KP_CHECK(i < n, "index ", i, " is out of range"). Python puts the operator's name in front.
#define KP_CHECK(condition, ...)                                               \
  do {                                                                         \
    if (__builtin_expect(!(condition), 0)) ::kp::fail_argument({__VA_ARGS__}); \
  } while (false)
