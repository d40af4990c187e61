// Threads share the output by rows, not by segments, so that no distribution of lengths is slow.
#include <algorithm>
#include <cstring>

#include "common/cpu.h"
#include "packing/packing.h"

namespace kp::packing {
namespace {

constexpr int64_t kGrainBytes = 128 << 10;

void check_starts(const Batch& batch) {
  parallel_for(batch.segments, kGrainBytes / sizeof(int64_t), [batch](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const int64_t start = batch.starts[i], end = batch.end_of(i);
      KP_CHECK(batch.is_ordered(start, end), "first_idxs must be non-decreasing and within [0, ", batch.rows,
               "], but segment ", i, " runs from ", start, " to ", end);
      KP_CHECK(batch.fits(end - start), "segment ", i, " has ", end - start, " rows but room for ",
               batch.max_size, "; pass truncate=True to drop the rest");
    }
  });
}

// Writes `rows` rows: as many of the `available` ones as fit, then zeros. Returns the end of what it wrote.
KP_INLINE char* write_rows(char* to, const char* from, int64_t available, int64_t rows, int64_t row_bytes) {
  const int64_t copied = std::clamp<int64_t>(available, 0, rows) * row_bytes, total = rows * row_bytes;
  if (copied > 0) std::memcpy(to, from, copied);
  if (copied < total) std::memset(to + copied, 0, total - copied);
  return to + total;
}

}  // namespace

void pad_cpu(const Batch& batch, const void* packed, void* padded) {
  check_starts(batch);
  if (batch.row_bytes == 0) return;
  parallel_for(batch.segments * batch.max_size, kGrainBytes / batch.row_bytes, [=](int64_t row, int64_t end) {
    char* to = static_cast<char*>(padded) + row * batch.row_bytes;
    for (int64_t i = row / batch.max_size, skip = row % batch.max_size; row < end; ++i, skip = 0) {
      const int64_t start = batch.starts[i] + skip, rows = lesser(batch.max_size - skip, end - row);
      const char* from = static_cast<const char*>(packed) + start * batch.row_bytes;
      to = write_rows(to, from, batch.end_of(i) - start, rows, batch.row_bytes);
      row += rows;
    }
  });
}

void unpad_cpu(const Batch& batch, const void* padded, void* packed) {
  check_starts(batch);
  if (batch.row_bytes == 0) return;
  parallel_for(batch.rows, kGrainBytes / batch.row_bytes, [=](int64_t row, int64_t end) {
    char* to = static_cast<char*>(packed) + row * batch.row_bytes;
    // Segment -1 stands for the uncovered rows before the first start.
    for (int64_t i = std::upper_bound(batch.starts, batch.starts + batch.segments, row) - batch.starts - 1;
         row < end; ++i) {
      const int64_t skip = i < 0 ? batch.max_size : row - batch.starts[i],
                    rows = lesser(batch.end_of(i), end) - row;
      const char* from = static_cast<const char*>(padded) + (i * batch.max_size + skip) * batch.row_bytes;
      to = write_rows(to, from, batch.max_size - skip, rows, batch.row_bytes);
      row += rows;
    }
  });
}

}  // namespace kp::packing
