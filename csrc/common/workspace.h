// Temporary memory. No torch header.
#pragma once

#include "common/types.h"

namespace kp {

inline constexpr int64_t kDefaultTempMemMB = 64;

// A kernel that needs temporary memory is called twice (see with_workspace in binding.h). It starts by taking
// its buffers, the same ones both times, and then returns if measuring(). Buffers are not initialised.
class Workspace {
 public:
  Workspace() = default;
  Workspace(void* memory, int64_t bytes)
      : memory_(static_cast<char*>(memory)), bytes_(bytes), measuring_(false) {}

  bool measuring() const { return measuring_; }

  template <class T>
  T* take(int64_t count) {
    const int64_t start = round_up(need_, kAlignment);
    want_ = need_ = start + count * static_cast<int64_t>(sizeof(T));
    return measuring_ ? nullptr : reinterpret_cast<T*>(memory_ + start);
  }

  template <class T>
  struct Chunk {
    T* data;
    int64_t count;
  };

  // As many elements, from `least` to `most`, as the cap allows. This must be the last buffer taken.
  template <class T>
  Chunk<T> take_up_to(int64_t least, int64_t most) {
    constexpr int64_t kSize = sizeof(T);
    T* data = take<T>(least);
    want_ += greater<int64_t>(most - least, 0) * kSize;
    return {data, measuring_ ? least : least + (lesser(bytes_, want_) - need_) / kSize};
  }

  // The cap is soft: what the kernel needs overrides it.
  int64_t bytes_to_allocate(int64_t max_temp_mem_MB) const {
    KP_CHECK(max_temp_mem_MB >= 0, "max_temp_mem_MB must not be negative, got ", max_temp_mem_MB);
    return greater(need_, lesser(want_, lesser(max_temp_mem_MB, INT64_MAX >> 20) << 20));
  }

 private:
  static constexpr int64_t kAlignment = 256;

  char* memory_ = nullptr;
  int64_t bytes_ = 0, need_ = 0, want_ = 0;
  bool measuring_ = true;
};

}  // namespace kp
