// Moving rows between a packed and a padded batch. Rows are opaque bytes, so every dtype is served.
#pragma once

#include "common/types.h"

namespace kp::packing {

struct Batch {
  const int64_t* starts;  // the first packed row of each segment
  int64_t segments;
  int64_t rows;      // packed rows in all
  int64_t max_size;  // padded rows for each segment
  int64_t row_bytes;
  bool truncate;

  KP_INLINE int64_t end_of(int64_t segment) const {
    return segment + 1 < segments ? starts[segment + 1] : rows;
  }
  KP_INLINE bool is_ordered(int64_t start, int64_t end) const {
    return 0 <= start && start <= end && end <= rows;
  }
  KP_INLINE bool fits(int64_t length) const { return truncate || length <= max_size; }
};

// Each one checks the starts and writes every byte of its output.
void pad_cpu(const Batch& batch, const void* packed, void* padded);
void pad_gpu(const Batch& batch, const void* packed, void* padded, Stream stream);
void unpad_cpu(const Batch& batch, const void* padded, void* packed);
void unpad_gpu(const Batch& batch, const void* padded, void* packed, Stream stream);

}  // namespace kp::packing
