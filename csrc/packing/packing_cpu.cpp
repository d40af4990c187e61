// Threads share the output by rows, not by segments, so that no distribution of lengths is slow.
#include <emmintrin.h>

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

// Copies, or writes zeros if `from` is null, without reading the destination into the cache first.
void stream_bytes(char* to, const char* from, int64_t count) {
  const auto plain = [&](int64_t begin, int64_t end) {
    from ? std::memcpy(to + begin, from + begin, end - begin) : std::memset(to + begin, 0, end - begin);
  };
  const int64_t head = -reinterpret_cast<intptr_t>(to) & 63, tail = head + (count - head) / 64 * 64;
  plain(0, head);
  for (int64_t i = head; i < tail; i += 16) {
    const __m128i bytes =
        from ? _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)) : _mm_setzero_si128();
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), bytes);
  }
  plain(tail, count);
}

// Fills one thread's share of the output from front to back.
class Writer {
 public:
  Writer(void* output, int64_t first_row, int64_t total_rows, int64_t row_bytes)
      : to_(static_cast<char*>(output) + first_row * row_bytes),
        row_bytes_(row_bytes),
        stream_from_(total_rows * row_bytes >= kUncachedBytes ? kLongRunBytes : INT64_MAX) {}
  ~Writer() { _mm_sfence(); }

  // Writes `rows` rows: as many of the `available` ones as fit, then zeros.
  KP_INLINE void write(const void* input, int64_t first_row, int64_t available, int64_t rows) {
    const int64_t copied = std::clamp<int64_t>(available, 0, rows) * row_bytes_,
                  zeros = rows * row_bytes_ - copied;
    if (copied > 0) {
      const char* from = static_cast<const char*>(input) + first_row * row_bytes_;
      copied < stream_from_ ? void(std::memcpy(to_, from, copied)) : stream_bytes(to_, from, copied);
    }
    if (zeros > 0)
      zeros < stream_from_ ? void(std::memset(to_ + copied, 0, zeros))
                           : stream_bytes(to_ + copied, nullptr, zeros);
    to_ += copied + zeros;
  }

 private:
  // An output this large would not stay in the cache for its next reader anyway.
  static constexpr int64_t kUncachedBytes = 16 << 20, kLongRunBytes = 4096;

  char* to_;
  const int64_t row_bytes_, stream_from_;
};

}  // namespace

void pad_cpu(const Batch& batch, const void* packed, void* padded) {
  check_starts(batch);
  if (batch.row_bytes == 0) return;
  const int64_t total = batch.segments * batch.max_size;
  parallel_for(total, kGrainBytes / batch.row_bytes, [=](int64_t row, int64_t end) {
    Writer writer(padded, row, total, batch.row_bytes);
    for (int64_t i = row / batch.max_size, skip = row % batch.max_size; row < end; ++i, skip = 0) {
      const int64_t start = batch.starts[i] + skip, rows = lesser(batch.max_size - skip, end - row);
      writer.write(packed, start, batch.end_of(i) - start, rows);
      row += rows;
    }
  });
}

void unpad_cpu(const Batch& batch, const void* padded, void* packed) {
  check_starts(batch);
  if (batch.row_bytes == 0) return;
  parallel_for(batch.rows, kGrainBytes / batch.row_bytes, [=](int64_t row, int64_t end) {
    Writer writer(packed, row, batch.rows, batch.row_bytes);
    // Segment -1 stands for the uncovered rows before the first start.
    int64_t i = std::upper_bound(batch.starts, batch.starts + batch.segments, row) - batch.starts - 1;
    for (; row < end; ++i) {
      const int64_t skip = i < 0 ? batch.max_size : row - batch.starts[i],
                    rows = lesser(batch.end_of(i), end) - row;
      writer.write(padded, i * batch.max_size + skip, batch.max_size - skip, rows);
      row += rows;
    }
  });
}

}  // namespace kp::packing
