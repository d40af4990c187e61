#include "common/error.h"

#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

namespace kp {
namespace {

std::string join(std::initializer_list<Text> message) {
  std::string joined;
  for (const Text& piece : message) {
    if (piece.kind == Text::Kind::Chars) {
      joined += piece.chars;
    } else if (piece.kind == Text::Kind::Integer) {
      joined += std::to_string(piece.integer);
    } else {
      char digits[32];
      std::snprintf(digits, sizeof digits, "%g", piece.real);
      joined += digits;
    }
  }
  return joined;
}

struct AllocationError : std::bad_alloc {
  std::string message;
  explicit AllocationError(std::string text) : message(std::move(text)) {}
  const char* what() const noexcept override { return message.c_str(); }
};

}  // namespace

// torch's Python binding turns these three into ValueError, RuntimeError and MemoryError.
void fail_argument(std::initializer_list<Text> message) { throw std::invalid_argument(join(message)); }
void fail_runtime(std::initializer_list<Text> message) { throw std::runtime_error(join(message)); }
void fail_allocation(std::initializer_list<Text> message) { throw AllocationError(join(message)); }

}  // namespace kp
